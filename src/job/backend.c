#include "job/backend.h"

#include "job/actor.h"
#include "state/run.h"

#include <stdlib.h>

static void destroy(struct worker_hooks *hooks)
{
    backend_destroy(CONTAINER_OF(hooks, struct backend, hooks));
}

static void ended(struct worker_hooks *hooks)
{
    struct backend *backend = CONTAINER_OF(hooks, struct backend, hooks);
    actors_close_all(backend);
    launch_forget_surroundings(backend->launch);
    if (backend->callback_pool) {
        pool_disown(backend->callback_pool);
    }
}

struct backend *backend_create(const struct host_config *host)
{
    struct backend *backend = calloc(1, sizeof *backend);
    if (!backend) {
        return NULL;
    }
    state_config_init(&backend->config, host);
    list_init(&backend->actors);
    backend->hooks =
        (struct worker_hooks){states_idle, states_rest, states_destroy, ended, destroy};
    return backend;
}

void backend_destroy(struct backend *backend)
{
    failure_handler_release(backend->on_error);
    failure_handler_release(backend->retry_if);
    launch_free(backend->launch);
    state_config_clear(&backend->config);
    free(backend);
}
