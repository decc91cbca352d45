#include "pool/scheduler.h"
#include "os/spin.h"
#include "pool/pool_state.h"

enum { STREAM = 8 }; /* submits between two idle spells of a worker that show a busy submitter */

#ifdef TIDEPOOL_ASSERTIONS
/* The diagram in task.h. A new task counts as scheduled, and a running one may be put back. */
static bool may_become(enum task_status from, enum task_status to)
{
    switch (to) {
    case TASK_SCHEDULED:
    case TASK_HELD:
        return from == TASK_SCHEDULED || from == TASK_RUNNING;
    case TASK_RUNNING:
        return from == TASK_SCHEDULED || from == TASK_QUEUED;
    case TASK_DONE:
        return from == TASK_SCHEDULED || from == TASK_RUNNING; /* the first, if it has no runner */
    case TASK_QUEUED:
        return from != TASK_QUEUED && from < TASK_DONE;
    default:
        return from < TASK_DONE;
    }
}
#endif

static void set_status(struct task *task, enum task_status status)
{
    ASSERT_HELD(&task->pool->lock);
    ASSERT(may_become(task_status(task), status));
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
    ASSERT_HELD(&task->pool->lock);
    struct pool *pool = task->pool;
    pool->counters.submitted += !task->is_warm_up;
    pool->tasks.unfinished++;
    if (task->plan) {
        pool->tasks.ranked += queue_priority(task) != 0;
        if (task->plan->request.repeats) {
            list_append(&pool->tasks.repeating, &task->plan->repeating);
        } else if (task_has_key(task)) {
            keys_join(&pool->tasks.keys, &task->plan->turn);
        }
        pool->tasks.external += task->plan->request.is_external;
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

/* A waiter that is a task of the same pool may now run it in place, or what holds it back. */
static void announce_queued(struct task *task)
{
    pool_wake_helpers(task->pool);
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
    if (task->pool->rate.interval > 0 && !task->is_warm_up) {
        rate_count_start(task->pool);
    }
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
        list_append(&pool->rare.unstarted, &worker->link);
    }
    return worker || !policy_may_use_idle(now, limits) ? worker : workers_claim_idle(pool);
}

void scheduler_dispatch_queue(struct pool *pool, size_t most_new_workers)
{
    ASSERT_HELD(&pool->lock);
    size_t workers_before = pool->counts.workers;
    while (pool->counts.queued > 0 && !pool->rate.is_throttled) {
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
    while (pool->counts.workers == 0 && pool->counts.queued > 0 && !pool->rate.is_throttled) {
        scheduler_finish(dequeue(pool), OUTCOME_REJECTED, CAUSE_NO_THREAD);
    }
}

/* A repeating task joins its key's line for each run, so that others get a turn in between. */
static void enqueue_or_hold(struct task *task, int64_t now)
{
    struct pool *pool = task->pool;
    struct task_plan *plan = task->plan;
    task->waiting_since = now;
    if (task_has_key(task) && plan->turn.place == TURN_NONE) {
        keys_join(&pool->tasks.keys, &plan->turn);
    }
    if (plan && plan->turn.place == TURN_WAITING) {
        list_append(&pool->tasks.held, &task->link);
        pool->counts.held++;
        set_status(task, TASK_HELD);
    } else {
        enqueue(task, false);
    }
}

void scheduler_dispatch(struct task *task, int64_t now)
{
    enqueue_or_hold(task, now);
    scheduler_dispatch_queue(task->pool, 1);
}

void scheduler_requeue(struct task *task, int64_t now)
{
    enqueue_or_hold(task, now);
    announce_queued(task);
    task->pool->effects.dispatches += task->pool->effects.dispatches != UNLIMITED;
}

void scheduler_pass_key(struct task *task)
{
    ASSERT_HELD(&task->pool->lock);
    if (task->plan->turn.place == TURN_NONE) {
        return;
    }
    struct task *next = task_of_turn(keys_leave(&task->pool->tasks.keys, &task->plan->turn));
    if (next && task_status(next) == TASK_HELD) {
        scheduler_detach(next);
        scheduler_requeue(next, next->waiting_since);
    }
}

struct task *scheduler_blocker(struct task *task, size_t *cursor)
{
    ASSERT_HELD(&task->pool->lock);
    struct task_plan *plan = task->plan;
    if (*cursor == 0 && ++*cursor && plan->turn.place == TURN_WAITING) {
        return task_of_turn(CONTAINER_OF(plan->turn.line.previous, struct turn, line));
    }
    struct task_gate *gate = task_status(task) == TASK_SCHEDULED ? plan->request.gate : NULL;
    return gate ? gate->input(gate, (*cursor)++ - 1) : NULL;
}

struct task *scheduler_next(struct worker *worker, int64_t now)
{
    ASSERT_HELD(&worker->pool->lock);
    struct pool *pool = worker->pool;
    bool may_go_on = policy_may_go_on(&pool->counts, &pool->settings.limits);
    if (pool->submit_stack_is_open && pool->counts.queued == 0) {
        submit_stack_absorb(pool, false);
    }
    if (pool->submit_stack_is_open && (pool->counts.queued == 0 || !may_go_on)) {
        submit_stack_absorb(pool, true);
    }
    struct task *task = may_go_on && !pool->rate.is_throttled ? dequeue(pool) : NULL;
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

static void dispatch_scheduled(struct task *task, int64_t now)
{
    scheduler_detach(task);
    scheduler_dispatch(task, now);
    if (task_status(task) < TASK_RUNNING) {
        announce_queued(task);
    }
}

static void on_due(struct timer *timer, int64_t now)
{
    dispatch_scheduled(CONTAINER_OF(timer, struct task_plan, timer)->task, now);
}

void scheduler_suspend(struct task *task)
{
    list_append(&task->pool->tasks.scheduled, &task->link);
    task->pool->tasks.scheduled_count++;
    set_status(task, TASK_SCHEDULED);
}

void scheduler_delay(struct task *task, int64_t due)
{
    scheduler_suspend(task);
    timer_set(task->pool, &task->plan->timer, due, on_due);
}

static void stop_being_external(struct task *task)
{
    task->pool->tasks.external -= task->plan->request.is_external;
    task->plan->request.is_external = false;
}

void scheduler_open_gate(struct task *task)
{
    const struct task *failed = task->plan->request.gate->failed;
    stop_being_external(task);
    if (!failed) {
        dispatch_scheduled(task, clock_now());
        return;
    }
    if (task_status(failed) == TASK_CANCELLED) {
        atomic_store(&task->stop, OUTCOME_CANCELLED);
    }
    scheduler_detach(task);
    scheduler_finish(task, failed->outcome, CAUSE_INPUT);
    fence_store_before_load();
    if (atomic_load_explicit(&task->read, memory_order_relaxed)) {
        task_mark_read(task); /* now for its input too */
    }
}

void gate_decide(struct task_gate *gate, const struct task *finished)
{
    if (atomic_fetch_add(&gate->steps, 1) == 1) {
        task_retain(gate->task)->pool->in_transit++;
        list_append(&finished->pool->rare.gates, &gate->link);
    }
}

/* ---- Towards its end ---- */

void scheduler_detach(struct task *task)
{
    ASSERT_HELD(&task->pool->lock);
    ASSERT(!task_finished(task));
    struct pool *pool = task->pool;
    enum task_status status = task_status(task);
    if (status == TASK_QUEUED) {
        queue_remove(&pool->tasks.queue, task);
        pool->counts.queued--;
        return;
    }
    list_remove(&task->link);
    pool->counts.held -= status == TASK_HELD;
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
    plan->ended_unwatched = list_empty(&plan->task->watchers);
    stop_being_external(plan->task);
    if (plan->task->cause != CAUSE_STUCK) { /* that one keeps its key until it returns */
        scheduler_pass_key(plan->task);
    }
    if (plan->request.settings.priority != 0 && --pool->tasks.ranked == 0) {
        heap_shrink(&pool->tasks.queue.ranks);
    }
}

void scheduler_finish(struct task *task, enum outcome outcome, enum cause cause)
{
    ASSERT(list_empty(&task->link) && task->pool->tasks.unfinished > 0);
    ASSERT(outcome != OUTCOME_PENDING && outcome < OUTCOME_COUNT);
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
    if ((cause == CAUSE_DROPPED && !task_repeats(task)) ||
        (was_to_be_cancelled && outcome == OUTCOME_CANCELLED)) {
        task_mark_read(task);
    }
    list_append(&pool->effects.finished, &task->link);
    enum task_status status = count_outcome(&pool->counters, task);
    pool->tasks.calling_back += status == TASK_FAILED && task_calls_on_error(task);
    set_status(task, status);
    for (struct list *link; (link = list_pop(&task->watchers));) {
        struct watcher *watcher = CONTAINER_OF(link, struct watcher, link);
        watcher->notify(watcher, task);
    }
}
