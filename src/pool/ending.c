/* Shutting a pool down, and waiting for it to go quiet. */
#include "pool/internal.h"

void pool_cancel_repeating(struct pool *pool)
{
    for (struct list *link; (link = list_pop(&pool->repeating));) {
        task_stop(CONTAINER_OF(link, struct plan, repeating)->task, OUTCOME_CANCELLED);
    }
}

/* Returns how many of them had never run. */
size_t pool_cancel_waiting(struct pool *pool)
{
    size_t never_started = 0;
    struct task *task;
    while ((task = queue_next(&pool->queue)) || (task = first_task(&pool->scheduled))) {
        never_started += !task->runner;
        task_stop(task, OUTCOME_CANCELLED);
    }
    return never_started;
}

void pool_cancel_running(struct pool *pool)
{
    LIST_EACH(link, &pool->running) {
        task_stop(CONTAINER_OF(link, struct task, link), OUTCOME_CANCELLED);
    }
}

static void advance(struct pool *pool, enum phase phase)
{
    if (pool->phase < phase) {
        pool->phase = phase;
    }
}

void pool_shutdown(struct pool *pool)
{
    pool_lock(pool);
    advance(pool, POOL_DRAINING);
    pool_cancel_repeating(pool);
    pool_unlock(pool);
}

size_t pool_shutdown_now(struct pool *pool)
{
    pool_lock(pool);
    advance(pool, POOL_ABORTING);
    size_t never_started = pool_cancel_waiting(pool);
    pool_cancel_running(pool);
    pool_unlock(pool);
    return never_started;
}

static enum wait_result wait_for(struct pool *pool, bool (*satisfied)(const struct pool *),
                                 int64_t deadline)
{
    if (pool_inherited(pool)) {
        return WAIT_INHERITED;
    }
    enum wait_result result = WAIT_DONE;
    pool_lock(pool);
    while (!satisfied(pool) && result == WAIT_DONE) {
        result = pool_observe(pool, &pool->observers, satisfied, deadline);
    }
    if (result == WAIT_TIMED_OUT && satisfied(pool)) {
        result = WAIT_DONE;
    }
    pool_unlock(pool);
    return result;
}

static bool is_idle(const struct pool *pool)
{
    return pool->unfinished == pool->scheduled_count;
}

static bool is_finished(const struct pool *pool)
{
    return pool->unfinished == 0;
}

static bool has_ended(const struct pool *pool)
{
    return pool->phase == POOL_ENDED;
}

static bool has_only_stuck_threads(const struct pool *pool)
{
    return pool_is_spent(pool) && pool->threads == pool->census.stuck && pool->calling_back == 0;
}

static enum wait_result reap_if_done(enum wait_result result)
{
    if (result == WAIT_DONE) {
        thread_reap();
    }
    return result;
}

enum wait_result pool_wait_idle(struct pool *pool, int64_t deadline)
{
    return wait_for(pool, is_idle, deadline);
}

enum wait_result pool_wait_finished(struct pool *pool, int64_t deadline)
{
    return wait_for(pool, is_finished, deadline);
}

enum wait_result pool_join(struct pool *pool, int64_t deadline)
{
    return reap_if_done(wait_for(pool, has_ended, deadline));
}

enum wait_result pool_wait_closed(struct pool *pool, int64_t deadline)
{
    return reap_if_done(wait_for(pool, has_only_stuck_threads, deadline));
}
