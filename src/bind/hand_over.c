/* Turns a function and its arguments into a job, and hands it to a pool. */
#include "bind/bind.h"

#include "pool/dependencies.h"
#include "state/random.h"
#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/lua_versions.h"

/* ---- A view's task options, read once into the struct that a pool takes ---- */

enum { OPTIONS = 1, RETRY_IF }; /* its user values */

int core_check_key(lua_State *L)
{
    struct keyed_request unused;
    lua_settop(L, 1);
    if (lua_isboolean(L, 1) || !read_key(L, 1, &unused.key_bytes, &unused.key)) {
        raise_at_caller(L, "the function of option 'key' must return a string or a number (got %s)",
                        lua_type(L, 1) == LUA_TNUMBER ? "NaN" : luaL_typename(L, 1));
    }
    return 1;
}

const struct task_request *request_with_key(lua_State *L, const struct task_request *request,
                                            int key, struct keyed_request *keyed)
{
    read_key(L, key, &keyed->key_bytes, &keyed->key);
    keyed->request = *request;
    keyed->request.key = &keyed->key;
    return &keyed->request;
}

/* (pool, options) Returns nothing if the tasks are plain ones. */
int core_request(lua_State *L)
{
    const struct pool *pool = check_pool(L, 1);
    struct pool_settings settings = {0};
    read_settings(L, 2, &settings, false);
    struct task_request request = {settings.defaults, .fixed_delay = read_flag(L, 2, "fixed_delay"),
                                   .keep_going = read_flag(L, 2, "keep_going")};
    if (!request.settings.given && !request.fixed_delay && !request.keep_going &&
        !read_flag(L, 2, "name") && !read_flag(L, 2, "key") && !read_flag(L, 2, "retry_if")) {
        return 0;
    }
    struct keyed_request *kept = lua_newuserdatauv(L, sizeof *kept, 2);
    lua_pushvalue(L, 2);
    lua_setiuservalue(L, -2, OPTIONS);
    lua_getfield(L, 2, "name");
    request.name = lua_tostring(L, -1);
    lua_getfield(L, 2, "key");
    request.key = read_key(L, -1, &kept->key_bytes, &kept->key) ? &kept->key : NULL;
    lua_pop(L, 2);
    if (!is_inline(pool)) {
        lua_getfield(L, 2, "retry_if");
        request.retry_if = pack_callback(L, CALLBACK_RETRY_IF);
        lua_setiuservalue(L, -2, RETRY_IF);
    }
    kept->request = request;
    return 1;
}

const struct task_request *to_request(lua_State *L, int index)
{
    return lua_touserdata(L, index);
}

int push_request_option(lua_State *L, int request, const char *name)
{
    if (!to_request(L, request)) {
        lua_pushnil(L);
        return LUA_TNIL;
    }
    lua_getiuservalue(L, request, OPTIONS);
    int type = lua_getfield(L, -1, name);
    lua_remove(L, -2);
    return type;
}

/* ---- Functions and values on their way to a task ---- */

static uint64_t hand_over_key(const struct pool *pool)
{
    const struct backend *backend = backend_of(pool);
    return (backend->config.init.count ? backend->config.serial << 2 : 0) |
           (backend->isolation == ISOLATION_PROCESS ? 2 : 0);
}

struct hand_over hand_over_to(lua_State *L, int pool)
{
    lua_getiuservalue(L, pool, 1);
    return (struct hand_over){hand_over_key(check_pool(L, pool)), lua_gettop(L)};
}

uint64_t hand_over_seed(lua_State *L, struct transfer_cache *cache, const struct pool *pool)
{
    uint64_t seed = seed_draw(L, cache);
    return state_config_of(pool)->sandbox ? 0 : seed;
}

void pack_for_task(lua_State *L, struct pool *pool, int count, struct sending sending,
                   struct parcel *parcel, struct blob **origin)
{
    NOTE_STACK(L);
    int first = lua_gettop(L) - count + 1;
    sending.destination = "sent to a task";
    sending.numbered = sending.leads_with_function = origin != NULL;
    sending.to_sandbox = state_config_of(pool)->sandbox;
    sending.to_process = backend_of(pool)->isolation == ISOLATION_PROCESS;
    if (sending.to_sandbox) {
        sending.route = AS_COPY;
        sending.hand_over = NULL;
    }
    if (origin) {
        lua_pushvalue(L, first); /* a function that travels by name brings no label */
        lua_insert(L, first);
    }
    parcel_pack(L, count, &sending, parcel);
    if (origin) {
        struct blob *code = parcel_leading_code(parcel);
        *origin = code && !code_is_large(code) ? blob_retain(code) : code_label_only(L, first);
        if (!*origin) {
            error_raise_memory(L);
        }
        lua_pop(L, 1);
    }
    ASSERT_STACK(L, -count);
}

static void release_callback(void *callback)
{
    failure_handler_release(&((struct callback *)callback)->handler);
}

