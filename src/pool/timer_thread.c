/* The thread that fires a pool's timers. */
#include "pool/locking.h"

#include <stdio.h>

enum { FIRINGS_PER_LOCK = 32, NAMED_WAITS = 3 };

static void warn_of_starving(struct pool *pool)
{
    char storage[1024];
    struct buffer text = BUFFER_OVER(storage);
    buffer_format(
        &text,
        "pool '%s' is starved: every worker is stuck or waits without a timeout, with %zu "
        "task(s) queued",
        pool_label(pool), pool->counts.queued);
    int named = 0;
    bool waits_for_another_pool = false;
    LIST_EACH(link, &pool->tasks.running) {
        struct task *task = CONTAINER_OF(link, struct task, link);
        const struct worker *worker = worker_of(pool, task->runner);
        const struct attempt *attempt = task->attempt;
        if (worker && worker->blocked && attempt && &attempt->stop == worker->thread.stop) {
            waits_for_another_pool |= worker->blocked->is_for_another_pool;
            if (named++ < NAMED_WAITS) {
                buffer_format(&text, "; %s", worker->blocked->text);
            }
        }
    }
    buffer_format(&text,
                  pool->counts.stuck > 0 ? ". A task in C code cannot be stopped on a thread: give "
                                           "its socket a timeout, or use isolation = \"process\""
                  : waits_for_another_pool
                      ? ". A waiting task keeps its worker: let `when` do the waiting"
                      : ". A waiting task keeps its worker: raise max_workers (now %zu)",
                  pool->counts.workers);
    pool->timers.warned_of_starving = true;
    pool->timers.starves_at = FOREVER;
    pool_unlock(pool);
    pool_warn(pool, buffer_text(&text));
    buffer_free(&text);
    pool_lock(pool);
}

void *timer_main(void *argument)
{
    struct pool *pool = argument;
    struct timers *timers = &pool->timers;
    platform_name_thread("tidepool-timer");
    pool_lock(pool);
    for (int64_t now; !pool_is_spent(pool) && (now = clock_now()) < timers_leaving_time(pool);) {
        if (timers->starves_at <= now) {
            warn_of_starving(pool);
            continue;
        }
        for (int i = 0; i < FIRINGS_PER_LOCK && timers_next_due(timers) <= now; i++) {
            struct timer *timer = CONTAINER_OF(timers->heap.entries[0].node, struct timer, node);
            timer_clear(pool, timer);
            timer->fire(timer, now);
        }
        int64_t wakes_at = timers->wakes_at = time_min(
            time_min(timers_next_due(timers), timers->starves_at), timers_leaving_time(pool));
        pool_unlock(pool);
        thread_park(&timers->thread, wakes_at);
        pool_lock(pool);
    }
    timers->running = false;
    pool_unlock_and_exit(pool);
    return NULL;
}
