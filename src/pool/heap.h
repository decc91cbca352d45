/* Tasks ordered by a key, first come first among equals. A task is in one heap at most. */
#pragma once

#include "pool/task.h"

#define NOT_IN_HEAP UINT32_MAX

struct heap_entry {
    int64_t key;
    uint64_t arrival;
    struct task *task;
};

struct heap {
    struct heap_entry *entries; /* the least is first */
    size_t count;
    size_t capacity;
    uint64_t arrivals;
};

/* Room is reserved when a task is accepted, so that moving it later cannot fail. */
bool heap_reserve(struct heap *heap, size_t count);
void heap_push(struct heap *heap, struct task *task, int64_t key);
void heap_remove(struct heap *heap, struct task *task);

/* Gives back what a burst took, when no place is reserved any more. */
void heap_shrink(struct heap *heap);
void heap_free(struct heap *heap);
