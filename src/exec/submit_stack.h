/* A way into the queue without the lock, open only while the decision is foregone.
 *
 * When every worker is busy, the pool is at its cap and the queue has no limit, a task that needs
 * no timer and has no priority can only be queued. Such tasks are pushed on a lock-free stack,
 * which counts as the queue's tail. Whoever locks the pool closes it and absorbs them first, so no
 * decision or snapshot can tell the difference. The exception is a worker that goes straight on to
 * its next task, which changes none of the conditions. */
#pragma once

#include "exec/task.h"

/* Without the lock. False if it is closed. */
bool submit_stack_push(struct pool *pool, struct task *task);

/* With the lock. The first moves its tasks to the queue; it must be open. */
void submit_stack_absorb(struct pool *pool, bool then_close);
void submit_stack_reopen(struct pool *pool);

/* What a closed stack points to. */
extern struct list submit_stack_closed;
