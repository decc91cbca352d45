#include "state/slabs.h"

#include "os/platform.h"

#include <stdint.h>
#include <stdlib.h>

enum {
    BARE_STATE = 20 << 10,
    FIRST_SLAB = 128 << 10,
    HUGE_SLAB = 2 << 20,
    MERGE_FROM = 1 << 20,
    FITS_ANY_BLOCK = SMALL_LIMIT + 1,
    WORTH_SKIPPING = 384, /* copying a shorter gap with an image is faster than leaving it out */
    WORD_BITS = 64
};

static size_t capacity(const struct slabs *slabs)
{
    size_t total = 0;
    for (size_t i = 0; i < slabs->free.slab_count; i++) {
        total += slabs->all[i].size;
    }
    return total;
}

/* Returns how much went to the runs. */
static size_t vacate(struct slabs *slabs, char *start, size_t size, size_t shortest_run)
{
    if (size == 0) {
        return 0;
    }
    UNPOISON(start, size);
    if (size < shortest_run) {
        slabs_free(slabs, start, size);
        return 0;
    }
    struct free_block *run = (struct free_block *)start;
    *run = (struct free_block){slabs->free.runs, size};
    slabs->free.runs = run;
    POISON(start, size);
    return size;
}

static struct free_block peek(struct free_block *block)
{
    UNPOISON(block, sizeof *block);
    struct free_block copy = *block;
    POISON(block, sizeof *block);
    return copy;
}

/* A block's first grain, counting through all slabs in order. */
static size_t grain_number(const struct slabs *slabs, size_t total, const void *block)
{
    for (size_t i = slabs->free.slab_count - 1;; i--) {
        size_t offset = (uintptr_t)block - (uintptr_t)slabs->all[i].base;
        total -= slabs->all[i].size;
        if (offset < slabs->all[i].size) {
            return (total + offset) / GRAIN;
        }
    }
}

static size_t next_with(const uint64_t *bits, size_t from, size_t end, bool set)
{
    while (from < end) {
        uint64_t word =
            (set ? bits[from / WORD_BITS] : ~bits[from / WORD_BITS]) >> from % WORD_BITS;
        if (word) {
            return from + (size_t)__builtin_ctzll(word);
        }
        from += WORD_BITS - from % WORD_BITS;
    }
    return end;
}

static void mark_vacant(uint64_t *vacant, size_t first, size_t grains)
{
    for (size_t grain = first; grain < first + grains; grain++) {
        vacant[grain / WORD_BITS] |= UINT64_C(1) << grain % WORD_BITS;
    }
}

/* Joins free neighbours, so that memory freed in one size can serve another. Returns the bytes
 * gained as runs. */
static size_t merge(struct slabs *slabs, size_t total, size_t shortest_run)
{
    uint64_t *vacant = calloc(total / GRAIN / WORD_BITS, sizeof *vacant);
    if (!vacant) {
        return 0;
    }
    for (size_t grains = 1; grains < SIZE_CLASSES; grains++) {
        for (struct free_block *block = slabs->free.lists[grains]; block;
             block = peek(block).next) {
            mark_vacant(vacant, grain_number(slabs, total, block), grains);
        }
        slabs->free.lists[grains] = NULL;
    }
    for (struct free_block *run = slabs->free.runs; run; run = peek(run).next) {
        mark_vacant(vacant, grain_number(slabs, total, run), peek(run).size / GRAIN);
    }
    slabs->free.runs = NULL;
    size_t gained = 0;
    const uint64_t *bits = vacant;
    for (size_t i = 0; i < slabs->free.slab_count; i++) {
        size_t end = slabs->all[i].size / GRAIN;
        for (size_t start = 0, stop = 0; (start = next_with(bits, stop, end, true)) < end;) {
            stop = next_with(bits, start, end, false);
            gained += vacate(slabs, slabs->all[i].base + start * GRAIN, (stop - start) * GRAIN,
                             shortest_run);
        }
        bits += end / WORD_BITS;
    }
    free(vacant);
    return gained;
}

