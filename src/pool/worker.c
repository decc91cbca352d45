/* A worker thread, from reservation to retirement. */
#include "pool/internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREAD_NAME_LENGTH = 15, BURST = 64, STREAM = 8 };

/* Counts the worker at once, so that the cap holds, and leaves its thread to pool_unlock. */
struct worker *worker_reserve(struct pool *pool)
{
    struct worker *worker = malloc(sizeof *worker);
    if (!worker) {
        return NULL;
    }
    *worker = (struct worker){.thread.worker = worker, .pool = pool, .number = ++pool->spawned};
    list_append(&pool->unstarted, &worker->link);
    pool->threads++;
    if (++pool->census.workers > pool->peak_workers) {
        pool->peak_workers = pool->census.workers;
    }
    return worker;
}

/* Undoes a reservation, and returns the task that was handed to it, if any. */
struct task *worker_withdraw(struct worker *worker)
{
    struct pool *pool = worker->pool;
    struct task *task = atomic_load(&worker->handed);
    pool->peak_workers -= pool->peak_workers == pool->census.workers;
    pool->census.workers--;
    pool->in_transit -= worker->prestarted;
    pool->threads--;
    pool->spawned--;
    free(worker);
    return task;
}

void worker_hand(struct worker *worker, struct task *task)
{
    task_start(task, &worker->thread);
    atomic_store_explicit(&worker->handed, task, memory_order_release);
    thread_wake(&worker->thread);
}

void workers_rouse(struct pool *pool)
{
    LIST_EACH(link, &pool->idle) {
        thread_wake(&CONTAINER_OF(link, struct worker, link)->thread);
    }
}

void worker_set_blocked(struct worker *worker, bool blocked)
{
    struct pool *pool = worker->pool;
    pool_lock(pool);
    worker->blocked = blocked;
    if (worker->abandoned == 0) {
        pool->blocked = blocked ? pool->blocked + 1 : pool->blocked - 1;
    }
    pool_unlock(pool);
}

/* With the lock: the next queued task, or NULL for a worker that is now idle. */
static struct task *take_next_or_idle(struct worker *worker, int64_t now)
{
    struct pool *pool = worker->pool;
    bool may_go_on = policy_may_go_on(&pool->census, &pool->settings.limits);
    if (pool->express_open && pool->census.queued == 0) {
        express_absorb(pool, false);
    }
    if (pool->census.queued == 0 || !may_go_on) {
        express_close(pool);
    }
    struct task *task = may_go_on ? dispatch_next(pool) : NULL;
    if (task) {
        task_start(task, &worker->thread);
        return task;
    }
    if (pool->submitted - worker->submitted_when_idle > STREAM) {
        spin_resume_yielding(); /* it yielded to a submitter, whom a sleeper would only slow */
    }
    worker->submitted_when_idle = pool->submitted;
    worker->idle_since = now;
    list_prepend(&pool->idle, &worker->link);
    pool->census.idle++;
    return NULL;
}

/* A future resolves under the same hold of the lock that frees its worker, so whoever sees the
 * result also finds the worker available. */
static void work(struct worker *worker, struct task *task)
{
    struct attempt attempt = {.ended = clock_now()};
    while (task) {
        attempt.task = task;
        attempt.began = attempt.ended;
        attempt_run(&attempt, &worker->local);
        lock_acquire(&worker->pool->lock); /* leaves the express lane open */
        attempt_conclude(&attempt);
        task = take_next_or_idle(worker, attempt.ended);
        pool_unlock(worker->pool);
    }
}

/* False if the worker has retired. Otherwise sets when it should ask again. */
static bool stays(struct worker *worker, int64_t *deadline)
{
    struct pool *pool = worker->pool;
    const struct limits *limits = &pool->settings.limits;
    int64_t now = clock_now();
    pool_lock(pool);
    bool claimed = list_empty(&worker->link);
    bool retires = !claimed && (pool_is_spent(pool) ||
                                policy_may_retire(&pool->census, limits, now - worker->idle_since));
    if (retires) {
        list_remove(&worker->link);
        pool->census.idle--;
        pool->census.workers--;
        pool->retired++;
    }
    int64_t expiry = time_add(worker->idle_since, limits->keep_alive);
    *deadline = pool->census.workers > limits->min_workers || expiry > now ? expiry : FOREVER;
    pool_unlock(pool);
    return !retires;
}

static struct task *take_handed(struct worker *worker)
{
    struct task *task = atomic_load_explicit(&worker->handed, memory_order_acquire);
    if (task) {
        atomic_store_explicit(&worker->handed, NULL, memory_order_relaxed);
    }
    return task;
}

