#include "pool/pool_state.h"

struct list submit_stack_closed;

void submit_stack_reopen(struct pool *pool)
{
    ASSERT_HELD(&pool->lock);
    const struct limits *limits = &pool->settings.limits;
    if (!pool->submit_stack_is_open && pool->counts.idle == 0 && pool->phase == POOL_OPEN &&
        limits->queue_limit == UNLIMITED && policy_place(&pool->counts, limits) == PLACE_IN_QUEUE &&
        pool->tasks.ranked + pool->workers.blocked + pool->counts.stuck == 0 &&
        pool->rate.interval == 0 && !pool->refuses_outsiders && !pool_is_observed(pool)) {
        pool->submit_stack_is_open = true;
        atomic_store_explicit(&pool->submit_stack, NULL, memory_order_release);
    }
}

bool submit_stack_push(struct pool *pool, struct task *task)
{
    struct list *newest = atomic_load_explicit(&pool->submit_stack, memory_order_relaxed);
    if (newest == &submit_stack_closed || pool_is_observed(pool)) {
        return false;
    }
    atomic_store_explicit(&task->status, TASK_QUEUED, memory_order_relaxed);
    do {
        task->link.previous = newest;
        if (atomic_compare_exchange_weak_explicit(&pool->submit_stack, &newest, &task->link,
                                                  memory_order_release, memory_order_relaxed)) {
            return true;
        }
    } while (newest != &submit_stack_closed);
    atomic_store_explicit(&task->status, TASK_SCHEDULED, memory_order_relaxed);
    list_init(&task->link);
    return false;
}

/* Takes out those that must wait for their key, and returns how many. */
static size_t hold_back(struct pool *pool, struct list *arrivals)
{
    size_t count = 0;
    for (struct list *link = arrivals->next, *next; link != arrivals; link = next) {
        struct task *task = CONTAINER_OF(link, struct task, link);
        next = link->next;
        if (task_has_key(task) && !keys_join(&pool->tasks.keys, &task->plan->turn)) {
            list_remove(link);
            list_append(&pool->tasks.held, link);
            atomic_store_explicit(&task->status, TASK_HELD, memory_order_release);
            count++;
        }
    }
    return count;
}

void submit_stack_absorb(struct pool *pool, bool then_close)
{
    ASSERT_HELD(&pool->lock);
    ASSERT(pool->submit_stack_is_open);
    struct list *link = atomic_exchange_explicit(
        &pool->submit_stack, then_close ? &submit_stack_closed : NULL, memory_order_acquire);
    struct list arrivals;
    size_t count = 0;
    bool has_keys = false;
    list_init(&arrivals);
    for (struct list *older; link; link = older, count++) {
        older = link->previous;
        list_prepend(&arrivals, link);
        const struct task *task = CONTAINER_OF(link, struct task, link);
        has_keys |= task_has_key(task);
        pool->counters.submitted++;
    }
    size_t held = has_keys ? hold_back(pool, &arrivals) : 0;
    list_splice(&pool->tasks.queue.plain, &arrivals);
    pool->counts.queued += count - held;
    pool->counts.held += held;
    pool->tasks.unfinished += count;
    pool->submit_stack_is_open = !then_close;
}
