#pragma once

#include <stdbool.h>
#include <string.h>

/* `words` ends with NULL. */
static inline bool is_among(const char *word, const char *const *words)
{
    while (*words && strcmp(word, *words) != 0) {
        words++;
    }
    return *words != NULL;
}
