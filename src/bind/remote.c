/* What tidepool.redis needs of the core: futures that stand for jobs elsewhere, and tasks that are
 * given by name. lua/types/core.lua describes each function. */
#include "bind/bind.h"

#include "job/batch.h"
#include "transfer/error.h"
#include "transfer/module_index.h"

static struct job *check_job(lua_State *L)
{
    return handle_check(L, 1, future_type_name);
}

/* Its input is what its methods get, in whichever state they are called. */
static int remote_future(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    struct task_request request = {
        .is_independent = true, .has_no_runner = true, .is_external = true};
    struct handle *future = handle_new(L, &future_type);
    struct job *job = handle_hold(L, future, job_create());
    if (!(job->origin = blob_create(luaL_checkstring(L, 2), "", 0))) {
        error_raise_memory(L);
    }
    lua_replace(L, 2);
    parcel_pack(L, lua_gettop(L) - 2, &(struct sending){"job", "kept"}, &job->input);
    task_mark_read(&job->task); /* the server keeps its failure */
    submit_future(L, future, pool, &request, 0);
    return 1;
}

static enum outcome check_kind(lua_State *L, int index)
{
    const char *name = luaL_checkstring(L, index);
    enum outcome kind = OUTCOME_COUNT - 1;
    while (kind > OUTCOME_ERROR &&
           (kind == OUTCOME_PENDING || !*name || strcmp(name, outcome_name(kind)) != 0)) {
        kind--;
    }
    return kind;
}

static int succeed(lua_State *L)
{
    struct job *job = check_job(L);
    struct parcel results = {0};
    parcel_pack(L, lua_gettop(L) - 1, &(struct sending){"result", "returned from a job"}, &results);
    if (atomic_exchange(&job->task.plan->is_being_completed, true)) {
        parcel_clear(&results);
        return 0;
    }
    job->results = results;
    task_complete(&job->task, OUTCOME_OK);
    return 0;
}

static int fail(lua_State *L)
{
    struct job *job = check_job(L);
    enum outcome kind = check_kind(L, 2);
    size_t size;
    const char *message = luaL_checklstring(L, 3, &size);
    const char *traceback = luaL_optstring(L, 4, "");
    struct parcel value = {0};
    lua_Integer position = lua_tointeger(L, 6);
    lua_settop(L, 5);
    parcel_pack(L, 1, &(struct sending){"value", "raised"}, &value);
    struct failure *failure = failure_create(kind, message, size, traceback);
    if (failure) {
        failure->value = value;
    } else {
        parcel_clear(&value);
    }
    if (atomic_exchange(&job->task.plan->is_being_completed, true)) {
        failure_release(failure);
        return 0;
    }
    job->failure = failure;
    job->position = position;
    task_complete(&job->task, kind);
    return 0;
}

static int abandon(lua_State *L)
{
    task_cancel(&check_job(L)->task);
    return 0;
}

/* Its pool, one store and this handle are all that hold an unused one. */
static int abandon_if_unused(lua_State *L)
{
    struct task *task = &check_job(L)->task;
    lua_pushboolean(L, !task_finished(task) && task->references <= 3 && task_cancel(task));
    handle_drop(handle_at(L, 1));
    return 1;
}

static int place_of(lua_State *L)
{
    const struct job *job = check_job(L);
    return pool_config(job->task.pool)->is_remote && parcel_unpack(L, &job->input, 0) == 2;
}

static int make_error(lua_State *L)
{
    enum outcome kind = check_kind(L, 1);
    lua_settop(L, 2);
    error_wrap(L, kind);
    return 1;
}

/* Pops the list. */
static void pack_batch(lua_State *L, struct pool *pool, struct job *job)
{
    size_t count = (size_t)lua_rawlen(L, -1);
    if (count == 0) {
        error_raise(L, OUTCOME_TRANSFER, "the job's batch has no items");
    }
    if (!(job->batch = batch_reserve(NULL, count))) {
        error_raise_memory(L);
    }
    for (struct batch *batch = job->batch; batch->terms.count < count;) {
        struct batch_slot *slot = &batch->slots[batch->terms.count++];
        *slot = (struct batch_slot){.failure = NULL};
        lua_rawgeti(L, -1, (lua_Integer)batch->terms.count);
        pack_for_task(L, pool, 1, (struct sending){"item", .route = AS_COPY}, &slot->value, NULL);
    }
    lua_pop(L, 1);
}

