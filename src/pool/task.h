/* A unit of work and its future. What it runs is up to its kind, which embeds this struct.
 *
 *     scheduled -> queued -> running -> done, failed or cancelled
 *         ^--------------------'  (a retry, or the next run of a repeating task)
 *
 * A task may start at any of the first three, and be cancelled from any of them. */
#pragma once

#include "base/buffer.h"
#include "base/list.h"
#include "base/outcome.h"
#include "base/refcount.h"
#include "pool/wait.h"

#define CLEANUP_TIME (100 * MILLISECOND) /* for a stopped task's <close> handlers */
#define STOP_GRACE (500 * MILLISECOND)   /* after which its worker counts as stuck */
enum { MAX_NESTING = 200 };              /* tasks run in place on one thread */

struct pool;

enum task_status {
    TASK_SCHEDULED,
    TASK_QUEUED,
    TASK_RUNNING,
    TASK_DONE,
    TASK_FAILED,
    TASK_CANCELLED
};

/* Why the pool itself ended a task, where the outcome alone does not say. */
enum cause { CAUSE_NONE, CAUSE_DROPPED, CAUSE_NO_THREAD, CAUSE_TOO_DEEP, CAUSE_STUCK };

struct task_kind {
    /* One attempt. `local` belongs to the worker, and is NULL when run by the submitter. */
    enum outcome (*run)(struct task *task, void **local);
    /* Called, often in a signal handler, on the thread whose innermost task must stop. Without
     * it, a task is left to notice by itself, and its future waits until it has. */
    void (*interrupt)(void);
    /* Called once, with no lock held, after the future has resolved. */
    void (*settled)(struct task *task);
    /* These two may be NULL. */
    const char *(*label)(const struct task *task);
    void (*report)(const struct task *task, struct buffer *text);
    void (*destroy)(struct task *task);
};

enum {
    SETTING_TIMEOUT = 1,
    SETTING_MEMORY_LIMIT = 2,
    SETTING_PRIORITY = 4,
    SETTING_RETRIES = 8,
    SETTING_RETRY_DELAY = 16
};

struct task_settings {
    unsigned given; /* SETTING_ bits; the pool's defaults fill in the rest */
    int64_t timeout;
    size_t memory_limit;
    int64_t priority;
    int64_t retries;
    int64_t retry_delay;
};

#define PLAIN_SETTINGS ((struct task_settings){.timeout = FOREVER, .memory_limit = SIZE_MAX})

/* What a submitter asks for, beyond running the task once and soon. */
struct task_request {
    struct task_settings settings;
    const char *name; /* may be NULL */
    bool delayed;
    int64_t delay;
    bool repeats; /* every `delay` */
    bool fixed_delay;
    bool calls_back; /* closing the pool waits for its kind's `settled` */
};

/* Kept apart, so that a plain task stays small. */
struct plan {
    struct task_request request;
    struct task *task;
    struct list repeating;
    int64_t due;
    int64_t retries_used;
    char name[];
};

/* Told, under the pool's lock, when a task finishes or enters the queue. */
struct watcher {
    struct list link;
    void (*notify)(struct watcher *watcher, struct task *task);
};

struct task {
    const struct task_kind *kind;
    struct pool *pool; /* set on acceptance */
    struct plan *plan; /* NULL for a plain task */
    atomic_uint references;

    /* Written under the pool's lock; `status` publishes `outcome` and `cause`. */
    _Atomic uint8_t status;
    _Atomic uint8_t stop; /* the outcome that the running attempt must end with, or OUTCOME_OK */
    uint8_t outcome;
    uint8_t cause;

    atomic_bool began;     /* the attempt has its thread, which may be signalled */
    atomic_bool read;      /* a failure needs no report */
    atomic_bool in_family; /* it has, or had, a parent or subtasks */

    /* Under the pool's lock. */
    bool borrows_pool : 1; /* fixed; it is gone before its pool can be, and holds no reference */
    bool timed : 1;        /* the timer keeps a place for it */
    uint32_t heap_index;
    struct list link; /* in the list for its status */
    struct list watchers;
    struct thread *runner;
    int64_t since; /* when it began to wait; to its runner, the end of the clean-up time */

    /* Under LOCK_FAMILY. A finished task uses `sibling` for the list of unread failures. */
    struct list sibling;
    struct list subtasks;
};

/* The caller gets the one reference. */
void task_init(struct task *task, const struct task_kind *kind);
struct task *task_retain(struct task *task);
void task_release(struct task *task);

static inline enum task_status task_status(const struct task *task)
{
    return atomic_load_explicit(&task->status, memory_order_acquire);
}

static inline bool task_finished(const struct task *task)
{
    return task_status(task) >= TASK_DONE;
}

static inline void task_mark_read(struct task *task)
{
    atomic_store_explicit(&task->read, true, memory_order_relaxed);
}

static inline struct task_settings task_settings(const struct task *task)
{
    return task->plan ? task->plan->request.settings : PLAIN_SETTINGS;
}

const char *task_name(const struct task *task);

/* What the pool knows of why a task ended with `outcome`. */
void task_explain(const struct task *task, enum outcome outcome, struct buffer *text);

/* True if this call cancelled it. Unfinished subtasks go with it. */
bool task_cancel(struct task *task);

/* Without a deadline, a task of the same pool runs `task` in place while it is queued. */
enum wait_result task_wait(struct task *task, int64_t deadline);

/* Runs `task` in place, if it is queued in the pool of the current task. */
bool task_help(struct task *task);

/* A watcher is notified at once if the task has finished. */
void task_watch(struct task *task, struct watcher *watcher);
void task_unwatch(struct task *task, struct watcher *watcher);

/* The rest is for the thread that runs the task. A stop is delivered once; the task then has
 * CLEANUP_TIME of ordinary running, after which it must stop again, for good. */

static inline enum outcome task_stop_reason(const struct task *task)
{
    return atomic_load(&task->stop);
}

static inline int64_t task_cleanup_deadline(const struct task *task)
{
    return task->since;
}

static inline bool task_is_cleaning_up(const struct task *task)
{
    return task->since != FOREVER;
}

static inline bool task_must_stop(const struct task *task)
{
    return task_stop_reason(task) != OUTCOME_OK &&
           (!task_is_cleaning_up(task) || clock_now() >= task_cleanup_deadline(task));
}

void task_begin_cleanup(struct task *task);
void task_stop_self(struct task *task, enum outcome outcome);