/* NULL once the worker has retired. */
static struct task *await_task(struct worker *worker)
{
    struct spinner spinner = {.deadline = FOREVER};
    struct task *task;
    worker->pool->keeper->idle(worker->local);
    while (!(task = take_handed(worker)) && spin(&spinner)) {
    }
    int64_t deadline;
    while (!task && stays(worker, &deadline) && !(task = take_handed(worker))) {
        worker->pool->keeper->rest(worker->local);
        thread_park(&worker->thread, deadline);
        task = take_handed(worker);
    }
    return task;
}

static void name_thread(const struct worker *worker)
{
    char number[24];
    char name[64];
    int room = THREAD_NAME_LENGTH - snprintf(number, sizeof number, "-%" PRIu64, worker->number);
    while (room > 0 && strlen(worker->pool->name) > (size_t)room &&
           (worker->pool->name[room] & 0xC0) == 0x80) {
        room--; /* not in the middle of a character */
    }
    snprintf(name, sizeof name, "%.*s%s", room, worker->pool->name, number);
    platform_name_thread(name);
}

void pool_thread_exit(struct pool *pool)
{
    /* Offered first, so that whoever sees the pool ended finds this thread to join. */
    struct remains previous = thread_offer_remains();
    pool->threads--;
    /* malloc keeps what a burst of threads has freed, unless it is asked. */
    bool trims = ++pool->ended_since_trim >= BURST && pool->ended_since_trim >= pool->threads;
    if (trims) {
        pool->ended_since_trim = 0;
    }
    pool_unlock(pool_retain(pool));
    if (trims) {
        platform_trim_heap();
    }
    pool_release(pool);
    thread_bury(previous);
}

static void *worker_main(void *argument)
{
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    thread_current = &worker->thread;
    worker->thread.id = pthread_self();
    name_thread(worker);

    struct task *task = take_handed(worker);
    if (!task) {
        pool_lock(pool);
        pool->in_transit -= worker->prestarted;
        task = take_handed(worker);
        task = task ? task : take_next_or_idle(worker, clock_now());
        pool_unlock(pool);
    }
    do {
        work(worker, task);
    } while ((task = await_task(worker)));

    pool->keeper->leave(worker->local);
    thread_current = NULL;
    atomic_signal_fence(memory_order_seq_cst);
    free(worker);
    pool_lock(pool);
    pool_thread_exit(pool);
    return NULL;
}

bool worker_start(struct worker *worker)
{
    const struct pool_environment *environment = &worker->pool->environment;
    return thread_start(worker_main, worker, environment->stack_size,
                        environment->interrupt_signal);
}

static void put_back(struct task *task)
{
    task_detach(task);
    if (task_stop_reason(task) != OUTCOME_OK) {
        task_finish(task, task_stop_reason(task), CAUSE_NONE);
    } else {
        enqueue(task, true);
        task_notify(task);
    }
}

/* Returns how many started. The tasks of the others go back to the front of the queue. */
size_t workers_start(struct pool *pool, struct list *workers)
{
    size_t started = 0;
    for (struct list *link; (link = list_pop(workers)); started++) {
        if (!worker_start(CONTAINER_OF(link, struct worker, link))) {
            list_prepend(workers, link);
            break;
        }
    }
    if (list_empty(workers)) {
        return started;
    }
    pool_lock(pool);
    while (!list_empty(workers)) {
        struct list *last = workers->previous;
        list_remove(last);
        struct task *task = worker_withdraw(CONTAINER_OF(last, struct worker, link));
        if (task) {
            put_back(task);
        }
    }
    dispatch_queue(pool, 0);
    pool_unlock(pool);
    return started;
}

static bool all_have_arrived(const struct pool *pool)
{
    return pool->in_transit == 0;
}

/* Until they are idle, a submit would pass them over, or even find the pool full. */
static void await_prestarted(struct pool *pool)
{
    pool_lock(pool);
    while (!all_have_arrived(pool) &&
           pool_observe(pool, &pool->observers, all_have_arrived, FOREVER) != WAIT_STOPPED) {
    }
    pool_unlock(pool);
}

size_t pool_prestart(struct pool *pool)
{
    size_t started = 0;
    for (;;) {
        struct list workers;
        list_init(&workers);
        pool_lock(pool);
        bool wanted =
            pool->phase == POOL_OPEN && pool->census.workers < pool->settings.limits.min_workers;
        struct worker *worker = wanted ? worker_reserve(pool) : NULL;
        if (worker) {
            worker->prestarted = true;
            pool->in_transit++;
        }
        list_splice(&workers, &pool->unstarted);
        pool_unlock(pool);
        if (workers_start(pool, &workers) == 0) {
            await_prestarted(pool);
            return started;
        }
        started++;
    }
}
