#include "monitor/reports.h"

#include "base/process.h"
#include "monitor/group.h"

static struct list unread = {&unread, &unread};

static bool was_read(const struct task *task)
{
    return atomic_load_explicit(&task->read, memory_order_relaxed);
}

static void describe(struct buffer *text, const char *lead, struct task *task, enum outcome outcome)
{
    buffer_format(text, "%s: ", lead);
    task_explain(task, outcome, text);
    task->kind->report(task, outcome, text);
}

static void warn(const char *lead, struct task *task, enum outcome outcome)
{
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    describe(&text, lead, task, outcome);
    pool_warn(task->pool, buffer_text(&text));
    buffer_free(&text);
}

void unread_report_run(struct task *task, enum outcome outcome)
{
    warn("a repeating task goes on", task, outcome);
}

/* Its future is seldom looked at before the program ends. */
static bool is_reported_at_once(const struct task *task)
{
    return task_repeats(task) && task->plan->ended_unwatched && !pool_config(task->pool)->on_error;
}

void unread_add(struct task *task)
{
    /* When everything is cancelled, a task may see another's cancel just before its own. */
    bool is_expected =
        task->outcome == OUTCOME_CANCELLED && group_was_aborted(pool_config(task->pool)->group);
    if (is_expected || task->cause == CAUSE_INPUT) {
        return;
    }
    if (is_reported_at_once(task)) {
        warn("a repeating task has ended", task, task->outcome);
    }
    if (!was_read(task)) {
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
    if (due) {
        group_count_unread(pool_config(task->pool)->group);
    }
    if (!due || is_reported_at_once(task)) {
        process_unlock(LOCK_UNREAD);
        return;
    }
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    describe(&text, "unread failure", task, task->outcome);
    struct pool *pool = pool_retain(task->pool);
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
