/* What the holder of a task can do with it. */
#include "pool/internal.h"

#include <stdlib.h>

void task_init(struct task *task, const struct task_kind *kind)
{
    *task = (struct task){.kind = kind, .references = 1, .heap_index = NOT_IN_HEAP};
    list_init(&task->link);
    list_init(&task->watchers);
    list_init(&task->sibling);
    list_init(&task->subtasks);
}

struct task *task_retain(struct task *task)
{
    refcount_add(&task->references);
    return task;
}

void task_release(struct task *task)
{
    if (!refcount_drop(&task->references)) {
        return;
    }
    if (task_status(task) == TASK_FAILED) {
        unread_drop(task);
    }
    struct pool *pool = task->borrows_pool ? NULL : task->pool;
    free(task->plan);
    task->kind->destroy(task);
    if (pool) {
        pool_release(pool);
    }
}

const char *task_name(const struct task *task)
{
    if (task->plan && task->plan->request.name) {
        return task->plan->request.name;
    }
    return task->kind->label ? task->kind->label(task) : "C function";
}

void task_explain(const struct task *task, enum outcome outcome, struct buffer *text)
{
    enum cause cause = task_finished(task) ? task->cause : CAUSE_NONE;
    struct task_settings settings = task_settings(task);
    buffer_format(text, "task '%s' of pool '%s' ", task_name(task), task->pool->name);
    if (cause == CAUSE_DROPPED) {
        buffer_format(text, "was dropped from a full queue by on_full");
    } else if (cause == CAUSE_NO_THREAD) {
        buffer_format(text, "could not run: no thread could be started");
    } else if (cause == CAUSE_TOO_DEEP) {
        buffer_format(text, "is nested too deep: a thread runs at most %d subtasks in place",
                      MAX_NESTING);
    } else if (outcome == OUTCOME_TIMEOUT) {
        buffer_format(text, "ran past its timeout of %g s", span_to_seconds(settings.timeout));
    } else if (outcome == OUTCOME_CANCELLED) {
        buffer_format(text, "was cancelled");
    } else if (outcome == OUTCOME_MEMORY && settings.memory_limit != UNLIMITED) {
        buffer_format(text, "ran out of memory (memory_limit is %zu bytes)", settings.memory_limit);
    } else {
        buffer_format(text, outcome == OUTCOME_MEMORY ? "ran out of memory" : "failed");
    }
    if (cause == CAUSE_STUCK) {
        buffer_format(text, "; its worker is stuck in C code or a finalizer");
    }
}

static bool stop_from_outside_the_lock(struct task *task, enum outcome outcome)
{
    if (task_finished(task) || pool_inherited(task->pool)) {
        return false;
    }
    pool_lock(task->pool);
    bool stopped = task_stop(task, outcome);
    pool_unlock(task->pool);
    return stopped;
}

bool task_cancel(struct task *task)
{
    return stop_from_outside_the_lock(task, OUTCOME_CANCELLED);
}

void task_stop_self(struct task *task, enum outcome outcome)
{
    stop_from_outside_the_lock(task, outcome);
}

void task_begin_cleanup(struct task *task)
{
    task->since = deadline_after(CLEANUP_TIME);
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

static bool may_help(const struct task *task)
{
    return task_status(task) == TASK_QUEUED && pool_is_current(task->pool) &&
           task_stop_reason(thread_task()) == OUTCOME_OK;
}

bool task_help(struct task *task)
{
    if (!may_help(task)) {
        return false;
    }
    pool_lock(task->pool);
    bool queued = task_status(task) == TASK_QUEUED;
    if (queued) {
        dequeue(task);
        task_run_here(task);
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
        while (!task_finished(task) && spin(&spinner)) {
        }
        if (task_finished(task)) {
            break;
        }
        struct sleeper sleeper = {{.notify = wake_sleeper}, thread_self()};
        task_watch(task, &sleeper.watcher);
        if (!task_finished(task) && !(deadline == FOREVER && may_help(task))) {
            result = wait_asleep(hopeful(deadline, pool_is_foreign(task->pool)));
        }
        task_unwatch(task, &sleeper.watcher);
    }
    return result == WAIT_SIGNALLED ? result : WAIT_DONE;
}
