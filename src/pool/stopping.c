/* Cancels and timeouts, and giving up on a task that does not stop. */
#include "pool/pool_state.h"

#include "os/interrupt.h"
#include "pool/scheduler.h"

#define GRACE_STEP (STOP_GRACE / 5)

void scheduler_skip_closes_if_stuck(struct task *task)
{
    ASSERT_HELD(&task->pool->lock);
    struct turn *first = keys_first(&task->pool->tasks.keys, &task->plan->turn.node.key);
    if (!first || !task_finished(task_of_turn(first))) {
        return;
    }
    for (struct list *link = first->line.next, *next; link != &first->line; link = next) {
        struct task *behind = task_of_turn(CONTAINER_OF(link, struct turn, line));
        next = link->next;
        if (behind->is_warm_up) {
            scheduler_stop(behind, OUTCOME_CANCELLED);
        }
    }
}

/* Resolves the future of a task that will not stop. Its runner keeps a reference, and its place
 * under the cap, until it returns. */
static void abandon(struct task *task)
{
    struct pool *pool = task->pool;
    struct worker *worker = worker_of(pool, task->runner);
    if (worker) {
        workers_add_abandoned(worker);
    }
    if (task->kind->note_stuck) {
        task->kind->note_stuck(task);
    }
    scheduler_detach(task_retain(task));
    scheduler_finish(task, task_stop_reason(task), CAUSE_STUCK);
    if (task_has_key(task)) {
        scheduler_skip_closes_if_stuck(task);
    }
    scheduler_dispatch_queue(pool, 1);
}

/* A blocked thread may be waiting for a lock, such as malloc's, whose holder waits for a processor.
 * So where many threads compete for each, it uses its grace about as slowly as they would. */
static int64_t grace_used_while_blocked(const struct pool_counts *counts)
{
    enum { THREADS_PER_CORE = 4 }; /* that cause no delay */
    size_t room = THREADS_PER_CORE * platform_cores();
    size_t busy = counts->workers - counts->idle;
    size_t runnable = busy > room ? platform_runnable_threads() : 0;
    size_t competing = runnable < busy ? runnable : busy;
    return competing > room ? GRACE_STEP * (int64_t)room / (int64_t)competing : GRACE_STEP;
}

/* A thread that waits for a processor uses its grace only as far as it gets one. */
static int64_t grace_used(struct attempt *attempt)
{
    const struct thread *runner = attempt->task->runner;
    clockid_t clock;
    if (atomic_load(&attempt->returned)) {
        return 0;
    }
    if (!platform_thread_clock(runner->id, &clock)) {
        return GRACE_STEP;
    }
    int64_t before = attempt->processor_time;
    attempt->processor_time = clock_read(clock);
    if (!platform_thread_is_runnable(runner->number)) {
        /* The thread of a worker process is always blocked. */
        return attempt->stop.can_kill ? GRACE_STEP
                                      : grace_used_while_blocked(&attempt->task->pool->counts);
    }
    return before ? attempt->processor_time - before : 0;
}

/* Each step signals again: a <close> handler may wait past its time, in luv or for a command. */
static void on_grace_step(struct timer *timer, int64_t now)
{
    struct attempt *attempt = CONTAINER_OF(timer, struct attempt, timer);
    struct task *task = attempt->task;
    int signal_number = task->pool->config.environment.interrupt_signal;
    attempt->grace_left -= grace_used(attempt);
    attempt->stop.must_kill = attempt->grace_left <= 0 && attempt->stop.can_kill;
    if (task->runner->signal_expected) {
        task->has_lost_signal = !interrupt_send_again(task->runner, signal_number);
    } else {
        interrupt_send(task->runner, signal_number);
    }
    if (attempt->grace_left > 0 || attempt->stop.can_kill) {
        timer_set(attempt->task->pool, timer, now + GRACE_STEP, on_grace_step);
    } else {
        abandon(attempt->task);
    }
}

static void interrupt_running(struct task *task)
{
    struct pool *pool = task->pool;
    struct attempt *attempt = atomic_load(&task->attempt);
    thread_wake(task->runner);
    if (!attempt) {
        return; /* it will see the stop before it begins */
    }
    timer_clear(pool, &attempt->timer);
    if (!task->kind->interrupt) {
        return;
    }
    interrupt_send(task->runner, pool->config.environment.interrupt_signal);
    if (scheduler_reserve_timer(pool, task) == ADMITTED) {
        attempt->grace_left = STOP_GRACE;
        attempt->processor_time = 0;
        timer_set(pool, &attempt->timer, deadline_after(GRACE_STEP), on_grace_step);
    }
}

bool scheduler_stop(struct task *task, enum outcome outcome)
{
    ASSERT_HELD(&task->pool->lock);
    enum outcome earlier = task_stop_reason(task);
    if (task_finished(task) || earlier == OUTCOME_CANCELLED ||
        (earlier != OUTCOME_OK && outcome != OUTCOME_CANCELLED)) {
        return false;
    }
    atomic_store(&task->stop, (uint8_t)outcome);
    if (atomic_load(&task->in_tree)) {
        subtasks_cancel_all_later(task);
        task->pool->rare.cancels_subtasks = true;
    }
    if (task_status(task) != TASK_RUNNING) {
        scheduler_detach(task);
        scheduler_finish(task, outcome, CAUSE_NONE);
    } else if (earlier == OUTCOME_OK) {
        interrupt_running(task);
    }
    return true;
}

/* The runner starts the clock without the lock, so until it has, we look again once a timeout. */
static void on_timeout(struct timer *timer, int64_t now)
{
    struct attempt *attempt = CONTAINER_OF(timer, struct attempt, timer);
    struct task *task = attempt->task;
    int64_t timeout = task_settings(task).timeout;
    int64_t started = atomic_load(&attempt->clock_started);
    bool is_preparing = started == FOREVER;
    int64_t due = time_add(is_preparing ? attempt->began + PREPARATION_LIMIT : started, timeout);
    if (due <= now) {
        task->plan->timed_out_preparing = is_preparing;
        scheduler_stop(task, OUTCOME_TIMEOUT);
    } else {
        int64_t next_look = time_add(now, time_max(timeout, MILLISECOND));
        timer_set(task->pool, timer, time_min(due, next_look), on_timeout);
    }
}

void scheduler_arm_timeout(struct attempt *attempt)
{
    struct task *task = attempt->task;
    if (task_stop_reason(task) == OUTCOME_OK) {
        timer_set(task->pool, &attempt->timer, deadline_after(task_settings(task).timeout),
                  on_timeout);
    }
}
