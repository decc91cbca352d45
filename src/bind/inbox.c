/* The two collectors that lua/tidepool builds on: an inbox of futures, and a batch, which submits
 * and collects a map's items without making a future for each. */
#include "pool/inbox.h"
#include "bind/bind.h"

#include "value/error.h"
#include "value/paths.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>

struct collector {
    struct inbox inbox;
    struct job *held; /* between two calls that may raise */
    struct routine *routine;
    struct pool *pool;
};

static const struct handle_type inbox_type, batch_type;

static void let_go(struct collector *collector)
{
    if (collector->held) {
        task_release(&collector->held->task);
        collector->held = NULL;
    }
}

static void destroy(void *object)
{
    struct collector *collector = object;
    inbox_destroy(&collector->inbox, collector->routine != NULL);
    let_go(collector);
    routine_release(collector->routine);
    if (collector->pool) {
        pool_disown(collector->pool);
    }
    free(collector);
}

static struct collector *push_collector(lua_State *L, const struct handle_type *type, int decider)
{
    static const char *const deciders[] = {"none", "success", "failure", NULL};
    enum decider chosen = (enum decider)luaL_checkoption(L, decider, "none", deciders);
    struct handle *handle = handle_new(L, type);
    struct collector *collector = handle_hold(L, handle, calloc(1, sizeof *collector));
    inbox_init(&collector->inbox, chosen);
    return collector;
}

/* Pushes the tag and holds the job. False if the deadline came first. */
static bool take(lua_State *L, struct collector *collector, int64_t deadline, size_t batch)
{
    struct task *task;
    int64_t tag;
    enum wait_result result;
    let_go(collector);
    do {
        result = inbox_take(&collector->inbox, deadline, batch, &task, &tag);
    } while (wait_goes_on(L, result, NULL));
    if (result != WAIT_DONE) {
        return false;
    }
    collector->held = job_of(task);
    lua_pushinteger(L, tag);
    return true;
}

static int method_close(lua_State *L)
{
    struct handle *handle = handle_at(L, 1);
    luaL_argexpected(L, handle && handle->type->release == destroy, 1, "tidepool.collector");
    handle_drop(handle);
    return 0;
}

int core_inbox(lua_State *L)
{
    lua_settop(L, 1);
    push_collector(L, &inbox_type, 1);
    return 1;
}

static int inbox_method_add(lua_State *L)
{
    struct collector *collector = handle_check(L, 1, &inbox_type);
    struct job *job = handle_check(L, 2, &future_type);
    if (!inbox_may_add(&collector->inbox, &job->task)) {
        raise_inherited(L);
    }
    if (!inbox_add(&collector->inbox, job->task.pool, &job->task, lua_tointeger(L, 3))) {
        error_raise_memory(L);
    }
    return 0;
}

static int inbox_method_take(lua_State *L)
{
    struct collector *collector = handle_check(L, 1, &inbox_type);
    bool taken = take(L, collector, lua_tointeger(L, 2), 1);
    let_go(collector);
    return taken;
}

static int inbox_method_descriptor(lua_State *L)
{
    struct collector *collector = handle_check(L, 1, &inbox_type);
    check_not_sandboxed(L, "opening a descriptor");
    int descriptor = inbox_descriptor(&collector->inbox);
    if (descriptor < 0) {
        complain(L, "cannot open a descriptor for the inbox: %s", strerror(errno));
    }
    lua_pushinteger(L, descriptor);
    return 1;
}

/* (pool, function, decider) */
int core_batch(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    check_task_function(L, 2);
    struct collector *batch = push_collector(L, &batch_type, 3);
    pool_own(pool);
    batch->pool = pool;
    struct routine *routine = batch->routine = calloc(1, sizeof *routine);
    if (!routine) {
        error_raise_memory(L);
    }
    atomic_init(&routine->references, 1);
    routine->paths = blob_retain(paths_current(L));
    lua_pushvalue(L, 2);
    pack_for_task(L, pool, 1, "argument", &routine->function, &routine->origin);
    return 1;
}

static int pack_item(lua_State *L)
{
    const struct collector *batch = lua_touserdata(L, 1);
    pack_for_task(L, batch->pool, 1, "item", &batch->held->input, NULL);
    return 0;
}

