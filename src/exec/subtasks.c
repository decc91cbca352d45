#include "exec/scheduler.h"

#include "base/process.h"

static struct list pending_cancel = {&pending_cancel, &pending_cancel};

bool subtasks_add(struct task *parent, struct task *subtask)
{
    atomic_store(&parent->in_tree, true);
    process_lock(LOCK_SUBTASKS);
    bool added = task_stop_reason(parent) == OUTCOME_OK;
    if (added) {
        atomic_store_explicit(&subtask->in_tree, true, memory_order_relaxed);
        list_append(&parent->subtasks, &subtask->sibling);
    }
    process_unlock(LOCK_SUBTASKS);
    return added;
}

bool subtasks_leave(struct task *task)
{
    process_lock(LOCK_SUBTASKS);
    list_splice(&task->sibling, &task->subtasks);
    list_remove(&task->sibling);
    atomic_store_explicit(&task->in_tree, false, memory_order_relaxed);
    bool was_pending = task->cancel_pending;
    process_unlock(LOCK_SUBTASKS);
    return was_pending;
}

void subtasks_cancel_all_later(struct task *parent)
{
    process_lock(LOCK_SUBTASKS);
    LIST_EACH(link, &parent->subtasks) {
        CONTAINER_OF(link, struct task, sibling)->cancel_pending = true;
    }
    list_splice(&pending_cancel, &parent->subtasks);
    process_unlock(LOCK_SUBTASKS);
}

void subtasks_cancel_later(struct task *subtask)
{
    process_lock(LOCK_SUBTASKS);
    /* Only one that has yet to call subtasks_leave may be put in a list. */
    if (atomic_load(&subtask->in_tree) && !task_finished(subtask)) {
        list_remove(&subtask->sibling);
        list_append(&pending_cancel, &subtask->sibling);
    }
    process_unlock(LOCK_SUBTASKS);
}

struct task *subtasks_take_pending_cancel(void)
{
    process_lock(LOCK_SUBTASKS);
    struct list *link = list_pop(&pending_cancel);
    struct task *task = link ? task_retain(CONTAINER_OF(link, struct task, sibling)) : NULL;
    process_unlock(LOCK_SUBTASKS);
    return task;
}
