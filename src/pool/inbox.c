#include "pool/inbox.h"

#include "pool/internal.h"

#include <stdlib.h>
#include <unistd.h>

struct slip {
    struct watcher watcher;
    struct list link; /* in one of the owner's lists */
    struct list news; /* under the lock, as is `finished` */
    bool finished;
    struct inbox *inbox;
    struct task *task;
    int64_t tag;
};

void inbox_init(struct inbox *inbox, enum decider decider)
{
    *inbox = (struct inbox){.generation = process_generation(), .decider = decider, .flag = -1};
    list_init(&inbox->candidates);
    list_init(&inbox->pending);
    list_init(&inbox->ready);
    list_init(&inbox->news);
}

static bool decides(const struct inbox *inbox, const struct task *task)
{
    return inbox->decider ==
           (task_status(task) == TASK_DONE ? DECIDED_BY_SUCCESS : DECIDED_BY_FAILURE);
}

static void set_flag(struct inbox *inbox, bool raised)
{
    if (inbox->flag >= 0 && inbox->raised != raised) {
        inbox->raised = raised;
        (raised ? platform_flag_raise : platform_flag_lower)(inbox->flag);
    }
}

static void notify(struct watcher *watcher, struct task *task)
{
    struct slip *slip = CONTAINER_OF(watcher, struct slip, watcher);
    struct inbox *inbox = slip->inbox;
    lock_acquire(&inbox->lock);
    list_remove(&slip->news);
    list_append(&inbox->news, &slip->news);
    slip->finished = task_finished(task);
    if (slip->finished) {
        set_flag(inbox, true);
    }
    if (inbox->helped && inbox->helped != slip && slip->finished && decides(inbox, task)) {
        family_doom(inbox->helped->task);
        task->pool->has_doomed = true;
        inbox->helped = NULL;
    }
    if (inbox->sleeper && (task_status(task) != TASK_DONE || --inbox->awaited == 0)) {
        thread_wake(inbox->sleeper);
        inbox->sleeper = NULL;
    }
    lock_release_inner(&inbox->lock);
}

bool inbox_may_add(const struct inbox *inbox, const struct task *task)
{
    return !process_inherited(inbox->generation) &&
           (task_finished(task) || !pool_inherited(task->pool));
}

bool inbox_add(struct inbox *inbox, struct pool *pool, struct task *task, int64_t tag)
{
    struct slip *slip = malloc(sizeof *slip);
    if (!slip) {
        return false;
    }
    *slip = (struct slip){.watcher.notify = notify, .inbox = inbox, .task = task, .tag = tag};
    task_retain(task);
    inbox->has_foreign |= pool_is_foreign(pool);
    list_init(&slip->news);
    list_append(&inbox->candidates, &slip->link);
    task_watch(task, &slip->watcher);
    return true;
}

/* With the lock. The flag stays up while there is anything to take. */
static void read_news(struct inbox *inbox)
{
    for (struct list *link; (link = list_pop(&inbox->news));) {
        struct slip *slip = CONTAINER_OF(link, struct slip, news);
        list_remove(&slip->link);
        list_append(slip->finished ? &inbox->ready : &inbox->candidates, &slip->link);
    }
    set_flag(inbox, !list_empty(&inbox->ready));
}

/* Lets go of the lock meanwhile. */
static void help_a_candidate(struct inbox *inbox)
{
    struct slip *slip = CONTAINER_OF(list_pop(&inbox->candidates), struct slip, link);
    list_append(&inbox->pending, &slip->link);
    inbox->helped = slip;
    lock_release(&inbox->lock);
    task_help(slip->task);
    lock_acquire(&inbox->lock);
    inbox->helped = NULL;
}

static enum wait_result await_news(struct inbox *inbox, int64_t deadline, size_t batch)
{
    enum wait_result result = WAIT_DONE;
    bool helps = deadline == FOREVER && thread_task();
    deadline = hopeful(deadline, inbox->has_foreign);
    lock_acquire(&inbox->lock);
    for (read_news(inbox); list_empty(&inbox->ready) && result == WAIT_DONE; read_news(inbox)) {
        if (helps && !list_empty(&inbox->candidates)) {
            help_a_candidate(inbox);
            continue;
        }
        inbox->sleeper = thread_self();
        inbox->awaited = batch;
        lock_release(&inbox->lock);
        result = batch > 1 ? wait_asleep(deadline) : wait_for_wake(deadline);
        lock_acquire(&inbox->lock);
        inbox->sleeper = NULL;
    }
    lock_release(&inbox->lock);
    return result;
}

static void refresh(struct inbox *inbox)
{
    lock_acquire(&inbox->lock);
    read_news(inbox);
    lock_release(&inbox->lock);
}

static struct task *open_slip(struct slip *slip)
{
    struct task *task = slip->task;
    list_remove(&slip->link);
    free(slip);
    return task;
}

enum wait_result inbox_take(struct inbox *inbox, int64_t deadline, size_t batch, struct task **task,
                            int64_t *tag)
{
    if (process_inherited(inbox->generation)) {
        return WAIT_INHERITED;
    }
    enum wait_result result = WAIT_TIMED_OUT;
    if (list_empty(&inbox->ready) && deadline == 0) {
        refresh(inbox);
    } else if (list_empty(&inbox->ready)) {
        result = await_news(inbox, deadline, batch);
    }
    if (list_empty(&inbox->ready) || result == WAIT_SIGNALLED) {
        return result;
    }
    struct slip *slip = CONTAINER_OF(inbox->ready.next, struct slip, link);
    *tag = slip->tag;
    *task = open_slip(slip);
    if (inbox->flag >= 0 && list_empty(&inbox->ready)) {
        refresh(inbox);
    }
    return WAIT_DONE;
}

static struct task *withdraw(struct inbox *inbox, struct slip *slip)
{
    task_unwatch(slip->task, &slip->watcher);
    lock_acquire(&inbox->lock);
    list_remove(&slip->news);
    lock_release(&inbox->lock);
    return open_slip(slip);
}

void inbox_retract(struct inbox *inbox, struct task *task)
{
    task_release(withdraw(inbox, CONTAINER_OF(task->watchers.next, struct slip, watcher.link)));
}

void inbox_destroy(struct inbox *inbox, bool cancel)
{
    list_splice(&inbox->pending, &inbox->candidates);
    list_splice(&inbox->ready, &inbox->pending);
    /* The newest first, or the pool would start each as we cancel the one before. */
    while (!list_empty(&inbox->ready) && !process_inherited(inbox->generation)) {
        struct task *task = withdraw(inbox, CONTAINER_OF(inbox->ready.previous, struct slip, link));
        if (cancel && task->pool) {
            task_cancel(task);
        }
        task_release(task);
    }
    if (inbox->flag >= 0) {
        close(inbox->flag);
    }
}

int inbox_descriptor(struct inbox *inbox)
{
    if (inbox->flag < 0 && !process_inherited(inbox->generation)) {
        lock_acquire(&inbox->lock);
        inbox->flag = platform_flag_open();
        read_news(inbox);
        lock_release(&inbox->lock);
    }
    return inbox->flag;
}
