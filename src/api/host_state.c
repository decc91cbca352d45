/* Between the C API and an application's own lua_State. Nothing here raises. */
#include "api/api.h"

#include "bind/bind.h"
#include "shared/region.h"
#include "shared/userdata.h"
#include "transfer/error.h"

#include <stdlib.h>

/* Leaves `results` values on success, and none on failure. */
static tidepool_status protect(lua_State *L, lua_CFunction function, void *argument, int results)
{
    if (is_foreign_state(L)) {
        return api_invalid(foreign_state_problem);
    }
    if (!lua_checkstack(L, 2)) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    lua_pushcfunction(L, function);
    lua_pushlightuserdata(L, argument);
    if (lua_pcall(L, 1, results, 0) == LUA_OK) {
        return TIDEPOOL_OK;
    }
    lua_pop(L, 1);
    return api_fail(TIDEPOOL_MEMORY, "the Lua state is out of memory, or closing");
}

static tidepool_status refuse_to_take(lua_State *L, const char *problem)
{
    return api_invalid(is_foreign_state(L) ? foreign_state_problem : problem);
}

static int push_protected(lua_State *L)
{
    const struct attachment *handle = lua_touserdata(L, 1);
    host_context_get(L);
    handle_push(L, handle->type, handle->object, false);
    return 1;
}

static tidepool_status push_handle(lua_State *L, const struct handle_type *type, void *object)
{
    return L && object ? protect(L, push_protected, &(struct attachment){type, object}, 1)
                       : api_invalid("L or what is to be pushed is NULL");
}

static int configure_state(lua_State *L)
{
    const struct pool_options *options = lua_touserdata(L, 1);
    struct host_context *context = host_context_get(L);
    context->config.setup = options->setup;
    *group_environment(context->group) = options->environment;
    return 0;
}

tidepool_status tidepool_configure_state(lua_State *L, const tidepool_options *options)
{
    if (!L || !options || is_task_state(L)) {
        return api_invalid("L or options is NULL, or L is a task's state");
    }
    struct pool_options read;
    tidepool_status status = read_options(options, &read, NULL);
    if (status == TIDEPOOL_OK && (read.sandbox || read.has_processes)) {
        return api_invalid("sandbox is an option of a pool, not of a state, and so is isolation");
    }
    return status == TIDEPOOL_OK ? protect(L, configure_state, &read, 0) : status;
}

static int make_guest(lua_State *L)
{
    struct pool *pool = lua_touserdata(L, 1);
    const struct host_context *context = host_context_get(L);
    if (context && !group_add_guest(context->group, pool)) {
        error_raise_memory(L);
    }
    return 0;
}

static int push_pool(lua_State *L)
{
    make_guest(L);
    handle_push(L, &pool_type, lua_touserdata(L, 1), false);
    return 1;
}

tidepool_status tidepool_push_pool(lua_State *L, tidepool_pool *pool)
{
    if (!L || !pool) {
        return api_invalid("L or pool is NULL");
    }
    return pool_inherited(pool->pool) ? api_refused(REFUSED_INHERITED)
                                      : protect(L, push_pool, pool->pool, 1);
}

tidepool_status tidepool_take_pool(lua_State *L, int index, tidepool_pool **pool)
{
    if (!L || !pool) {
        return api_invalid("L or pool is NULL");
    }
    *pool = NULL;
    struct pool *taken = lua_checkstack(L, 2) ? handle_test(L, index, pool_type_name) : NULL;
    if (!taken || pool_inherited(taken)) {
        return taken ? api_refused(REFUSED_INHERITED)
                     : refuse_to_take(L, "the value is not a pool");
    }
    tidepool_pool *handle = malloc(sizeof *handle);
    tidepool_status status =
        handle ? protect(L, make_guest, taken, 0) : api_refused(REFUSED_NO_MEMORY);
    if (!handle || status != TIDEPOOL_OK) {
        free(handle);
        return status;
    }
    pool_own(taken);
    *handle = (tidepool_pool){taken, false};
    *pool = handle;
    return TIDEPOOL_OK;
}

tidepool_status tidepool_push_future(lua_State *L, tidepool_task *task)
{
    if (!L || !task || !job_of_handle(task)) {
        return api_invalid("L or task is NULL, or the task is a C function");
    }
    return push_handle(L, &future_type, job_of_handle(task));
}

tidepool_status tidepool_take_future(lua_State *L, int index, tidepool_task **task)
{
    if (!L || !task) {
        return api_invalid("L or task is NULL");
    }
    struct job *job = handle_test(L, index, future_type_name);
    *task = job ? handle_of_job(job) : NULL;
    if (!*task) {
        return job ? api_refused(REFUSED_NO_MEMORY)
                   : refuse_to_take(L, "the value is not a future");
    }
    task_retain(&job->task);
    return TIDEPOOL_OK;
}

tidepool_status tidepool_push_channel(lua_State *L, tidepool_channel *channel)
{
    return push_handle(L, &channel_type, channel);
}

tidepool_status tidepool_take_channel(lua_State *L, int index, tidepool_channel **channel)
{
    if (!L || !channel) {
        return api_invalid("L or channel is NULL");
    }
    *channel = handle_test(L, index, channel_type.name);
    if (!*channel) {
        return refuse_to_take(L, "the value is not a channel");
    }
    channel_hold_outside(channel_of(*channel));
    return TIDEPOOL_OK;
}

tidepool_status tidepool_push_array(lua_State *L, tidepool_array *array)
{
    return push_handle(L, &array_type, array);
}

tidepool_status tidepool_take_array(lua_State *L, int index, tidepool_array **array)
{
    if (!L || !array) {
        return api_invalid("L or array is NULL");
    }
    *array = tidepool_array_retain(handle_test(L, index, array_type.name));
    return *array ? TIDEPOOL_OK : refuse_to_take(L, "the value is not an array");
}

tidepool_status tidepool_push_userdata(lua_State *L, tidepool_userdata *userdata)
{
    return push_handle(L, &userdata_type, userdata);
}

tidepool_status tidepool_take_userdata(lua_State *L, int index, tidepool_userdata **userdata)
{
    if (!L || !userdata) {
        return api_invalid("L or userdata is NULL");
    }
    *userdata = tidepool_userdata_retain(handle_test(L, index, userdata_type.name));
    return *userdata ? TIDEPOOL_OK : refuse_to_take(L, "the value is not a shared userdata");
}

void *tidepool_test_userdata(lua_State *L, int index, const char *type)
{
    return L ? tidepool_userdata_memory(handle_test(L, index, userdata_type.name), type) : NULL;
}
