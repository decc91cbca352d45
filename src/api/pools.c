#include "api/api.h"

#include "bind/bind.h"
#include "job/backend.h"

#include <stdlib.h>

static tidepool_status check_usable(const tidepool_pool *pool)
{
    if (!pool) {
        return api_invalid("pool is NULL");
    }
    return pool_inherited(pool->pool) ? api_refused(REFUSED_INHERITED) : TIDEPOOL_OK;
}

static tidepool_status create_backend(struct backend **made, const struct pool_options *options)
{
    static _Thread_local char detail[1024]; /* enough for any, so that the buffer owns no memory */
    struct buffer problem = BUFFER_OVER(detail);
    struct backend *backend =
        backend_create(&(struct host_config){luaopen_tidepool, options->setup});
    if (!backend) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    backend->config.sandbox = options->sandbox;
    backend->config.reuse_state = options->reuse_state;
    if (options->has_processes &&
        !process_backend_start(backend, &bind_wire_types, options->worker_program, &problem)) {
        backend_destroy(backend);
        return api_fail(options->setup.function ? TIDEPOOL_INVALID : TIDEPOOL_REJECTED,
                        buffer_text(&problem));
    }
    *made = backend;
    return TIDEPOOL_OK;
}

static struct pool *create_in(struct pool_group *group, struct backend *backend,
                              const struct pool_options *options)
{
    *group_environment(group) = options->environment;
    struct pool_config config = {options->name, .hooks = &backend->hooks};
    return group_create_pool(group, config, &options->settings);
}

tidepool_status tidepool_create(tidepool_pool **pool, const tidepool_options *options)
{
    if (!pool) {
        return api_invalid("pool is NULL");
    }
    *pool = NULL;
    struct pool_options read;
    tidepool_status status = read_options(options, &read, NULL);
    struct backend *backend = NULL;
    if (status != TIDEPOOL_OK || (status = create_backend(&backend, &read)) != TIDEPOOL_OK) {
        return status;
    }
    tidepool_pool *handle = malloc(sizeof *handle);
    struct pool_group *group = handle ? group_create() : NULL;
    struct pool *created = group ? create_in(group, backend, &read) : NULL;
    if (!created) {
        if (group) {
            group_dissolve(group);
        }
        backend_destroy(backend);
        free(handle);
        return api_refused(REFUSED_NO_MEMORY);
    }
    *handle = (tidepool_pool){created, true};
    *pool = handle;
    return TIDEPOOL_OK;
}

tidepool_status tidepool_configure(tidepool_pool *pool, const tidepool_options *options)
{
    struct pool_options read;
    tidepool_status status = options ? check_usable(pool) : api_invalid("options is NULL");
    if (status != TIDEPOOL_OK || (status = read_options(options, &read, pool)) != TIDEPOOL_OK) {
        return status;
    }
    if (read.sandbox && !state_config_of(pool->pool)->sandbox) {
        return api_invalid("sandbox is fixed when a pool is created");
    }
    if (read.has_processes && !backend_of(pool->pool)->launch) {
        return api_invalid("isolation is fixed when a pool is created");
    }
    enum admission admission;
    do {
        read.settings.version = pool_settings(pool->pool).version;
    } while (!pool_configure(pool->pool, &read.settings, &admission));
    return admission == ADMITTED ? TIDEPOOL_OK : api_refused(admission);
}

static tidepool_latency in_seconds(struct latency latency)
{
    return (tidepool_latency){span_to_seconds(latency.p50), span_to_seconds(latency.p99),
                              span_to_seconds(latency.max)};
}

tidepool_status tidepool_get_stats(tidepool_pool *pool, tidepool_stats *stats, size_t size)
{
    tidepool_status status = stats ? check_usable(pool) : api_invalid("stats is NULL");
    if (status == TIDEPOOL_OK) {
        struct pool_stats now;
        pool_stats(pool->pool, &now);
#define COPY_COUNT(name) .name = now.name,
        tidepool_stats whole = {
            .wait = in_seconds(now.wait),
            .run = in_seconds(now.run),
            POOL_COUNTS(COPY_COUNT)
        };
        copy_out(stats, size, &whole, sizeof whole);
    }
    return status;
}

static tidepool_status check_may_wait(const tidepool_pool *pool)
{
    if (pool_is_current(pool->pool) || is_in_callback()) {
        return api_invalid("a pool cannot be waited for by its own task, or from a callback");
    }
    return TIDEPOOL_OK;
}

static tidepool_status wait_for_pool(tidepool_pool *pool, double timeout,
                                     enum wait_result (*wait)(struct pool *, int64_t))
{
    int64_t deadline;
    tidepool_status status = check_usable(pool);
    if (status != TIDEPOOL_OK || (status = check_may_wait(pool)) != TIDEPOOL_OK ||
        (status = read_deadline(timeout, &deadline)) != TIDEPOOL_OK) {
        return status;
    }
    enum wait_result result;
    while ((result = wait(pool->pool, deadline)) == WAIT_SIGNALLED) {
    }
    return status_of_wait(result);
}

tidepool_status tidepool_wait_idle(tidepool_pool *pool, double timeout)
{
    return wait_for_pool(pool, timeout, pool_wait_idle);
}

tidepool_status tidepool_join(tidepool_pool *pool, double timeout)
{
    return wait_for_pool(pool, timeout, pool_join);
}

tidepool_status tidepool_shutdown(tidepool_pool *pool, bool cancel)
{
    tidepool_status status = check_usable(pool);
    if (status == TIDEPOOL_OK && cancel) {
        pool_shutdown_now(pool->pool);
    } else if (status == TIDEPOOL_OK) {
        pool_shutdown(pool->pool);
    }
    return status;
}

tidepool_status tidepool_destroy(tidepool_pool *pool)
{
    if (!pool) {
        return TIDEPOOL_OK;
    }
    if (check_may_wait(pool) != TIDEPOOL_OK) {
        return TIDEPOOL_INVALID;
    }
    struct pool_group *group = pool_config(pool->pool)->group;
    tidepool_shutdown(pool, false);
    if (pool->owns_group) {
        group_finish(group, false);
        group_dissolve(group);
    } else {
        pool_close_fully(pool->pool);
    }
    task_blocks_close(&pool->blocks);
    pool_disown(pool->pool);
    free(pool);
    return TIDEPOOL_OK;
}
