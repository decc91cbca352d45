/* Users' text inside our own messages. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

/* The length of the well-formed UTF-8 character at `text`, which a NUL ends, or 0. */
size_t text_character_length(const char *text);

/* A name that is safe on one line of a terminal: control characters and stray bytes are escaped,
 * and a long one is cut between two characters. */
struct label {
    char text[104];
};
struct label label_of(const char *name);

/* `words` ends with NULL. */
static inline bool is_among(const char *word, const char *const *words)
{
    while (*words && strcmp(word, *words) != 0) {
        words++;
    }
    return *words != NULL;
}

/* platform.c: signals as people write them. */
/* As "SIGTERM". NULL for one that has no name. */
const char *signal_name(int number);

/* From "TERM", "SIGTERM", "RTMIN+1" or a number. 0 if it is none of those. */
int signal_named(const char *name);
