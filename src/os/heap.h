/* Nodes ordered by a key, first come first among equals. A node is in one heap at most. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Embedded in what is ordered. Zeroed, it is in no heap. */
struct heap_node {
    size_t position; /* counted from 1 */
};

struct heap_entry {
    int64_t key;
    uint64_t arrival;
    struct heap_node *node;
};

struct heap {
    struct heap_entry *entries; /* the least is first */
    size_t count;
    size_t capacity;
    uint64_t arrivals;
};

/* Room is reserved when a task is accepted, so that moving it later cannot fail. */
bool heap_reserve(struct heap *heap, size_t count);
void heap_push(struct heap *heap, struct heap_node *node, int64_t key);

/* Harmless on a node that is in no heap. */
void heap_remove(struct heap *heap, struct heap_node *node);

/* Gives back what a burst took, when no place is reserved any more. */
void heap_shrink(struct heap *heap);
void heap_free(struct heap *heap);
