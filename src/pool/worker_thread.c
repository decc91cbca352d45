/* What a worker's thread does, from its first task to its retirement. */
#include "os/spin.h"
#include "pool/locking.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { THREAD_NAME_LENGTH = 15 };

/* A future resolves under the same hold of the lock that frees its worker, so whoever sees the
 * result also finds the worker available. False if the worker has retired.
 */
static bool work(struct worker *worker, struct task *task)
{
    struct pool *pool = worker->pool;
    struct attempt attempt = {.ended = clock_now()};
    while (task) {
        attempt.task = task;
        attempt.began = attempt.ended;
        worker->attempts += !task->is_warm_up;
        attempt_run(&attempt, &worker->local);
        lock_acquire(&pool->lock); /* leaves the submit stack open */
        attempt_conclude(&attempt);
        if (attempt.lacks_worker || worker->attempts >= pool->settings.limits.max_tasks) {
            if (pool->submit_stack_is_open) {
                submit_stack_absorb(pool, true);
            }
            workers_retire(worker);
            pool->workers.leaving -= attempt.lacks_worker;
            scheduler_dispatch_queue(pool, !attempt.lacks_worker || pool->counts.workers == 0);
            pool_unlock(pool);
            return false;
        }
        task = scheduler_next(worker, attempt.ended);
        pool_unlock(pool);
    }
    return true;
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
                                policy_may_retire(&pool->counts, limits, now - worker->idle_since));
    if (retires) {
        workers_retire(worker);
    }
    int64_t expiry = time_add(worker->idle_since, limits->keep_alive);
    *deadline = pool->counts.workers > limits->min_workers || expiry > now ? expiry : FOREVER;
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
    worker->pool->config.hooks->idle(worker->local);
    while (!(task = take_handed(worker)) && spinner_step(&spinner)) {
    }
    int64_t deadline;
    while (!task && stays(worker, &deadline) && !(task = take_handed(worker))) {
        worker->pool->config.hooks->rest(worker->local);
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
    while (room > 0 && strlen(worker->pool->config.name) > (size_t)room &&
           (worker->pool->config.name[room] & 0xC0) == 0x80) {
        room--; /* not in the middle of a character */
    }
    snprintf(name, sizeof name, "%.*s%s", room, worker->pool->config.name, number);
    platform_name_thread(name);
}

/* Only the waiting thread may look at its own Lua stack. */
static void describe_wait(const struct worker *worker, struct long_wait *wait)
{
    const struct stop_token *stop = stop_current();
    const struct task *awaited = worker->thread.awaited;
    struct buffer text = BUFFER_OVER(wait->text);
    buffer_format(&text, "task '%s' waits", stop ? label_of(task_name(current_task())).text : "");
    if (stop && stop->locate) {
        stop->locate(&text);
    }
    if (awaited) {
        buffer_format(&text, " for task '%s' of pool '%s'", label_of(task_name(awaited)).text,
                      pool_label(awaited->pool));
    }
    buffer_text(&text);
    wait->is_for_another_pool = awaited && awaited->pool != worker->pool;
}

/* A pool all of whose workers wait like this is starved. */
static enum park_result wait_as_blocked(struct thread *self)
{
    struct worker *worker = CONTAINER_OF(self, struct worker, thread);
    struct long_wait wait;
    describe_wait(worker, &wait);
    pool_lock(worker->pool);
    workers_set_blocked(worker, &wait);
    pool_unlock(worker->pool);
    enum park_result result = thread_park(self, FOREVER);
    pool_lock(worker->pool);
    workers_set_blocked(worker, NULL);
    pool_unlock(worker->pool);
    return result;
}

void *worker_main(void *argument)
{
    struct worker *worker = argument;
    struct pool *pool = worker->pool;
    thread_attach(&worker->thread);
    thread_note_stack(pool->config.environment.stack_size);
    worker->thread.wait_long = wait_as_blocked;
    name_thread(worker);

    struct task *task = take_handed(worker);
    if (!task) {
        pool_lock(pool); /* it was started under the lock, and has its task by now */
        pool_unlock(pool);
        task = take_handed(worker);
    }
    while (work(worker, task) && (task = await_task(worker))) {
    }

    pool->config.hooks->leave(worker->local);
    thread_current = NULL;
    atomic_signal_fence(memory_order_seq_cst);
    free(worker);
    pool_lock(pool);
    pool_unlock_and_exit(pool);
    return NULL;
}
