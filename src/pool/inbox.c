#include "pool/inbox.h"

#include "os/forks.h"

#include <stdlib.h>
#include <unistd.h>

struct inbox_entry {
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
    *inbox = (struct inbox){.generation = fork_generation(), .decider = decider, .flag = NO_FLAG};
    list_init(&inbox->candidates);
    list_init(&inbox->pending);
    list_init(&inbox->blocked);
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
    ASSERT_HELD(&inbox->lock);
    if (inbox->flag.readable >= 0 && inbox->raised != raised) {
        inbox->raised = raised;
        (raised ? platform_flag_raise : platform_flag_lower)(inbox->flag);
    }
}

static void notify(struct watcher *watcher, struct task *task)
{
    struct inbox_entry *entry = CONTAINER_OF(watcher, struct inbox_entry, watcher);
    struct inbox *inbox = entry->inbox;
    lock_acquire(&inbox->lock);
    list_remove(&entry->news);
    list_append(&inbox->news, &entry->news);
    entry->finished = task_finished(task);
    if (entry->finished) {
        set_flag(inbox, true);
    }
    if (inbox->helped && inbox->helped != entry && entry->finished && decides(inbox, task)) {
        watcher_cancel_subtask(task, inbox->helped->task);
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
    return !is_from_before_fork(inbox->generation) &&
           (task_finished(task) || !pool_inherited(task->pool));
}

bool inbox_add(struct inbox *inbox, struct pool *pool, struct task *task, int64_t tag)
{
    struct inbox_entry *entry = malloc(sizeof *entry);
    if (!entry) {
        return false;
    }
    *entry =
        (struct inbox_entry){.watcher.notify = notify, .inbox = inbox, .task = task, .tag = tag};
    task_retain(task);
    inbox->has_foreign |= pool_is_foreign(pool);
    list_init(&entry->news);
    list_append(&inbox->candidates, &entry->link);
    task_watch(task, &entry->watcher);
    return true;
}

/* With the lock. The flag stays up while there is anything to take. */
static void read_news(struct inbox *inbox)
{
    ASSERT_HELD(&inbox->lock);
    for (struct list *link; (link = list_pop(&inbox->news));) {
        struct inbox_entry *entry = CONTAINER_OF(link, struct inbox_entry, news);
        list_remove(&entry->link);
        list_append(entry->finished ? &inbox->ready : &inbox->candidates, &entry->link);
    }
    set_flag(inbox, !list_empty(&inbox->ready));
}

static void try_blocked_again(struct inbox *inbox, struct helper *helper)
{
    helper->has_nothing_to_run = false;
    list_splice(inbox->candidates.next, &inbox->blocked);
}

/* Lets go of the lock meanwhile. */
static void help_a_candidate(struct inbox *inbox, struct helper *helper)
{
    struct inbox_entry *entry =
        CONTAINER_OF(list_pop(&inbox->candidates), struct inbox_entry, link);
    inbox->helped = entry;
    lock_release(&inbox->lock);
    enum help help = task_help(entry->task, helper);
    bool is_worth_a_try = help != HELP_NOT_NEEDED && !task_finished(entry->task);
    list_append(is_worth_a_try ? &inbox->blocked : &inbox->pending, &entry->link);
    if (help == HELP_GIVEN) {
        try_blocked_again(inbox, helper);
    }
    lock_acquire(&inbox->lock);
    inbox->helped = NULL;
}

static enum wait_result await_news(struct inbox *inbox, int64_t deadline, size_t batch)
{
    enum wait_result result = WAIT_DONE;
    bool helps = (deadline == FOREVER || inbox->always_helps) && current_task();
    struct helper helper = {0};
    deadline = deadline_if_external(deadline, inbox->has_foreign);
    lock_acquire(&inbox->lock);
    for (read_news(inbox); list_empty(&inbox->ready) && result == WAIT_DONE; read_news(inbox)) {
        if (helps && !list_empty(&inbox->candidates) && !helper.has_nothing_to_run) {
            help_a_candidate(inbox, &helper);
            continue;
        }
        if (inbox->is_interrupted) {
            inbox->is_interrupted = false;
            result = WAIT_TIMED_OUT;
            break;
        }
        inbox->sleeper = thread_self();
        inbox->awaited = batch;
        lock_release(&inbox->lock);
        result = (batch > 1 ? wait_asleep : wait_for_wake)(deadline, "other tasks");
        try_blocked_again(inbox, &helper);
        lock_acquire(&inbox->lock);
        inbox->sleeper = NULL;
    }
    lock_release(&inbox->lock);
    try_blocked_again(inbox, &helper);
    helper_reset(&helper);
    return result;
}

void inbox_interrupt(void *object)
{
    struct inbox *inbox = object;
    lock_acquire(&inbox->lock);
    inbox->is_interrupted = true;
    if (inbox->sleeper) {
        thread_wake(inbox->sleeper);
        inbox->sleeper = NULL;
    }
    lock_release_inner(&inbox->lock);
}

static void refresh(struct inbox *inbox)
{
    lock_acquire(&inbox->lock);
    read_news(inbox);
    lock_release(&inbox->lock);
}

static struct task *remove_entry(struct inbox_entry *entry)
{
    struct task *task = entry->task;
    list_remove(&entry->link);
    free(entry);
    return task;
}

enum wait_result inbox_take(struct inbox *inbox, int64_t deadline, size_t batch, struct task **task,
                            int64_t *tag)
{
    if (is_from_before_fork(inbox->generation)) {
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
    struct inbox_entry *entry = CONTAINER_OF(inbox->ready.next, struct inbox_entry, link);
    *tag = entry->tag;
    *task = remove_entry(entry);
    if (inbox->flag.readable >= 0 && list_empty(&inbox->ready)) {
        refresh(inbox);
    }
    return WAIT_DONE;
}

static struct task *withdraw(struct inbox *inbox, struct inbox_entry *entry)
{
    task_unwatch(entry->task, &entry->watcher);
    lock_acquire(&inbox->lock);
    list_remove(&entry->news);
    lock_release(&inbox->lock);
    return remove_entry(entry);
}

void inbox_retract(struct inbox *inbox, struct task *task)
{
    task_release(
        withdraw(inbox, CONTAINER_OF(task->watchers.next, struct inbox_entry, watcher.link)));
}

void inbox_destroy(struct inbox *inbox, bool cancel)
{
    list_splice(&inbox->pending, &inbox->candidates);
    list_splice(&inbox->ready, &inbox->pending);
    /* The newest first, or the pool would start each as we cancel the one before. */
    while (!list_empty(&inbox->ready) && !is_from_before_fork(inbox->generation)) {
        struct task *task =
            withdraw(inbox, CONTAINER_OF(inbox->ready.previous, struct inbox_entry, link));
        if (cancel && task->pool) {
            task_cancel(task);
        }
        task_release(task);
    }
    platform_flag_close(inbox->flag);
}

int inbox_descriptor(struct inbox *inbox)
{
    if (inbox->flag.readable < 0 && !is_from_before_fork(inbox->generation)) {
        lock_acquire(&inbox->lock);
        inbox->flag = platform_flag_open();
        read_news(inbox);
        lock_release(&inbox->lock);
    }
    return inbox->flag.readable;
}