/* The empty list makes it a task of `when`, which enters the queue even if that is full. */
static int submit_by_name(lua_State *L)
{
    enum {
        POOL = 1,
        REQUEST,
        KIND,
        ID,
        EARLIER_ATTEMPTS,
        INDEX,
        NO_INPUTS,
        FUTURE,
        MODULE,
        NAME,
        TIME_LIMIT
    };
    enum { CALL, RUN, BATCH };
    struct pool *pool = check_pool(L, POOL);
    int kind = luaL_checkoption(L, KIND, "call", (const char *[]){"call", "run", "batch", NULL});
    lua_newtable(L);
    struct handle *future = handle_new(L, &future_type);
    struct job *job = handle_hold(L, future, job_create());
    job->body = kind == RUN ? BODY_STEP_BY_NAME : BODY_MODULE_AND_NAME;
    job->index = lua_tointeger(L, INDEX);
    lua_rotate(L, NO_INPUTS, 2);
    const char *module = luaL_checkstring(L, MODULE);
    job->description = description_retain(reach_of_package(L));
    job->origin =
        blob_create(lua_pushfstring(L, "%s.%s", module, luaL_checkstring(L, NAME)), "", 0);
    job->id = blob_create("", luaL_checkstring(L, ID), (size_t)lua_rawlen(L, ID));
    if (!job->origin || !job->id) {
        error_raise_memory(L);
    }
    lua_pop(L, 1);
    if (kind == BATCH) {
        int64_t time_limit = check_span(L, TIME_LIMIT, "batch's time");
        luaL_checktype(L, TIME_LIMIT + 1, LUA_TTABLE);
        lua_settop(L, TIME_LIMIT + 1);
        pack_batch(L, pool, job);
        job->batch->terms.time_limit = time_limit;
        lua_pop(L, 1);
    } else if (kind == RUN) {
        lua_settop(L, NAME + 1);
    }
    pack_for_task(L, pool, lua_gettop(L) - FUTURE,
                  (struct sending){"argument", .module = module, .route = AS_COPY}, &job->input,
                  NULL);
    struct task_request request = *to_request(L, REQUEST);
    request.earlier_attempts = lua_tointeger(L, EARLIER_ATTEMPTS);
    submit_future(L, future, pool, &request, NO_INPUTS);
    return 1;
}

static int finished_items(lua_State *L)
{
    const struct batch *batch = check_job(L)->batch;
    lua_pushinteger(L, (lua_Integer)batch->finished);
    lua_pushnumber(L, task_status(&check_job(L)->task) == TASK_DONE ? span_to_seconds(batch->busy)
                                                                    : 0);
    return 2;
}

static int item_result(lua_State *L)
{
    struct job *job = check_job(L);
    const struct batch_slot *slot = &job->batch->slots[lua_tointeger(L, 2) - 1];
    if (slot->failure) {
        lua_pushboolean(L, false);
        job_push_error(L, &job->task, slot->failure->kind, slot->failure);
    } else {
        push_results(L, &slot->value);
    }
    return 2;
}

static int could_not_begin(lua_State *L)
{
    const struct job *job = check_job(L);
    enum outcome outcome = task_finished(&job->task) ? job->task.outcome : OUTCOME_OK;
    lua_pushboolean(L, (outcome == OUTCOME_ERROR || outcome == OUTCOME_REJECTED) &&
                           job->could_not_begin);
    return 1;
}

static int submit_apart(lua_State *L)
{
    struct task_request request = {.is_independent = true};
    lua_pushlightuserdata(L, &request);
    lua_insert(L, 2);
    return core_submit(L);
}

static int add_metrics(lua_State *L)
{
    lua_setfield(L, LUA_REGISTRYINDEX, MORE_METRICS);
    return 0;
}

static int field_of(lua_State *L)
{
    module_index_refresh(L);
    const char *module = module_index_push_name(L, 1);
    const char *field = module ? module + strlen(module) + 1 : NULL;
    if (!module || !*field || field + strlen(field) + 1 != module + lua_rawlen(L, -1)) {
        return 0;
    }
    lua_pushstring(L, module);
    lua_pushstring(L, field);
    return 2;
}

static int is_open(lua_State *L)
{
    lua_pushboolean(L, pool_is_open(check_pool(L, 1)));
    return 1;
}

static int label(lua_State *L)
{
    lua_pushstring(L, label_of(luaL_checkstring(L, 1)).text);
    return 1;
}

const luaL_Reg remote_functions[] = {{"remote_future", remote_future},
                                     {"succeed", succeed},
                                     {"fail", fail},
                                     {"abandon", abandon},
                                     {"abandon_if_unused", abandon_if_unused},
                                     {"place_of", place_of},
                                     {"make_error", make_error},
                                     {"submit_by_name", submit_by_name},
                                     {"submit_apart", submit_apart},
                                     {"finished_items", finished_items},
                                     {"item_result", item_result},
                                     {"could_not_begin", could_not_begin},
                                     {"field_of", field_of},
                                     {"add_metrics", add_metrics},
                                     {"is_open", is_open},
                                     {"label", label},
                                     {NULL, NULL}};
