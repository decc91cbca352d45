/* A C test program lists its tests when run bare, and runs the one that is named. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
#define TEST(name)                                                                                 \
    {                                                                                              \
#name, name                                                                                \
    }
#define COUNT_OF(array) (sizeof(array) / sizeof(array)[0])

/* Seconds. Only a broken test ever waits this long. */
#define PATIENCE 30.0

struct test {
    const char *name;
    void (*run)(void);
};

static inline _Noreturn void check_failed(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    _exit(EXIT_FAILURE);
}

static inline int run_tests(const struct test *tests, size_t count, const char *name)
{
    for (size_t i = 0; i < count; i++) {
        if (!name) {
            puts(tests[i].name);
        } else if (strcmp(name, tests[i].name) == 0) {
            tests[i].run();
            return EXIT_SUCCESS;
        }
    }
    return name ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* From 0 to `limit` - 1. */
static inline size_t draw(uint64_t *seed, size_t limit)
{
    *seed = *seed * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (size_t)(*seed >> 33) % limit;
}

static inline bool contains(const char *text, const char *part)
{
    return text && strstr(text, part);
}
