#include "exec/pool_state.h"
#include "exec/subtasks.h"
#include "sync/interrupt.h"
#include "sync/spin.h"

#define GRACE_STEP (STOP_GRACE / 5)
enum { STREAM = 8 }; /* submits between two idle spells of a worker that show a busy submitter */

static void set_status(struct task *task, enum task_status status)
{
    atomic_store_explicit(&task->status, status, memory_order_release);
}

enum admission scheduler_reserve_timer(struct pool *pool, struct task *task)
{
    enum admission admission = task->has_timer_place ? ADMITTED : timers_reserve(pool);
    task->has_timer_place = admission == ADMITTED;
    return admission;
}

void scheduler_release_timer(struct pool *pool, struct task *task)
{
    if (task->has_timer_place) {
        task->has_timer_place = false;
        timers_unreserve(pool);
    }
}

void scheduler_accept(struct task *task)
{
    struct pool *pool = task->pool;
    pool->counters.submitted += !task->is_warm_up;
    pool->tasks.unfinished++;
    if (task->plan) {
        pool->tasks.ranked += queue_priority(task) != 0;
        if (task->plan->request.repeats) {
            list_append(&pool->tasks.repeating, &task->plan->repeating);
        }
    }
}

/* ---- Towards a worker ---- */

static void enqueue(struct task *task, bool in_front)
{
    queue_push(&task->pool->tasks.queue, task, in_front);
    task->pool->counts.queued++;
    set_status(task, TASK_QUEUED);
}

static struct task *dequeue(struct pool *pool)
{
    struct task *task = queue_next(&pool->tasks.queue);
    if (task) {
        queue_remove(&pool->tasks.queue, task);
        pool->counts.queued--;
    }
    return task;
}

/* A waiter that is a task of the same pool may now run it in place. */
static void announce_queued(struct task *task)
{
    LIST_EACH(link, &task->watchers) {
        struct watcher *watcher = CONTAINER_OF(link, struct watcher, link);
        watcher->notify(watcher, task);
    }
}

void scheduler_start(struct task *task, struct thread *runner)
{
    task->runner = runner;
    list_append(&task->pool->tasks.running, &task->link);
    set_status(task, TASK_RUNNING);
}

void scheduler_hand(struct worker *worker, struct task *task)
{
    scheduler_start(task, &worker->thread);
    atomic_store_explicit(&worker->handed, task, memory_order_release);
    thread_wake(&worker->thread);
}

static struct worker *find_worker(struct pool *pool, const struct pool_counts *now, bool may_spawn)
{
    const struct limits *limits = &pool->settings.limits;
    struct worker *worker = NULL;
    if (may_spawn && policy_place(now, limits) == PLACE_ON_NEW &&
        (worker = workers_reserve(pool))) {
        list_append(&pool->effects.unstarted, &worker->link);
    }
    return worker || !policy_may_use_idle(now, limits) ? worker : workers_claim_idle(pool);
}

void scheduler_dispatch_queue(struct pool *pool, size_t most_new_workers)
{
    size_t workers_before = pool->counts.workers;
    while (pool->counts.queued > 0) {
        struct pool_counts without_next = pool->counts;
        without_next.queued--;
        bool may_spawn = pool->counts.workers - workers_before < most_new_workers;
        struct worker *worker = find_worker(pool, &without_next, may_spawn);
        if (!worker) {
            break;
        }
        scheduler_hand(worker, dequeue(pool));
    }
    /* No worker lives and none could be made, so nobody would ever come for these. */
    while (pool->counts.workers == 0 && pool->counts.queued > 0) {
        scheduler_finish(dequeue(pool), OUTCOME_REJECTED, CAUSE_NO_THREAD);
    }
}

void scheduler_dispatch(struct task *task, int64_t now)
{
    task->waiting_since = now;
    enqueue(task, false);
    scheduler_dispatch_queue(task->pool, 1);
}

