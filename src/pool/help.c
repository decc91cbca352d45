/* A task that waits for a queued task of its own pool would hold a worker that the other may need,
 * so it runs that task in place. If the awaited task is not yet queued, it is held back by its key
 * or its inputs, and the waiter runs those, and whatever holds them back in turn. It never runs
 * anything else: an unrelated task might wait for the waiter, which lies beneath it on the stack.
 */
#include "pool/locking.h"

#include <stdio.h>
#include <stdlib.h>

/* An unfinished task that the awaited one needs, or that one itself. */
struct blocker {
    struct hash_node node;
    struct task *task; /* a reference */

    /* For the search, which is depth first and must take no stack: a line may be millions long. */
    struct blocker *waiting; /* the one that it holds back */
    size_t cursor;           /* see scheduler_blocker */

    /* Only a task of the helper's pool can be run, so only that is watched. */
    struct watcher watcher;
    struct helper *helper;
    struct list link; /* among the helper's queued ones */
};

static struct blocker *blocker_of(struct hash_node *node)
{
    return CONTAINER_OF(node, struct blocker, node);
}

void helper_reset(struct helper *helper)
{
    if (!helper->pool) {
        return;
    }
    pool_lock(helper->pool);
    list_remove(&helper->link);
    for (struct hash_node *node = NULL; (node = hash_table_next(&helper->blockers, node));) {
        list_remove(&blocker_of(node)->watcher.link);
    }
    pool_unlock(helper->pool);
    for (struct hash_node *node = hash_table_next(&helper->blockers, NULL), *next; node;
         node = next) {
        next = hash_table_next(&helper->blockers, node);
        task_release(blocker_of(node)->task);
        free(blocker_of(node));
    }
    hash_table_free(&helper->blockers);
    *helper = (struct helper){0};
}

/* Before any look at the queue, so that no later arrival can go unnoticed. */
static void enlist(struct helper *helper, struct pool *pool)
{
    pool_lock(pool);
    if (!helper->pool) {
        *helper = (struct helper){pool, thread_self()};
        list_init(&helper->queued);
        list_append(&pool->helpers, &helper->link);
    }
    helper->has_nothing_to_run = pool->counts.queued == 0 || pool->rate.is_throttled;
    pool_unlock(pool);
}

/* A waiter that is to stop must not begin more work. */
static bool may_help(const struct task *task)
{
    const struct task *self = current_task();
    return self && task_stop_reason(self) == OUTCOME_OK && !task_finished(task);
}

static bool is_queued_here(const struct task *task)
{
    return task_status(task) == TASK_QUEUED && pool_is_current(task->pool);
}

/* The first look takes no lock, so it is repeated under one. */
static bool run_if_free(struct task *task)
{
    if (!is_queued_here(task)) {
        return false;
    }
    pool_lock(task->pool);
    bool is_free = task_status(task) == TASK_QUEUED && !task->pool->rate.is_throttled;
    if (is_free) {
        scheduler_detach(task);
        attempt_run_here(task);
    }
    pool_unlock(task->pool);
    return is_free;
}

static void note_if_queued(struct watcher *watcher, struct task *task)
{
    struct blocker *blocker = CONTAINER_OF(watcher, struct blocker, watcher);
    if (task_status(task) == TASK_QUEUED && list_empty(&blocker->link)) {
        list_append(&blocker->helper->queued, &blocker->link);
    }
}

/* NULL for a task that has finished, or was found before. */
static struct blocker *add_blocker(struct helper *helper, struct task *task,
                                   struct blocker *waiting)
{
    struct key key = key_of(0, &task, sizeof(struct task *));
    if (task_finished(task) || pool_inherited(task->pool) ||
        hash_table_find(&helper->blockers, &key)) {
        return NULL;
    }
    struct blocker *blocker = malloc(sizeof *blocker);
    if (!blocker) {
        helper->has_missed_some = true;
        return NULL;
    }
    *blocker = (struct blocker){.node.key = key,
                                .task = task_retain(task),
                                .waiting = waiting,
                                .watcher.notify = note_if_queued,
                                .helper = helper};
    blocker->node.key.bytes = (const char *)&blocker->task;
    list_init(&blocker->link);
    list_init(&blocker->watcher.link);
    hash_table_add(&helper->blockers, &blocker->node);
    if (task->pool == helper->pool) {
        pool_lock(task->pool);
        if (!task_finished(task)) {
            list_append(&task->watchers, &blocker->watcher.link);
            note_if_queued(&blocker->watcher, task);
        }
        pool_unlock(task->pool);
    }
    return blocker;
}

