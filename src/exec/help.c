#include "exec/locking.h"

#include <stdio.h>
#include <stdlib.h>

/* A task that is held back, in a depth-first search for those that can run. */
struct visit {
    struct hash_node node;
    struct task *task;     /* a reference */
    struct visit *waiting; /* the one that it holds back */
    size_t next_blocker;
};

void helper_reset(struct helper *helper)
{
    if (!helper->pool) {
        return;
    }
    pool_lock(helper->pool);
    list_remove(&helper->link);
    pool_unlock(helper->pool);
    for (struct hash_node *node = hash_table_next(&helper->visited, NULL), *next; node;
         node = next) {
        next = hash_table_next(&helper->visited, node);
        task_release(CONTAINER_OF(node, struct visit, node)->task);
        free(CONTAINER_OF(node, struct visit, node));
    }
    hash_table_free(&helper->visited);
    *helper = (struct helper){0};
}

static void enlist(struct helper *helper, struct pool *pool)
{
    pool_lock(pool);
    if (!helper->pool) {
        *helper = (struct helper){pool, thread_self()};
        list_append(&pool->helpers, &helper->link);
    }
    helper->has_nothing_to_run = pool->counts.queued == 0 || pool->rate.is_throttled;
    pool_unlock(pool);
}

static bool may_help(const struct task *task)
{
    const struct task *self = current_task();
    return self && task_stop_reason(self) == OUTCOME_OK && !task_finished(task);
}

static bool is_queued_here(const struct task *task)
{
    return task_status(task) == TASK_QUEUED && pool_is_current(task->pool);
}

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

/* Gives the new visit, or `waiting` again for a task that was seen before or is not held back. */
static struct visit *descend(struct helper *helper, struct task *task, struct visit *waiting)
{
    struct key key = key_of(0, &task, sizeof(struct task *));
    bool is_new = task->plan && task_status(task) < TASK_QUEUED && !pool_inherited(task->pool) &&
                  !hash_table_find(&helper->visited, &key);
    struct visit *visit = is_new ? malloc(sizeof *visit) : NULL;
    if (!visit) {
        helper->has_missed_some |= is_new;
        return waiting;
    }
    *visit = (struct visit){.node.key = key, .task = task_retain(task), .waiting = waiting};
    visit->node.key.bytes = (const char *)&visit->task;
    hash_table_add(&helper->visited, &visit->node);
    return visit;
}

/* A reference, or NULL after the last. */
static struct task *next_blocker(struct visit *visit)
{
    pool_lock(visit->task->pool);
    struct task *blocker = scheduler_blocker(visit->task, &visit->next_blocker);
    blocker = blocker ? task_retain(blocker) : NULL;
    pool_unlock(visit->task->pool);
    return blocker;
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

/* Each task is tried after all that hold it back, so a whole chain runs in linear time. */
static bool run_what_is_free(struct task *task, struct helper *helper)
{
    bool has_run = run_if_free(task);
    for (struct visit *visit = descend(helper, task, NULL); visit && may_help(task);) {
        struct task *blocker = next_blocker(visit);
        if (blocker) {
            has_run |= run_if_free(blocker);
            visit = descend(helper, blocker, visit);
            task_release(blocker);
        } else {
            has_run |= run_if_free(visit->task);
            visit = visit->waiting;
        }
    }
    return has_run || helper->has_missed_some;
}

enum help task_help(struct task *task, struct helper *helper)
{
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
    enlist(helper, current_task()->pool);
    return !helper->has_nothing_to_run && run_what_is_free(task, helper) ? HELP_GIVEN : HELP_LATER;
}
