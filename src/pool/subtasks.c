#include "pool/scheduler.h"

#include "os/forks.h"

static struct list pending_cancel = {&pending_cancel, &pending_cancel};

static enum global_lock lock_of(const struct task *task)
{
    return LOCK_TREE + task->tree_lock;
}

/* A tree takes the lock of the thread that plants it, so two workers' trees seldom share one. */
static uint8_t own_tree_lock(void)
{
    static atomic_uint threads_seen;
    static THREAD_LOCAL unsigned number;
    number = number ? number : ++threads_seen;
    return number % TREE_LOCKS;
}

bool subtasks_add(struct task *parent, struct task *subtask)
{
    /* One that was given up has left its tree, and is stopped, so it plants none. */
    if (!atomic_load(&parent->in_tree)) {
        if (task_stop_reason(parent) != OUTCOME_OK) {
            return false;
        }
        parent->tree_lock = own_tree_lock();
        atomic_store(&parent->in_tree, true);
    }
    global_lock(lock_of(parent));
    bool added = task_stop_reason(parent) == OUTCOME_OK;
    if (added) {
        subtask->tree_lock = parent->tree_lock;
        atomic_store_explicit(&subtask->in_tree, true, memory_order_release);
        list_append(&parent->subtasks, &subtask->sibling);
    }
    global_unlock(lock_of(parent));
    return added;
}

static void mark_as_shared(struct list *subtasks, bool cancels)
{
    LIST_EACH(link, subtasks) {
        struct task *subtask = CONTAINER_OF(link, struct task, sibling);
        subtask->is_in_shared_list = true;
        subtask->cancel_pending |= cancels;
    }
}

bool subtasks_leave(struct task *task)
{
    global_lock(lock_of(task));
    if (task->is_in_shared_list) {
        mark_as_shared(&task->subtasks, false);
        global_lock(LOCK_PENDING_CANCELS);
    }
    list_splice(&task->sibling, &task->subtasks);
    list_remove(&task->sibling);
    if (task->is_in_shared_list) {
        global_unlock(LOCK_PENDING_CANCELS);
    }
    atomic_store_explicit(&task->in_tree, false, memory_order_relaxed);
    bool was_pending = task->cancel_pending;
    global_unlock(lock_of(task));
    return was_pending;
}

void subtasks_cancel_all_later(struct task *parent)
{
    global_lock(lock_of(parent));
    mark_as_shared(&parent->subtasks, true);
    global_lock(LOCK_PENDING_CANCELS);
    list_splice(&pending_cancel, &parent->subtasks);
    global_unlock(LOCK_PENDING_CANCELS);
    global_unlock(lock_of(parent));
}

void subtasks_cancel_later(struct task *subtask)
{
    if (!atomic_load(&subtask->in_tree)) {
        return;
    }
    global_lock(lock_of(subtask));
    /* Only one that has yet to call subtasks_leave may be put in a list. */
    if (atomic_load(&subtask->in_tree) && !task_finished(subtask)) {
        subtask->is_in_shared_list = true;
        global_lock(LOCK_PENDING_CANCELS);
        list_remove(&subtask->sibling);
        list_append(&pending_cancel, &subtask->sibling);
        global_unlock(LOCK_PENDING_CANCELS);
    }
    global_unlock(lock_of(subtask));
}

struct task *subtasks_take_pending_cancel(void)
{
    global_lock(LOCK_PENDING_CANCELS);
    struct list *link = list_pop(&pending_cancel);
    struct task *task = link ? task_retain(CONTAINER_OF(link, struct task, sibling)) : NULL;
    global_unlock(LOCK_PENDING_CANCELS);
    return task;
}
