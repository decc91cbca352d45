/* The inside of a pool, shared by the files of src/pool alone.
 *
 * Lock order: a domain, then a pool, then an inbox, then a process lock. A channel's lock is
 * taken with no other. Two pools are never locked together.
 *
 * Whatever could block, or call code that is not ours, is noted while the pool is locked and done
 * by pool_unlock once it is not: starting threads, waking them, callbacks, freeing tasks and
 * cancelling subtasks. */
#pragma once

#include "base/process.h"
#include "pool/histogram.h"
#include "pool/queue.h"

/* A worker counts as blocked after the first; a starved pool is reported after the second too. */
#define BLOCKED_AFTER SECOND
#define STARVED_AFTER (2 * SECOND)

/* One way only. */
enum phase { POOL_OPEN, POOL_DRAINING, POOL_ABORTING, POOL_SPENT, POOL_ENDED };

struct worker {
    struct thread thread;
    struct task *_Atomic handed; /* put there by whoever claims it */

    /* Under the pool's lock. */
    struct list link; /* in `idle` or `unstarted`, or in none while busy */
    int64_t idle_since;
    uint64_t submitted_when_idle;
    int abandoned; /* tasks on its stack whose futures have given up on it */
    bool blocked;
    bool prestarted; /* fixed before it starts */

    /* Its own. */
    struct pool *pool;
    uint64_t number;
    unsigned trace_epoch;
    void *local;
};

/* A thread that waits for something to be true of the pool. */
struct observer {
    struct list link;
    struct thread *thread;
    bool (*satisfied)(const struct pool *pool);
};

struct timer {
    struct heap tasks;
    size_t reserved; /* tasks marked `timed` */
    bool running;
    struct thread thread;
    int64_t wakes_at;
    int64_t needed_at; /* when `reserved` last fell to 0 */
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): cache lines are kept apart
struct pool {
    /* Fixed at creation. */
    char *name;
    uint64_t number;
    unsigned generation;
    struct domain *domain;
    struct keeper *keeper;
    struct pool_environment environment;

    atomic_bool has_defaults; /* tells a submitter, before it locks, that a plan is needed */

    _Alignas(CACHE_LINE) atomic_uint references;
    atomic_uint owners;

    _Alignas(CACHE_LINE) struct list *_Atomic express; /* the newest task in it; see express.c */

    _Alignas(CACHE_LINE) struct lock lock; /* guards the rest */
    bool express_open;
    struct census census;
    size_t unfinished; /* scheduled, queued or running */
    struct queue queue;
    struct list running;
    struct list idle;    /* newest first, so that the surplus at the far end expires */
    struct list settled; /* finished tasks, left for pool_unlock */
    uint64_t submitted, completed;

    _Alignas(CACHE_LINE) struct pool_settings settings;
    enum phase phase;
    bool has_doomed;       /* subtasks are left for pool_unlock to cancel */
    struct list unstarted; /* workers left for pool_unlock to start */
    struct list observers;
    struct list submitters; /* observers that wait for room, in turn */
    size_t blocked;         /* workers, not stuck, long in an untimed wait */
    int64_t starves_at;
    bool warned_of_starving;

    struct list scheduled;
    struct list repeating;
    size_t scheduled_count;
    size_t ranked;  /* unfinished tasks with a priority */
    size_t threads; /* workers, also retired ones that have not ended, and the timer's */
    struct timer timer;

    size_t in_transit;   /* workers with no task that have yet to look at the queue */
    size_t calling_back; /* callbacks under way on threads that the pool will not join */
    size_t ended_since_trim;
    size_t peak_workers;
    uint64_t spawned, retired, failed, cancelled, rejected;
    struct histogram waits, runs;

    unsigned trace_epoch;
    struct census traced;
};

/* Functions that take a pool or its task need the lock, unless they say otherwise. */

/* express.c */
bool express_push(struct pool *pool, struct task *task); /* without the lock */
void express_absorb(struct pool *pool, bool close);
void express_reopen(struct pool *pool);

/* Any address that is no task's. */
static inline struct list *express_closed(struct pool *pool)
{
    return &pool->running;
}

static inline void express_close(struct pool *pool)
{
    if (pool->express_open) {
        express_absorb(pool, true);
    }
}

