/* A batch: a map's window of items in flight, each a task with no future. lua/tidepool/map.lua
 * calls iterators and progress functions for it, since those may yield. */
#include "bind/bind.h"

#include "monitor/inbox.h"
#include "value/error.h"
#include "value/paths.h"

#include <limits.h>
#include <stdlib.h>

enum { DEFAULT_WINDOW = 512 };

/* The stack of each method starts with these. An iterator's items have nil for a list. */
enum { BATCH = 1, REQUEST, LIST };

struct batch {
    struct inbox inbox;
    struct pool *pool;
    struct map_function *function;
    struct job *held; /* between two calls that may raise */
    size_t workers;
    lua_Integer window;
    lua_Integer length; /* LUA_MAXINTEGER until an iterator has ended */
    lua_Integer pulled, finished;
    int pulls_in_a_row;
    bool was_cut_off; /* by the command's grace, in which items that are in flight still arrive */
};

static const struct handle_type batch_type;

static void let_go(struct batch *batch)
{
    if (batch->held) {
        task_release(&batch->held->task);
        batch->held = NULL;
    }
}

static void destroy(void *object)
{
    struct batch *batch = object;
    inbox_destroy(&batch->inbox, true);
    let_go(batch);
    if (batch->function) {
        batch->function->ticket->is_spent = true;
    }
    map_function_release(batch->function);
    pool_disown(batch->pool);
    free(batch);
}

/* Never more than the pool can hold, so that a map does not overflow it by itself. */
static lua_Integer default_window(const struct limits *limits)
{
    if (limits->max_workers > INT_MAX) {
        return DEFAULT_WINDOW;
    }
    size_t ample =
        2 * limits->max_workers > DEFAULT_WINDOW ? 2 * limits->max_workers : DEFAULT_WINDOW;
    return (lua_Integer)(limits->queue_limit < ample - limits->max_workers
                             ? limits->max_workers + limits->queue_limit
                             : ample);
}

/* (pool, function, length, window, whether the first failure decides it) */
int core_batch(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    check_task_function(L, 2);
    warn_of_left_behind(L, pool, true);
    struct limits limits = pool_settings(pool).limits;
    struct handle *handle = handle_new(L, &batch_type);
    struct batch *batch = handle_hold(L, handle, calloc(1, sizeof *batch));
    inbox_init(&batch->inbox, lua_toboolean(L, 5) ? DECIDED_BY_FAILURE : DECIDED_BY_NONE);
    pool_own(pool);
    batch->pool = pool;
    batch->workers = limits.max_workers;
    batch->length = luaL_optinteger(L, 3, LUA_MAXINTEGER);
    batch->window = luaL_optinteger(L, 4, default_window(&limits));
    struct map_function *function = batch->function = map_function_create();
    if (!function) {
        error_raise_memory(L);
    }
    function->paths = blob_retain(paths_current(L));
    lua_createtable(L, 2, 0);
    for (int i = 1; i <= 2; i++) {
        lua_newtable(L);
        lua_rawseti(L, -2, i);
    }
    struct sending sending = {"argument", .route = AS_MAP_FUNCTION, .map_classes = lua_gettop(L)};
    lua_pushvalue(L, 2);
    pack_for_task(L, pool, 1, sending, &function->function, &function->origin);
    lua_setiuservalue(L, -2, 1);
    return 1;
}

static int pack_item(lua_State *L)
{
    const struct batch *batch = handle_check(L, BATCH, batch_type.name);
    lua_getiuservalue(L, BATCH, 1);
    lua_insert(L, 2);
    struct sending sending = {"item", .route = AS_MAP_ITEM, .map_classes = 2,
                              .map_function = &batch->function->function};
    pack_for_task(L, batch->pool, 1, sending, &batch->held->input, NULL);
    return 0;
}

/* Pops the item. False, with an error pushed, if it alone was not accepted. */
static bool try_submit(lua_State *L, struct batch *batch)
{
    struct keyed_request keyed;
    const struct task_request *request =
        to_request(L, REQUEST) ? request_for_item(L, REQUEST, &keyed) : NULL;
    let_go(batch);
    struct job *job = batch->held = job_create();
    if (!job) {
        error_raise_memory(L);
    }
    job_use_function(job, batch->function);
    task_mark_read(&job->task); /* the map answers for its items */

    if (!parcel_pack_simple(L, 1, &job->input, false)) {
        lua_pushcfunction(L, pack_item);
        lua_pushvalue(L, BATCH);
        lua_rotate(L, -3, -1);
        if (lua_pcall(L, 2, 0, 0) != LUA_OK) {
            return error_kind(L, -1) == OUTCOME_TRANSFER ? false : lua_error(L);
        }
    }
    if (!inbox_add(&batch->inbox, batch->pool, &job->task, batch->pulled + 1)) {
        error_raise_memory(L);
    }
    enum admission admission = submit_job(L, batch->pool, job, request);
    if (admission == ADMITTED) {
        lua_pop(L, request != NULL);
        let_go(batch);
        return true;
    }
    inbox_retract(&batch->inbox, &job->task);
    parcel_recall(&job->input);
    push_refusal(L, batch->pool, admission);
    batch->was_cut_off =
        admission == REFUSED_SHUT_DOWN && group_is_in_grace(pool_config(batch->pool)->group);
    return admission == REFUSED_FULL || batch->was_cut_off ? false : lua_error(L);
}

