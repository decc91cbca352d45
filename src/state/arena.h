/* The memory of one lua_State, of which copies can be saved and put back at the same addresses.
 * arena.c is the real one; arena_reference.c is malloc, and saves nothing. One thread uses it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Counts what Lua holds, and enforces a limit. */
struct meter {
    size_t used;
    size_t threshold; /* above it, `on_pressure` is called */
    size_t ceiling;   /* above it, allocation fails */
    void (*on_pressure)(void);
};

/* False if the change from `old_size` to `new_size` is refused. */
static inline bool meter_permits(const struct meter *meter, size_t old_size, size_t new_size)
{
    size_t used = meter->used - old_size + new_size;
    if (__builtin_expect(used <= meter->threshold || new_size <= old_size, 1)) {
        return true;
    }
    meter->on_pressure();
    return used <= meter->ceiling;
}

struct arena;

/* NULL when out of memory. It starts with no limit. */
struct arena *arena_create(void);
void arena_destroy(struct arena *arena);
struct meter *arena_meter(struct arena *arena);

/* A lua_Alloc, whose first argument is the arena. */
void *arena_allocate(void *opaque, void *block, size_t old_size, size_t new_size);

/* Whether the address is in one of its blocks. Slow. */
bool arena_owns(const struct arena *arena, const void *address);

/* Whether arena_reset frees everything, so that lua_close need not. */
extern const bool arena_frees_in_bulk;

struct arena_image;

/* Saves the present contents, and sets `size` to the memory that this keeps. NULL if it cannot, or
 * if that would be more than `size`. */
struct arena_image *arena_save(struct arena *arena, size_t *size);

void arena_forget(struct arena *arena, struct arena_image *image);

/* Drops all that is in no image. The contents are invalid until arena_restore, or, without any
 * image, until the next state is built. */
void arena_reset(struct arena *arena);

/* After arena_reset, arena_save or another restore, with nothing allocated since. */
void arena_restore(struct arena *arena, struct arena_image *image);

/* Gives back what arena_reset kept for the next task. */
void arena_trim(struct arena *arena);
