/* Small blocks come from slabs, large ones from malloc, and huge ones from their own mappings. An
 * image is the used part of the slabs and the large blocks then alive. Those are pinned: Lua may
 * free one, but its address stays ours, for the next restore. */
#include "guard/arena.h"

#include "base/list.h"
#include "base/platform.h"
#include "guard/slabs.h"

#include <stdlib.h>
#include <string.h>

enum {
    HUGE_FROM = 2 << 20, /* malloc would hold on to blocks like these after they are freed */
    SPARE_BYTES = 32 << 20,
    TRIM_AFTER = 4 << 20,
    PIECE_SIZE = 4 << 10
};

struct large {
    struct list link;
    size_t size;
    bool pinned;
    bool vacated; /* pinned, and freed by Lua since the last restore */
    _Alignas(GRAIN) char bytes[];
};

/* A stretch of live memory, and where the image keeps it. */
struct piece {
    char *live, *saved;
    size_t size;
};

struct image {
    struct vacancies free;
    size_t used;
    size_t large_bytes;
    bool backwards;
    size_t count;
    struct piece pieces[]; /* followed by their contents */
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
    large->pinned = large->vacated = false;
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
    large_of(block)->vacated = true;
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

/* Where the next piece goes. Without an image, the pieces are only measured. */
struct layout {
    struct image *image;
    char *contents;
    size_t count, size;
};

static void save_stretch(struct layout *layout, char *live, size_t size)
{
    /* Copying is fastest when both sides are alike within a cache line. */
    layout->size += ((uintptr_t)live - layout->size) % CACHE_LINE;
    for (size_t done = 0, part; done < size; done += part, layout->size += part, layout->count++) {
        part = size - done < 2 * (size_t)PIECE_SIZE ? size - done : PIECE_SIZE;
        if (layout->image) {
            UNPOISON(live + done, part);
            char *saved = memcpy(layout->contents + layout->size, live + done, part);
            layout->image->pieces[layout->count] = (struct piece){live + done, saved, part};
        }
    }
}

static void save_large(struct layout *layout, struct list *blocks)
{
    LIST_EACH(link, blocks) {
        struct large *block = CONTAINER_OF(link, struct large, link);
        if (!block->vacated) {
            save_stretch(layout, block->bytes, block->size);
        }
    }
}

static struct layout lay_out(struct arena *arena, struct layout layout)
{
    for (size_t i = 0; i < arena->slabs.free.slab_count; i++) {
        save_stretch(&layout, arena->slabs.all[i].base, slabs_extent(&arena->slabs, i));
    }
    save_large(&layout, &arena->pinned);
    save_large(&layout, &arena->large);
    return layout;
}

static void pin_live_blocks(struct arena *arena)
{
    list_splice(&arena->large, &arena->pinned);
    for (struct list *link; (link = list_pop(&arena->large));) {
        struct large *block = CONTAINER_OF(link, struct large, link);
        block->pinned = true;
        if (block->vacated) {
            discard_large(block);
        } else {
            list_append(&arena->pinned, link);
        }
    }
}

bool arena_save(struct arena *arena)
{
    struct layout needs = lay_out(arena, (struct layout){0});
    size_t header = sizeof(struct image) + needs.count * sizeof(struct piece);
    struct image *image = malloc(header + CACHE_LINE + needs.size);
    if (!image) {
        return false;
    }
    *image = (struct image){arena->slabs.free, arena->meter.used, arena->large_bytes,
                            .count = needs.count};
    char *contents = (char *)image + header;
    lay_out(arena, (struct layout){image, contents + -(uintptr_t)contents % CACHE_LINE});
    slabs_poison(&arena->slabs);
    pin_live_blocks(arena);
    free(arena->image);
    arena->image = image;
    return true;
}

/* An image and its copy just overflow the first-level cache. Going back and forth on alternate
 * restores starts with what is still there, which halves the time. */
void arena_restore(struct arena *arena)
{
    struct image *image = arena->image;
    image->backwards = !image->backwards;
    for (size_t i = 0; i < image->count; i++) {
        const struct piece *piece = &image->pieces[image->backwards ? image->count - 1 - i : i];
        UNPOISON(piece->live, piece->size);
        memcpy(piece->live, piece->saved, piece->size);
    }
    LIST_EACH(link, &arena->pinned) {
        CONTAINER_OF(link, struct large, link)->vacated = false;
    }
    arena->slabs.free = image->free;
    arena->meter.used = image->used;
    arena->large_bytes = image->large_bytes;
    slabs_poison(&arena->slabs);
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
