#include "os/thread_start.h"
#include "pool/pool_state.h"

#define LINGER SECOND              /* spares a run of timed tasks a thread each */
#define STARVED_AFTER (2 * SECOND) /* once every worker is stuck or in a long wait */

/* Under the lock, unlike most workers: a task is accepted only if its timer is sure to run. */
static bool ensure_thread(struct pool *pool)
{
    const struct pool_environment *environment = &pool->config.environment;
    if (!pool->timers.running &&
        thread_start(timer_main, pool, environment->stack_size, environment->interrupt_signal)) {
        pool->timers.running = true;
        pool->timers.wakes_at = 0;
        pool->workers.threads++;
    }
    return pool->timers.running;
}

static void wake_by(struct timers *timers, int64_t time)
{
    if (time < timers->wakes_at) {
        timers->wakes_at = time;
        thread_wake(&timers->thread);
    }
}

int64_t timers_leaving_time(const struct pool *pool)
{
    if (pool->timers.reserved > 0 || pool->timers.starves_at != FOREVER) {
        return FOREVER;
    }
    return pool->timers.needed_at + time_min(LINGER, pool->settings.limits.keep_alive);
}

enum admission timers_reserve(struct pool *pool)
{
    if (!heap_reserve(&pool->timers.heap, pool->timers.reserved + 1)) {
        return REFUSED_NO_MEMORY;
    }
    if (!ensure_thread(pool)) {
        return REFUSED_NO_THREAD;
    }
    pool->timers.reserved++;
    return ADMITTED;
}

void timers_unreserve(struct pool *pool)
{
    if (--pool->timers.reserved == 0) {
        heap_shrink(&pool->timers.heap);
        pool->timers.needed_at = clock_now();
        wake_by(&pool->timers, timers_leaving_time(pool));
    }
}

void timer_set(struct pool *pool, struct timer *timer, int64_t due,
               void (*fire)(struct timer *, int64_t))
{
    timer_clear(pool, timer);
    timer->fire = fire;
    heap_push(&pool->timers.heap, &timer->node, due);
    wake_by(&pool->timers, due);
}

void timer_clear(struct pool *pool, struct timer *timer)
{
    heap_remove(&pool->timers.heap, &timer->node);
}

void timers_watch_starvation(struct pool *pool)
{
    struct timers *timers = &pool->timers;
    const struct pool_counts *now = &pool->counts;
    if (timers->warned_of_starving || now->queued == 0 || pool->rate.is_throttled ||
        pool->workers.blocked + now->stuck < now->workers) {
        timers->starves_at = FOREVER;
    } else if (timers->starves_at == FOREVER && ensure_thread(pool)) {
        timers->starves_at = deadline_after(STARVED_AFTER);
        wake_by(timers, timers->starves_at);
    }
}
