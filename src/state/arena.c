/* Small blocks come from slabs, large ones from malloc, and huge ones from their own mappings. An
 * image is the used part of the slabs and the large blocks then alive. Those are pinned: Lua may
 * free one, but its address stays ours, for the next restore. */
#include "state/arena.h"

#include "base/list.h"
#include "base/platform.h"
#include "state/slabs.h"

#include <stdlib.h>
#include <string.h>

enum {
    HUGE_FROM = 2 << 20, /* malloc would hold on to blocks like these after they are freed */
    SPARE_BYTES = 32 << 20,
    TRIM_AFTER = 4 << 20
};

struct large {
    struct list link;
    size_t size;
    bool pinned;
    _Alignas(GRAIN) char bytes[];
};

struct image {
    struct vacancies free;
    size_t used;
    size_t large_bytes;
    char contents[];
};

struct arena {
    struct meter meter;
    struct slabs slabs;
    struct list large;
    struct list pinned;
    size_t large_bytes;
    size_t large_peak; /* since malloc was last trimmed */
    struct image *image;
};

const bool arena_frees_in_bulk = true;

struct arena *arena_create(void)
{
    struct arena *arena = calloc(1, sizeof *arena);
    if (arena) {
        arena->meter = (struct meter){.threshold = SIZE_MAX, .ceiling = SIZE_MAX};
        list_init(&arena->large);
        list_init(&arena->pinned);
    }
    return arena;
}

struct meter *arena_meter(struct arena *arena)
{
    return &arena->meter;
}

static struct large *large_of(void *block)
{
    return CONTAINER_OF(block, struct large, bytes);
}

static void *keep_large(struct arena *arena, struct large *large, size_t size)
{
    large->size = size;
    large->pinned = false;
    list_append(&arena->large, &large->link);
    arena->large_bytes += size;
    if (arena->large_bytes > arena->large_peak) {
        arena->large_peak = arena->large_bytes;
    }
    return large->bytes;
}

static void discard_large(struct large *large)
{
    if (large->size >= HUGE_FROM) {
        platform_unmap(large, sizeof *large + large->size);
    } else {
        free(large);
    }
}

static void discard_all(struct list *list)
{
    for (struct list *link; (link = list_pop(list));) {
        discard_large(CONTAINER_OF(link, struct large, link));
    }
}

static void *obtain(struct arena *arena, size_t size)
{
    if (size > SMALL_LIMIT) {
        size_t whole = sizeof(struct large) + size;
        struct large *large = whole < size        ? NULL
                              : size >= HUGE_FROM ? platform_map(whole)
                                                  : malloc(whole);
        return large ? keep_large(arena, large, size) : NULL;
    }
    void *block = slabs_reuse(&arena->slabs, size);
    if (!block && slabs_refill(&arena->slabs, arena->meter.used - arena->large_bytes)) {
        block = slabs_reuse(&arena->slabs, size);
    }
    return block;
}

static void give_back(struct arena *arena, void *block, size_t size)
{
    if (size <= SMALL_LIMIT) {
        slabs_free(&arena->slabs, block, size);
        return;
    }
    arena->large_bytes -= size;
    if (!large_of(block)->pinned) {
        list_remove(&large_of(block)->link);
        discard_large(large_of(block));
    }
}

static void *resize_large(struct arena *arena, struct large *large, size_t size)
{
    size_t old_size = large->size;
    list_remove(&large->link);
    arena->large_bytes -= old_size;
    struct large *moved =
        size >= HUGE_FROM ? platform_remap(large, sizeof *large + old_size, sizeof *large + size)
                          : realloc(large, sizeof *large + size);
    if (!moved) {
        keep_large(arena, large, old_size);
        return NULL;
    }
    return keep_large(arena, moved, size);
}

static void *resize(struct arena *arena, void *block, size_t old_size, size_t new_size)
{
    if (old_size <= SMALL_LIMIT && new_size <= SMALL_LIMIT &&
        size_class(old_size) == size_class(new_size)) {
        return block;
    }
    if (old_size > SMALL_LIMIT && new_size > SMALL_LIMIT && new_size < SIZE_MAX / 2 &&
        (old_size >= HUGE_FROM) == (new_size >= HUGE_FROM) && !large_of(block)->pinned) {
        return resize_large(arena, large_of(block), new_size);
    }
    void *moved = obtain(arena, new_size);
    if (moved) {
        memcpy(moved, block, old_size < new_size ? old_size : new_size);
        give_back(arena, block, old_size);
    }
    return moved;
}

