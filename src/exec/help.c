#include "exec/locking.h"

static void wake_helper(struct watcher *watcher, struct task *task)
{
    (void)task;
    thread_wake(CONTAINER_OF(watcher, struct helper, watcher)->thread);
}

void helper_reset(struct helper *helper)
{
    if (helper->watched) {
        pool_lock(helper->watched->pool);
        list_remove(&helper->watcher.link);
        pool_unlock(helper->watched->pool);
        task_release(helper->watched);
    }
    if (helper->throttled) {
        pool_lock(helper->throttled);
        list_remove(&helper->link);
        pool_unlock(helper->throttled);
    }
    *helper = (struct helper){0};
}

/* With the lock. Unless it gives HELP_GIVEN, it may set `blocker` to a new reference. */
static enum help help_one(struct task *task, struct helper *helper, bool is_target,
                          struct task **blocker)
{
    struct pool *pool = task->pool;
    if (task_status(task) == TASK_QUEUED && pool_is_current(pool)) {
        if (!pool->rate.is_throttled) {
            scheduler_detach(task);
            attempt_run_here(task);
            helper->has_run_a_task = true;
            return HELP_GIVEN;
        }
        if (!helper->throttled) {
            helper->throttled = pool;
            list_append(&pool->helpers, &helper->link);
        }
    } else if (task_finished(task)) {
        return HELP_GIVEN;
    } else if ((*blocker = scheduler_blocker(task))) {
        task_retain(*blocker);
        return HELP_LATER;
    } else if (is_target) {
        return HELP_NOT_NEEDED;
    }
    if (!helper->watched) {
        helper->watched = task_retain(task);
        list_append(&task->watchers, &helper->watcher.link);
    }
    return HELP_LATER;
}

static bool may_help(const struct task *task)
{
    const struct task *self = current_task();
    return self && task_stop_reason(self) == OUTCOME_OK && !task_finished(task);
}

/* The way down a chain is kept, so that running all of it takes linear time. */
enum help task_help(struct task *task, struct helper *helper)
{
    if (!may_help(task) ||
        (!task->plan && !(task_status(task) == TASK_QUEUED && pool_is_current(task->pool)))) {
        return HELP_NOT_NEEDED;
    }
    helper->thread = thread_self();
    helper->watcher.notify = wake_helper;
    struct task *storage[8];
    struct buffer path = BUFFER_OVER(storage);
    struct task *next = task_retain(task);
    enum help help = HELP_GIVEN;
    while (next && may_help(task)) {
        struct task *blocker = NULL;
        bool has_room = buffer_reserve(&path, sizeof(struct task *));
        pool_lock(next->pool);
        help = help_one(next, helper, next == task, &blocker);
        pool_unlock(next->pool);
        if (blocker && has_room) {
            buffer_append(&path, &next, sizeof(struct task *));
        } else {
            task_release(next);
        }
        next = blocker;
        if (help == HELP_GIVEN && path.size > 0) {
            path.size -= sizeof(struct task *);
            memcpy(&next, path.data + path.size, sizeof(struct task *));
        }
    }
    if (next) {
        task_release(next);
    }
    for (size_t i = 0; i < path.size / sizeof(struct task *); i++) {
        task_release(((struct task **)path.data)[i]);
    }
    buffer_free(&path);
    return help;
}