struct task *scheduler_next(struct worker *worker, int64_t now)
{
    struct pool *pool = worker->pool;
    bool may_go_on = policy_may_go_on(&pool->counts, &pool->settings.limits);
    if (pool->submit_stack_is_open && pool->counts.queued == 0) {
        submit_stack_absorb(pool, false);
    }
    if (pool->submit_stack_is_open && (pool->counts.queued == 0 || !may_go_on)) {
        submit_stack_absorb(pool, true);
    }
    struct task *task = may_go_on ? dequeue(pool) : NULL;
    if (task) {
        scheduler_start(task, &worker->thread);
        return task;
    }
    if (pool->counters.submitted - worker->submitted_when_idle > STREAM) {
        spinner_resume_yielding(); /* it yielded to a submitter, whom a sleeper would only slow */
    }
    worker->submitted_when_idle = pool->counters.submitted;
    workers_add_idle(worker, now);
    return NULL;
}

void scheduler_put_back(struct task *task)
{
    scheduler_detach(task);
    if (task_stop_reason(task) != OUTCOME_OK) {
        scheduler_finish(task, task_stop_reason(task), CAUSE_NONE);
    } else {
        enqueue(task, true);
        announce_queued(task);
    }
}

static void on_due(struct timer *timer, int64_t now)
{
    struct task *task = CONTAINER_OF(timer, struct task_plan, timer)->task;
    scheduler_detach(task);
    scheduler_dispatch(task, now);
    if (task_status(task) == TASK_QUEUED) {
        announce_queued(task);
    }
}

void scheduler_delay(struct task *task, int64_t due)
{
    list_append(&task->pool->tasks.scheduled, &task->link);
    task->pool->tasks.scheduled_count++;
    set_status(task, TASK_SCHEDULED);
    timer_set(task->pool, &task->plan->timer, due, on_due);
}

/* ---- Towards its end ---- */

void scheduler_detach(struct task *task)
{
    struct pool *pool = task->pool;
    enum task_status status = task_status(task);
    if (status == TASK_QUEUED) {
        queue_remove(&pool->tasks.queue, task);
        pool->counts.queued--;
        return;
    }
    list_remove(&task->link);
    if (status == TASK_SCHEDULED) {
        pool->tasks.scheduled_count--;
        timer_clear(pool, &task->plan->timer);
    }
}

static enum task_status count_outcome(struct counters *counters, const struct task *task)
{
    if (task->outcome == OUTCOME_OK) {
        counters->completed += !task->is_warm_up;
        return TASK_DONE;
    }
    if (task->outcome == OUTCOME_CANCELLED && task_stop_reason(task) == OUTCOME_CANCELLED) {
        counters->cancelled += !task->is_warm_up;
        return TASK_CANCELLED;
    }
    counters->failed += !task->is_warm_up;
    counters->rejected += task->cause == CAUSE_DROPPED || task->cause == CAUSE_NO_THREAD;
    return TASK_FAILED;
}

static void retire_plan(struct pool *pool, struct task_plan *plan)
{
    /* Its own worker is waited for anyway, unless it is in a task that may get stuck. */
    plan->request.calls_back &= !worker_of(pool, thread_self()) || stop_current();
    pool->tasks.calling_back += plan->request.calls_back;
    list_remove(&plan->repeating);
    if (plan->request.settings.priority != 0 && --pool->tasks.ranked == 0) {
        heap_shrink(&pool->tasks.queue.ranks);
    }
}

