/* What the holder of a task can do with it. */
#include "os/spin.h"
#include "pool/locking.h"
#include "pool/scheduler.h"

bool task_cancel(struct task *task)
{
    return pool_stop_task(task, OUTCOME_CANCELLED);
}

void task_watch(struct task *task, struct watcher *watcher)
{
    list_init(&watcher->link);
    if (!task->pool) {
        list_append(&task->watchers, &watcher->link);
        return;
    }
    if (task_finished(task)) {
        watcher->notify(watcher, task);
        return;
    }
    pool_lock(task->pool);
    if (task_finished(task)) {
        watcher->notify(watcher, task);
    } else {
        list_append(&task->watchers, &watcher->link);
    }
    pool_unlock(task->pool);
}

void task_unwatch(struct task *task, struct watcher *watcher)
{
    bool shared = task->pool && !pool_inherited(task->pool);
    if (shared) {
        pool_lock(task->pool);
    }
    list_remove(&watcher->link);
    if (shared) {
        pool_unlock(task->pool);
    }
}

void watcher_cancel_subtask(const struct task *task, struct task *subtask)
{
    subtasks_cancel_later(subtask);
    task->pool->rare.cancels_subtasks = true;
}

void task_complete(struct task *task, enum outcome outcome)
{
    struct pool *pool = task->pool;
    pool_lock(pool);
    if (!task_finished(task)) {
        counters_add_attempt(&pool->counters, 0, clock_now() - task->waiting_since);
        scheduler_detach(task);
        scheduler_finish(task, outcome, CAUSE_NONE);
    }
    pool_unlock(pool);
}

struct sleeper {
    struct watcher watcher;
    struct thread *thread;
};

static void wake_sleeper(struct watcher *watcher, struct task *task)
{
    (void)task;
    thread_wake(CONTAINER_OF(watcher, struct sleeper, watcher)->thread);
}

/* It watches before it tries to help, so that it misses no change in between. */
static enum wait_result help_or_sleep(struct task *task, struct helper *helper, int64_t deadline)
{
    enum wait_result result = WAIT_DONE;
    struct thread *self = thread_self();
    struct sleeper sleeper = {{.notify = wake_sleeper}, self};
    task_watch(task, &sleeper.watcher);
    if (!(deadline == FOREVER && task_help(task, helper) == HELP_GIVEN) && !task_finished(task)) {
        self->awaited = task;
        self->awaited_name = task_name(task);
        result = wait_asleep(deadline_if_external(deadline, pool_is_foreign(task->pool)), "task");
        self->awaited = NULL;
        self->awaited_name = NULL;
    }
    task_unwatch(task, &sleeper.watcher);
    return result;
}

enum wait_result task_wait(struct task *task, int64_t deadline)
{
    ASSERT_NO_LOCK();
    if (task_finished(task)) {
        return WAIT_DONE;
    }
    enum wait_result result = pool_inherited(task->pool) ? WAIT_INHERITED : WAIT_DONE;
    struct helper helper = {0};
    while (!task_finished(task) && result == WAIT_DONE) {
        if (deadline == FOREVER && task_help(task, &helper) == HELP_GIVEN) {
            continue;
        }
        /* A repeating task that fails must see that it has a waiter. */
        struct spinner spinner = {.deadline = deadline};
        while (!task_finished(task) && !task_repeats(task) && spinner_step(&spinner)) {
        }
        if (!task_finished(task)) {
            result = help_or_sleep(task, &helper, deadline);
        }
    }
    helper_reset(&helper);
    return task_finished(task) && result != WAIT_SIGNALLED ? WAIT_DONE : result;
}
