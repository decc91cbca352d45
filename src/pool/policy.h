/* Where a task goes and when a worker leaves, as pure functions of the pool's counts. */
#pragma once

#include "pool/options.h"

#include <stdbool.h>

struct pool_counts {
    size_t workers; /* starting, idle, busy and stuck ones */
    size_t idle;
    size_t stuck;
    size_t queued;
    size_t held; /* they take room in the queue, but no worker can have them yet */
};

enum placement { PLACE_ON_IDLE, PLACE_ON_NEW, PLACE_IN_QUEUE, PLACE_NOWHERE };

/* After the cap is lowered, there may be idle workers that must not be used. */
static inline bool policy_may_use_idle(const struct pool_counts *now, const struct limits *limits)
{
    return now->idle > 0 && now->workers - now->idle < limits->max_workers;
}

static inline bool policy_grows_before_reuse(const struct pool_counts *now,
                                             const struct limits *limits)
{
    if (limits->growth == GROWTH_QUEUE_FIRST) {
        return now->workers < limits->min_workers || now->workers == now->stuck;
    }
    return limits->growth == GROWTH_SPAWN_FIRST;
}

static inline enum placement policy_place(const struct pool_counts *now,
                                          const struct limits *limits)
{
    bool may_grow = now->workers < limits->max_workers;
    bool may_queue = now->queued + now->held < limits->queue_limit;
    if (may_grow && policy_grows_before_reuse(now, limits)) {
        return PLACE_ON_NEW;
    }
    if (policy_may_use_idle(now, limits)) {
        return PLACE_ON_IDLE;
    }
    if (may_grow && (limits->growth != GROWTH_QUEUE_FIRST || !may_queue)) {
        return PLACE_ON_NEW;
    }
    return may_queue ? PLACE_IN_QUEUE : PLACE_NOWHERE;
}

/* For a task that must wait for its key or the rate, however many workers are free. A limit of 0
 * only says that no task waits for a worker. */
static inline bool policy_may_hold(const struct pool_counts *now, const struct limits *limits)
{
    return limits->queue_limit == 0 || now->queued + now->held < limits->queue_limit;
}

/* Asked by a worker that has finished a task, and still counts as busy. */
static inline bool policy_may_go_on(const struct pool_counts *now, const struct limits *limits)
{
    return now->workers - now->idle <= limits->max_workers;
}

/* Asked by an idle worker. No task waits for it: one that could start would have claimed it. */
static inline bool policy_may_retire(const struct pool_counts *now, const struct limits *limits,
                                     int64_t idle_time)
{
    return now->workers > limits->max_workers ||
           (now->workers > limits->min_workers && idle_time >= limits->keep_alive);
}
