/* Where a pool's tasks run. Unless it is changed, that is on its workers' own threads. */
#pragma once

#include "job/launch.h"
#include "os/buffer.h"
#include "pool/group.h"
#include "state/state_config.h"

enum isolation { ISOLATION_STATE, ISOLATION_PROCESS, ISOLATION_NONE };

/* What a job's input starts with. */
enum job_body {
    BODY_FUNCTION,
    BODY_SOURCE,
    BODY_MODULE_AND_NAME,
    BODY_STEP_BY_NAME,
    BODY_MAKE,
    BODY_METHOD /* these two are an actor's */
};

struct job;
struct batch_slot;

struct backend {
    struct worker_hooks hooks;
    struct state_config config;
    enum isolation isolation;

    /* For worker processes. */
    struct launch *launch;
    enum outcome (*run)(struct job *job, void **local, enum job_body body);

    /* Inside a worker process. */
    void (*before_call)(void); /* of the task's own function */
    void (*after_item)(struct batch_slot *slot);

    char remote_module[32]; /* for a pool whose tasks stand for jobs elsewhere */

    struct list actors; /* under LOCK_ACTORS */
    int inline_depth;   /* tasks that are running in the one state that may submit them */
    struct failure_handler *on_error, *retry_if; /* references; may be NULL */
    struct pool *_Atomic callback_pool;          /* owned from its first use until the pool ends */
};

/* NULL when out of memory. Fill in its config, and give its hooks to a pool, which frees it. */
struct backend *backend_create(const struct host_config *host);
void backend_destroy(struct backend *backend);

static inline struct backend *backend_of(const struct pool *pool)
{
    return CONTAINER_OF(pool_config(pool)->hooks, struct backend, hooks);
}

static inline struct state_config *state_config_of(const struct pool *pool)
{
    return &backend_of(pool)->config;
}

/* dispatch.c: pools whose tasks run in worker processes. Each of the pool's threads owns one
 * process, so the policy, retries, timers and statistics are as with threads, and no lock is shared
 * with something that may die. */
/* For a backend whose config is filled in. It tries the worker program once. False, with the reason
 * in `problem`, if that cannot work. `program` may be NULL. */
bool process_backend_start(struct backend *backend, const struct wire_types *types,
                           const char *program, struct buffer *problem);
