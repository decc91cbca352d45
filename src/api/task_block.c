#include "api/task_block.h"

#include "base/platform.h"

#include <stdlib.h>

enum { PER_BLOCK = 32 };

struct task_block {
    atomic_size_t outstanding; /* places not yet given back, untaken ones too */
    char apart[CACHE_LINE - sizeof(size_t)];
    char places[];
};

static void give_back(struct task_block *block, size_t count)
{
    if (atomic_fetch_sub_explicit(&block->outstanding, count, memory_order_acq_rel) == count) {
        free(block);
    }
}

void *task_blocks_take(struct task_blocks *blocks, size_t size, struct task_block **owner)
{
    void *place = NULL;
    lock_acquire(&blocks->lock);
    if (!blocks->current &&
        (blocks->current = malloc(sizeof(struct task_block) + PER_BLOCK * size))) {
        atomic_init(&blocks->current->outstanding, PER_BLOCK);
        blocks->taken = 0;
    }
    *owner = blocks->current;
    if (*owner) {
        place = (*owner)->places + size * blocks->taken++;
        blocks->current = blocks->taken < PER_BLOCK ? *owner : NULL;
    }
    lock_release(&blocks->lock);
    return place;
}

void task_block_give_back(struct task_block *block)
{
    give_back(block, 1);
}

void task_blocks_close(struct task_blocks *blocks)
{
    if (blocks->current) {
        give_back(blocks->current, PER_BLOCK - blocks->taken);
    }
}
