#include "monitor/unread.h"

#include "base/process.h"
#include "monitor/group.h"

static struct list unread = {&unread, &unread};

static bool was_read(const struct task *task)
{
    return atomic_load_explicit(&task->read, memory_order_relaxed);
}

void unread_add(struct task *task)
{
    /* When everything is cancelled, a task may see another's cancel just before its own. */
    bool is_expected =
        task->outcome == OUTCOME_CANCELLED && group_was_aborted(pool_config(task->pool)->group);
    if (!was_read(task) && !is_expected) {
        process_lock(LOCK_UNREAD);
        list_append(&unread, &task->link);
        process_unlock(LOCK_UNREAD);
    }
}

/* Called with LOCK_UNREAD, which keeps a listed task alive, and lets go of it. */
static void report_and_unlock(struct task *task)
{
    bool due = !list_empty(&task->link) && !was_read(task) && !pool_inherited(task->pool);
    list_remove(&task->link);
    if (!due) {
        process_unlock(LOCK_UNREAD);
        return;
    }
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    buffer_format(&text, "unread failure: ");
    task_explain(task, task->outcome, &text);
    task->kind->report(task, &text);
    struct pool *pool = pool_retain(task->pool);
    group_count_unread(pool_config(pool)->group);
    process_unlock(LOCK_UNREAD);
    pool_warn(pool, buffer_text(&text));
    pool_release(pool);
    buffer_free(&text);
}

void unread_drop(struct task *task)
{
    process_lock(LOCK_UNREAD);
    report_and_unlock(task);
}

void unread_report(const struct pool_group *group)
{
    for (;;) {
        process_lock(LOCK_UNREAD);
        struct list *link = unread.next;
        while (link != &unread && group &&
               pool_config(CONTAINER_OF(link, struct task, link)->pool)->group != group) {
            link = link->next;
        }
        if (link == &unread) {
            process_unlock(LOCK_UNREAD);
            return;
        }
        report_and_unlock(CONTAINER_OF(link, struct task, link));
    }
}
