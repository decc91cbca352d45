/* A task's changes of status, all under its pool's lock. */
#include "pool/internal.h"

void task_notify(struct task *task)
{
    LIST_EACH(link, &task->watchers) {
        struct watcher *watcher = CONTAINER_OF(link, struct watcher, link);
        watcher->notify(watcher, task);
    }
}

void task_start(struct task *task, struct thread *runner)
{
    task->runner = runner;
    list_append(&task->pool->running, &task->link);
    atomic_store_explicit(&task->status, TASK_RUNNING, memory_order_release);
}

void task_schedule(struct task *task, int64_t due)
{
    list_append(&task->pool->scheduled, &task->link);
    task->pool->scheduled_count++;
    atomic_store_explicit(&task->status, TASK_SCHEDULED, memory_order_release);
    timer_set(task, due);
}

/* Takes an unfinished task out of wherever its status has put it. */
void task_detach(struct task *task)
{
    enum task_status status = task_status(task);
    if (status == TASK_QUEUED) {
        dequeue(task);
        return;
    }
    if (status == TASK_SCHEDULED) {
        task->pool->scheduled_count--;
    }
    list_remove(&task->link);
    if (task->timed) {
        timer_clear(task);
    }
}

static enum task_status count_outcome(struct pool *pool, struct task *task)
{
    if (task->outcome == OUTCOME_OK) {
        pool->completed++;
        return TASK_DONE;
    }
    if (task->outcome == OUTCOME_CANCELLED && task_stop_reason(task) == OUTCOME_CANCELLED) {
        pool->cancelled++;
        return TASK_CANCELLED;
    }
    pool->failed++;
    pool->rejected += task->cause == CAUSE_DROPPED || task->cause == CAUSE_NO_THREAD;
    if (task->cause == CAUSE_DROPPED || task->outcome == OUTCOME_CANCELLED) {
        task_mark_read(task);
    }
    return TASK_FAILED;
}

/* The one way that a task ends. It has been detached. */
void task_finish(struct task *task, enum outcome outcome, enum cause cause)
{
    struct pool *pool = task->pool;
    task->outcome = (uint8_t)outcome;
    task->cause = (uint8_t)cause;
    pool->unfinished--;
    timer_unreserve(pool, task);
    if (task->plan) {
        /* Its own worker is waited for anyway, unless it is in a task that may get stuck. */
        const struct worker *self = thread_self()->worker;
        task->plan->request.calls_back &= !self || self->pool != pool || thread_task();
        pool->calling_back += task->plan->request.calls_back;
        list_remove(&task->plan->repeating);
        if (queue_priority(task) != 0 && --pool->ranked == 0) {
            heap_shrink(&pool->queue.ranks);
        }
    }
    if (atomic_load_explicit(&task->in_family, memory_order_relaxed)) {
        family_leave(task);
    }
    list_append(&pool->settled, &task->link);
    atomic_store_explicit(&task->status, count_outcome(pool, task), memory_order_release);
    for (struct list *link; (link = list_pop(&task->watchers));) {
        struct watcher *watcher = CONTAINER_OF(link, struct watcher, link);
        watcher->notify(watcher, task);
    }
}

/* Resolves the future of a task that will not stop. Its runner keeps a reference, and its place
 * under the cap, until it returns. */
void task_abandon(struct task *task)
{
    struct pool *pool = task->pool;
    struct worker *worker = task->runner->worker;
    if (worker && worker->pool == pool && worker->abandoned++ == 0) {
        pool->census.stuck++;
        pool->blocked -= worker->blocked;
    }
    interrupt_send(task); /* for commands that its <close> handlers started */
    task_detach(task_retain(task));
    task_finish(task, task_stop_reason(task), CAUSE_STUCK);
    dispatch_queue(pool, 1);
}

static void interrupt_running(struct task *task)
{
    thread_wake(task->runner);
    if (!task->kind->interrupt || !atomic_load(&task->began)) {
        timer_clear(task);
        return;
    }
    interrupt_send(task);
    if (timer_reserve(task->pool, task) == ADMITTED) {
        timer_set(task, deadline_after(STOP_GRACE));
    }
}

/* A cancel overrules any other stop, which a retry could otherwise undo. */
bool task_stop(struct task *task, enum outcome outcome)
{
    enum outcome earlier = task_stop_reason(task);
    if (task_finished(task) || earlier == OUTCOME_CANCELLED ||
        (earlier != OUTCOME_OK && outcome != OUTCOME_CANCELLED)) {
        return false;
    }
    atomic_store(&task->stop, (uint8_t)outcome);
    if (atomic_load(&task->in_family)) {
        family_doom_subtasks(task);
        task->pool->has_doomed = true;
    }
    if (task_status(task) != TASK_RUNNING) {
        task_detach(task);
        task_finish(task, outcome, CAUSE_NONE);
    } else if (earlier == OUTCOME_OK) {
        interrupt_running(task);
    }
    return true;
}
