/* Small blocks, carved from a few mappings, with a free list for each size. Lua passes the size
 * when it frees, so a block has no header. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef TIDEPOOL_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#define POISON(block, size) __asan_poison_memory_region(block, size)
#define UNPOISON(block, size) __asan_unpoison_memory_region(block, size)
#else
#define POISON(block, size) ((void)(block), (void)(size))
#define UNPOISON(block, size) ((void)(block), (void)(size))
#endif

enum { GRAIN = 16, SMALL_LIMIT = 1024, SIZE_CLASSES = SMALL_LIMIT / GRAIN + 1, MAX_SLABS = 48 };

struct free_block {
    struct free_block *next;
    size_t size; /* only of a run */
};

/* Where the free space is. An image includes this. */
struct vacancies {
    char *next, *end;        /* being carved */
    struct free_block *runs; /* stretches that are carved next */
    size_t slab_count;       /* in use */
    size_t merged_at;        /* slab_count when merging last gained little */
    struct free_block *lists[SIZE_CLASSES];
};

struct slab {
    char *base;
    size_t size;
};

struct slabs {
    struct vacancies free;
    size_t mapped; /* those past slab_count are spares */
    struct slab all[MAX_SLABS];
};

static inline size_t size_class(size_t size)
{
    return (size + GRAIN - 1) / GRAIN;
}

static inline void *slabs_reuse(struct slabs *slabs, size_t size)
{
    struct vacancies *free = &slabs->free;
    size_t grains = size_class(size);
    struct free_block *block = free->lists[grains];
    if (block) {
        UNPOISON(block, grains * GRAIN);
        free->lists[grains] = block->next;
        return block;
    }
    if ((size_t)(free->end - free->next) < grains * GRAIN) {
        return NULL;
    }
    free->next += grains * GRAIN;
    UNPOISON(free->next - grains * GRAIN, grains * GRAIN);
    return free->next - grains * GRAIN;
}

static inline void slabs_free(struct slabs *slabs, void *block, size_t size)
{
    size_t grains = size_class(size);
    ((struct free_block *)block)->next = slabs->free.lists[grains];
    slabs->free.lists[grains] = block;
    POISON(block, grains * GRAIN);
}

/* Starts to carve another stretch. One that slabs_tidy left may be too short for a block, and then
 * it takes another call. `used` is about how many bytes of small blocks are alive. */
bool slabs_refill(struct slabs *slabs, size_t used);

/* Merges free neighbours, memory permitting, so that slabs_each_used has more to leave out. */
void slabs_tidy(struct slabs *slabs);

/* Visits all that may hold anything: not the insides of runs, nor what is still to be carved. */
void slabs_each_used(const struct slabs *slabs, void (*visit)(void *data, char *start, size_t size),
                     void *data);

/* Unmaps the spares after the first `count` slabs, but for `spare_bytes` of them. */
void slabs_unmap(struct slabs *slabs, size_t count, size_t spare_bytes);

/* Tells AddressSanitizer where the free space is, after the slabs were copied. */
void slabs_poison(struct slabs *slabs);
