/* One message between a pool and a worker process, in memory. Numbers are 64 bits, in native order.
 *
 * Neither writing nor reading reports failure at each step. A frame remembers its first problem,
 * after which every number reads as 0, and whoever uses it checks before acting on what it read. */
#pragma once

#include "os/buffer.h"

#include <stdint.h>

enum { MOST_DESCRIPTORS = 250 }; /* Linux passes 253 at once */

/* Large bytes travel beside the rest, so that they are never copied. */
struct segment {
    char *bytes;
    size_t size;
};

struct frame {
    struct buffer control;
    struct buffer segments;
    struct buffer descriptors; /* ints */
    bool is_received;          /* then it owns its segments and descriptors, until they are taken */
    size_t control_read, segments_read, descriptors_read;
    const char *problem;
    char storage[1024];
};

/* A received segment has this much room after it, so that a parcel can take it over. */
enum { SEGMENT_SLACK = 256 };

extern const char frame_ran_out_of_memory[];

void frame_init(struct frame *frame);
void frame_free(struct frame *frame);

/* Returns false, for convenience. */
bool frame_fail(struct frame *frame, const char *problem);

void frame_put(struct frame *frame, uint64_t number);
void frame_put_bytes(struct frame *frame, const void *bytes, size_t size);
void frame_put_text(struct frame *frame, const char *text);

/* These two borrow, until the frame is sent. */
void frame_put_large(struct frame *frame, const char *bytes, size_t size);
void frame_put_descriptor(struct frame *frame, int descriptor);

uint64_t frame_take(struct frame *frame);
uint64_t frame_take_below(struct frame *frame, uint64_t limit);
size_t frame_take_count(struct frame *frame); /* of things that each take a number at least */

/* Valid as long as the frame, and followed by a NUL. Never NULL. */
const char *frame_take_bytes(struct frame *frame, size_t *size);
const char *frame_take_text(struct frame *frame);

void frame_take_large(struct frame *frame, struct buffer *empty);
int frame_take_descriptor(struct frame *frame); /* the caller's; -1 after a problem */
