#include "wire/frame.h"

#include <stdlib.h>
#include <unistd.h>

enum { LARGE = 16 << 10 };

const char frame_ran_out_of_memory[] = "not enough memory";

void frame_init(struct frame *frame)
{
    memset(frame, 0, offsetof(struct frame, storage));
    frame->control = BUFFER_OVER(frame->storage);
}

void frame_free(struct frame *frame)
{
    const struct segment *segments = (const void *)frame->segments.data;
    const int *descriptors = (const void *)frame->descriptors.data;
    for (size_t i = frame->segments_read;
         frame->is_received && i < frame->segments.size / sizeof *segments; i++) {
        free(segments[i].bytes);
    }
    for (size_t i = frame->descriptors_read;
         frame->is_received && i < frame->descriptors.size / sizeof *descriptors; i++) {
        close(descriptors[i]);
    }
    buffer_free(&frame->control);
    buffer_free(&frame->segments);
    buffer_free(&frame->descriptors);
    frame_init(frame);
}

bool frame_fail(struct frame *frame, const char *problem)
{
    frame->problem = frame->problem ? frame->problem : problem;
    return false;
}

static void append(struct frame *frame, struct buffer *part, const void *bytes, size_t size)
{
    buffer_append(part, bytes, size);
    if (part->failed) {
        frame_fail(frame, frame_ran_out_of_memory);
    }
}

void frame_put(struct frame *frame, uint64_t number)
{
    append(frame, &frame->control, &number, sizeof number);
}

void frame_put_bytes(struct frame *frame, const void *bytes, size_t size)
{
    frame_put(frame, size);
    append(frame, &frame->control, bytes, size);
    append(frame, &frame->control, "", 1);
}

void frame_put_text(struct frame *frame, const char *text)
{
    frame_put_bytes(frame, text, strlen(text));
}

void frame_put_large(struct frame *frame, const char *bytes, size_t size)
{
    frame_put(frame, size >= LARGE);
    if (size >= LARGE) {
        append(frame, &frame->segments, &(struct segment){(char *)bytes, size},
               sizeof(struct segment));
    } else {
        frame_put_bytes(frame, bytes, size);
    }
}

void frame_put_descriptor(struct frame *frame, int descriptor)
{
    append(frame, &frame->descriptors, &descriptor, sizeof descriptor);
}

/* NULL if the part has no more. */
static const char *take(struct frame *frame, const struct buffer *part, size_t at, size_t size)
{
    if (frame->problem || size > part->size - at) {
        frame_fail(frame, "a message is cut short");
        return NULL;
    }
    return part->data + at;
}

uint64_t frame_take(struct frame *frame)
{
    uint64_t number = 0;
    const char *bytes = take(frame, &frame->control, frame->control_read, sizeof number);
    if (bytes) {
        memcpy(&number, bytes, sizeof number);
        frame->control_read += sizeof number;
    }
    return number;
}

uint64_t frame_take_below(struct frame *frame, uint64_t limit)
{
    uint64_t number = frame_take(frame);
    return number < limit ? number : frame_fail(frame, "a number is out of range");
}

size_t frame_take_count(struct frame *frame)
{
    return (size_t)frame_take_below(frame,
                                    (frame->control.size - frame->control_read) / sizeof(uint64_t));
}

const char *frame_take_bytes(struct frame *frame, size_t *size)
{
    *size = (size_t)frame_take_below(frame, frame->control.size);
    const char *bytes = take(frame, &frame->control, frame->control_read, *size + 1);
    if (!bytes || bytes[*size] != '\0') {
        *size = frame_fail(frame, "a text has no end");
        return "";
    }
    frame->control_read += *size + 1;
    return bytes;
}

const char *frame_take_text(struct frame *frame)
{
    return frame_take_bytes(frame, &(size_t){0});
}

void frame_take_large(struct frame *frame, struct buffer *empty)
{
    if (!frame_take_below(frame, 2)) {
        size_t size;
        const char *bytes = frame_take_bytes(frame, &size);
        append(frame, empty, bytes, size);
        return;
    }
    const struct segment *segment = (const void *)take(
        frame, &frame->segments, frame->segments_read * sizeof *segment, sizeof *segment);
    if (segment) {
        frame->segments_read++;
        *empty =
            (struct buffer){segment->bytes, segment->size, segment->size + SEGMENT_SLACK, true};
    }
}

int frame_take_descriptor(struct frame *frame)
{
    const int *descriptor = (const void *)take(frame, &frame->descriptors,
                                               frame->descriptors_read * sizeof(int), sizeof(int));
    frame->descriptors_read += descriptor != NULL;
    return descriptor ? *descriptor : -1;
}