/* Pops the item. False, with an error pushed, if it alone was not accepted. */
static bool submit_item(lua_State *L, struct collector *batch, const struct task_request *request,
                        lua_Integer index)
{
    let_go(batch);
    struct job *job = batch->held = job_create();
    if (!job) {
        error_raise_memory(L);
    }
    refcount_add(&batch->routine->references);
    job->routine = batch->routine;
    job->origin = batch->routine->origin;
    job->paths = batch->routine->paths;
    task_mark_read(&job->task); /* the map answers for its items */

    if (!parcel_pack_simple(L, 1, &job->input, false)) {
        lua_pushcfunction(L, pack_item);
        lua_pushlightuserdata(L, batch);
        lua_rotate(L, -3, -1);
        if (lua_pcall(L, 2, 0, 0) != LUA_OK) {
            return error_kind(L, -1) == OUTCOME_TRANSFER ? false : lua_error(L);
        }
    }
    if (!inbox_add(&batch->inbox, batch->pool, &job->task, index)) {
        error_raise_memory(L);
    }
    enum admission admission = submit_job(L, batch->pool, job, request);
    if (admission == ADMITTED) {
        let_go(batch);
        return true;
    }
    inbox_retract(&batch->inbox, &job->task);
    push_refusal(L, batch->pool, admission);
    return admission == REFUSED_FULL ? false : lua_error(L);
}

/* (request, index, item) Returns nothing, or the error of an item that was not accepted. */
static int batch_method_submit(lua_State *L)
{
    lua_settop(L, 4);
    return !submit_item(L, handle_check(L, 1, &batch_type), to_request(L, 2), lua_tointeger(L, 3));
}

/* (wait) Returns an index, whether it succeeded, and its result or error; or nothing. */
static int batch_method_take(lua_State *L)
{
    struct collector *batch = handle_check(L, 1, &batch_type);
    if (!take(L, batch, lua_toboolean(L, 2) ? FOREVER : 0, 1)) {
        return 0;
    }
    int count = 1 + push_outcome(L, batch->held);
    let_go(batch);
    return count;
}

/* (request, list, length, window, workers) A whole plain map, which nobody watches as it goes.
 * Returns the results, or nil, the index that failed and its error. */
static int batch_method_run(lua_State *L)
{
    enum { LIST = 3, RESULTS = 7 };
    struct collector *batch = handle_check(L, 1, &batch_type);
    lua_Integer length = lua_tointeger(L, 4);
    lua_Number window = lua_tonumber(L, 5);
    lua_Number workers = lua_tonumber(L, 6);
    lua_settop(L, RESULTS - 1);
    lua_createtable(L, length < INT_MAX ? (int)length : 0, 0);
    for (lua_Integer submitted = 0, done = 0; done < length; done++) {
        while (submitted < length && (lua_Number)(submitted - done) < window) {
            lua_geti(L, LIST, ++submitted);
            if (!submit_item(L, batch, to_request(L, 2), submitted)) {
                lua_pushnil(L);
                lua_pushinteger(L, submitted);
                lua_rotate(L, -3, -1);
                return 3;
            }
        }
        /* Sleeping until the queue is half empty leaves the processors to the workers. */
        lua_Number queued = (lua_Number)(submitted - done) - workers;
        take(L, batch, FOREVER, queued > 2 ? (size_t)(queued / 2) : 1);
        push_outcome(L, batch->held);
        if (!lua_toboolean(L, -2)) {
            lua_copy(L, -3, -2);
            lua_pushnil(L);
            lua_replace(L, -4);
            return 3;
        }
        lua_rawseti(L, RESULTS, lua_tointeger(L, -3));
        lua_settop(L, RESULTS);
    }
    return 1;
}

static const struct handle_type inbox_type = {
    .name = "tidepool.collector",
    .methods = (const luaL_Reg[]){{"add", inbox_method_add},
                                  {"take", inbox_method_take},
                                  {"descriptor", inbox_method_descriptor},
                                  {"close", method_close},
                                  {NULL, NULL}},
    .release = destroy};

static const struct handle_type batch_type = {
    .name = "tidepool.batch",
    .methods = (const luaL_Reg[]){{"submit", batch_method_submit},
                                  {"take", batch_method_take},
                                  {"run", batch_method_run},
                                  {"close", method_close},
                                  {NULL, NULL}},
    .metamethods = (const luaL_Reg[]){{"__close", method_close}, {NULL, NULL}},
    .release = destroy};
