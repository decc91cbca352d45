#include "os/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

bool buffer_grow(struct buffer *buffer, size_t extra)
{
    size_t capacity = buffer->capacity * 2;
    if (capacity < buffer->size + extra) {
        capacity = buffer->size + extra + 256; /* for what usually follows a large piece */
    }
    char *data = buffer->on_heap ? realloc(buffer->data, capacity) : malloc(capacity);
    if (!data) {
        buffer->failed = true;
        return false;
    }
    if (!buffer->on_heap && buffer->size > 0) {
        memcpy(data, buffer->data, buffer->size);
    }
    buffer->data = data;
    buffer->capacity = capacity;
    buffer->on_heap = true;
    return true;
}

void buffer_free(struct buffer *buffer)
{
    if (buffer->on_heap) {
        free(buffer->data);
    }
    *buffer = (struct buffer){0};
}

void buffer_format(struct buffer *buffer, const char *format, ...)
{
    for (;;) {
        size_t room = buffer->capacity - buffer->size;
        va_list arguments;
        va_start(arguments, format);
        int length = vsnprintf(buffer->data + buffer->size, room, format, arguments);
        va_end(arguments);
        if (length < 0) {
            return;
        }
        if ((size_t)length < room) {
            buffer->size += (size_t)length;
            return;
        }
        if (!buffer_grow(buffer, (size_t)length + 1)) {
            buffer->size += room > 0 ? room - 1 : 0;
            return;
        }
    }
}

const char *buffer_text(struct buffer *buffer)
{
    if (!buffer_reserve(buffer, 1)) {
        buffer->size--;
    }
    buffer->data[buffer->size] = '\0';
    return buffer->data;
}
