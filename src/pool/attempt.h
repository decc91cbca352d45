/* One run of a task. It lies on the stack of the thread that runs it. */
#pragma once

#include "pool/task.h"

struct attempt {
    struct stop_token stop;
    struct task *task;
    enum outcome outcome;
    int64_t waited, began, ended;
    struct open_event *traced; /* the observer's */
    bool lacks_worker;         /* see attempt_leave_to_other_workers */

    /* Written by the runner, and read by the timers. */
    _Atomic int64_t clock_started; /* FOREVER while a task with a timeout is being prepared */
    atomic_bool returned;

    /* Under the pool's lock. */
    struct timer timer; /* its timeout, and then its grace */
    int64_t grace_left;
    int64_t processor_time; /* of the runner at the last look, or 0 */
};

/* The innermost on this thread, or NULL. */
static inline struct attempt *current_attempt(void)
{
    struct stop_token *stop = stop_current();
    return stop ? CONTAINER_OF(stop, struct attempt, stop) : NULL;
}

static inline struct task *current_task(void)
{
    const struct attempt *attempt = current_attempt();
    return attempt ? attempt->task : NULL;
}

/* For a kind that `runs_lua`: the timeout counts from now. */
static inline void attempt_start_clock(void)
{
    struct attempt *attempt = current_attempt();
    if (atomic_load_explicit(&attempt->clock_started, memory_order_relaxed) == FOREVER) {
        atomic_store(&attempt->clock_started, clock_now());
    }
}

/* For a task that could not begin, since its worker cannot get what it needs. If this gives true,
 * the pool has other workers: the task goes back to the queue, whatever its outcome, and this
 * worker retires. */
bool attempt_leave_to_other_workers(void);

/* Runs a task that has a pool and a plan, but that no scheduler knows: the real one is in another
 * process. Storing its `stop`, and calling stop_deliver, stops it. Its subtasks are let go. */
enum outcome attempt_run_unscheduled(struct task *task, void **local, bool *had_subtasks);

/* snapshot.c. Calls `visit` under the pool's lock. False if the task is not running. */
bool task_visit_attempt(struct task *task, void (*visit)(struct attempt *attempt, void *data),
                        void *data);
void attempt_signal(const struct attempt *attempt); /* for such a visit */

/* The rest is for src/pool. */

/* Without the lock. `task` and `began` are filled in. */
void attempt_run(struct attempt *attempt, void **local);

/* With the lock, which these two let go meanwhile if they must. */
void attempt_conclude(struct attempt *attempt);
void attempt_run_here(struct task *task); /* the task is in no list */
