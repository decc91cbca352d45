/* The reference build: every task gets a plain lua_newstate and a full lua_close, on malloc. It
 * shows what the image must be indistinguishable from, and lets sanitizers see every block. */
#include "state/arena.h"

#include <stdint.h>
#include <stdlib.h>

struct arena {
    struct meter meter;
};

const bool arena_frees_in_bulk = false;

struct arena *arena_create(void)
{
    struct arena *arena = malloc(sizeof *arena);
    if (arena) {
        arena->meter = (struct meter){.threshold = SIZE_MAX, .ceiling = SIZE_MAX};
    }
    return arena;
}

void arena_destroy(struct arena *arena)
{
    free(arena);
}

struct meter *arena_meter(struct arena *arena)
{
    return &arena->meter;
}

void *arena_allocate(void *opaque, void *block, size_t old_size, size_t new_size)
{
    struct meter *meter = arena_meter(opaque);
    void *moved = NULL;
    old_size = block ? old_size : 0;
    if (new_size == 0) {
        free(block);
    } else if (!meter_permits(meter, old_size, new_size) || !(moved = realloc(block, new_size))) {
        return NULL;
    }
    meter->used += new_size - old_size;
    return moved;
}

struct arena_image *arena_save(struct arena *arena, size_t *size)
{
    (void)arena;
    *size = 0;
    return NULL;
}

void arena_forget(struct arena *arena, struct arena_image *image)
{
    (void)arena;
    (void)image;
}

void arena_reset(struct arena *arena)
{
    (void)arena;
}

void arena_restore(struct arena *arena, struct arena_image *image)
{
    (void)image;
    (void)arena;
}

bool arena_owns(const struct arena *arena, const void *address)
{
    (void)arena;
    (void)address;
    return false;
}

void arena_trim(struct arena *arena)
{
    (void)arena;
}
