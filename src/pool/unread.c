/* Failures that nobody has read. Each is reported once: when its task is freed, or at exit. */
#include "pool/domain.h"
#include "pool/internal.h"

static struct list unread = {&unread, &unread};

static bool was_read(const struct task *task)
{
    return atomic_load_explicit(&task->read, memory_order_relaxed);
}

void unread_add(struct task *task)
{
    if (!was_read(task)) {
        process_lock(LOCK_UNREAD);
        list_append(&unread, &task->sibling);
        process_unlock(LOCK_UNREAD);
    }
}

/* Called with LOCK_UNREAD, which keeps a listed task alive, and lets go of it. */
static void report_and_unlock(struct task *task)
{
    bool due = !list_empty(&task->sibling) && !was_read(task) && !pool_inherited(task->pool);
    list_remove(&task->sibling);
    if (!due) {
        process_unlock(LOCK_UNREAD);
        return;
    }
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    buffer_format(&text, "unread failure: ");
    task_explain(task, task->outcome, &text);
    if (task->kind->report) {
        task->kind->report(task, &text);
    }
    struct pool *pool = pool_retain(task->pool);
    domain_count_unread(pool->domain);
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

void domain_report_unread(const struct domain *domain)
{
    for (;;) {
        process_lock(LOCK_UNREAD);
        struct list *link = unread.next;
        while (link != &unread && domain &&
               CONTAINER_OF(link, struct task, sibling)->pool->domain != domain) {
            link = link->next;
        }
        if (link == &unread) {
            process_unlock(LOCK_UNREAD);
            return;
        }
        report_and_unlock(CONTAINER_OF(link, struct task, sibling));
    }
}