struct failure_handler *pack_callback(lua_State *L, enum callback_role role)
{
    static const struct handle_type type = {"tidepool.callback", .release = release_callback};
    if (lua_isnil(L, -1)) {
        return NULL;
    }
    struct handle *handle = handle_new(L, &type);
    struct callback *callback = handle_hold(L, handle, callback_create(role));
    struct map_function *function = callback->function;
    struct sending sending = {callback_role_names[role], "sent to a task", .route = AS_INIT,
                              .hand_over = &(struct hand_over){0}};
    if (!(function->origin = code_label_only(L, lua_gettop(L) - 1))) {
        error_raise_memory(L);
    }
    lua_insert(L, -2);
    parcel_pack(L, 1, &sending, &function->function);
    return &callback->handler;
}

/* ---- Jobs ---- */

/* Lua's stack holds a million values, and a function that takes `...` may copy them once. */
enum { MOST_INPUTS = MOST_STACK_SLOTS / 2 - 1000 };

enum admission submit_job(lua_State *L, struct pool *pool, struct job *job,
                          const struct task_request *request)
{
    if (!job_note_surroundings(job, pool)) {
        return REFUSED_NO_MEMORY;
    }
    if (!job->map_function && writer_current &&
        !(request && (request->repeats || request->is_independent))) {
        writer_hand_over();
        job->output = output_retain(writer_current->output);
        job->outer_item = writer_current->item;
    }
    for (;;) {
        enum admission admission = pool_submit(pool, &job->task, request, false);
        if (admission < ADMISSION_STOPPED) {
            return admission;
        }
        must_wait_again(L, admission == ADMISSION_STOPPED ? WAIT_STOPPED : WAIT_SIGNALLED, NULL);
    }
}

static struct task *check_input(lua_State *L, int futures, size_t index)
{
    lua_rawgeti(L, futures, (lua_Integer)index + 1);
    struct job *job = handle_test(L, -1, future_type_name);
    if (!job) {
        raise_at_caller(L, "pool:when takes a list of futures, but [%I] is a %s",
                        (lua_Integer)index + 1, luaL_typename(L, -1));
    }
    if (!task_finished(&job->task) && pool_inherited(job->task.pool)) {
        raise_inherited(L);
    }
    lua_pop(L, 1);
    return &job->task;
}

static size_t check_futures(lua_State *L, int futures)
{
    if (!lua_istable(L, futures)) {
        raise_at_caller(L, "pool:when takes a list of futures (got %s)", luaL_typename(L, futures));
    }
    size_t count = 0;
    for (lua_pushnil(L); lua_next(L, futures); lua_pop(L, 1)) {
        if (!lua_isinteger(L, -2)) {
            raise_at_caller(L, "pool:when takes a list of futures, but this table has the key '%s'",
                            luaL_tolstring(L, -2, NULL));
        }
        check_input(L, futures, count++);
    }
    return count;
}

static void watch_inputs(lua_State *L, struct pool *pool, int futures, struct task_request *request)
{
    size_t count = check_futures(L, futures); /* packing may have run code that changed the list */
    struct dependencies *all = dependencies_create(count);
    if (!all) {
        error_raise_memory(L);
    }
    for (size_t i = 0; i < count; i++) {
        all->inputs[i].input = check_input(L, futures, i);
    }
    dependencies_watch(all, pool, request);
}

void submit_future(lua_State *L, struct handle *future, struct pool *pool,
                   const struct task_request *request, int futures)
{
    struct job *job = handle_object(future);
    struct task_request gated;
    if (futures) {
        gated = request ? *request : (struct task_request){.name = NULL};
        watch_inputs(L, pool, futures, &gated);
        request = &gated;
    }
    enum admission admission = submit_job(L, pool, job, request);
    if (admission != ADMITTED) {
        if (futures) {
            gated.gate->destroy(gated.gate);
        }
        parcel_recall(&job->input);
        handle_drop(future);
        push_refusal(L, pool, admission);
        error_throw(L);
    }
}

/* A sandbox has nothing to reach. */
static bool pack_simple_call(lua_State *L, const struct pool *pool, struct transfer_cache *cache,
                             struct job *job, int count)
{
    bool is_sandboxed = state_config_of(pool)->sandbox;
    struct blob *code = code_recall(L, cache, lua_gettop(L) - count + 1);
    const struct reach *reach =
        code && !is_sandboxed ? reach_find(L, cache, code, hand_over_key(pool)) : NULL;
    if (!(reach || (code && is_sandboxed)) ||
        !parcel_pack_simple_call(L, count, &job->input, code, reach)) {
        return false;
    }
    job->origin = blob_retain(code);
    job->description = reach && reach->description ? description_retain(reach->description) : NULL;
    return true;
}

