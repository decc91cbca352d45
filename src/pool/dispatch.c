/* Carries out the policy: gives accepted tasks to workers or to the queue. */
#include "pool/internal.h"

void enqueue(struct task *task, bool in_front)
{
    queue_push(&task->pool->queue, task, in_front);
    task->pool->census.queued++;
    atomic_store_explicit(&task->status, TASK_QUEUED, memory_order_release);
}

void dequeue(struct task *task)
{
    queue_remove(&task->pool->queue, task);
    task->pool->census.queued--;
}

struct task *dispatch_next(struct pool *pool)
{
    struct task *task = queue_next(&pool->queue);
    if (task) {
        dequeue(task);
    }
    return task;
}

/* Taking the worker off the list is the claim: no other task can count on it, nor can it retire. */
static struct worker *claim_idle_worker(struct pool *pool)
{
    pool->census.idle--;
    return CONTAINER_OF(list_pop(&pool->idle), struct worker, link);
}

static struct worker *find_worker(struct pool *pool, const struct census *now, bool may_spawn)
{
    const struct limits *limits = &pool->settings.limits;
    struct worker *worker = NULL;
    if (may_spawn && policy_place(now, limits) == PLACE_ON_NEW) {
        worker = worker_reserve(pool);
    }
    return worker || !policy_may_use_idle(now, limits) ? worker : claim_idle_worker(pool);
}

void dispatch_queue(struct pool *pool, size_t most_new_workers)
{
    size_t workers_before = pool->census.workers;
    while (pool->census.queued > 0) {
        struct census without_next = pool->census;
        without_next.queued--;
        bool may_spawn = pool->census.workers - workers_before < most_new_workers;
        struct worker *worker = find_worker(pool, &without_next, may_spawn);
        if (!worker) {
            break;
        }
        worker_hand(worker, dispatch_next(pool));
    }
    /* No worker lives and none could be made, so nobody would ever come for these. */
    while (pool->census.workers == 0 && pool->census.queued > 0) {
        task_finish(dispatch_next(pool), OUTCOME_REJECTED, CAUSE_NO_THREAD);
    }
}

/* An accepted task is never turned away: it may take the queue past its limit. */
void dispatch_task(struct task *task, int64_t now)
{
    struct pool *pool = task->pool;
    task->since = now;
    enqueue(task, false);
    dispatch_queue(pool, 1);
}
