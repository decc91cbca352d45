/* A pool's workers, as the scheduler sees them. These need the pool's lock, unless they say not. */
#pragma once

#include "pool/task.h"

/* A wait with no deadline that has lasted LONG_WAIT, in words for the warning of a starved pool. */
struct long_wait {
    char text[512];
    bool is_for_another_pool;
};

struct worker {
    struct thread thread;
    struct task *_Atomic handed; /* put there by whoever claims it */

    /* Under the pool's lock. */
    struct list link; /* among the idle or the unstarted ones, or in no list while busy */
    int64_t idle_since;
    uint64_t submitted_when_idle;
    int abandoned;                   /* tasks on its stack whose futures have given up on it */
    const struct long_wait *blocked; /* NULL unless it is in one */

    /* Its own. */
    struct pool *pool;
    uint64_t number;
    void *local;
    size_t attempts;
};

struct workers {
    struct list idle; /* newest first, so that the surplus at the far end expires */
    size_t blocked;   /* not stuck, and long in a wait with no deadline */
    size_t returning; /* from an abandoned task, and yet to look at the queue */
    size_t leaving;   /* see attempt_leave_to_other_workers */
    size_t threads;   /* workers, also retired ones that have not ended, and the timers' */
    size_t exits_since_trim;
    size_t peak;
    bool has_warned_of_no_thread;
    uint64_t spawned, retired;
};

/* NULL if `thread` is no worker of this pool. Needs no lock. */
static inline struct worker *worker_of(const struct pool *pool, struct thread *thread)
{
    struct worker *worker = thread->is_worker ? CONTAINER_OF(thread, struct worker, thread) : NULL;
    return worker && worker->pool == pool ? worker : NULL;
}

/* Counts a worker at once, so that the cap holds. NULL when out of memory. */
struct worker *workers_reserve(struct pool *pool);

/* Starts its thread. Needs no lock. */
bool worker_start(struct worker *worker);

/* Undoes a reservation, and returns the task that was handed to it, if any. */
struct task *workers_withdraw(struct worker *worker);

/* Taking the worker off the list is the claim: no other task can count on it, nor can it retire. */
struct worker *workers_claim_idle(struct pool *pool);

void workers_add_idle(struct worker *worker, int64_t now);
void workers_retire(struct worker *worker); /* an idle one, or a busy one that is between tasks */
void workers_wake_idle(struct pool *pool);
void workers_set_blocked(struct worker *worker, const struct long_wait *blocked);

/* A worker is stuck while it has an abandoned task on its stack. */
void workers_add_abandoned(struct worker *worker);
void workers_remove_abandoned(struct worker *worker);

/* worker_thread.c */
void *worker_main(void *argument);
