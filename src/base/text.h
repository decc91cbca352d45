/* Users' text inside our own messages. */
#pragma once

#include <stddef.h>

/* The length of the well-formed UTF-8 character at `text`, which a NUL ends, or 0. */
size_t text_character_length(const char *text);

/* A name that is safe on one line of a terminal: control characters and stray bytes are escaped,
 * and a long one is cut between two characters. */
struct label {
    char text[104];
};
struct label label_of(const char *name);
