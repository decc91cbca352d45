/* A pool's timers, under its lock. Their thread lives only while a place is reserved. */
#pragma once

#include "os/heap.h"
#include "os/thread.h"

/* What a pool answers to a submit. */
enum admission {
    ADMITTED,
    REFUSED_SHUT_DOWN,
    REFUSED_FULL,
    REFUSED_NO_THREAD,
    REFUSED_NO_MEMORY,
    REFUSED_INHERITED,
    ADMISSION_STOPPED,  /* as WAIT_STOPPED */
    ADMISSION_SIGNALLED /* as WAIT_SIGNALLED */
};

const char *admission_reason(enum admission admission);

struct pool;

/* Embedded in what it is for. Zeroed, it is not set. */
struct timer {
    struct heap_node node;
    void (*fire)(struct timer *timer, int64_t now); /* under the lock; it is no longer set */
};

struct timers {
    struct heap heap;
    size_t reserved;
    bool running;
    struct thread thread;
    int64_t wakes_at;
    int64_t needed_at;  /* when `reserved` last fell to 0 */
    int64_t starves_at; /* when to warn of a starved pool, or FOREVER */
    bool warned_of_starving;
};

/* Takes a place for one timer, so that setting it later cannot fail. */
enum admission timers_reserve(struct pool *pool);
void timers_unreserve(struct pool *pool);

void timer_set(struct pool *pool, struct timer *timer, int64_t due,
               void (*fire)(struct timer *, int64_t));
void timer_clear(struct pool *pool, struct timer *timer);

static inline int64_t timers_next_due(const struct timers *timers)
{
    return timers->heap.count > 0 ? timers->heap.entries[0].key : FOREVER;
}

/* When the thread may leave. */
int64_t timers_leaving_time(const struct pool *pool);

/* Starts or stops the count towards the warning. */
void timers_watch_starvation(struct pool *pool);

/* timer_thread.c */
void *timer_main(void *argument);
