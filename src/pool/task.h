/* A unit of work and its future. What it runs is up to its kind, which embeds this struct.
 *
 *     scheduled -> held -> queued -> running -> done, failed or cancelled
 *         ^----------------------------'  (a retry, or the next run of a repeating task)
 *
 * A task may start at any of the first four, skip `held`, and be cancelled from any of them. */
#pragma once

#include "os/list.h"
#include "os/refcount.h"
#include "os/stop.h"
#include "os/text.h"
#include "os/wait.h"
#include "pool/gate.h"
#include "pool/keys.h"
#include "pool/options.h"
#include "pool/timers.h"

#define STOP_GRACE (500 * MILLISECOND)  /* a task's time to stop, before its worker is stuck */
#define PREPARATION_LIMIT (10 * SECOND) /* added to a timeout, until the task's function begins */
enum { MAX_NESTING = 200 };             /* tasks run in place on one thread */

struct task;

enum task_status {
    TASK_SCHEDULED, /* waits for its time, its gate, or a failure_handler */
    TASK_HELD,      /* waits for its key; to users, it is queued */
    TASK_QUEUED,
    TASK_RUNNING,
    TASK_DONE,
    TASK_FAILED,
    TASK_CANCELLED
};

/* Why the pool itself ended a task, where the outcome alone does not say. */
enum cause {
    CAUSE_NONE,
    CAUSE_DROPPED,
    CAUSE_NO_THREAD,
    CAUSE_TOO_DEEP,
    CAUSE_NO_STACK,
    CAUSE_STUCK,
    CAUSE_INPUT /* see struct task_gate */
};

struct task_kind {
    /* One attempt. `local` belongs to the worker, and is NULL when run by the submitter. */
    enum outcome (*run)(struct task *task, void **local);
    /* Called, often in a signal handler, on the thread whose innermost task must stop. Without
     * it, a task is left to notice by itself, and its future waits until it has. */
    void (*interrupt)(void);
    /* Called once, with no lock held, after the future has resolved. */
    void (*settled)(struct task *task);
    const char *(*default_name)(const struct task *task);
    /* Adds what the kind knows of a failure to its report. */
    void (*report)(const struct task *task, enum outcome outcome, struct buffer *text);
    void (*destroy)(struct task *task);
    bool runs_lua; /* it is a `struct job`, and calls attempt_start_clock */
    /* May be NULL. Called under the pool's lock, just before a running task is given up. */
    void (*note_stuck)(struct task *task);
    bool is_a_call; /* of an actor */
};

/* An `on_error` or a `retry_if`. It is called with no lock held, and must not block. In its own
 * time, it then calls pool_end_callback if the task had finished, and otherwise task_resume. */
struct failure_handler {
    atomic_uint references;
    void (*call)(struct failure_handler *handler, struct task *task, enum outcome outcome);
    void (*destroy)(struct failure_handler *handler);
};

void failure_handler_release(struct failure_handler *handler); /* NULL is harmless */

/* What a submitter asks for, beyond running the task once and soon. */
struct task_request {
    struct task_settings settings;
    const char *name;                 /* may be NULL */
    const struct key *key;            /* may be NULL */
    struct task_gate *gate;           /* may be NULL */
    struct failure_handler *retry_if; /* NULL for the pool's */
    int64_t delay;
    int64_t earlier_attempts; /* that were made elsewhere */
    bool delayed;
    bool repeats; /* every `delay` */
    bool fixed_delay;
    bool keep_going;
    bool is_independent; /* it is not a subtask of the task that submits it */
    bool is_from_inside; /* it counts as submitted by one of the pool's tasks */
    bool has_no_runner;  /* it stays scheduled until task_complete */
    bool is_external;    /* something outside its group may end its being scheduled */
    bool skips_on_error; /* the tasks that are made of its failure will call it */
    uint8_t
        failed_as;   /* if set, the outcome of a first attempt that another task has made for it */
    bool calls_back; /* closing the pool waits for its kind's `settled` */
};

/* Kept apart, so that a plain task stays small. What changes is under the pool's lock. */
struct task_plan {
    struct task_request request;
    struct task *task;
    struct list repeating;
    struct timer timer;    /* while it is scheduled */
    struct heap_node rank; /* while it is queued with a priority */
    struct turn turn;
    struct list paused; /* among the effects, after a failed run */
    int64_t due;
    int64_t retries_used;
    uint8_t run_outcome; /* while it is paused */
    bool asks_to_retry;  /* likewise */
    bool ended_unwatched;
    bool is_final;                  /* set by its runner: a retry could not succeed */
    atomic_bool is_being_completed; /* with no runner, it goes to whoever sets this first */
    atomic_bool timed_out_preparing;
    char text[]; /* its name and its key */
};

