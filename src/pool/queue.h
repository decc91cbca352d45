/* Waiting tasks: highest priority first, in order of arrival among equals. Tasks of priority 0
 * cost only a list operation. */
#pragma once

#include "pool/task.h"

struct queue {
    struct list plain;
    struct list ranked; /* the others, in order of arrival */
    struct heap ranks;  /* the same tasks, by priority */
};

static inline int64_t queue_priority(const struct task *task)
{
    return task->plan ? task->plan->request.settings.priority : 0;
}

static inline void queue_init(struct queue *queue)
{
    list_init(&queue->plain);
    list_init(&queue->ranked);
    queue->ranks = (struct heap){0};
}

static inline void queue_push(struct queue *queue, struct task *task, bool in_front)
{
    int64_t priority = queue_priority(task);
    struct list *list = priority ? &queue->ranked : &queue->plain;
    list_append(in_front ? list->next : list, &task->link);
    if (priority) {
        heap_push(&queue->ranks, &task->plan->rank, ~priority); /* negation would overflow */
    }
}

static inline void queue_remove(struct queue *queue, struct task *task)
{
    list_remove(&task->link);
    if (queue_priority(task)) {
        heap_remove(&queue->ranks, &task->plan->rank);
    }
}

static inline struct task *first_task(const struct list *list)
{
    return list_empty(list) ? NULL : CONTAINER_OF(list->next, struct task, link);
}

static inline struct task *queue_next(const struct queue *queue)
{
    struct task *plain = first_task(&queue->plain);
    if (queue->ranks.count > 0 && (!plain || queue->ranks.entries[0].key < 0)) {
        return CONTAINER_OF(queue->ranks.entries[0].node, struct task_plan, rank)->task;
    }
    return plain;
}

/* Either may be NULL. */
static inline struct task *older_task(struct task *one, struct task *other)
{
    return !other || (one && one->waiting_since <= other->waiting_since) ? one : other;
}

/* A warm-up is no user's task, and so is never dropped. */
static inline struct task *first_droppable(const struct list *list)
{
    LIST_EACH(link, list) {
        if (!CONTAINER_OF(link, struct task, link)->is_warm_up) {
            return CONTAINER_OF(link, struct task, link);
        }
    }
    return NULL;
}

static inline struct task *queue_oldest_droppable(const struct queue *queue)
{
    return older_task(first_droppable(&queue->plain), first_droppable(&queue->ranked));
}
