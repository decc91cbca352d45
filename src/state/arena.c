/* Small blocks come from slabs, large ones from malloc, and huge ones from their own mappings. An
 * image is the used part of the slabs and the large blocks then alive. Those are pinned: Lua may
 * free one, but its address stays ours, for the next restore. */
#include "state/arena.h"

#include "os/assertions.h"
#include "os/buffer.h"
#include "os/list.h"
#include "os/platform.h"
#include "state/slabs.h"
#include "state/written_pages.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    HUGE_FROM = 2 << 20, /* malloc would hold on to blocks like these after they are freed */
    SPARE_BYTES = 32 << 20,
    TRIM_AFTER = 4 << 20,
    PIECE_SIZE = 4 << 10,
    WATCHED_FROM = 512 << 10, /* a smaller image is copied sooner than the kernel is asked */
    WATCHED_BLOCK = 32 << 10,
    WATCHED_AFTER = 4 /* restores in a row */
};

struct large {
    struct list link;
    size_t size;
    unsigned pins;     /* images that have it */
    uint64_t alive_in; /* the arena's epoch, if it is part of the present contents */
    _Alignas(max_align_t) char bytes[];
};

/* A stretch of live memory, and where the image keeps it. */
struct piece {
    char *live, *saved;
    size_t size;
};

struct arena_image {
    struct list link;
    struct vacancies free;
    size_t used;
    size_t large_bytes;
    bool backwards;
    size_t watched_after;
    size_t count;
    size_t block_count;
    struct large **blocks;
    struct piece pieces[]; /* followed by `blocks`, and by the contents */
};

struct arena {
    struct meter meter;
    struct slabs slabs;
    struct list large;
    struct list pinned;
    struct list spare; /* at most one huge block of the last task, whose pages are already there */
    size_t large_bytes;
    size_t large_peak; /* since malloc was last trimmed */
    uint64_t epoch;    /* counts restores, from 1 */
    struct list images;
    size_t kept_slabs, kept_large_bytes; /* the most that any image has */

    struct arena_image *latest; /* of the large ones, the last to be restored */
    size_t in_a_row;
    struct page_watch *watch; /* of that one, or NULL */
    struct buffer unwatched;  /* its other pieces */
};

const bool arena_frees_in_bulk = true;