/* pool.c */
static inline void pool_lock(struct pool *pool)
{
    lock_acquire(&pool->lock);
    express_close(pool);
}
void pool_unlock(struct pool *pool);
enum wait_result pool_observe(struct pool *pool, struct list *line,
                              bool (*satisfied)(const struct pool *), int64_t deadline);
void pool_warn(const struct pool *pool, const char *message); /* without the lock */

/* True once no more work can come: idle workers and the timer then leave. */
static inline bool pool_is_spent(const struct pool *pool)
{
    return pool->phase != POOL_OPEN && pool->unfinished == 0;
}

/* A drain sees only its own domain, so a task's wait on a pool outside it must not look endless. */
static inline bool pool_is_foreign(const struct pool *pool)
{
    const struct task *task = thread_task();
    return task && task->pool->domain != pool->domain;
}

/* Keeps a wait from counting as endless when something outside the domain may end it. */
static inline int64_t hopeful(int64_t deadline, bool from_outside)
{
    return deadline == FOREVER && from_outside ? FOREVER - 1 : deadline;
}

/* dispatch.c */
void enqueue(struct task *task, bool in_front);
void dequeue(struct task *task);
void dispatch_task(struct task *task, int64_t now);
void dispatch_queue(struct pool *pool, size_t most_new_workers);
struct task *dispatch_next(struct pool *pool);

/* ending.c */
void pool_cancel_repeating(struct pool *pool);
size_t pool_cancel_waiting(struct pool *pool);
void pool_cancel_running(struct pool *pool);
enum wait_result pool_wait_finished(struct pool *pool, int64_t deadline); /* without the lock */
enum wait_result pool_wait_closed(struct pool *pool, int64_t deadline);   /* without the lock */

/* lifecycle.c */
void task_start(struct task *task, struct thread *runner);
void task_schedule(struct task *task, int64_t due);
void task_detach(struct task *task);
void task_finish(struct task *task, enum outcome outcome, enum cause cause);
bool task_stop(struct task *task, enum outcome outcome);
void task_abandon(struct task *task);
void task_notify(struct task *task);

/* runner.c */
struct attempt {
    struct task *task;
    enum outcome outcome;
    int64_t waited, began, ended;
};
void attempt_run(struct attempt *attempt, void **local); /* without the lock */
void attempt_conclude(const struct attempt *attempt);
void task_run_here(struct task *task);
struct task *thread_switch_task(struct task *task); /* without the lock; returns the one before */

/* worker.c */
struct worker *worker_reserve(struct pool *pool);
bool worker_start(struct worker *worker); /* without the lock */
struct task *worker_withdraw(struct worker *worker);
size_t workers_start(struct pool *pool, struct list *workers); /* without the lock */
void worker_hand(struct worker *worker, struct task *task);
void workers_rouse(struct pool *pool);
void worker_set_blocked(struct worker *worker, bool blocked); /* without the lock */
void pool_thread_exit(struct pool *pool);                     /* also unlocks */

/* timer.c */
enum admission timer_reserve(struct pool *pool, struct task *task);
void timer_unreserve(struct pool *pool, struct task *task);
void timer_set(struct task *task, int64_t due);
void timer_clear(struct task *task);
void timer_watch_starvation(struct pool *pool);

/* family.c */
bool family_adopt(struct task *parent, struct task *subtask);
void family_leave(struct task *task);
void family_doom_subtasks(struct task *task);
void family_doom(struct task *task);
void family_cancel_doomed(void); /* without the lock */

/* interrupt.c */
int interrupt_install(int signal_number);
void interrupt_send(struct task *task);
void interrupt_flush(struct thread *self);

/* unread.c, without the lock */
void unread_add(struct task *task);
void unread_drop(struct task *task);

/* domain.c, without the lock */
bool domain_add(struct domain *domain, struct pool *pool);
void domain_remove(struct domain *domain, struct pool *pool);
void domain_count_unread(struct domain *domain);

/* drain.c, without the lock */
bool domain_is_still(struct domain *domain);

/* trace.c */
extern atomic_uint trace_epoch; /* odd while a trace is being written */
static inline bool tracing(void)
{
    return atomic_load_explicit(&trace_epoch, memory_order_relaxed) & 1;
}
void trace_census(struct pool *pool);
void trace_attempt(const struct attempt *attempt); /* without the lock */