/* A reference, or NULL after the last. */
static struct task *next_holding_back(struct blocker *blocker)
{
    struct task *task = blocker->task;
    if (!task->plan || task_status(task) >= TASK_QUEUED) {
        return NULL;
    }
    pool_lock(task->pool);
    struct task *next = scheduler_blocker(task, &blocker->cursor);
    next = next ? task_retain(next) : NULL;
    pool_unlock(task->pool);
    return next;
}

/* A key's line is followed from each task to the one before it. If that one has left meanwhile,
 * another has taken its place. */
static void ask_again_if_gone(struct blocker *waiting, const struct task *asked)
{
    if (waiting && waiting->cursor == 1 && task_finished(asked) && asked->cause != CAUSE_STUCK) {
        waiting->cursor = 0;
    }
}

/* Runs what is free as it goes, which spares a fan-in a record for each input. */
static bool search(struct helper *helper, struct task *awaited)
{
    bool has_run = false;
    struct blocker *at = add_blocker(helper, awaited, NULL);
    while (at && may_help(awaited)) {
        struct task *next = next_holding_back(at);
        if (!next) {
            ask_again_if_gone(at->waiting, at->task);
            at = at->waiting;
            continue;
        }
        /* Cursor 1 is a key's line, which must be followed to its head before any of it is free. */
        has_run |= at->cursor > 1 && run_if_free(next);
        struct blocker *added = add_blocker(helper, next, at);
        ask_again_if_gone(added ? NULL : at, next);
        at = added ? added : at;
        task_release(next);
    }
    helper->has_missed_some |= at != NULL;
    return has_run;
}

/* Those that entered the queue after the search had passed them. */
static bool run_queued_blockers(struct helper *helper, const struct task *awaited)
{
    struct pool *pool = helper->pool;
    bool has_run = false;
    for (bool goes_on = true; goes_on && may_help(awaited); pool_unlock(pool)) {
        pool_lock(pool);
        struct list *link = pool->rate.is_throttled ? NULL : list_pop(&helper->queued);
        struct task *task = link ? CONTAINER_OF(link, struct blocker, link)->task : NULL;
        goes_on = task != NULL;
        if (task && task_status(task) == TASK_QUEUED) {
            scheduler_detach(task);
            attempt_run_here(task);
            has_run = true;
        }
    }
    return has_run;
}

static void warn_if_behind_its_waiter(struct task *task)
{
    const struct task *self = current_task();
    if (task->pool != self->pool || !task_has_key(task) || task_status(task) != TASK_HELD) {
        return;
    }
    pool_lock(task->pool);
    bool warns = keys_first(&task->pool->tasks.keys, task->plan->request.key) ==
                     (self->plan ? &self->plan->turn : NULL) &&
                 task_status(task) == TASK_HELD && !task->pool->has_warned_of_own_key;
    task->pool->has_warned_of_own_key |= warns;
    pool_unlock(task->pool);
    if (warns) {
        char message[EXPLANATION_SIZE];
        snprintf(message, sizeof message,
                 "task '%s' of pool '%s' waits for a later task with its own key, which cannot "
                 "start before it ends",
                 label_of(task_name(self)).text, pool_label(self->pool));
        pool_warn(task->pool, message);
    }
}

enum help task_help(struct task *task, struct helper *helper)
{
    ASSERT_NO_LOCK();
    if (!may_help(task)) {
        return HELP_NOT_NEEDED;
    }
    if (run_if_free(task)) {
        return HELP_GIVEN;
    }
    if (!is_queued_here(task) && !(task->plan && task_status(task) < TASK_QUEUED)) {
        return HELP_NOT_NEEDED;
    }
    warn_if_behind_its_waiter(task);
    /* A repeating task has a new place in its key's line for each run. */
    if (helper->has_missed_some || task_repeats(task)) {
        helper_reset(helper);
    }
    enlist(helper, current_task()->pool);
    if (helper->has_nothing_to_run) {
        return HELP_LATER;
    }
    bool has_run = search(helper, task);
    has_run |= run_queued_blockers(helper, task);
    /* After an incomplete search, the caller must ask again: nothing would wake it. */
    return has_run || helper->has_missed_some ? HELP_GIVEN : HELP_LATER;
}
