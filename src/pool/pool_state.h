/* The inside of a pool, for the files of src/pool alone. Each calls only those before it:
 *
 *     pool, task, subtasks, keys, timers, rate, workers, submit_stack    the parts
 *     scheduler, stopping, reruns                  every change of a task's status
 *     locking                                      the lock, and what follows its release
 *     attempt, help, future, submit, worker_thread, timer_thread    those who lock and call them
 *     snapshot, lifecycle
 *
 * The one circle is that starting a thread names its main function, which is of a later file.
 *
 * Lock order: a group, then a pool, then an inbox, then a global lock. A channel's lock is taken
 * with no other. Two pools are never locked together. */
#pragma once

#include "os/lock.h"
#include "pool/help.h"
#include "pool/pool.h"
#include "pool/rate.h"
#include "pool/scheduler.h"
#include "pool/workers.h"

/* One way only. A spent pool has no task and can get none, so its threads leave. */
enum phase { POOL_OPEN, POOL_DRAINING, POOL_ABORTING, POOL_SPENT, POOL_ENDED };

struct counters {
    uint64_t submitted, completed, failed, cancelled, rejected, cut_short;
    double wait_sum, run_sum; /* here, on a cache line that every task writes anyway */
    struct histogram waits, runs;
};

static inline void counters_add_attempt(struct counters *counters, int64_t wait, int64_t run)
{
    histogram_add(&counters->waits, wait);
    histogram_add(&counters->runs, run);
    counters->wait_sum += (double)time_max(wait, 0);
    counters->run_sum += (double)run;
}

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): cache lines are kept apart
struct pool {
    /* Fixed at creation. */
    struct pool_config config;
    uint64_t number;
    unsigned generation;
    atomic_bool has_defaults; /* tells a submitter, before it locks, that a plan is needed */
    struct label label;

    _Alignas(CACHE_LINE) atomic_uint references;
    atomic_uint owners;
    atomic_size_t in_transit; /* scheduled tasks that an effect is about to move on */

    _Alignas(CACHE_LINE) struct list *_Atomic submit_stack; /* the newest task on it */

    _Alignas(CACHE_LINE) struct lock lock; /* guards the rest */
    bool submit_stack_is_open;
    struct pool_counts counts;
    struct effects effects;
    struct tasks tasks;

    _Alignas(CACHE_LINE) struct pool_settings settings;
    struct rare_effects rare;
    enum phase phase;
    bool refuses_outsiders, has_warned_of_own_key;
    struct list waiters;    /* for something to be true of the pool */
    struct list submitters; /* for room, in turn */
    struct list helpers;    /* tasks that wait for others, which they could not yet run */
    struct rate rate;
    struct workers workers;
    struct timers timers;
    unsigned observed_epoch;
    struct pool_counts observed;

    _Alignas(CACHE_LINE) struct counters counters;
};

static inline bool pool_is_spent(const struct pool *pool)
{
    return pool->phase != POOL_OPEN && pool->tasks.unfinished == 0;
}

static inline bool task_calls_on_error(const struct task *task)
{
    return task->pool->config.on_error && !task->is_warm_up &&
           !(task->plan && task->plan->request.skips_on_error);
}

static inline void pool_wake_helpers(struct pool *pool)
{
    LIST_EACH(link, &pool->helpers) {
        thread_wake(CONTAINER_OF(link, struct helper, link)->thread);
    }
}

static inline bool pool_is_observed(const struct pool *pool)
{
    return atomic_load_explicit(pool->config.observer->epoch, memory_order_relaxed) & 1;
}