/* Pops the next item. If it is not accepted, it has finished: pushes its index, false and its
 * error, and returns 3. */
static int submit_item(lua_State *L, struct batch *batch)
{
    if (batch->pulled + 1 == batch->length) {
        batch->function->ticket->is_spent = true;
    }
    bool accepted = try_submit(L, batch);
    if (batch->was_cut_off) {
        batch->length = batch->pulled;
        return 0;
    }
    batch->pulled++;
    if (accepted) {
        return 0;
    }
    batch->finished++;
    lua_pushinteger(L, batch->pulled);
    lua_pushboolean(L, false);
    lua_rotate(L, -3, -1);
    return 3;
}

/* Pushes an item's index, whether it succeeded, and its result or error. */
static int take_finished(lua_State *L, struct batch *batch, int64_t deadline, size_t wake_after)
{
    struct task *task;
    int64_t index;
    enum wait_result result;
    let_go(batch);
    do {
        result = inbox_take(&batch->inbox, deadline, wake_after, &task, &index);
    } while (wait_goes_on(L, result, NULL));
    if (result != WAIT_DONE) {
        return 0;
    }
    batch->held = job_of(task);
    batch->finished++;
    batch->pulls_in_a_row = 0;
    lua_pushinteger(L, index);
    push_outcome(L, batch->held);
    let_go(batch);
    return 3;
}

/* Fills the window, which begins after `delivered` items, and pushes the next item to finish. Or it
 * pushes false to ask for an iterator's next item, or nothing at the end. */
static int advance(lua_State *L, struct batch *batch, lua_Integer delivered, bool is_watched)
{
    while (batch->pulled < batch->length && batch->pulled - delivered < batch->window) {
        if (lua_isnil(L, LIST)) {
            /* An iterator may be slow, so what is ready does not wait for a full window. */
            if (batch->pulls_in_a_row++ >= 2 && take_finished(L, batch, 0, 1)) {
                return 3;
            }
            lua_pushboolean(L, false);
            return 1;
        }
        lua_geti(L, LIST, batch->pulled + 1);
        if (submit_item(L, batch)) {
            return 3;
        }
    }
    size_t in_flight = (size_t)(batch->pulled - batch->finished);
    if (in_flight == 0 && batch->was_cut_off) {
        push_refusal(L, batch->pool, REFUSED_SHUT_DOWN);
        return lua_error(L);
    }
    /* Sleeping until the queue is half empty leaves the processors to the workers. */
    size_t half_the_queue =
        !is_watched && in_flight > batch->workers ? (in_flight - batch->workers) / 2 : 0;
    return in_flight > 0 ? take_finished(L, batch, FOREVER, half_the_queue > 1 ? half_the_queue : 1)
                         : 0;
}

/* (request, list, delivered) */
static int method_advance(lua_State *L)
{
    return advance(L, handle_check(L, BATCH, batch_type.name), luaL_checkinteger(L, 4), true);
}

/* (request, item) An iterator's next item, or nil for its end. Returns as submit_item. */
static int method_feed(lua_State *L)
{
    struct batch *batch = handle_check(L, BATCH, batch_type.name);
    lua_settop(L, 3);
    if (lua_isnil(L, 3)) {
        batch->length = batch->pulled;
        return 0;
    }
    return submit_item(L, batch);
}

/* (request, list) A whole map that nobody watches. Returns the results, or the index that failed,
 * false and its error. */
static int method_collect(lua_State *L)
{
    enum { RESULTS = LIST + 1 };
    struct batch *batch = handle_check(L, BATCH, batch_type.name);
    lua_settop(L, LIST);
    lua_createtable(L, batch->length < INT_MAX ? (int)batch->length : 0, 0);
    for (; advance(L, batch, batch->finished, false); lua_settop(L, RESULTS)) {
        if (!lua_toboolean(L, -2)) {
            return 3;
        }
        lua_rawseti(L, RESULTS, lua_tointeger(L, -3));
    }
    return 1;
}

static const struct handle_type batch_type = {
    .name = "tidepool.batch",
    .methods = (const luaL_Reg[]){{"advance", method_advance},
                                  {"feed", method_feed},
                                  {"collect", method_collect},
                                  {"close", handle_close},
                                  {NULL, NULL}},
    .metamethods = (const luaL_Reg[]){{"__close", handle_close}, {NULL, NULL}},
    .release = destroy,
    .user_values = 1 /* the classes of its function */};
