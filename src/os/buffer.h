/* Growable bytes that start in the caller's storage. A failed allocation is remembered, and what
 * did not fit is left out, so that a writer checks once at the end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

struct buffer {
    char *data;
    size_t size;
    size_t capacity;
    bool on_heap;
    bool failed;
};

#define BUFFER_OVER(storage)                                                                       \
    ((struct buffer){.data = (char *)(storage), .capacity = sizeof(storage)})

bool buffer_grow(struct buffer *buffer, size_t extra);
void buffer_free(struct buffer *buffer);
void buffer_format(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The contents as a C string, cut short if memory ran out. */
const char *buffer_text(struct buffer *buffer);

static inline bool buffer_reserve(struct buffer *buffer, size_t extra)
{
    return buffer->capacity - buffer->size >= extra || buffer_grow(buffer, extra);
}

static inline void buffer_append(struct buffer *buffer, const void *bytes, size_t size)
{
    if (size > 0 && buffer_reserve(buffer, size)) {
        memcpy(buffer->data + buffer->size, bytes, size);
        buffer->size += size;
    }
}
