/* src/pool: the elastic executor, and what watches it: groups, inboxes, traces and metrics. It
 * knows no Lua; what a task runs is up to its kind (task.h).
 *
 * Who owns what: a pool has *owners*, and shuts down when the last one lets go. It holds each
 * unfinished task, and a task holds its pool. A group holds each of its pools until that has ended.
 *
 * Invariants:
 * - Where a task goes is decided under the pool's lock, by the pure functions of policy.h.
 * - Every accepted task ends exactly once, in scheduler_finish. Admission takes all that it can
 * need.
 * - No callback runs under the lock. pool_unlock does afterwards what was noted under it.
 *
 * pool_state.h orders the files and the locks. The functions here may be called from any thread,
 * with no lock held. */
#pragma once

#include "os/histogram.h"
#include "pool/attempt.h"
#include "pool/policy.h"

#ifdef TIDEPOOL_ASSERTIONS /* those builds have sanitizers, which need far more stack */
enum { DEFAULT_STACK_SIZE = 4 << 20, MIN_STACK_SIZE = 1 << 20 };
#else
enum { DEFAULT_STACK_SIZE = 2 << 20, MIN_STACK_SIZE = 1 << 20 };
#endif

/* What an application chooses for a pool's threads. Zeros mean the defaults. */
struct pool_environment {
    int interrupt_signal;
    size_t stack_size;
    void (*warn)(void *data, const char *message);
    void *warn_data;
};

/* Looks after what tasks keep on their worker. The layer that defines tasks embeds this. */
struct worker_hooks {
    void (*idle)(void *local);                 /* the worker has no task */
    void (*rest)(void *local);                 /* the worker is about to sleep */
    void (*leave)(void *local);                /* the worker has retired */
    void (*ended)(struct worker_hooks *hooks); /* the pool has */
    void (*destroy)(struct worker_hooks *hooks);
};

/* Applies X to the name of each count in the statistics. */
#define POOL_COUNTS(X)                                                                             \
    X(workers)                                                                                     \
    X(idle)                                                                                        \
    X(active)                                                                                      \
    X(stuck)                                                                                       \
    X(queued)                                                                                      \
    X(scheduled)                                                                                   \
    X(peak_workers)                                                                                \
    X(spawned) X(retired) X(submitted) X(completed) X(failed) X(cancelled) X(rejected)

#define DECLARE_COUNT(name) uint64_t name;
struct pool_stats {
    struct latency wait, run;
    double wait_sum, run_sum;
    POOL_COUNTS(DECLARE_COUNT)
};

/* Whoever watches pools from above. It is never called under a pool's lock. */
struct pool_observer {
    void (*task_failed)(struct task *task);
    void (*run_failed)(struct task *task, enum outcome outcome); /* under keep_going */
    void (*failed_task_freed)(struct task *task);
    void (*pool_ended)(struct pool *pool);
    void (*pool_freed)(struct pool *pool);

    /* These are called while the epoch is odd, and the last also for an attempt that is `traced`.
     * `before` is NULL the first time in one. */
    const atomic_uint *epoch;
    void (*counts_changed)(const struct pool *pool, const struct pool_counts *before,
                           const struct pool_counts *now, int64_t time);
    void (*attempt_began)(struct attempt *attempt, uint64_t worker);
    void (*attempt_ended)(const struct attempt *attempt, uint64_t worker); /* 0 for a caller */
};

/* What a pool is made with. */
struct pool_config {
    const char *name; /* may be NULL */
    struct pool_environment environment;
    struct worker_hooks *hooks;
    struct failure_handler *on_error, *retry_if; /* may be NULL; the hooks keep them alive */
    bool is_remote;      /* its tasks stand for jobs elsewhere, and users are not shown it */
    struct pool *serves; /* if set, it runs that pool's callbacks, and users are not shown it */
    const struct pool_observer *observer;
    struct pool_group *group;        /* to the pool, only something to compare */
    struct group_member *member;     /* the observer's */
    const struct pool_group *opener; /* of a remote pool, which ends with it; only to compare */
};

/* Whether anything can still happen, summed over pools. */
struct progress {
    bool is_possible; /* a task is not asleep without a deadline, or a timer is set */
    bool has_stuck;
    uint64_t activity; /* a sum of counters that only grow */
    size_t unfinished;
    size_t callbacks;
    uint64_t submitted;
};