struct arena *arena_create(void)
{
    struct arena *arena = calloc(1, sizeof *arena);
    if (arena) {
        arena->meter = (struct meter){.threshold = SIZE_MAX, .ceiling = SIZE_MAX};
        list_init(&arena->large);
        list_init(&arena->pinned);
        list_init(&arena->spare);
        list_init(&arena->images);
        arena->epoch = 1;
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
    large->pins = 0;
    large->alive_in = arena->epoch;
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

static void keep_spare(struct arena *arena)
{
    LIST_EACH(link, &arena->large) {
        size_t size = CONTAINER_OF(link, struct large, link)->size;
        if (list_empty(&arena->spare) && size >= HUGE_FROM && size <= SPARE_BYTES) {
            list_remove(link);
            list_append(&arena->spare, link);
            return;
        }
    }
}

static struct large *map_huge(struct arena *arena, size_t whole)
{
    struct list *link = list_pop(&arena->spare);
    if (!link) {
        return platform_map(whole);
    }
    struct large *spare = CONTAINER_OF(link, struct large, link);
    struct large *moved = platform_remap(spare, sizeof *spare + spare->size, whole);
    if (!moved) {
        discard_large(spare);
    }
    return moved ? moved : platform_map(whole);
}

static void *obtain(struct arena *arena, size_t size)
{
    if (size > SMALL_LIMIT) {
        size_t whole = sizeof(struct large) + size;
        struct large *large = whole < size        ? NULL
                              : size >= HUGE_FROM ? map_huge(arena, whole)
                                                  : malloc(whole);
        return large ? keep_large(arena, large, size) : NULL;
    }
    void *block = slabs_reuse(&arena->slabs, size);
    while (!block && slabs_refill(&arena->slabs, arena->meter.used - arena->large_bytes)) {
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
    ASSERT(large_of(block)->size == size && large_of(block)->alive_in == arena->epoch);
    arena->large_bytes -= size;
    large_of(block)->alive_in = 0;
    if (large_of(block)->pins == 0) {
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
    void *moved;
    /* One that has been watched may be several mappings, which cannot be moved as one. */
    if (old_size > SMALL_LIMIT && new_size > SMALL_LIMIT && new_size < SIZE_MAX / 2 &&
        (old_size >= HUGE_FROM) == (new_size >= HUGE_FROM) && large_of(block)->pins == 0 &&
        (moved = resize_large(arena, large_of(block), new_size))) {
        return moved;
    }
    moved = obtain(arena, new_size);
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
        ASSERT(old_size <= arena->meter.used);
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
    struct arena_image *image;
    char *contents;
    size_t count, block_count, size;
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

static void save_slab_part(void *layout, char *start, size_t size)
{
    save_stretch(layout, start, size);
}

static void save_large(const struct arena *arena, struct layout *layout, struct list *blocks)
{
    LIST_EACH(link, blocks) {
        struct large *block = CONTAINER_OF(link, struct large, link);
        if (block->alive_in != arena->epoch) {
            continue;
        }
        save_stretch(layout, block->bytes, block->size);
        if (layout->image) {
            layout->image->blocks[layout->block_count] = block;
            block->pins++;
        }
        layout->block_count++;
    }
}

static struct layout lay_out(struct arena *arena, struct layout layout)
{
    slabs_each_used(&arena->slabs, save_slab_part, &layout);
    save_large(arena, &layout, &arena->pinned);
    save_large(arena, &layout, &arena->large);
    return layout;
}

static void count_kept(struct arena *arena)
{
    arena->kept_slabs = arena->kept_large_bytes = 0;
    LIST_EACH(link, &arena->images) {
        const struct arena_image *image = CONTAINER_OF(link, struct arena_image, link);
        if (image->free.slab_count > arena->kept_slabs) {
            arena->kept_slabs = image->free.slab_count;
        }
        if (image->large_bytes > arena->kept_large_bytes) {
            arena->kept_large_bytes = image->large_bytes;
        }
    }
}

struct arena_image *arena_save(struct arena *arena, size_t *size)
{
    ASSERT(arena->large_bytes <= arena->meter.used);
    slabs_tidy(&arena->slabs);
    struct layout needs = lay_out(arena, (struct layout){0});
    size_t header = sizeof(struct arena_image) + needs.count * sizeof(struct piece) +
                    needs.block_count * sizeof(struct large *);
    size_t kept = header + 2 * needs.size; /* the copy, and the place that it goes back to */
    struct arena_image *image = kept <= *size ? malloc(header + CACHE_LINE + needs.size) : NULL;
    if (!image) {
        return NULL;
    }
    *size = kept;
    *image = (struct arena_image){.free = arena->slabs.free,
                                  .used = arena->meter.used,
                                  .large_bytes = arena->large_bytes,
                                  .watched_after = WATCHED_AFTER,
                                  .count = needs.count,
                                  .block_count = needs.block_count,
                                  .blocks = (struct large **)(image->pieces + needs.count)};
    char *contents = (char *)image + header;
    lay_out(arena, (struct layout){image, contents + -(uintptr_t)contents % CACHE_LINE});
    slabs_poison(&arena->slabs);
    list_splice(&arena->pinned, &arena->large);
    list_append(&arena->images, &image->link);
    count_kept(arena);
    return image;
}

static void end_watch(struct arena *arena)
{
    if (arena->watch) {
        page_watch_end(arena->watch);
        buffer_free(&arena->unwatched);
        arena->unwatched = (struct buffer){0};
    }
    arena->watch = NULL;
    arena->in_a_row = 0;
}

static void add_pages_within(struct buffer *stretches, char *start, size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    size_t skipped = -(uintptr_t)start % page;
    if (size >= skipped + WATCHED_BLOCK && size >= skipped + page) {
        buffer_append(stretches, &(struct stretch){start + skipped, (size - skipped) / page * page},
                      sizeof(struct stretch));
    }
}

/* The image has just been restored. */
static void begin_watch(struct arena *arena, const struct arena_image *image)
{
    struct buffer list = {0};
    for (size_t i = 0; i < image->free.slab_count; i++) {
        const struct slab *slab = &arena->slabs.all[i];
        size_t used = 0;
        for (const struct piece *piece = image->pieces; piece < image->pieces + image->count;
             piece++) {
            size_t offset = (uintptr_t)piece->live - (uintptr_t)slab->base;
            used = offset < slab->size && offset + piece->size > used ? offset + piece->size : used;
        }
        add_pages_within(&list, slab->base, used);
    }
    for (size_t i = 0; i < image->block_count; i++) {
        add_pages_within(&list, image->blocks[i]->bytes, image->blocks[i]->size);
    }
    const struct stretch *stretches = (const struct stretch *)list.data;
    size_t count = list.size / sizeof *stretches;
    arena->watch = buffer_reserve(&arena->unwatched, image->count * sizeof(struct piece))
                       ? page_watch_begin(stretches, count)
                       : NULL;
    for (const struct piece *piece = image->pieces;
         arena->watch && piece < image->pieces + image->count; piece++) {
        size_t i = 0;
        while (i < count && (piece->live < stretches[i].start ||
                             piece->live + piece->size > stretches[i].start + stretches[i].size)) {
            i++;
        }
        buffer_append(&arena->unwatched, piece, i == count ? sizeof *piece : 0);
    }
    if (!arena->watch) {
        buffer_free(&arena->unwatched);
        arena->unwatched = (struct buffer){0};
    }
    buffer_free(&list);
}

/* An image and its copy just overflow the first-level cache. Going back and forth on alternate
 * restores starts with what is still there, which halves the time. */
static inline void copy_back(const struct piece *pieces, size_t count, bool backwards)
{
    for (size_t i = 0; i < count; i++) {
        const struct piece *piece = &pieces[backwards ? count - 1 - i : i];
        UNPOISON(piece->live, piece->size);
        memcpy(piece->live, piece->saved, piece->size);
    }
}

static void restore_large(struct arena *arena, struct arena_image *image)
{
    if (arena->latest == image && arena->watch && page_watch_restore(arena->watch)) {
        copy_back((const struct piece *)arena->unwatched.data,
                  arena->unwatched.size / sizeof(struct piece), false);
        return;
    }
    if (arena->watch) {
        arena->latest->watched_after *= 8; /* it did not pay, or did not last */
    }
    if (arena->watch || arena->latest != image) {
        end_watch(arena);
    }
    arena->latest = image;
    copy_back(image->pieces, image->count, false);
    if (++arena->in_a_row == image->watched_after) {
        begin_watch(arena, image);
    }
}

void arena_forget(struct arena *arena, struct arena_image *image)
{
    if (arena->latest == image) {
        end_watch(arena);
        arena->latest = NULL;
    }
    for (size_t i = 0; i < image->block_count; i++) {
        struct large *block = image->blocks[i];
        if (--block->pins == 0) {
            list_remove(&block->link);
            if (block->alive_in == arena->epoch) {
                list_append(&arena->large, &block->link);
            } else {
                discard_large(block);
            }
        }
    }
    list_remove(&image->link);
    free(image);
    count_kept(arena);
}

void arena_restore(struct arena *arena, struct arena_image *image)
{
    discard_all(&arena->large);
    if (image->used < WATCHED_FROM) {
        copy_back(image->pieces, image->count, image->backwards = !image->backwards);
    } else {
        restore_large(arena, image);
    }
    arena->epoch++;
    for (size_t i = 0; i < image->block_count; i++) {
        image->blocks[i]->alive_in = arena->epoch;
    }
    arena->slabs.free = image->free;
    arena->meter.used = image->used;
    arena->large_bytes = image->large_bytes;
    slabs_poison(&arena->slabs);
}

void arena_reset(struct arena *arena)
{
    keep_spare(arena);
    discard_all(&arena->large);
    if (!list_empty(&arena->images)) {
        arena->slabs.free.slab_count = arena->kept_slabs;
    } else {
        arena->slabs.free = (struct vacancies){0};
        arena->meter.used = 0;
        arena->large_bytes = 0;
    }
    if (arena->slabs.mapped > arena->slabs.free.slab_count) {
        slabs_unmap(&arena->slabs, arena->slabs.free.slab_count, SPARE_BYTES);
    }
}

static bool has_block_with(const struct list *blocks, const void *address)
{
    LIST_EACH(link, blocks) {
        const struct large *large = CONTAINER_OF(link, struct large, link);
        if ((uintptr_t)address - (uintptr_t)large->bytes < large->size) {
            return true;
        }
    }
    return false;
}

bool arena_owns(const struct arena *arena, const void *address)
{
    for (size_t i = 0; i < arena->slabs.mapped; i++) {
        if ((uintptr_t)address - (uintptr_t)arena->slabs.all[i].base < arena->slabs.all[i].size) {
            return true;
        }
    }
    return has_block_with(&arena->large, address) || has_block_with(&arena->pinned, address);
}

void arena_trim(struct arena *arena)
{
    discard_all(&arena->spare);
    size_t in_use = arena->slabs.free.slab_count;
    slabs_unmap(&arena->slabs, in_use > arena->kept_slabs ? in_use : arena->kept_slabs, 0);
    if (arena->large_peak > arena->kept_large_bytes + TRIM_AFTER) {
        arena->large_peak = 0;
        platform_trim_heap();
    }
}

void arena_destroy(struct arena *arena)
{
    end_watch(arena);
    discard_all(&arena->large);
    discard_all(&arena->pinned);
    for (struct list *link; (link = list_pop(&arena->images));) {
        free(CONTAINER_OF(link, struct arena_image, link));
    }
    count_kept(arena);
    arena->slabs.free.slab_count = 0;
    arena_trim(arena);
    free(arena);
}
