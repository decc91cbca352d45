/* The tree of unfinished tasks and their subtasks, which may span pools.
 *
 * No task points to its parent. One that finishes puts its subtasks in its own place among its
 * siblings, so that a cancel from above still reaches them. Subtasks of a stopped task move to one
 * list, from which they are cancelled one by one with no lock held: no recursion, and never two
 * pools locked. */
#include "pool/internal.h"

static struct list doomed = {&doomed, &doomed};

/* False if the parent has been stopped, and the subtask must share its fate. */
bool family_adopt(struct task *parent, struct task *subtask)
{
    atomic_store(&parent->in_family, true);
    process_lock(LOCK_FAMILY);
    bool adopted = task_stop_reason(parent) == OUTCOME_OK;
    if (adopted) {
        atomic_store_explicit(&subtask->in_family, true, memory_order_relaxed);
        list_append(&parent->subtasks, &subtask->sibling);
    }
    process_unlock(LOCK_FAMILY);
    return adopted;
}

void family_leave(struct task *task)
{
    process_lock(LOCK_FAMILY);
    list_splice(&task->sibling, &task->subtasks);
    list_remove(&task->sibling);
    atomic_store_explicit(&task->in_family, false, memory_order_relaxed);
    process_unlock(LOCK_FAMILY);
}

void family_doom_subtasks(struct task *task)
{
    process_lock(LOCK_FAMILY);
    list_splice(&doomed, &task->subtasks);
    process_unlock(LOCK_FAMILY);
}

void family_doom(struct task *task)
{
    process_lock(LOCK_FAMILY);
    /* Only one that has yet to call family_leave may be put in a list. */
    if (atomic_load(&task->in_family) && !task_finished(task)) {
        list_remove(&task->sibling);
        list_append(&doomed, &task->sibling);
    }
    process_unlock(LOCK_FAMILY);
}

static struct task *take_doomed(void)
{
    process_lock(LOCK_FAMILY);
    struct list *link = list_pop(&doomed);
    struct task *task = link ? task_retain(CONTAINER_OF(link, struct task, sibling)) : NULL;
    process_unlock(LOCK_FAMILY);
    return task;
}

void family_cancel_doomed(void)
{
    static THREAD_LOCAL bool under_way; /* each cancel dooms more, and would call us again */
    if (under_way) {
        return;
    }
    under_way = true;
    for (struct task *task; (task = take_doomed());) {
        task_cancel(task);
        task_release(task);
    }
    under_way = false;
}
