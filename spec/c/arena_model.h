/* Drives an arena by a string of bytes, beside a model that keeps a list of blocks, each filled
 * with one value. Overlap or a wrong restore shows as a wrong fill. */
#pragma once

#include "c/check.h"
#include "state/arena.h"

enum { MODEL_SLOTS = 256, MODEL_FLOOD = 1500, MODEL_IMAGES = 3 };

struct model_block {
    unsigned char *bytes;
    size_t size;
    unsigned char fill;
};

struct model {
    struct model_block blocks[MODEL_SLOTS];
};

static inline void model_verify(const struct model_block *block, size_t size)
{
    /* Compared with itself, one byte on, a block is equal only if all its bytes are. */
    CHECK(size == 0 || block->bytes);
    CHECK(size == 0 ||
          (*block->bytes == block->fill && !memcmp(block->bytes, block->bytes + 1, size - 1)));
}

static inline void model_resize(struct arena *arena, struct model_block *block, size_t size)
{
    block->bytes = arena_allocate(arena, block->bytes, block->size, size);
    CHECK((block->bytes != NULL) == (size > 0) &&
          (uintptr_t)block->bytes % _Alignof(max_align_t) == 0);
    model_verify(block, size < block->size ? size : block->size);
    block->size = size;
    block->fill = (unsigned char)(block->fill * 5 + size);
    if (size > 0) {
        memset(block->bytes, block->fill, size);
    }
}

static inline void model_verify_all(struct arena *arena, const struct model *model)
{
    size_t used = 0;
    for (size_t slot = 0; slot < MODEL_SLOTS; slot++) {
        model_verify(&model->blocks[slot], model->blocks[slot].size);
        used += model->blocks[slot].size;
    }
    CHECK(arena_meter(arena)->used == used);
}

/* Enough of one size to need more slabs, and later a merge. */
static inline void model_flood(struct arena *arena, size_t size)
{
    static struct model_block flood[MODEL_FLOOD];
    for (size_t i = 0; i < MODEL_FLOOD; i++) {
        flood[i].fill = (unsigned char)i;
        model_resize(arena, &flood[i], size);
    }
    for (size_t i = 0; i < MODEL_FLOOD; i++) {
        model_verify(&flood[i], size);
        model_resize(arena, &flood[i], 0);
    }
}

static inline void model_run(const uint8_t *steps, size_t count)
{
    static struct model now;
    static struct model models[MODEL_IMAGES];
    struct arena_image *images[MODEL_IMAGES] = {0};
    struct arena *arena = arena_create();
    now = (struct model){0};
    for (size_t i = 0; i + 3 <= count; i += 3) {
        size_t action = steps[i];
        size_t amount = steps[i + 2];
        size_t which = amount % MODEL_IMAGES;
        if (action < 244) {
            size_t scale = action < 60 ? 0 : action < 200 ? 5 : action < 242 ? 40 : 12000;
            model_resize(arena, &now.blocks[steps[i + 1]], amount * scale);
        } else if (action < 248) {
            model_flood(arena, amount * 4 + 1);
        } else if (action < 251 && arena_frees_in_bulk) {
            struct arena_image *saved = arena_save(arena, &(size_t){SIZE_MAX});
            CHECK(saved);
            if (images[which]) {
                arena_forget(arena, images[which]);
            }
            images[which] = saved;
            models[which] = now;
        } else if (action < 254 && images[which]) {
            arena_reset(arena);
            arena_trim(arena);
            arena_restore(arena, images[which]);
            now = models[which];
        }
        if (action >= 244) {
            model_verify_all(arena, &now);
        }
    }
    for (size_t slot = 0; slot < MODEL_SLOTS; slot++) {
        model_verify(&now.blocks[slot], now.blocks[slot].size);
        model_resize(arena, &now.blocks[slot], 0);
    }
    arena_destroy(arena);
}