/* Each slab adds half as much again: few of them, and little address space unused. */
static bool add_slab(struct slabs *slabs, size_t total)
{
    struct vacancies *free = &slabs->free;
    if (free->slab_count == slabs->mapped) {
        size_t unit = total < MERGE_FROM ? FIRST_SLAB : HUGE_SLAB;
        size_t size = (total / 2 / unit + 1) * unit;
        char *base = slabs->mapped < MAX_SLABS ? platform_map(size) : NULL;
        if (!base) {
            return false;
        }
        if (slabs->mapped == 0) {
            platform_prefault(base, BARE_STATE);
        }
        slabs->all[slabs->mapped++] = (struct slab){base, size};
    }
    const struct slab *slab = &slabs->all[free->slab_count++];
    POISON(slab->base, slab->size);
    free->next = slab->base;
    free->end = slab->base + slab->size;
    return true;
}

bool slabs_refill(struct slabs *slabs, size_t used)
{
    struct vacancies *free = &slabs->free;
    vacate(slabs, free->next, (size_t)(free->end - free->next), FITS_ANY_BLOCK);
    free->next = free->end;
    if (!free->runs) {
        size_t total = capacity(slabs);
        if (total >= MERGE_FROM && used < total / 2 && free->merged_at != free->slab_count &&
            merge(slabs, total, FITS_ANY_BLOCK) < total / 4) {
            free->merged_at = free->slab_count;
        }
        if (!free->runs) {
            return add_slab(slabs, total);
        }
    }
    struct free_block run = peek(free->runs);
    free->next = (char *)free->runs;
    free->end = free->next + run.size;
    free->runs = run.next;
    return true;
}

void slabs_tidy(struct slabs *slabs)
{
    struct vacancies *free = &slabs->free;
    vacate(slabs, free->next, (size_t)(free->end - free->next), FITS_ANY_BLOCK);
    free->next = free->end = NULL;
    if (free->slab_count > 0) {
        merge(slabs, capacity(slabs), WORTH_SKIPPING);
    }
}

/* A merge leaves the runs in the order of the slabs and of their addresses, last first. Others
 * are visited whole. */
void slabs_each_used(const struct slabs *slabs, void (*visit)(void *data, char *start, size_t size),
                     void *data)
{
    struct free_block *run = slabs->free.runs;
    for (size_t i = slabs->free.slab_count; i-- > 0;) {
        char *base = slabs->all[i].base;
        char *end = base + slabs->all[i].size;
        for (; (uintptr_t)run - (uintptr_t)base < (size_t)(end - base); run = peek(run).next) {
            char *after = (char *)run + peek(run).size;
            visit(data, after, (size_t)(end - after));
            end = (char *)(run + 1);
        }
        visit(data, base, (size_t)(end - base));
    }
}

void slabs_unmap(struct slabs *slabs, size_t count, size_t spare_bytes)
{
    while (count < slabs->mapped && slabs->all[count].size <= spare_bytes) {
        spare_bytes -= slabs->all[count++].size;
    }
    while (slabs->mapped > count) {
        const struct slab *slab = &slabs->all[--slabs->mapped];
        UNPOISON(slab->base, slab->size);
        platform_unmap(slab->base, slab->size);
    }
}

void slabs_poison(struct slabs *slabs)
{
#ifdef TIDEPOOL_ADDRESS_SANITIZER
    const struct vacancies *free = &slabs->free;
    POISON(free->next, (size_t)(free->end - free->next));
    for (struct free_block *run = free->runs; run; run = peek(run).next) {
        POISON(run, peek(run).size);
    }
    for (size_t grains = 1; grains < SIZE_CLASSES; grains++) {
        for (struct free_block *block = free->lists[grains]; block; block = peek(block).next) {
            POISON(block, grains * GRAIN);
        }
    }
#else
    (void)slabs;
#endif
}