void scheduler_finish(struct task *task, enum outcome outcome, enum cause cause)
{
    struct pool *pool = task->pool;
    task->outcome = (uint8_t)outcome;
    task->cause = (uint8_t)cause;
    pool->tasks.unfinished--;
    scheduler_release_timer(pool, task);
    if (task->plan) {
        retire_plan(pool, task->plan);
    }
    /* A subtask may see a sibling's cancel just before its own arrives. */
    bool was_to_be_cancelled =
        atomic_load_explicit(&task->in_tree, memory_order_relaxed) && subtasks_leave(task);
    if (cause == CAUSE_DROPPED || (was_to_be_cancelled && outcome == OUTCOME_CANCELLED)) {
        task_mark_read(task);
    }
    list_append(&pool->effects.finished, &task->link);
    set_status(task, count_outcome(&pool->counters, task));
    for (struct list *link; (link = list_pop(&task->watchers));) {
        struct watcher *watcher = CONTAINER_OF(link, struct watcher, link);
        watcher->notify(watcher, task);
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
    /* For commands that its <close> handlers started. */
    interrupt_send(task->runner, pool->config.environment.interrupt_signal);
    scheduler_detach(task_retain(task));
    scheduler_finish(task, task_stop_reason(task), CAUSE_STUCK);
    scheduler_dispatch_queue(pool, 1);
}

/* A thread that waits for a processor uses its grace only as far as it gets one. */
static int64_t grace_used(struct attempt *attempt)
{
    const struct thread *runner = attempt->task->runner;
    clockid_t clock;
    if (atomic_load(&attempt->returned) || pthread_getcpuclockid(runner->id, &clock) != 0) {
        return 0;
    }
    int64_t before = attempt->processor_time;
    attempt->processor_time = clock_read(clock);
    if (!platform_thread_is_runnable(runner->number)) {
        return GRACE_STEP;
    }
    return before ? attempt->processor_time - before : 0;
}

static void on_grace_step(struct timer *timer, int64_t now)
{
    struct attempt *attempt = CONTAINER_OF(timer, struct attempt, timer);
    attempt->grace_left -= grace_used(attempt);
    if (attempt->grace_left > 0) {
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
    enum outcome earlier = task_stop_reason(task);
    if (task_finished(task) || earlier == OUTCOME_CANCELLED ||
        (earlier != OUTCOME_OK && outcome != OUTCOME_CANCELLED)) {
        return false;
    }
    atomic_store(&task->stop, (uint8_t)outcome);
    if (atomic_load(&task->in_tree)) {
        subtasks_cancel_all_later(task);
        task->pool->effects.cancels_subtasks = true;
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

static int64_t retry_delay(const struct task_plan *plan)
{
    int64_t delay = plan->request.settings.retry_delay;
    for (int64_t i = 0; i < plan->retries_used && delay > 0 && delay < FOREVER; i++) {
        delay = time_add(delay, delay);
    }
    return delay;
}

static int64_t next_tick(const struct task_plan *plan, int64_t now)
{
    int64_t period = plan->request.delay;
    int64_t last = plan->request.fixed_delay ? now : now - (now - plan->due) % period;
    return time_add(last, period);
}

/* False if the task is to end with this outcome. */
static bool run_again(struct task *task, enum outcome outcome, int64_t now)
{
    struct task_plan *plan = task->plan;
    bool retries = (outcome == OUTCOME_ERROR || outcome == OUTCOME_TIMEOUT) &&
                   plan->retries_used < plan->request.settings.retries;
    if (!retries && !(outcome == OUTCOME_OK && plan->request.repeats)) {
        return false;
    }
    atomic_store(&task->stop, OUTCOME_OK);
    if (!retries) {
        plan->retries_used = 0;
        plan->due = next_tick(plan, now);
        scheduler_delay(task, plan->due);
        return true;
    }
    int64_t delay = retry_delay(plan);
    plan->retries_used++;
    if (delay > 0) {
        scheduler_delay(task, time_add(now, delay));
    } else {
        task->waiting_since = now;
        enqueue(task, false);
        announce_queued(task);
    }
    return true;
}

void scheduler_end_attempt(struct attempt *attempt)
{
    struct task *task = attempt->task;
    enum outcome stop = task_stop_reason(task);
    enum outcome outcome = stop != OUTCOME_OK ? stop : attempt->outcome;
    if (task->has_timer_place) {
        timer_clear(task->pool, &attempt->timer);
    }
    atomic_store_explicit(&task->attempt, NULL, memory_order_relaxed);
    scheduler_detach(task);
    if (!task->plan || !run_again(task, outcome, attempt->ended)) {
        scheduler_finish(task, outcome, CAUSE_NONE);
    }
}
