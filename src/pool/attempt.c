#include "os/broken_pipe.h"
#include "os/console.h"
#include "os/forks.h"
#include "os/interrupt.h"
#include "pool/locking.h"
#include "pool/scheduler.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static void request_stop(struct stop_token *token, enum outcome reason)
{
    pool_stop_task(CONTAINER_OF(token, struct attempt, stop)->task, reason);
}

static void explain_stop(const struct stop_token *token, struct buffer *text)
{
    task_explain(CONTAINER_OF(token, struct attempt, stop)->task, stop_reason(token), text);
}

static void mark_stop(struct stop_token *token, enum outcome reason)
{
    struct task *task = CONTAINER_OF(token, struct attempt, stop)->task;
    atomic_compare_exchange_strong(&task->stop, &(uint8_t){OUTCOME_OK}, (uint8_t)reason);
    stop_deliver(token);
}

/* In the child of a task's fork, this thread is all that is left of the pool. Going on would answer
 * for the task a second time, so the child ends as a script would at its last line. */
static enum outcome run_and_end_if_forked(struct task *task, void **local)
{
    enum outcome outcome = task->kind->run(task, local);
    if (!is_from_before_fork(task->pool->generation)) {
        return outcome;
    }
    if (outcome != OUTCOME_OK) {
        struct buffer text = {0};
        buffer_format(&text, "a forked child of task '%s' failed", label_of(task_name(task)).text);
        task->kind->report(task, outcome, &text);
        console_warn(buffer_text(&text));
    }
    fflush(stdout);
    _exit(outcome == OUTCOME_OK ? EXIT_SUCCESS : EXIT_FAILURE);
}

enum outcome attempt_run_unscheduled(struct task *task, void **local, bool *had_subtasks)
{
    static const struct stop_source source = {mark_stop, explain_stop};
    struct attempt attempt = {{&source, &task->stop, task->kind->interrupt, FOREVER}, task};
    struct stop_token *outer = stop_switch(&attempt.stop);
    enum outcome outcome = run_and_end_if_forked(task, local);
    stop_switch(outer);
    if ((*had_subtasks = task->in_tree)) {
        subtasks_leave(task);
    }
    return task_stop_reason(task) != OUTCOME_OK ? task_stop_reason(task) : outcome;
}

void attempt_run(struct attempt *attempt, void **local)
{
    ASSERT_NO_LOCK();
    static const struct stop_source source = {request_stop, explain_stop};
    struct task *task = attempt->task;
    struct pool *pool = task->pool;
    struct thread *self = thread_current;
    struct stop_token *outer = stop_current();
    bool has_timeout = task_settings(task).timeout != FOREVER;
    attempt->stop = (struct stop_token){&source, &task->stop, task->kind->interrupt, FOREVER};
    attempt->waited = attempt->began - task->waiting_since;
    attempt->lacks_worker = false;
    atomic_init(&attempt->returned, false);
    atomic_init(&attempt->clock_started,
                has_timeout && task->kind->runs_lua ? FOREVER : attempt->began);
    atomic_store_explicit(&self->stop, &attempt->stop, memory_order_release);
    self->depth++;
    /* Either we see the stop, or whoever stops it sees the attempt, and signals. */
    atomic_store(&task->attempt, attempt);
    if (has_timeout) {
        pool_lock(pool);
        scheduler_arm_timeout(attempt);
        pool_unlock(pool);
    }
    attempt->traced = NULL;
    if (pool_is_observed(pool) && !task->is_warm_up) {
        const struct worker *worker = worker_of(pool, self);
        pool->config.observer->attempt_began(attempt, worker ? worker->number : 0);
    }
    attempt->outcome = task_stop_reason(task);
    if (attempt->outcome == OUTCOME_OK) {
        attempt->outcome = run_and_end_if_forked(task, local);
    }
    atomic_store_explicit(&attempt->returned, true, memory_order_relaxed);
    self->depth--;
    stop_switch(outer);
    attempt->ended = clock_now();
    if (task_stop_reason(task) != OUTCOME_OK) {
        pool_cancel_pending_subtasks(); /* or this very thread might start one of them next */
    }
    if (attempt->traced || (pool_is_observed(pool) && !task->is_warm_up)) {
        const struct worker *worker = worker_of(pool, self);
        pool->config.observer->attempt_ended(attempt, worker ? worker->number : 0);
    }
}

bool attempt_leave_to_other_workers(void)
{
    struct attempt *attempt = current_attempt();
    struct pool *pool = attempt->task->pool;
    if (!worker_of(pool, thread_current) || attempt->task->is_warm_up) {
        return false;
    }
    pool_lock(pool);
    attempt->lacks_worker = pool->counts.workers - pool->counts.stuck - pool->workers.leaving > 1;
    pool->workers.leaving += attempt->lacks_worker;
    pool_unlock(pool);
    return attempt->lacks_worker;
}

static void return_from_abandoned(struct task *task)
{
    struct pool *pool = task->pool;
    struct worker *worker = worker_of(pool, thread_current);
    if (worker) {
        workers_remove_abandoned(worker);
    }
    if (task->plan) {
        scheduler_pass_key(task);
    }
    /* Freeing a task can lock pools. The worker still counts as busy meanwhile. */
    pool->workers.returning++;
    pool_unlock(pool);
    task_release(task);
    pool_lock(pool);
    pool->workers.returning--;
}

void attempt_conclude(struct attempt *attempt)
{
    ASSERT_HELD(&attempt->task->pool->lock);
    struct task *task = attempt->task;
    if (!task->is_warm_up && !attempt->lacks_worker) {
        counters_add_attempt(&task->pool->counters, attempt->waited,
                             attempt->ended - attempt->began);
    }
    interrupt_flush(thread_current);
    if (atomic_load_explicit(&attempt->stop.look.sighting, memory_order_relaxed)) {
        free(atomic_exchange(&attempt->stop.look.sighting, NULL));
    }
    if (task_finished(task)) {
        return_from_abandoned(task);
    } else {
        scheduler_end_attempt(attempt);
    }
}

/* Gives the thread a worker's view of signals for the length of one attempt. */
static void run_on_borrowed_thread(struct attempt *attempt)
{
    sigset_t interrupt = only_signal(attempt->task->pool->config.environment.interrupt_signal);
    sigset_t previous = broken_pipe_hold();
    pthread_sigmask(SIG_UNBLOCK, &interrupt, NULL);
    attempt_run(attempt, NULL);
    broken_pipe_release(&previous, true);
}

void attempt_run_here(struct task *task)
{
    struct pool *pool = task->pool;
    struct thread *self = thread_self();
    struct worker *worker = worker_of(pool, self);
    if (!self->is_worker && self->depth == 0) {
        thread_borrow_stack(self);
    }
    if (self->depth > MAX_NESTING || !thread_has_stack_for_lua()) {
        scheduler_finish(task, OUTCOME_ERROR,
                         self->depth > MAX_NESTING ? CAUSE_TOO_DEEP : CAUSE_NO_STACK);
        return;
    }
    scheduler_start(task, self);
    pool_unlock(pool);
    struct attempt attempt = {.task = task, .began = clock_now()};
    if (worker) {
        attempt_run(&attempt, &worker->local);
    } else {
        run_on_borrowed_thread(&attempt);
    }
    pool_lock(pool);
    attempt_conclude(&attempt);
    scheduler_dispatch_queue(pool, 1);
}
