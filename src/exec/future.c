/* What the holder of a task can do with it. */
#include "exec/locking.h"
#include "exec/subtasks.h"
#include "sync/spin.h"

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
    task->pool->effects.cancels_subtasks = true;
}

static bool may_help(const struct task *task)
{
    return task_status(task) == TASK_QUEUED && pool_is_current(task->pool) &&
           task_stop_reason(current_task()) == OUTCOME_OK;
}

bool task_help(struct task *task)
{
    if (!may_help(task)) {
        return false;
    }
    pool_lock(task->pool);
    bool queued = task_status(task) == TASK_QUEUED;
    if (queued) {
        scheduler_detach(task);
        attempt_run_here(task);
    }
    pool_unlock(task->pool);
    return queued;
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

enum wait_result task_wait(struct task *task, int64_t deadline)
{
    enum wait_result result = WAIT_DONE;
    while (!task_finished(task)) {
        if (pool_inherited(task->pool)) {
            return WAIT_INHERITED;
        }
        if (result != WAIT_DONE) {
            return result;
        }
        if (deadline == FOREVER && task_help(task)) {
            continue;
        }
        struct spinner spinner = {.deadline = deadline};
        while (!task_finished(task) && spinner_step(&spinner)) {
        }
        if (task_finished(task)) {
            break;
        }
        struct sleeper sleeper = {{.notify = wake_sleeper}, thread_self()};
        task_watch(task, &sleeper.watcher);
        if (!task_finished(task) && !(deadline == FOREVER && may_help(task))) {
            result = wait_asleep(deadline_if_external(deadline, pool_is_foreign(task->pool)));
        }
        task_unwatch(task, &sleeper.watcher);
    }
    return result == WAIT_SIGNALLED ? result : WAIT_DONE;
}
