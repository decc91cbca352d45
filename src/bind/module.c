/* The table that `require "tidepool"` gives. */
#include "bind/bind.h"

#include "pool/trace.h"
#include "tidepool.h"
#include "value/shared.h"

SCRIPTED(pools, new)
SCRIPTED(pools, single)
SCRIPTED(pools, fixed)
SCRIPTED(pools, cached)
SCRIPTED(combinators, all)
SCRIPTED(combinators, any)
SCRIPTED(combinators, as_completed)
SCRIPTED(inbox, inbox)

static int module_sleep(lua_State *L)
{
    int64_t deadline = deadline_after(check_span(L, 1, "time to sleep"));
    while (wait_goes_on(L, wait_until(deadline), NULL)) {
    }
    return 0;
}

int module_now(lua_State *L)
{
    lua_pushnumber(L, span_to_seconds(clock_now()));
    return 1;
}

static int module_cpus(lua_State *L)
{
    lua_pushinteger(L, (lua_Integer)platform_cpus());
    return 1;
}

static int module_trace(lua_State *L)
{
    check_not_sandboxed(L, "tracing");
    bool finishes = lua_isboolean(L, 1) && !lua_toboolean(L, 1);
    luaL_argexpected(L, finishes || lua_type(L, 1) == LUA_TSTRING, 1, "a path or false");
    int error = trace_finish();
    if (error) {
        complain(L, "the trace is incomplete: %s", strerror(error));
    }
    if (finishes) {
        return 0;
    }
    struct setup unused;
    error = trace_start(lua_tostring(L, 1), anchor_domain(L, &unused));
    if (error) {
        complain(L, "cannot write a trace to %s: %s", lua_tostring(L, 1), strerror(error));
    }
    return 0;
}

int luaopen_tidepool(lua_State *L)
{
    static const luaL_Reg functions[] = {{"new", scripted_new},
                                         {"single", scripted_single},
                                         {"fixed", scripted_fixed},
                                         {"cached", scripted_cached},
                                         {"all", scripted_all},
                                         {"any", scripted_any},
                                         {"as_completed", scripted_as_completed},
                                         {"inbox", scripted_inbox},
                                         {"channel", channel_new},
                                         {"select", channel_select},
                                         {"share", shared_share},
                                         {"copy", shared_copy},
                                         {"trace", module_trace},
                                         {"sleep", module_sleep},
                                         {"now", module_now},
                                         {"cpus", module_cpus},
                                         {NULL, NULL}};
    anchor_ensure(L);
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
