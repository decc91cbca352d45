/* What the tests of the public interface share. */
#pragma once

#include "c/check.h"
#include "tidepool.h"

#include <poll.h>
#include <semaphore.h>

#define OK(call) CHECK((call) == TIDEPOOL_OK)
#define INVALID(call) CHECK((call) == TIDEPOOL_INVALID)

static inline tidepool_options defaults(void)
{
    tidepool_options options;
    OK(tidepool_options_init(&options, sizeof options));
    return options;
}

static inline tidepool_pool *create(tidepool_options options)
{
    tidepool_pool *pool = NULL;
    OK(tidepool_create(&pool, &options));
    return pool;
}

static inline tidepool_pool *create_single(void)
{
    tidepool_options options = defaults();
    options.max_workers = 1;
    return create(options);
}

static inline tidepool_task_options task_defaults(tidepool_pool *pool)
{
    tidepool_task_options options;
    OK(tidepool_task_options_init(pool, &options, sizeof options));
    return options;
}

static inline tidepool_stats stats_of(tidepool_pool *pool)
{
    tidepool_stats stats;
    OK(tidepool_get_stats(pool, &stats, sizeof stats));
    return stats;
}

/* Waits for a task, lets go of it, and returns its outcome. */
static inline tidepool_status finish(tidepool_task *task)
{
    tidepool_status outcome = tidepool_wait(task, PATIENCE);
    tidepool_release(task);
    return outcome;
}

static inline void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0) {
    }
}

struct gate {
    sem_t arrived, opened;
};

static inline void gate_init(struct gate *gate)
{
    sem_init(&gate->arrived, 0, 0);
    sem_init(&gate->opened, 0, 0);
}

static inline int gate_pass(void *gate)
{
    sem_post(&((struct gate *)gate)->arrived);
    await(&((struct gate *)gate)->opened);
    return 0;
}

static inline bool is_readable(int descriptor, double seconds)
{
    return poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, (int)(seconds * 1000)) == 1;
}

static inline void ignore(void *unused, const char *message)
{
    (void)unused;
    (void)message;
}

static inline int nothing(void *unused)
{
    (void)unused;
    return 0;
}
