/* Memory for tasks that nobody keeps a handle to, many to one allocation. One thread makes such
 * tasks and another frees them, which has them queue for malloc's lock more than for the pool's.
 * They end roughly in order, so a block does not outlive most of its tasks by long. */
#pragma once

#include "sync/lock.h"

#include <stddef.h>

struct task_block;

/* Zeroed, it is ready. Any thread may take from it, always the same size. */
struct task_blocks {
    struct lock lock;
    struct task_block *current;
    size_t taken;
};

/* NULL when out of memory. Sets `owner`, which is to be given to task_block_give_back. */
void *task_blocks_take(struct task_blocks *blocks, size_t size, struct task_block **owner);
void task_block_give_back(struct task_block *block);
void task_blocks_close(struct task_blocks *blocks);