/* Told, under the pool's lock, when a task finishes or enters the queue. */
struct watcher {
    struct list link;
    void (*notify)(struct watcher *watcher, struct task *task);
};

struct task {
    const struct task_kind *kind;
    struct pool *pool;      /* set on acceptance */
    struct task_plan *plan; /* NULL for a plain task */
    atomic_uint references;

    /* Written under the pool's lock; `status` publishes `outcome` and `cause`. */
    _Atomic uint8_t status;
    _Atomic uint8_t stop; /* the outcome that the running attempt must end with, or OUTCOME_OK */
    uint8_t outcome;
    uint8_t cause;

    atomic_bool read;           /* a failure needs no report */
    atomic_bool in_tree;        /* it has, or had, a parent or subtasks */
    uint8_t tree_lock;          /* set before `in_tree` */
    bool cancel_pending : 1;    /* under that lock, as is the next */
    bool is_in_shared_list : 1; /* its `sibling` may be among the process's pending cancels */

    /* Fixed on acceptance. */
    bool borrows_pool; /* it is gone before its pool can be, and holds no reference */
    bool is_warm_up;   /* it only prepares a worker, and is in no statistic */

    /* Under the pool's lock. */
    bool has_timer_place;
    bool has_lost_signal; /* the signal of its stop went to a handler of the application's */
    struct list link;     /* in the list for its status; for a failure, that of the unread ones */
    struct list watchers;
    struct thread *runner;
    struct attempt *_Atomic attempt; /* set by the runner, which may be signalled from then on */
    int64_t waiting_since;

    /* Under its tree's lock. */
    struct list sibling;
    struct list subtasks;
};

/* task.c. The caller gets the one reference. */
void task_init(struct task *task, const struct task_kind *kind);
struct task *task_retain(struct task *task);
void task_release(struct task *task);

const char *task_name(const struct task *task);

/* What the pool knows of why a task ended with `outcome`. It fits in EXPLANATION_SIZE. */
void task_explain(const struct task *task, enum outcome outcome, struct buffer *text);

static inline enum task_status task_status(const struct task *task)
{
    return atomic_load_explicit(&task->status, memory_order_acquire);
}

static inline bool task_finished(const struct task *task)
{
    return task_status(task) >= TASK_DONE;
}

/* The task whose failure this finished one has: itself, or an input. */
static inline struct task *task_failure_source(struct task *task)
{
    return task->cause == CAUSE_INPUT ? task->plan->request.gate->failed : task;
}

/* A task of `when` may be finishing meanwhile, and scheduler_open_gate then stores the status and
 * loads this flag. With a fence on each side, one of the two sees the other's store. */
static inline void task_mark_read(struct task *task)
{
    atomic_store_explicit(&task->read, true, memory_order_relaxed);
    if (task->plan) {
        fence_store_before_load();
    }
    if (task_finished(task)) {
        atomic_store_explicit(&task_failure_source(task)->read, true, memory_order_relaxed);
    }
}

static inline bool task_repeats(const struct task *task)
{
    return task->plan && task->plan->request.repeats;
}

static inline bool task_has_key(const struct task *task)
{
    return task->plan && task->plan->request.key;
}

static inline struct task_settings task_settings(const struct task *task)
{
    return task->plan ? task->plan->request.settings : PLAIN_SETTINGS;
}

/* From 1. For its runner, or under the pool's lock. */
static inline int64_t task_attempt(const struct task *task)
{
    return task->plan ? task->plan->request.earlier_attempts + task->plan->retries_used + 1 : 1;
}

static inline bool task_may_retry(const struct task *task, enum outcome outcome)
{
    return outcome_is_retried(outcome) && !task->plan->is_final &&
           task->plan->retries_used < task->plan->request.settings.retries;
}

static inline enum outcome task_stop_reason(const struct task *task)
{
    return atomic_load(&task->stop);
}

/* future.c */

/* True if this call cancelled it. Unfinished subtasks go with it. */
bool task_cancel(struct task *task);

/* Without a deadline, a task of the same pool runs `task` in place while it is queued. */
enum wait_result task_wait(struct task *task, int64_t deadline);

/* Ends a task that has no runner, unless it has been cancelled. */
void task_complete(struct task *task, enum outcome outcome);

/* A watcher is notified at once if the task has finished. */
void task_watch(struct task *task, struct watcher *watcher);
void task_unwatch(struct task *task, struct watcher *watcher);

/* For a watcher that is being told of `task`: cancels `subtask` once the lock is released. */
void watcher_cancel_subtask(const struct task *task, struct task *subtask);

/* locking.c: for a task that was paused after a failed run. */
void task_resume(struct task *task, bool retries);