/* ---- pool.c ---- */

/* A mere reference keeps only the pool's memory. */
struct pool *pool_retain(struct pool *pool);
bool pool_retain_if_alive(struct pool *pool);
void pool_release(struct pool *pool);

const struct pool_config *pool_config(const struct pool *pool); /* with the defaults filled in */
const char *pool_label(const struct pool *pool);                /* its name, for messages */
uint64_t pool_number(const struct pool *pool);
void environment_warn(const struct pool_environment *environment, const char *message);
void pool_warn(const struct pool *pool, const char *message);

/* Created before a fork. Of the functions below, only those that can say so may then be called. */
bool pool_inherited(const struct pool *pool);

/* True when called from one of the pool's tasks, which must not wait for the pool. */
bool pool_is_current(const struct pool *pool);

/* True if the caller's drain cannot see what ends this pool's tasks: they are remote, or the caller
 * is a task of another group. */
bool pool_is_foreign(const struct pool *pool);

/* ---- locking.c ---- */

/* An `on_error` is done, and closing need not wait for it any more. */
void pool_end_callback(struct pool *pool);

/* ---- submit.c ---- */

/* `request` may be NULL. A refused task is untouched, and may be submitted again. With `detach`,
 * acceptance also takes over the caller's reference. */
enum admission pool_submit(struct pool *pool, struct task *task, const struct task_request *request,
                           bool detach);

/* Starts a worker that runs `warm_up` first. False if the pool has its minimum, or cannot grow. */
bool pool_prestart(struct pool *pool, struct task *warm_up);

/* ---- lifecycle.c ---- */

struct pool_settings pool_default_settings(void);

/* The caller is the first owner. On failure, NULL, and the hooks are still the caller's. */
struct pool *pool_create(const struct pool_config *config, const struct pool_settings *settings);

/* The pool shuts down when its last owner lets go. */
void pool_own(struct pool *pool);
void pool_disown(struct pool *pool);

struct pool_settings pool_settings(struct pool *pool);

/* False, and nothing changes, if `settings` is not an edit of the current version. Otherwise it
 * sets `admission`, since a rate needs a timer. */
bool pool_configure(struct pool *pool, const struct pool_settings *settings,
                    enum admission *admission);

void pool_cancel_repeating(struct pool *pool);
void pool_refuse_outsiders(struct pool *pool); /* as a shutdown, but any task may still submit */
void pool_shutdown(struct pool *pool);

/* Returns how many tasks never started. */
size_t pool_shutdown_now(struct pool *pool);

/* Counts the tasks that pool_shutdown_now and pool_break_deadlock have cancelled. */
uint64_t pool_cut_short(struct pool *pool);

/* For when nothing can happen any more: cancels the tasks that are in the way, and says so. False
 * if there were none, or a task has begun since the deadlock was seen. */
bool pool_break_deadlock(struct pool *pool, bool cancels_waiting, int64_t seen_at);

enum wait_result pool_wait_idle(struct pool *pool, int64_t deadline);
enum wait_result pool_wait_finished(struct pool *pool, int64_t deadline); /* scheduled tasks too */
enum wait_result pool_wait_closed(struct pool *pool, int64_t deadline); /* but for stuck workers */
enum wait_result pool_join(struct pool *pool, int64_t deadline);

/* ---- snapshot.c ---- */

void pool_stats(struct pool *pool, struct pool_stats *stats);
void pool_histograms(struct pool *pool, struct histogram *waits, struct histogram *runs);
struct progress pool_progress(struct pool *pool);

/* Calls `visit` under the lock, for enough of the tasks with that status to hold the `limit`
 * oldest. */
void pool_visit_tasks(struct pool *pool, enum task_status status, size_t limit,
                      void (*visit)(struct task *task, void *data), void *data);

bool pool_is_open(struct pool *pool); /* to anyone */
bool pool_has_repeating(struct pool *pool);
bool pool_has_ended(struct pool *pool);

/* Returns how many tasks are unfinished, and if any is, gives the name of the oldest running one.
 */
size_t pool_unfinished(struct pool *pool, struct label *first);