/* The function is at `function`, and its arguments above it. */
static int submit(lua_State *L, struct pool *pool, const struct task_request *request, int function,
                  int futures)
{
    check_task_function(L, function);
    if (is_inline(pool)) {
        inline_submit(L, 1, (struct inline_task){function, futures});
        return 1;
    }
    int count = lua_gettop(L) - function + 1;
    struct transfer_cache *cache = ((struct handle *)lua_touserdata(L, 1))->cache;
    cache = cache ? cache : transfer_cache_get(L); /* a handle in an image has none */
    struct handle *future = handle_new_unclaimed(L, cache, &future_type);
    struct job *job = handle_hold_first(L, future, job_create());
    lua_insert(L, function);
    job->seed = hand_over_seed(L, cache, pool);
    if (futures || !pack_simple_call(L, pool, cache, job, count)) {
        struct hand_over hand_over = hand_over_to(L, 1);
        lua_insert(L, hand_over.init = function);
        hand_over.needs_globals = futures != 0; /* an input's result may be a function */
        hand_over.description = &job->description;
        pack_for_task(L, pool, count,
                      (struct sending){"argument", .route = TO_TASK, .hand_over = &hand_over},
                      &job->input, &job->origin);
    }
    submit_future(L, future, pool, request, futures);
    return 1;
}

int pool_method_submit(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    if (!is_inline(pool)) {
        return submit(L, pool, NULL, 2, 0);
    }
    lua_pushnil(L);
    lua_insert(L, 2);
    return core_submit(L);
}

/* Each new worker runs init at once, as a task that no statistic counts. */
int pool_method_prestart(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    lua_Integer started = 0;
    lua_settop(L, 1);
    for (lua_newtable(L); !is_inline(pool); lua_rawseti(L, 2, ++started)) {
        struct handle *future = handle_new(L, &future_type);
        struct job *job = handle_hold(L, future, job_create());
        if (!(job->origin = blob_create("init", "", 0))) {
            error_raise_memory(L);
        }
        task_mark_read(&job->task);
        if (!pool_prestart(pool, &job->task)) {
            break;
        }
    }
    const int error = lua_gettop(L) + 2;
    for (lua_Integer i = 1; i <= started; i++) {
        lua_rawgeti(L, 2, i);
        struct job *job = handle_check(L, -1, future_type_name);
        lua_pop(L, 1);
        while (must_wait_again(L, task_wait(&job->task, FOREVER), NULL)) {
        }
        if (task_status(&job->task) == TASK_FAILED && lua_gettop(L) < error) {
            push_outcome(L, job);
        }
    }
    if (lua_gettop(L) == error) {
        return lua_error(L);
    }
    lua_pushinteger(L, started);
    return 1;
}

/* These four take a pool and a request, or nil, first. */

int core_submit(lua_State *L)
{
    return submit(L, check_pool(L, 1), to_request(L, 2), 3, 0);
}

int core_when(lua_State *L)
{
    size_t count = check_futures(L, 3);
    check_task_function(L, 4);
    if (count > MOST_INPUTS && most_arguments_of(L, 4) > MOST_INPUTS) {
        raise_at_caller(L,
                        "pool:when cannot give a function more than %d results (got %I futures); "
                        "let it take no `...`, or combine them in steps",
                        MOST_INPUTS, (lua_Integer)count);
    }
    return submit(L, check_pool(L, 1), to_request(L, 2), 4, 3);
}

/* A pool that is collected shuts down, so the state keeps each one that has a repeating task. */
static void keep_while_repeating(lua_State *L, int pool)
{
    int kept = lua_gettop(L) + 1;
    luaL_getsubtable(L, LUA_REGISTRYINDEX, "tidepool.repeating");
    for (lua_pushnil(L); lua_next(L, kept); lua_pop(L, 1)) {
        struct pool *earlier = handle_test(L, -1, pool_type_name);
        if (!earlier || pool_inherited(earlier) || !pool_has_repeating(earlier)) {
            lua_pushnil(L);
            raw_store(L, kept, kept + 1);
        }
    }
    lua_pushvalue(L, pool);
    lua_rawsetp(L, kept, check_pool(L, pool));
    lua_pop(L, 1);
}

static int submit_delayed(lua_State *L, bool repeats)
{
    struct task_request request = {.name = NULL};
    if (repeats && is_inline(check_pool(L, 1))) {
        raise_unsupported(L, "pool:every", WITH_NO_ISOLATION, "it would never return",
                          "a loop that calls submit");
    }
    if (to_request(L, 2)) {
        request = *to_request(L, 2);
    }
    request.delayed = true;
    request.repeats = repeats;
    request.delay = check_span(L, 3, repeats ? "period" : "delay");
    if (repeats && request.delay == 0) {
        raise_at_caller(L, "the period must be more than 0 seconds");
    }
    if (repeats) {
        keep_while_repeating(L, 1);
    }
    return submit(L, check_pool(L, 1), &request, 4, 0);
}

int core_after(lua_State *L)
{
    return submit_delayed(L, false);
}

int core_every(lua_State *L)
{
    return submit_delayed(L, true);
}
