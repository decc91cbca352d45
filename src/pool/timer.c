/* A pool's one timer: delays, periods, retries, timeouts and the grace after a stop. Its thread
 * lives only while some task may need it. What a due timer means follows from the task's status. */
#include "pool/internal.h"

#include <stdio.h>

#define LINGER SECOND /* spares a run of timed tasks a thread each */
enum { FIRINGS_PER_LOCK = 32 };

static void fire(struct task *task, int64_t now)
{
    timer_clear(task);
    if (task_status(task) == TASK_SCHEDULED) {
        task_detach(task);
        dispatch_task(task, now);
        if (task_status(task) == TASK_QUEUED) {
            task_notify(task);
        }
    } else if (task_stop_reason(task) == OUTCOME_OK) {
        task_stop(task, OUTCOME_TIMEOUT);
    } else {
        task_abandon(task);
    }
}

static int64_t next_due(const struct timer *timer)
{
    return timer->tasks.count > 0 ? timer->tasks.entries[0].key : FOREVER;
}

static void warn_of_starving(struct pool *pool)
{
    char message[512];
    snprintf(message, sizeof message,
             "pool '%.200s' is starved: every worker is stuck or waits without a timeout, with %zu "
             "task(s) queued. A waiting task keeps its worker: raise max_workers (now %zu)",
             pool->name, pool->census.queued, pool->census.workers);
    pool->warned_of_starving = true;
    pool->starves_at = FOREVER;
    pool_unlock(pool);
    pool_warn(pool, message);
    pool_lock(pool);
}

static int64_t leaving_time(const struct pool *pool)
{
    if (pool->timer.reserved > 0 || pool->starves_at != FOREVER) {
        return FOREVER;
    }
    return pool->timer.needed_at + time_min(LINGER, pool->settings.limits.keep_alive);
}

static void *timer_main(void *argument)
{
    struct pool *pool = argument;
    struct timer *timer = &pool->timer;
    platform_name_thread("tidepool-timer");
    pool_lock(pool);
    for (int64_t now; !pool_is_spent(pool) && (now = clock_now()) < leaving_time(pool);) {
        if (pool->starves_at <= now) {
            warn_of_starving(pool);
            continue;
        }
        for (int i = 0; i < FIRINGS_PER_LOCK && next_due(timer) <= now; i++) {
            fire(timer->tasks.entries[0].task, now);
        }
        int64_t wakes_at =
            time_min(time_min(next_due(timer), pool->starves_at), leaving_time(pool));
        timer->wakes_at = wakes_at;
        pool_unlock(pool);
        thread_park(&timer->thread, wakes_at);
        pool_lock(pool);
    }
    timer->running = false;
    pool_thread_exit(pool);
    return NULL;
}

/* Under the lock, unlike most workers: a task is accepted only if its timer is sure to run. */
static bool ensure_thread(struct pool *pool)
{
    if (!pool->timer.running && thread_start(timer_main, pool, pool->environment.stack_size,
                                             pool->environment.interrupt_signal)) {
        pool->timer.running = true;
        pool->timer.wakes_at = 0;
        pool->threads++;
    }
    return pool->timer.running;
}

static void wake_by(struct timer *timer, int64_t time)
{
    if (time < timer->wakes_at) {
        timer->wakes_at = time;
        thread_wake(&timer->thread);
    }
}

enum admission timer_reserve(struct pool *pool, struct task *task)
{
    if (task->timed) {
        return ADMITTED;
    }
    if (!heap_reserve(&pool->timer.tasks, pool->timer.reserved + 1)) {
        return REFUSED_NO_MEMORY;
    }
    if (!ensure_thread(pool)) {
        return REFUSED_NO_THREAD;
    }
    task->timed = true;
    pool->timer.reserved++;
    return ADMITTED;
}

void timer_unreserve(struct pool *pool, struct task *task)
{
    if (!task->timed) {
        return;
    }
    task->timed = false;
    if (--pool->timer.reserved == 0) {
        heap_shrink(&pool->timer.tasks);
        pool->timer.needed_at = clock_now();
        wake_by(&pool->timer, leaving_time(pool));
    }
}

void timer_set(struct task *task, int64_t due)
{
    timer_clear(task);
    heap_push(&task->pool->timer.tasks, task, due);
    wake_by(&task->pool->timer, due);
}

void timer_clear(struct task *task)
{
    if (task->heap_index != NOT_IN_HEAP) {
        heap_remove(&task->pool->timer.tasks, task);
    }
}

void timer_watch_starvation(struct pool *pool)
{
    const struct census *now = &pool->census;
    if (pool->warned_of_starving || now->queued == 0 || pool->blocked + now->stuck < now->workers) {
        pool->starves_at = FOREVER;
    } else if (pool->starves_at == FOREVER && ensure_thread(pool)) {
        pool->starves_at = deadline_after(STARVED_AFTER);
        wake_by(&pool->timer, pool->starves_at);
    }
}
