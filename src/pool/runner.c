/* One attempt at a task, on a worker or in place, and what becomes of the task after it. */
#include "pool/internal.h"

#include <signal.h>

/* What we dare use of a stack that is not ours. */
enum { BORROWED_STACK = 1 << 20 };

static void start_timeout(struct task *task)
{
    pool_lock(task->pool);
    if (task_stop_reason(task) == OUTCOME_OK) {
        timer_set(task, deadline_after(task_settings(task).timeout));
    }
    pool_unlock(task->pool);
}

struct task *thread_switch_task(struct task *task)
{
    struct task *previous = thread_task();
    atomic_store_explicit(&thread_self()->task, task, memory_order_relaxed);
    if (task && task->kind->interrupt && task_stop_reason(task) != OUTCOME_OK) {
        task->kind->interrupt(); /* its signal may have come while it was not the innermost */
    }
    return previous;
}

void attempt_run(struct attempt *attempt, void **local)
{
    struct task *task = attempt->task;
    struct thread *self = thread_current;
    struct task *outer = thread_task();
    attempt->waited = attempt->began - task->since;
    task->since = FOREVER;
    if (task_settings(task).timeout != FOREVER) {
        start_timeout(task);
    }
    atomic_store_explicit(&self->task, task, memory_order_relaxed);
    self->depth++;
    /* Either we see the stop, or whoever stops it sees that it began, and signals. */
    atomic_store(&task->began, true);
    attempt->outcome = task_stop_reason(task);
    if (attempt->outcome == OUTCOME_OK) {
        attempt->outcome = task->kind->run(task, local);
    }
    self->depth--;
    thread_switch_task(outer);
    attempt->ended = clock_now();
    if (task_stop_reason(task) != OUTCOME_OK) {
        family_cancel_doomed(); /* or this very thread might start one of them next */
    }
    if (tracing()) {
        trace_attempt(attempt);
    }
}

static int64_t retry_delay(const struct plan *plan)
{
    int64_t delay = plan->request.settings.retry_delay;
    for (int64_t i = 0; i < plan->retries_used && delay > 0 && delay < FOREVER; i++) {
        delay = time_add(delay, delay);
    }
    return delay;
}

static int64_t next_tick(const struct plan *plan, int64_t now)
{
    int64_t period = plan->request.delay;
    int64_t last = plan->request.fixed_delay ? now : now - (now - plan->due) % period;
    return time_add(last, period);
}

/* False if the task is to end with this outcome. */
static bool run_again(struct task *task, enum outcome outcome, int64_t now)
{
    struct plan *plan = task->plan;
    bool retries = (outcome == OUTCOME_ERROR || outcome == OUTCOME_TIMEOUT) &&
                   plan->retries_used < plan->request.settings.retries;
    if (!retries && !(outcome == OUTCOME_OK && plan->request.repeats)) {
        return false;
    }
    atomic_store(&task->stop, OUTCOME_OK);
    atomic_store(&task->began, false);
    if (!retries) {
        plan->retries_used = 0;
        plan->due = next_tick(plan, now);
        task_schedule(task, plan->due);
        return true;
    }
    int64_t delay = retry_delay(plan);
    plan->retries_used++;
    if (delay > 0) {
        task_schedule(task, time_add(now, delay));
    } else {
        /* The caller dispatches it, so that a worker can offer itself first. */
        task->since = now;
        enqueue(task, false);
        task_notify(task);
    }
    return true;
}

static void return_from_abandoned(struct task *task)
{
    struct pool *pool = task->pool;
    struct worker *worker = thread_current->worker;
    if (worker && worker->pool == pool && --worker->abandoned == 0) {
        pool->census.stuck--;
    }
    /* Freeing a task can lock pools. The worker still counts as busy meanwhile. */
    pool->in_transit++;
    pool_unlock(pool);
    task_release(task);
    pool_lock(pool);
    pool->in_transit--;
}

void attempt_conclude(const struct attempt *attempt)
{
    struct task *task = attempt->task;
    struct pool *pool = task->pool;
    histogram_add(&pool->waits, attempt->waited);
    histogram_add(&pool->runs, attempt->ended - attempt->began);
    enum outcome stop = task_stop_reason(task);
    if (stop != OUTCOME_OK) {
        interrupt_flush(thread_current);
    }
    if (task_finished(task)) {
        return_from_abandoned(task);
        return;
    }
    enum outcome outcome = stop != OUTCOME_OK ? stop : attempt->outcome;
    task_detach(task);
    if (!task->plan || !run_again(task, outcome, attempt->ended)) {
        task_finish(task, outcome, CAUSE_NONE);
    }
}

/* Gives the thread a worker's view of signals for the length of one attempt. */
static void run_on_borrowed_thread(struct attempt *attempt)
{
    sigset_t broken_pipe;
    sigset_t interrupt;
    sigset_t previous;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    sigemptyset(&interrupt);
    sigaddset(&interrupt, attempt->task->pool->environment.interrupt_signal);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &previous);
    pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL);
    attempt_run(attempt, NULL);
    if (!sigismember(&previous, SIGPIPE)) {
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

/* Runs a detached task on the calling thread. The lock is let go meanwhile. */
void task_run_here(struct task *task)
{
    struct pool *pool = task->pool;
    struct thread *self = thread_self();
    if (!self->worker && self->depth == 0) {
        self->id = pthread_self();
        self->stack_floor = (uintptr_t)__builtin_frame_address(0) - BORROWED_STACK;
    }
    if (self->depth > MAX_NESTING || !thread_has_stack_for_lua()) {
        task_finish(task, OUTCOME_ERROR, CAUSE_TOO_DEEP);
        return;
    }
    task_start(task, self);
    pool_unlock(pool);
    struct attempt attempt = {.task = task, .began = clock_now()};
    if (self->worker && self->worker->pool == pool) {
        attempt_run(&attempt, &self->worker->local);
    } else {
        run_on_borrowed_thread(&attempt);
    }
    pool_lock(pool);
    attempt_conclude(&attempt);
    dispatch_queue(pool, 1);
}
