/* Making a pool, and its methods. */
#include "bind/bind.h"

#include "job/backend.h"
#include "job/listing.h"
#include "os/interrupt.h"
#include "pool/drain.h"
#include "transfer/error.h"

/* ---- pool:tasks and tidepool.current ---- */

enum { USUAL_LIMIT = 100 };

static void set_text(lua_State *L, const char *field, const char *text)
{
    if (text && *text) {
        lua_pushstring(L, text);
        lua_setfield(L, -2, field);
    }
}

static void push_description(lua_State *L, const struct task *task, int64_t attempt, int64_t index)
{
    lua_createtable(L, 0, 7);
    lua_pushstring(L, task_name(task));
    lua_setfield(L, -2, "name");
    lua_pushinteger(L, attempt);
    lua_setfield(L, -2, "attempt");
    if (index > 0) {
        lua_pushinteger(L, index);
        lua_setfield(L, -2, "index");
    }
}

/* (list, status) */
static int push_list(lua_State *L)
{
    const struct buffer *list = lua_touserdata(L, 1);
    const struct listed_task *entries = (const struct listed_task *)list->data;
    int64_t now = clock_now();
    if (list->failed) {
        error_raise_memory(L);
    }
    lua_newtable(L);
    for (size_t i = 0; i < list->size / sizeof *entries; i++) {
        const struct listed_task *entry = &entries[i];
        push_description(L, entry->task, entry->attempt, entry->index);
        set_text(L, "status", lua_tostring(L, 2));
        lua_pushnumber(L, span_to_seconds(time_max(now - entry->since, 0)));
        lua_setfield(L, -2, "elapsed");
        set_text(L, "traceback", entry->sighting ? entry->sighting->traceback : NULL);
        set_text(L, "waiting_for", listed_wait(entry));
        lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
    return 1;
}

static int pool_method_tasks(lua_State *L)
{
    static const char *const names[] = {"running", "queued",    "scheduled", "done",
                                        "failed",  "cancelled", NULL};
    static const enum task_status statuses[] = {TASK_RUNNING, TASK_QUEUED, TASK_SCHEDULED};
    struct pool *pool = check_pool(L, 1);
    int choice = luaL_checkoption(L, 2, "running", names);
    lua_Number limit = luaL_optnumber(L, 3, USUAL_LIMIT);
    luaL_argcheck(L, limit >= 0, 3, "the limit must be 0 or more");
    size_t most = limit < 1e9 ? (size_t)limit : 1000000000;
    if (choice >= (int)(sizeof statuses / sizeof *statuses)) {
        raise_unsupported(L, "listing tasks that have ended", "on a pool", "it keeps none",
                          "their futures, or on_error,");
    }
    struct buffer list = {0};
    lua_pushcfunction(L, push_list);
    lua_pushlightuserdata(L, &list);
    lua_pushstring(L, names[choice]);
    if (is_inline(pool) && statuses[choice] != TASK_QUEUED) {
        /* To the scheduler, a task that runs inline only waits. */
        listing_make(pool, TASK_SCHEDULED, statuses[choice] == TASK_RUNNING ? most : 0, &list);
    } else {
        listing_make(pool, statuses[choice], most, &list);
    }
    int status = lua_pcall(L, 2, 1, 0);
    listing_free(&list);
    return status == LUA_OK ? 1 : lua_error(L);
}

int module_current(lua_State *L)
{
    const struct job *job = inline_running();
    struct task *task = current_task();
    if (!job && task && task->kind->runs_lua) {
        job = job_of(task);
    }
    if (!job) {
        lua_pushnil(L);
        return 1;
    }
    push_description(L, &job->task, task_attempt(&job->task), job_index(job));
    if (job->id) {
        lua_pushlstring(L, job->id->bytes, job->id->size);
        lua_setfield(L, -2, "id");
    }
    return 1;
}

/* ---- Making a pool, and its other methods ---- */

BUILT_IN(pools, configure)
BUILT_IN(view, with)
BUILT_IN(view, map)
BUILT_IN(view, imap)
BUILT_IN(view, reduce)

static void release_backend(void *backend)
{
    backend_destroy(backend);
}

static struct failure_handler *take_callback(lua_State *L, enum callback_role role)
{
    lua_getfield(L, 1, callback_role_names[role]);
    struct failure_handler *handler = pack_callback(L, role);
    if (handler) {
        refcount_add(&handler->references);
        handle_drop(handle_at(L, -1));
    }
    lua_pop(L, 1);
    return handler;
}

static void pack_functions(lua_State *L, struct backend *backend)
{
    if (lua_getfield(L, 1, "init") != LUA_TNIL) {
        struct sending sending = {
            "init",
            "sent to a task",
            .to_sandbox = backend->config.sandbox,
            .to_process = backend->isolation == ISOLATION_PROCESS,
        };
        sending.hand_over = sending.to_sandbox ? NULL : &(struct hand_over){0};
        sending.route = sending.to_sandbox ? AS_COPY : AS_INIT;
        parcel_pack(L, 1, &sending, &backend->config.init);
    }
    if (backend->config.sandbox && state_config_has_init(&backend->config)) {
        backend->config.package = description_retain(reach_of_package(L));
    }
    if ((state_config_has_init(&backend->config) || backend->config.reuse_state) &&
        !backend->config.sandbox && !is_task_state(L)) {
        state_slot_set_flag(L, KEEPS_BASELINES, true);
    }
    backend->on_error = take_callback(L, CALLBACK_ON_ERROR);
    backend->retry_if = take_callback(L, CALLBACK_RETRY_IF);
}

const struct wire_types bind_wire_types = {&channel_type, &store_type};

static void start_processes(lua_State *L, struct backend *backend, bool were_asked_for)
{
    char storage[1024]; /* enough for any, so that the buffer owns no memory */
    struct buffer problem = BUFFER_OVER(storage);
    if (!process_backend_start(backend, &bind_wire_types, NULL, &problem)) {
        error_raise(
            L, OUTCOME_REJECTED,
            were_asked_for
                ? "isolation = \"process\" cannot work: %s"
                : "sandbox = true needs worker processes, which cannot work: %s. Add isolation = "
                  "\"state\" for a sandbox on threads, which guards only against mistakes",
            buffer_text(&problem));
    }
}

int core_create(lua_State *L)
{
    static const struct handle_type backend_type = {"tidepool.backend", .release = release_backend};
    check_not_sandboxed(L, "making a pool");
    if (!interrupt_named_signal()) {
        raise_at_caller(L, BAD_NAMED_SIGNAL);
    }
    struct pool_settings settings = pool_default_settings();
    read_settings(L, 1, &settings, true);
    lua_getfield(L, 1, "name");
    const char *name = lua_tostring(L, -1);

    struct host_config host;
    struct pool_group *group = group_for_state(L, &host);
    struct handle *unfinished = handle_new(L, &backend_type);
    struct backend *backend = handle_hold(L, unfinished, backend_create(&host));
    struct state_config *config = &backend->config;
    config->reuse_state = read_flag(L, 1, "reuse_state");
    config->discards_on_error = lua_getfield(L, 1, "reuse_state") == LUA_TSTRING;
    config->sandbox = read_flag(L, 1, "sandbox");
    bool has_isolation = lua_getfield(L, 1, "isolation") != LUA_TNIL;
    backend->isolation = (enum isolation)luaL_checkoption(
        L, -1, config->sandbox ? "process" : "state", isolation_names);
    if (backend->isolation != ISOLATION_NONE) {
        pack_functions(L, backend);
    } else if (config->sandbox) {
        raise_unsupported(L, "option 'sandbox'", WITH_NO_ISOLATION,
                          "tasks run in the script's own state", "threads or worker processes");
    }
    if (backend->isolation == ISOLATION_PROCESS) {
        start_processes(L, backend, has_isolation);
    }
    struct pool_config made = {name, .hooks = &backend->hooks, backend->on_error,
                               backend->retry_if};
    struct handle *handle = handle_new(L, &pool_type);
    handle_hold(L, handle, group_create_pool(group, made, &settings));
    unfinished->claim->object = NULL; /* it is the pool's now */
    if (backend->isolation == ISOLATION_NONE) {
        inline_adopt(L, lua_gettop(L), 1);
    } else {
        lua_getfield(L, 1, "init");
        lua_setiuservalue(L, -2, 1);
    }
    return 1;
}

static int with_no_request(lua_State *L, lua_CFunction submit)
{
    check_pool(L, 1);
    lua_pushnil(L);
    lua_insert(L, 2);
    return submit(L);
}

static int method_after(lua_State *L)
{
    return with_no_request(L, core_after);
}

static int method_every(lua_State *L)
{
    return with_no_request(L, core_every);
}

static int method_when(lua_State *L)
{
    return with_no_request(L, core_when);
}

static int method_actor(lua_State *L)
{
    return with_no_request(L, core_actor);
}

static void set_count(lua_State *L, const char *name, uint64_t count)
{
    lua_pushinteger(L, (lua_Integer)count);
    lua_setfield(L, -2, name);
}

static void set_latency(lua_State *L, const char *name, struct latency latency)
{
    const char *const names[] = {"p50", "p99", "max"};
    const int64_t spans[] = {latency.p50, latency.p99, latency.max};
    lua_createtable(L, 0, 3);
    for (int i = 0; i < 3; i++) {
        lua_pushnumber(L, span_to_seconds(spans[i]));
        lua_setfield(L, -2, names[i]);
    }
    lua_setfield(L, -2, name);
}

static int method_stats(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    struct pool_stats stats;
    pool_stats(pool, &stats);
    lua_createtable(L, 0, 17);
#define SET_COUNT(name) set_count(L, #name, stats.name);
    POOL_COUNTS(SET_COUNT)
    set_latency(L, "wait", stats.wait);
    set_latency(L, "run", stats.run);
    lua_pushstring(L, state_config_source(state_config_of(pool)));
    lua_setfield(L, -2, "state_source");
    lua_newtable(L);
    struct verdict verdict;
    for (size_t i = 0; load_report_get(&state_config_of(pool)->loads, i, &verdict); i++) {
        if (verdict.cure < CURE_NOT_NEEDED) {
            lua_pushstring(L, verdict.reason);
            lua_setfield(L, -2, verdict.module);
        }
    }
    lua_setfield(L, -2, "reloaded_modules");
    return 1;
}

static void check_not_own_pool(lua_State *L, const struct pool *pool, int64_t deadline)
{
    if (deadline == FOREVER && (pool_is_current(pool) || backend_of(pool)->inline_depth > 0)) {
        raise_at_caller(L, "a task cannot wait for its own pool '%s': it would wait for itself",
                        pool_label(pool));
    }
}

static int wait_for_pool(lua_State *L, enum wait_result (*wait)(struct pool *, int64_t))
{
    struct pool *pool = check_pool(L, 1);
    int64_t deadline = check_deadline(L, 2);
    check_not_own_pool(L, pool, deadline);
    enum wait_result result;
    do {
        result = wait(pool, deadline);
    } while (must_wait_again(L, result, NULL));
    lua_pushboolean(L, result == WAIT_DONE);
    return 1;
}

static int method_wait_idle(lua_State *L)
{
    return wait_for_pool(L, pool_wait_idle);
}

static int method_join(lua_State *L)
{
    return wait_for_pool(L, pool_join);
}

static int method_shutdown(lua_State *L)
{
    pool_shutdown(check_pool(L, 1));
    return 0;
}

static int method_shutdown_now(lua_State *L)
{
    lua_pushinteger(L, (lua_Integer)pool_shutdown_now(check_pool(L, 1)));
    return 1;
}

static int method_close(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    int64_t deadline = check_deadline(L, 2);
    check_not_own_pool(L, pool, FOREVER);
    const struct host_context *context = host_context_get(L);
    uint64_t cut_short = pool_cut_short(pool);
    while (must_wait_again(L, pool_close(pool, context ? context->group : NULL, deadline), NULL)) {
    }
    lua_pushboolean(L, pool_cut_short(pool) == cut_short);
    return 1;
}

int core_remote_pool(lua_State *L)
{
    check_not_sandboxed(L, "connecting to a queue");
    struct pool_config config = {luaL_checkstring(L, 1)};
    const char *module = luaL_checkstring(L, 2);
    struct host_config host;
    struct pool_group *group = group_for_state(L, &host);
    struct handle *handle = handle_new(L, &pool_type);
    struct pool_settings settings = pool_default_settings();
    struct backend *backend = backend_create(&(struct host_config){host.open_tidepool});
    if (backend) {
        config.hooks = &backend->hooks;
        snprintf(backend->remote_module, sizeof backend->remote_module, "%s", module);
    }
    struct pool *pool = backend ? group_create_remote_pool(group, config, &settings) : NULL;
    if (backend && !pool) {
        backend_destroy(backend);
    }
    handle_hold(L, handle, pool);
    return 1;
}

/* (pool, error) In the command's grace, the error is likely a refusal, and work is to finish. */
int core_leave_scope(lua_State *L)
{
    struct pool *pool = handle_check(L, 1, pool_type_name);
    if (pool_inherited(pool)) {
        return 0; /* the child of a fork leaves its parent's scopes too */
    }
    if (!lua_isnoneornil(L, 2) &&
        (current_task() || !group_is_in_grace(pool_config(pool)->group))) {
        pool_shutdown_now(pool);
    }
    lua_settop(L, 1);
    return method_close(L);
}

static int to_string(lua_State *L)
{
    lua_pushfstring(L, "tidepool.pool: %s", pool_label(handle_check(L, 1, pool_type_name)));
    return 1;
}

static void own(void *pool)
{
    pool_own(pool);
}

static void disown(void *pool)
{
    pool_disown(pool);
}

const struct handle_type pool_type = {
    .name = pool_type_name,
    .methods = (const luaL_Reg[]){{"submit", pool_method_submit},
                                  {"with", built_in_with},
                                  {"map", built_in_map},
                                  {"imap", built_in_imap},
                                  {"reduce", built_in_reduce},
                                  {"after", method_after},
                                  {"every", method_every},
                                  {"when", method_when},
                                  {"actor", method_actor},
                                  {"tasks", pool_method_tasks},
                                  {"configure", built_in_configure},
                                  {"options", pool_options},
                                  {"prestart", pool_method_prestart},
                                  {"stats", method_stats},
                                  {"wait_idle", method_wait_idle},
                                  {"shutdown", method_shutdown},
                                  {"shutdown_now", method_shutdown_now},
                                  {"join", method_join},
                                  {"close", method_close},
                                  {NULL, NULL}},
    .metamethods =
        (const luaL_Reg[]){{"__close", core_leave_scope}, {"__tostring", to_string}, {NULL, NULL}},
    .retain = own,
    .release = disown,
    .user_values = 1 /* its init; but see inline_adopt */};
