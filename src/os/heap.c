#include "os/heap.h"

#include <stdlib.h>

/* Four children share two cache lines, and halve the depth. */
enum { CHILDREN = 4, KEPT_CAPACITY = 1024 };

static bool precedes(const struct heap_entry *one, const struct heap_entry *other)
{
    return one->key < other->key || (one->key == other->key && one->arrival < other->arrival);
}

static void put(struct heap *heap, size_t index, struct heap_entry entry)
{
    heap->entries[index] = entry;
    entry.node->position = index + 1;
}

static size_t least_child(const struct heap *heap, size_t first)
{
    size_t least = first;
    for (size_t child = first + 1; child < first + CHILDREN && child < heap->count; child++) {
        if (precedes(&heap->entries[child], &heap->entries[least])) {
            least = child;
        }
    }
    return least;
}

static void fill_hole(struct heap *heap, size_t hole, struct heap_entry entry)
{
    while (hole > 0 && precedes(&entry, &heap->entries[(hole - 1) / CHILDREN])) {
        put(heap, hole, heap->entries[(hole - 1) / CHILDREN]);
        hole = (hole - 1) / CHILDREN;
    }
    while (hole * CHILDREN + 1 < heap->count) {
        size_t child = least_child(heap, hole * CHILDREN + 1);
        if (!precedes(&heap->entries[child], &entry)) {
            break;
        }
        put(heap, hole, heap->entries[child]);
        hole = child;
    }
    put(heap, hole, entry);
}

bool heap_reserve(struct heap *heap, size_t count)
{
    if (count <= heap->capacity) {
        return true;
    }
    size_t capacity = count * 2 + 14;
    struct heap_entry *entries = realloc(heap->entries, capacity * sizeof *entries);
    if (!entries) {
        return false;
    }
    heap->entries = entries;
    heap->capacity = capacity;
    return true;
}

void heap_push(struct heap *heap, struct heap_node *node, int64_t key)
{
    size_t hole = heap->count++;
    fill_hole(heap, hole, (struct heap_entry){key, heap->arrivals++, node});
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    size_t position = node->position;
    node->position = 0;
    if (position > 0 && position != heap->count--) {
        fill_hole(heap, position - 1, heap->entries[heap->count]);
    }
}

void heap_shrink(struct heap *heap)
{
    if (heap->capacity > KEPT_CAPACITY) {
        heap_free(heap);
    }
}

void heap_free(struct heap *heap)
{
    free(heap->entries);
    *heap = (struct heap){0};
}
