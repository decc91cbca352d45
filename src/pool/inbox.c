#include "pool/inbox.h"

#include "pool/internal.h"

#include <stdlib.h>
#include <unistd.h>

struct slip {
    struct watcher watcher;
    struct list link;
    struct inbox *inbox;
    struct task *task;
    int64_t tag;
};

void inbox_init(struct inbox *inbox, enum decider decider)
{
    *inbox = (struct inbox){.generation = process_generation(),
                            .decider = decider,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .flag = -1};
    list_init(&inbox->candidates);
    list_init(&inbox->pending);
    list_init(&inbox->finished);
}

static bool decides(const struct inbox *inbox, const struct task *task)
{
    return inbox->decider ==
           (task_status(task) == TASK_DONE ? DECIDED_BY_SUCCESS : DECIDED_BY_FAILURE);
}

static void notify(struct watcher *watcher, struct task *task)
{
    struct slip *slip = CONTAINER_OF(watcher, struct slip, watcher);
    struct inbox *inbox = slip->inbox;
    bool finished = task_finished(task);
    lock_acquire(&inbox->lock);
    if (finished && inbox->flag >= 0 && list_empty(&inbox->finished)) {
        platform_flag_raise(inbox->flag);
    }
    list_remove(&slip->link);
    list_append(finished ? &inbox->finished : &inbox->candidates, &slip->link);
    if (inbox->helped && inbox->helped != slip && finished && decides(inbox, task)) {
        family_doom(inbox->helped->task);
        task->pool->has_doomed = true;
        inbox->helped = NULL;
    }
    if (inbox->sleeper) {
        thread_wake(inbox->sleeper);
        inbox->sleeper = NULL;
    }
    pthread_mutex_unlock(&inbox->lock); /* the wake-up goes out when the pool is unlocked */
}

bool inbox_may_add(const struct inbox *inbox, const struct task *task)
{
    return !process_inherited(inbox->generation) &&
           (task_finished(task) || !pool_inherited(task->pool));
}

bool inbox_add(struct inbox *inbox, struct task *task, int64_t tag)
{
    struct slip *slip = malloc(sizeof *slip);
    if (!slip) {
        return false;
    }
    *slip = (struct slip){.watcher.notify = notify, .inbox = inbox, .task = task, .tag = tag};
    task_retain(task);
    inbox->count++;
    lock_acquire(&inbox->lock);
    list_append(&inbox->candidates, &slip->link);
    lock_release(&inbox->lock);
    task_watch(task, &slip->watcher);
    return true;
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

static struct slip *pop_finished(struct inbox *inbox)
{
    struct list *link = list_pop(&inbox->finished);
    if (link && inbox->flag >= 0 && list_empty(&inbox->finished)) {
        platform_flag_lower(inbox->flag);
    }
    return link ? CONTAINER_OF(link, struct slip, link) : NULL;
}

enum wait_result inbox_take(struct inbox *inbox, int64_t deadline, struct task **task, int64_t *tag)
{
    if (process_inherited(inbox->generation)) {
        return WAIT_INHERITED;
    }
    enum wait_result result = WAIT_DONE;
    bool helps = deadline == FOREVER && thread_task();
    struct slip *slip;
    lock_acquire(&inbox->lock);
    while (!(slip = pop_finished(inbox)) && result == WAIT_DONE) {
        if (helps && !list_empty(&inbox->candidates)) {
            help_a_candidate(inbox);
            continue;
        }
        inbox->sleeper = thread_self();
        lock_release(&inbox->lock);
        result = wait_for_wake(deadline);
        lock_acquire(&inbox->lock);
        inbox->sleeper = NULL;
    }
    lock_release(&inbox->lock);
    if (!slip) {
        return result;
    }
    inbox->count--;
    *task = slip->task;
    *tag = slip->tag;
    free(slip);
    return WAIT_DONE;
}

/* The newest unfinished one first, or the pool would start each as we cancel the one before. */
static struct slip *any_slip(struct inbox *inbox, bool *finished)
{
    lock_acquire(&inbox->lock);
    struct list *list = list_empty(&inbox->candidates) ? &inbox->pending : &inbox->candidates;
    *finished = list_empty(list);
    struct slip *slip =
        *finished ? pop_finished(inbox) : CONTAINER_OF(list->previous, struct slip, link);
    lock_release(&inbox->lock);
    return slip;
}

static void discard(struct inbox *inbox, struct slip *slip)
{
    task_unwatch(slip->task, &slip->watcher);
    lock_acquire(&inbox->lock);
    list_remove(&slip->link);
    lock_release(&inbox->lock);
}

void inbox_retract(struct inbox *inbox, struct task *task)
{
    struct slip *slip = CONTAINER_OF(task->watchers.next, struct slip, watcher.link);
    discard(inbox, slip);
    inbox->count--;
    task_release(task);
    free(slip);
}

void inbox_clear(struct inbox *inbox, bool cancel)
{
    for (; inbox->count > 0 && !process_inherited(inbox->generation); inbox->count--) {
        bool finished;
        struct slip *slip = any_slip(inbox, &finished);
        if (!finished) {
            discard(inbox, slip);
        }
        if (cancel && slip->task->pool) {
            task_cancel(slip->task);
        }
        task_release(slip->task);
        free(slip);
    }
}

void inbox_destroy(struct inbox *inbox)
{
    inbox_clear(inbox, false);
    if (inbox->flag >= 0) {
        close(inbox->flag);
        inbox->flag = -1;
    }
}

int inbox_descriptor(struct inbox *inbox)
{
    if (inbox->flag < 0 && !process_inherited(inbox->generation)) {
        lock_acquire(&inbox->lock);
        inbox->flag = platform_flag_open();
        if (inbox->flag >= 0 && !list_empty(&inbox->finished)) {
            platform_flag_raise(inbox->flag);
        }
        lock_release(&inbox->lock);
    }
    return inbox->flag;
}
