/* The two collectors that lua/tidepool builds on: an inbox of futures, and a batch, which submits
 * and collects a map's items without making a future for each. */
#include "pool/inbox.h"
#include "bind/bind.h"

#include "value/error.h"
#include "value/paths.h"

#include <errno.h>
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
    inbox_clear(&collector->inbox, collector->routine != NULL);
    inbox_destroy(&collector->inbox);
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
    struct collector *collector = handle->object = calloc(1, sizeof *collector);
    if (!collector) {
        error_raise_memory(L);
    }
    inbox_init(&collector->inbox, chosen);
    return collector;
}

/* Pushes the tag and holds the job. False if the deadline came first. */
static bool take(lua_State *L, struct collector *collector, int64_t deadline)
{
    struct task *task;
    int64_t tag;
    enum wait_result result;
    let_go(collector);
    do {
        result = inbox_take(&collector->inbox, deadline, &task, &tag);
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
    if (!inbox_add(&collector->inbox, &job->task, lua_tointeger(L, 3))) {
        error_raise_memory(L);
    }
    return 0;
}

static int inbox_method_take(lua_State *L)
{
    struct collector *collector = handle_check(L, 1, &inbox_type);
    bool taken = take(L, collector, lua_tointeger(L, 2));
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

/* (request, index, item) Returns nothing, or the error of an item that was not accepted. */
static int batch_method_submit(lua_State *L)
{
    struct collector *batch = handle_check(L, 1, &batch_type);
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

    lua_pushcfunction(L, pack_item);
    lua_pushlightuserdata(L, batch);
    lua_pushvalue(L, 4);
    if (lua_pcall(L, 2, 0, 0) != LUA_OK) {
        return error_kind(L, -1) == OUTCOME_TRANSFER ? 1 : lua_error(L);
    }
    if (!inbox_add(&batch->inbox, &job->task, lua_tointeger(L, 3))) {
        error_raise_memory(L);
    }
    enum admission admission = submit_job(L, batch->pool, job, to_request(L, 2));
    if (admission == ADMITTED) {
        let_go(batch);
        return 0;
    }
    inbox_retract(&batch->inbox, &job->task);
    push_refusal(L, batch->pool, admission);
    return admission == REFUSED_FULL ? 1 : lua_error(L);
}

/* (wait) Returns an index, whether it succeeded, and its result or error; or nothing. */
static int batch_method_take(lua_State *L)
{
    struct collector *batch = handle_check(L, 1, &batch_type);
    if (!take(L, batch, lua_toboolean(L, 2) ? FOREVER : 0)) {
        return 0;
    }
    int count = 1 + push_outcome(L, batch->held);
    let_go(batch);
    return count;
}

static const struct handle_type inbox_type = {
    .name = "tidepool.collector",
    .methods = (const luaL_Reg[]){{"add", inbox_method_add},
                                  {"take", inbox_method_take},
                                  {"descriptor", inbox_method_descriptor},
                                  {"close", method_close},
                                  {NULL, NULL}},
    .metamethods = (const luaL_Reg[]){{"__close", method_close}, {NULL, NULL}},
    .release = destroy};

static const struct handle_type batch_type = {
    .name = "tidepool.batch",
    .methods = (const luaL_Reg[]){{"submit", batch_method_submit},
                                  {"take", batch_method_take},
                                  {"close", method_close},
                                  {NULL, NULL}},
    .release = destroy};
