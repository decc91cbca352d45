/* pool:actor, and an actor's methods. */
#include "bind/bind.h"
#include "job/actor.h"

#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/weak_table.h"

#include <stdlib.h>

/* What a handle stands for: an actor, and the options of its calls. */
struct callee {
    atomic_uint references;
    struct actor *actor;
    struct task_request request;
    struct blob *origin;
    struct description *description; /* of `make`; a reference, or NULL */
};

static const struct handle_type actor_type;

static void retain(void *callee)
{
    refcount_add(&((struct callee *)callee)->references);
}

static void release(void *object)
{
    struct callee *callee = object;
    if (refcount_drop(&callee->references)) {
        if (callee->actor) {
            actor_release(callee->actor);
        }
        failure_handler_release(callee->request.retry_if);
        blob_release(callee->origin);
        description_release(callee->description);
        free(callee);
    }
}

static struct callee *check_callee(lua_State *L)
{
    struct callee *callee = handle_check(L, 1, actor_type.name);
    if (pool_inherited(callee->actor->pool)) {
        raise_inherited(L);
    }
    return callee;
}

static void raise_closed(lua_State *L, const struct actor *actor)
{
    push_caller_position(L);
    error_raise(L, OUTCOME_CLOSED, "%sactor '%s' is closed", lua_tostring(L, -1),
                label_of(actor->name).text);
}

/* ---- On workers ---- */

static struct job *push_call(lua_State *L, const struct callee *callee, enum call_kind kind)
{
    struct call_site site = {.line = 0};
    lua_Debug frame;
    for (int level = 1; site.line <= 0 && level <= 3 && lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "Sl", &frame);
        site.line = is_built_in(frame.source) ? 0 : frame.currentline;
        memcpy(site.source, frame.short_src, sizeof site.source);
    }
    struct handle *future = handle_new_unclaimed(L, transfer_cache_get(L), &future_type);
    struct job *job = handle_hold_first(L, future, actor_create_call(callee->actor, kind, &site));
    job->origin = blob_retain(callee->origin);
    job->description = description_retain(callee->description);
    return job;
}

/* False if the actor is closed, which another thread may have done just now. */
static bool submit_call(lua_State *L, const struct callee *callee, struct job *job,
                        const char *method, enum admission *admission)
{
    while (actor_submit(job, callee->request, method, admission)) {
        if (*admission < ADMISSION_STOPPED) {
            return true;
        }
        must_wait_again(L, *admission == ADMISSION_STOPPED ? WAIT_STOPPED : WAIT_SIGNALLED, NULL);
    }
    return false;
}

/* The values from `first` up are its input, and the future replaces them. The actor's handle is at
 * `first` - 1, or for a call at 1, and keeps the reach of `make`. */
static int call_on_worker(lua_State *L, struct callee *callee, enum call_kind kind, int first)
{
    struct pool *pool = callee->actor->pool;
    char method[128] = ""; /* packing pops it */
    if (kind != CALL_MAKE) {
        memcpy(method, lua_tostring(L, first), strnlen(lua_tostring(L, first), sizeof method - 1));
    }
    int count = lua_gettop(L) - first + 1;
    struct job *job = push_call(L, callee, kind);
    lua_insert(L, first);
    if (kind == CALL_MAKE || !parcel_pack_plain(L, count, &job->input)) {
        int handle = kind == CALL_MAKE ? first - 1 : 1;
        struct hand_over hand_over = {0};
        if (kind == CALL_MAKE) {
            hand_over = hand_over_to(L, 1);
            hand_over.needs_globals = true; /* a call may bring a function */
            hand_over.description = &job->description;
            job->seed = hand_over_seed(L, transfer_cache_get(L), pool);
        } else {
            lua_pushnil(L);
        }
        lua_getiuservalue(L, handle, 1);
        lua_rotate(L, first + 1, 2);
        hand_over.init = first + 1;
        hand_over.reach = first + 2;
        struct blob *origin = NULL;
        pack_for_task(L, pool, count,
                      (struct sending){"argument",
                                       .route = kind == CALL_MAKE ? AS_MAP_FUNCTION : TO_ACTOR,
                                       .hand_over = &hand_over},
                      &job->input, &origin);
        blob_release(origin);
        lua_setiuservalue(L, handle, 1);
        lua_pop(L, 1);
    }
    if (kind == CALL_MAKE) {
        callee->description = description_retain(job->description);
    }
    enum admission admission;
    if (!submit_call(L, callee, job, kind == CALL_MAKE ? NULL : method, &admission)) {
        parcel_recall(&job->input);
        raise_closed(L, callee->actor);
    }
    if (admission != ADMITTED) {
        parcel_recall(&job->input);
        push_refusal(L, pool, admission);
        return lua_error(L);
    }
    return 1;
}

/* ---- Inline ---- */

/* A box keeps the object, its pool and its request, and the handle keeps its box. */
static void push_boxes(lua_State *L)
{
    static const char key;
    push_weak_registry_table(L, &key);
}

