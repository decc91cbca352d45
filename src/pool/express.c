/* A way into the queue without the lock, open only while the decision is foregone.
 *
 * When every worker is busy, the pool is at its cap and the queue has no limit, a plain task can
 * only be queued. Such tasks are pushed on a lock-free stack, which counts as the queue's tail.
 * Whoever locks the pool closes the lane and absorbs them first, so no decision or snapshot can
 * tell the difference. The exception is a worker that goes straight on to its next task, which
 * changes none of the conditions. */
#include "pool/internal.h"

void express_reopen(struct pool *pool)
{
    const struct limits *limits = &pool->settings.limits;
    if (!pool->express_open && pool->census.idle == 0 && pool->phase == POOL_OPEN &&
        limits->queue_limit == UNLIMITED && policy_place(&pool->census, limits) == PLACE_IN_QUEUE &&
        pool->ranked + pool->blocked + pool->census.stuck == 0 && !tracing()) {
        pool->express_open = true;
        atomic_store_explicit(&pool->express, NULL, memory_order_release);
    }
}

bool express_push(struct pool *pool, struct task *task)
{
    struct list *newest = atomic_load_explicit(&pool->express, memory_order_relaxed);
    if (newest == express_closed(pool) || tracing()) {
        return false;
    }
    atomic_store_explicit(&task->status, TASK_QUEUED, memory_order_relaxed);
    do {
        task->link.previous = newest;
        if (atomic_compare_exchange_weak_explicit(&pool->express, &newest, &task->link,
                                                  memory_order_release, memory_order_relaxed)) {
            return true;
        }
    } while (newest != express_closed(pool));
    atomic_store_explicit(&task->status, TASK_SCHEDULED, memory_order_relaxed);
    list_init(&task->link);
    return false;
}

void express_absorb(struct pool *pool, bool close)
{
    struct list *link = atomic_exchange_explicit(
        &pool->express, close ? express_closed(pool) : NULL, memory_order_acquire);
    struct list arrivals;
    size_t count = 0;
    list_init(&arrivals);
    for (struct list *older; link; link = older, count++) {
        older = link->previous;
        list_prepend(&arrivals, link);
    }
    list_splice(&pool->queue.plain, &arrivals);
    pool->census.queued += count;
    pool->unfinished += count;
    pool->submitted += count;
    pool->express_open = !close;
}
