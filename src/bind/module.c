/* The table that `require "tidepool"` gives. */
#include "bind/bind.h"

#include "os/forks.h"
#include "pool/reports.h"
#include "shared/frozen.h"
#include "shared/moved.h"
#include "shared/region.h"
#include "state/guard.h"
#include "tidepool.h"
#include "transfer/error.h"

BUILT_IN(pools, new)
BUILT_IN(pools, single)
BUILT_IN(pools, fixed)
BUILT_IN(pools, cached)
BUILT_IN(pools, defaults)
BUILT_IN(run, run)
BUILT_IN(combinators, all)
BUILT_IN(combinators, any)
BUILT_IN(combinators, as_completed)
BUILT_IN(inbox, inbox)
BUILT_IN(await, await)
BUILT_IN(sequences, range)
BUILT_IN(sequences, lines)

void (*module_write_metrics)(struct buffer *text);

static int module_sleep(lua_State *L)
{
    int64_t deadline = deadline_after(check_span(L, 1, "time to sleep"));
    while (must_wait_again(L, wait_until(deadline), NULL)) {
    }
    return 0;
}

static int module_array(lua_State *L)
{
    check_not_sandboxed(L, "making an array"); /* no memory limit would count it */
    return array_new(L);
}

static int module_cpus(lua_State *L)
{
    lua_pushinteger(L, (lua_Integer)platform_cpus());
    return 1;
}

static int module_trace(lua_State *L)
{
    check_not_sandboxed(L, "tracing");
    if (module_write_metrics) {
        raise_at_caller(L, "a trace cannot be started or finished from a worker process");
    }
    bool finishes = lua_isboolean(L, 1) && !lua_toboolean(L, 1);
    luaL_argexpected(L, finishes || lua_type(L, 1) == LUA_TSTRING, 1, "a path or false");
    int error = trace_finish();
    if (error) {
        raise_at_caller(L, "the trace is incomplete: %s", trace_strerror(error));
    }
    if (finishes) {
        return 0;
    }
    struct host_config unused;
    error = trace_start(lua_tostring(L, 1), group_for_state(L, &unused));
    if (error) {
        raise_at_caller(L, "cannot write a trace to %s: %s", lua_tostring(L, 1),
                        trace_strerror(error));
    }
    return 0;
}

static int push_text(lua_State *L)
{
    const struct buffer *text = lua_touserdata(L, 1);
    if (text->failed) {
        error_raise_memory(L);
    }
    lua_pushlstring(L, text->data, text->size);
    return 1;
}

static int module_metrics(lua_State *L)
{
    check_not_sandboxed(L, "reading metrics");
    if (module_write_metrics && guard_current && is_from_before_fork(guard_current->generation)) {
        raise_inherited(L);
    }
    check_reachable(L, module_write_metrics != NULL);
    struct buffer text = {0};
    (module_write_metrics ? module_write_metrics : metrics_write)(&text);
    lua_pushcfunction(L, push_text);
    lua_pushlightuserdata(L, &text);
    int status = lua_pcall(L, 1, 1, 0);
    buffer_free(&text);
    if (status != LUA_OK) {
        return lua_error(L);
    }
    if (lua_getfield(L, LUA_REGISTRYINDEX, MORE_METRICS) == LUA_TFUNCTION) {
        lua_call(L, 0, 1);
        lua_concat(L, 2);
    } else {
        lua_pop(L, 1);
    }
    return 1;
}

int luaopen_tidepool(lua_State *L)
{
    static const luaL_Reg functions[] = {
        {"new", built_in_new},           {"single", built_in_single},
        {"fixed", built_in_fixed},       {"cached", built_in_cached},
        {"defaults", built_in_defaults}, {"all", built_in_all},
        {"any", built_in_any},           {"as_completed", built_in_as_completed},
        {"inbox", built_in_inbox},       {"await", built_in_await},
        {"current", module_current},     {"channel", channel_new},
        {"select", channel_select},      {"share", shared_share},
        {"copy", shared_copy},           {"store", store_new},
        {"array", module_array},         {"range", built_in_range},
        {"lines", built_in_lines},       {"move", moved_move},
        {"run", built_in_run},           {"signals", signals_new},
        {"metrics", module_metrics},     {"trace", module_trace},
        {"sleep", module_sleep},         {"now", module_now},
        {"cpus", module_cpus},           {NULL, NULL}};
    if (is_foreign_state(L)) {
        return refuse_foreign_state(L);
    }
    struct host_context *context = host_context_get(L);
    if (context) {
        context->config.open_tidepool = luaopen_tidepool;
    }
    lua_pushcfunction(L, core_open);
    lua_setfield(L, LUA_REGISTRYINDEX, "tidepool.core"); /* for tidepool.redis alone */
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    if (lua_getfield(L, -1, "tidepool") == LUA_TTABLE) {
        return 1;
    }
    lua_createtable(L, 0, sizeof functions / sizeof *functions);
    luaL_setfuncs(L, functions, 0);
    lua_pushliteral(L, "tidepool " TIDEPOOL_VERSION);
    lua_setfield(L, -2, "_VERSION");
    /* However it was opened, its functions must have a name to travel by. */
    lua_pushvalue(L, -1);
    lua_setfield(L, -4, "tidepool");
    return 1;
}
