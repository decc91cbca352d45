#include "backend/threads.h"

#include "vm/run.h"

#include <stdlib.h>

static void destroy(struct worker_hooks *hooks)
{
    thread_backend_destroy(CONTAINER_OF(hooks, struct thread_backend, hooks));
}

static void ended(struct worker_hooks *hooks)
{
    struct pool *callback_pool = CONTAINER_OF(hooks, struct thread_backend, hooks)->callback_pool;
    if (callback_pool) {
        pool_disown(callback_pool);
    }
}

struct thread_backend *thread_backend_create(const struct host_config *host)
{
    struct thread_backend *backend = calloc(1, sizeof *backend);
    if (!backend || !state_config_init(&backend->config, host)) {
        free(backend);
        return NULL;
    }
    backend->hooks =
        (struct worker_hooks){states_idle, states_rest, states_destroy, ended, destroy};
    return backend;
}

void thread_backend_destroy(struct thread_backend *backend)
{
    failure_handler_release(backend->on_error);
    failure_handler_release(backend->retry_if);
    state_config_clear(&backend->config);
    free(backend);
}