__attribute__((noinline)) static void *allocate_in_general(struct arena *arena, void *block,
                                                           size_t old_size, size_t new_size)
{
    void *moved = NULL;
    if (new_size == 0) {
        if (block) {
            give_back(arena, block, old_size);
        }
    } else if (!meter_permits(&arena->meter, old_size, new_size) ||
               !(moved =
                     block ? resize(arena, block, old_size, new_size) : obtain(arena, new_size))) {
        return NULL;
    }
    arena->meter.used += new_size - old_size;
    return moved;
}

/* Nearly every call makes or frees a small block, and those need not even a stack frame. */
void *arena_allocate(void *opaque, void *block, size_t old_size, size_t new_size)
{
    struct arena *arena = opaque;
    if (block) {
        if (new_size > 0 || old_size > SMALL_LIMIT) {
            return allocate_in_general(arena, block, old_size, new_size);
        }
        arena->meter.used -= old_size;
        slabs_free(&arena->slabs, block, old_size);
        return NULL;
    }
    size_t used = arena->meter.used + new_size;
    if (new_size - 1 < SMALL_LIMIT && used <= arena->meter.threshold &&
        (block = slabs_reuse(&arena->slabs, new_size))) {
        arena->meter.used = used;
        return block;
    }
    return new_size > 0 ? allocate_in_general(arena, NULL, 0, new_size) : NULL;
}

enum direction { MEASURE, SAVE, RESTORE };

static size_t copy_part(char *saved, char *live, size_t size, enum direction direction)
{
    UNPOISON(live, direction == MEASURE ? 0 : size);
    if (direction == SAVE) {
        memcpy(saved, live, size);
    } else if (direction == RESTORE) {
        memcpy(live, saved, size);
    }
    return size;
}

static inline size_t copy_image(struct arena *arena, struct list *large, enum direction direction)
{
    char *contents = direction == MEASURE ? NULL : arena->image->contents;
    size_t size = 0;
    for (size_t i = 0; i < arena->slabs.free.slab_count; i++) {
        size += copy_part(contents ? contents + size : NULL, arena->slabs.all[i].base,
                          slabs_extent(&arena->slabs, i), direction);
    }
    LIST_EACH(link, large) {
        struct large *block = CONTAINER_OF(link, struct large, link);
        size += copy_part(contents ? contents + size : NULL, block->bytes, block->size, direction);
    }
    slabs_poison(&arena->slabs);
    return size;
}

bool arena_save(struct arena *arena)
{
    arena->image = malloc(sizeof *arena->image + copy_image(arena, &arena->large, MEASURE));
    if (!arena->image) {
        return false;
    }
    *arena->image = (struct image){arena->slabs.free, arena->meter.used, arena->large_bytes};
    LIST_EACH(link, &arena->large) {
        CONTAINER_OF(link, struct large, link)->pinned = true;
    }
    list_splice(&arena->pinned, &arena->large);
    copy_image(arena, &arena->pinned, SAVE);
    return true;
}

void arena_restore(struct arena *arena)
{
    arena->slabs.free = arena->image->free;
    arena->meter.used = arena->image->used;
    arena->large_bytes = arena->image->large_bytes;
    copy_image(arena, &arena->pinned, RESTORE);
}

void arena_reset(struct arena *arena)
{
    discard_all(&arena->large);
    if (arena->image) {
        arena->slabs.free.slab_count = arena->image->free.slab_count;
    } else {
        arena->slabs.free = (struct vacancies){0};
        arena->meter.used = 0;
        arena->large_bytes = 0;
    }
    if (arena->slabs.mapped > arena->slabs.free.slab_count) {
        slabs_unmap(&arena->slabs, arena->slabs.free.slab_count, SPARE_BYTES);
    }
}

void arena_trim(struct arena *arena)
{
    slabs_unmap(&arena->slabs, arena->slabs.free.slab_count, 0);
    if (arena->large_peak > (arena->image ? arena->image->large_bytes : 0) + TRIM_AFTER) {
        arena->large_peak = 0;
        platform_trim_heap();
    }
}

void arena_destroy(struct arena *arena)
{
    discard_all(&arena->large);
    discard_all(&arena->pinned);
    arena->slabs.free.slab_count = 0;
    arena_trim(arena);
    free(arena->image);
    free(arena);
}