/* Calls that function of lua/tidepool/inline_actor.lua, with the box in place of the handle. */
static int call_inline(lua_State *L, const struct callee *callee, const char *function)
{
    push_boxes(L);
    if (lua_rawgetp(L, -1, callee) == LUA_TNIL) {
        raise_unsupported(L, "calling an actor from another state", WITH_NO_ISOLATION,
                          "it lives in the state that made it", "a pool of threads");
    }
    lua_pushvalue(L, -1);
    lua_setiuservalue(L, 1, 1);
    lua_replace(L, 1);
    lua_pop(L, 1);
    return call_built_in(L, "inline_actor", function);
}

static int make_inline(lua_State *L, const struct callee *callee)
{
    lua_createtable(L, 0, 4);
    push_boxes(L);
    lua_pushvalue(L, -2);
    lua_rawsetp(L, -2, callee);
    lua_pop(L, 1);
    lua_pushstring(L, callee->actor->name);
    lua_setfield(L, -2, "name");
    lua_pushvalue(L, -1);
    lua_setiuservalue(L, -3, 1);
    lua_rotate(L, 1, 2);
    return call_built_in(L, "inline_actor", "make"); /* (handle, box, pool, request, make, ...) */
}

/* ---- Methods ---- */

int core_actor(lua_State *L)
{
    enum { POOL = 1, REQUEST, MAKE };
    struct pool *pool = check_pool(L, POOL);
    const struct task_request *request = to_request(L, REQUEST);
    check_task_function(L, MAKE);
    if (request && request->key) {
        raise_at_caller(L, "option 'key' cannot go with an actor, whose calls take turns anyway");
    }
    struct handle *handle = handle_new(L, &actor_type);
    struct callee *callee = handle_hold(L, handle, calloc(1, sizeof *callee));
    callee->references = 1;
    callee->request = request ? *request : (struct task_request){.name = NULL};
    if (callee->request.retry_if) {
        refcount_add(&callee->request.retry_if->references);
    }
    if (!(callee->origin = code_label_only(L, MAKE)) ||
        !(callee->actor = actor_create(pool, callee->request.name ? callee->request.name
                                                                  : callee->origin->label))) {
        error_raise_memory(L);
    }
    if (is_inline(pool)) {
        return make_inline(L, callee);
    }
    lua_insert(L, MAKE);
    call_on_worker(L, callee, CALL_MAKE, MAKE + 1);
    handle_drop(handle_at(L, -1));
    lua_pop(L, 1);
    return 1;
}

static int method_call(lua_State *L)
{
    struct callee *callee = check_callee(L);
    if (lua_type(L, 2) != LUA_TSTRING) {
        raise_at_caller(L, "actor '%s' takes a method's name first (got %s)",
                        label_of(callee->actor->name).text, luaL_typename(L, 2));
    }
    if (callee->actor->is_closed) {
        raise_closed(L, callee->actor);
    }
    return is_inline(callee->actor->pool) ? call_inline(L, callee, "call")
                                          : call_on_worker(L, callee, CALL_METHOD, 2);
}

/* The state is closed by a last call, and each closer waits for one of its own. A pool that is
 * ending refuses or cancels that call, and closes the state after the others. */
static int method_close(lua_State *L)
{
    const struct callee *callee = handle_check(L, 1, actor_type.name);
    struct actor *actor = callee->actor;
    if (pool_inherited(actor->pool) || (is_inline(actor->pool) && actor->is_closed)) {
        return 0;
    }
    if (is_inline(actor->pool)) {
        actor_close(actor);
        return call_inline(L, callee, "close");
    }
    struct job *job = push_call(L, callee, CALL_CLOSE);
    task_mark_read(&job->task);
    enum admission admission = REFUSED_SHUT_DOWN;
    bool is_accepted = submit_call(L, callee, job, NULL, &admission) && admission == ADMITTED;
    actor_close(actor);
    if (is_accepted) {
        wait_for_task(L, &job->task, FOREVER, false);
    }
    bool is_left_to_pool =
        is_accepted ? task_status(&job->task) == TASK_CANCELLED : admission == REFUSED_SHUT_DOWN;
    if (is_left_to_pool && !is_task_state(L)) {
        while (must_wait_again(L, actor_wait_over(actor), NULL)) {
        }
    }
    return 0;
}

static int to_string(lua_State *L)
{
    lua_pushfstring(L, "tidepool.actor: %s", label_of(check_callee(L)->actor->name).text);
    return 1;
}

static const struct handle_type actor_type = {
    .name = "tidepool.actor",
    .methods = (const luaL_Reg[]){{"call", method_call}, {"close", method_close}, {NULL, NULL}},
    .metamethods =
        (const luaL_Reg[]){{"__close", method_close}, {"__tostring", to_string}, {NULL, NULL}},
    .retain = retain,
    .release = release,
    .user_values = 1};
