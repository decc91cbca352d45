/* What is fixed about a pool, and its memory. */
#include "os/console.h"
#include "os/external.h"
#include "os/forks.h"
#include "pool/pool_state.h"

#include <stdlib.h>

struct pool *pool_retain(struct pool *pool)
{
    refcount_add(&pool->references);
    return pool;
}

bool pool_retain_if_alive(struct pool *pool)
{
    return refcount_add_if_alive(&pool->references);
}

void pool_release(struct pool *pool)
{
    if (refcount_drop(&pool->references) && !pool_inherited(pool)) {
        pool->config.hooks->destroy(pool->config.hooks);
        pool->config.observer->pool_freed(pool);
        heap_free(&pool->tasks.queue.ranks);
        heap_free(&pool->timers.heap);
        hash_table_free(&pool->tasks.keys);
        external_add(-(ptrdiff_t)sizeof *pool);
        free((char *)pool->config.name);
        free(pool);
    }
}

const struct pool_config *pool_config(const struct pool *pool)
{
    return &pool->config;
}

const char *pool_label(const struct pool *pool)
{
    return pool->label.text;
}

uint64_t pool_number(const struct pool *pool)
{
    return pool->number;
}

bool pool_inherited(const struct pool *pool)
{
    return is_from_before_fork(pool->generation);
}

bool pool_is_current(const struct pool *pool)
{
    const struct task *task = current_task();
    return task && task->pool == pool;
}

bool pool_is_foreign(const struct pool *pool)
{
    const struct task *task = current_task();
    return pool->config.is_remote || (task && task->pool->config.group != pool->config.group);
}

void environment_warn(const struct pool_environment *environment, const char *message)
{
    if (environment->warn) {
        environment->warn(environment->warn_data, message);
    } else {
        console_warn(message);
    }
}

void pool_warn(const struct pool *pool, const char *message)
{
    environment_warn(&pool->config.environment, message);
}
