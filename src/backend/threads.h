/* Pools whose workers run Lua on their own threads. */
#pragma once

#include "monitor/group.h"
#include "vm/state_config.h"

enum isolation { ISOLATION_STATE, ISOLATION_NONE };

struct thread_backend {
    struct worker_hooks hooks;
    struct state_config config;
    enum isolation isolation;
    int inline_depth; /* tasks that are running in the one state that may submit them */
    struct failure_handler *on_error, *retry_if; /* references; may be NULL */
    struct pool *_Atomic callback_pool;          /* owned from its first use until the pool ends */
    char apart[CACHE_LINE];     /* workers read the above while a script writes the next */
    atomic_uint script_submits; /* see warn_of_left_behind */
};

/* NULL when out of memory. Fill in its config, and give its hooks to a pool, which frees it. */
struct thread_backend *thread_backend_create(const struct host_config *host);
void thread_backend_destroy(struct thread_backend *backend);

static inline struct thread_backend *backend_of(const struct pool *pool)
{
    return CONTAINER_OF(pool_config(pool)->hooks, struct thread_backend, hooks);
}

static inline struct state_config *state_config_of(const struct pool *pool)
{
    return &backend_of(pool)->config;
}
