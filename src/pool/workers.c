#include "os/thread_start.h"
#include "pool/pool_state.h"

#include <stdlib.h>

struct worker *workers_reserve(struct pool *pool)
{
    struct worker *worker = malloc(sizeof *worker);
    if (!worker) {
        return NULL;
    }
    *worker =
        (struct worker){.thread.is_worker = true, .pool = pool, .number = ++pool->workers.spawned};
    list_init(&worker->link);
    pool->workers.threads++;
    if (++pool->counts.workers > pool->workers.peak) {
        pool->workers.peak = pool->counts.workers;
    }
    return worker;
}

bool worker_start(struct worker *worker)
{
    const struct pool_environment *environment = &worker->pool->config.environment;
    return thread_start(worker_main, worker, environment->stack_size,
                        environment->interrupt_signal);
}

struct task *workers_withdraw(struct worker *worker)
{
    struct pool *pool = worker->pool;
    struct task *task = atomic_load(&worker->handed);
    pool->workers.peak -= pool->workers.peak == pool->counts.workers;
    pool->counts.workers--;
    pool->workers.threads--;
    pool->workers.spawned--;
    free(worker);
    return task;
}

struct worker *workers_claim_idle(struct pool *pool)
{
    pool->counts.idle--;
    return CONTAINER_OF(list_pop(&pool->workers.idle), struct worker, link);
}

void workers_add_idle(struct worker *worker, int64_t now)
{
    worker->idle_since = now;
    list_prepend(&worker->pool->workers.idle, &worker->link);
    worker->pool->counts.idle++;
}

void workers_retire(struct worker *worker)
{
    struct pool *pool = worker->pool;
    pool->counts.idle -= !list_empty(&worker->link);
    list_remove(&worker->link);
    pool->counts.workers--;
    pool->workers.retired++;
}

void workers_wake_idle(struct pool *pool)
{
    LIST_EACH(link, &pool->workers.idle) {
        thread_wake(&CONTAINER_OF(link, struct worker, link)->thread);
    }
}

void workers_set_blocked(struct worker *worker, const struct long_wait *blocked)
{
    struct workers *workers = &worker->pool->workers;
    worker->blocked = blocked;
    if (worker->abandoned == 0) {
        workers->blocked = blocked ? workers->blocked + 1 : workers->blocked - 1;
    }
}

void workers_add_abandoned(struct worker *worker)
{
    if (worker->abandoned++ == 0) {
        worker->pool->counts.stuck++;
        worker->pool->workers.blocked -= worker->blocked != NULL;
    }
}

void workers_remove_abandoned(struct worker *worker)
{
    worker->pool->counts.stuck -= --worker->abandoned == 0;
}
