/* A pool's lock. Releasing it carries out the effects that the scheduler noted. */
#pragma once

#include "pool/pool_state.h"

static inline void pool_lock(struct pool *pool)
{
    ASSERT(locks_held <= 1); /* at most a group's */
    lock_acquire(&pool->lock);
    if (pool->submit_stack_is_open) {
        submit_stack_absorb(pool, true);
    }
}

void pool_unlock(struct pool *pool);

/* The last thing that a thread of the pool does. */
void pool_unlock_and_exit(struct pool *pool);

/* With the lock: waits once in `line`, to be woken when `satisfied` holds. `task`, which may be
 * NULL, is the one that the caller wants to submit. */
typedef bool pool_condition(struct pool *pool, const struct task *task);
enum wait_result pool_wait_once(struct pool *pool, struct list *line, pool_condition *satisfied,
                                const struct task *task, int64_t deadline);
void pool_wake_line(struct list *line);

/* Without the lock. */
bool pool_stop_task(struct task *task, enum outcome outcome);
void pool_cancel_pending_subtasks(void);
