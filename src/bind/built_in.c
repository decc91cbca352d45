/* Runs the parts that are written in Lua, loading each when a state first needs it. They get
 * `core`, which lua/types/core.lua describes, as their chunk's argument. */
#include "bind/bind.h"

#include "os/console.h"
#include "shared/frozen.h"
#include "shared/line_reader.h"
#include "state/guard.h"
#include "state/module_search.h"
#include "state/replace.h"
#include "transfer/error.h"

#include <limits.h>
#include <unistd.h>

static const char core_key, modules_key;

static void push_module(lua_State *L, const char *name);

static int core_import(lua_State *L)
{
    push_module(L, luaL_checkstring(L, 1));
    return 1;
}

static int core_raise_at_caller(lua_State *L)
{
    raise_at_caller(L, "%s", luaL_checkstring(L, 1));
}

static int core_raise_pending(lua_State *L)
{
    error_raise(L, OUTCOME_PENDING, "%s", luaL_checkstring(L, 1));
}

static int core_is_shared(lua_State *L)
{
    lua_pushboolean(L, shared_is(L, 1));
    return 1;
}

static int core_is_array(lua_State *L)
{
    lua_pushboolean(L, handle_test(L, 1, array_type.name) != NULL);
    return 1;
}

static int core_copy(lua_State *L)
{
    struct parcel copy = {0};
    lua_settop(L, 1);
    if (lua_type(L, 1) <= LUA_TSTRING) {
        return 1;
    }
    parcel_pack(L, 1, &(struct sending){"initial value", "copied"}, &copy);
    int status = parcel_try_unpack(L, &copy, in_sandbox());
    parcel_clear(&copy);
    return status == LUA_OK ? 1 : lua_error(L);
}

static int core_wrap_error(lua_State *L)
{
    error_push_text(L, 1);
    error_wrap(L, OUTCOME_ERROR);
    lua_pushvalue(L, 1);
    lua_setfield(L, -2, "value");
    return 1;
}

static int core_check_object(lua_State *L)
{
    lua_settop(L, 2);
    check_actor_object(L, 1);
    lua_settop(L, 1);
    return 1;
}

static int core_is_future(lua_State *L)
{
    lua_pushboolean(L, handle_test(L, 1, future_type_name) != NULL);
    return 1;
}

static int core_is_callable(lua_State *L)
{
    lua_pushboolean(L, is_callable(L, 1));
    return 1;
}

static int core_count_parameters(lua_State *L)
{
    lua_Debug info = {0};
    if (lua_settop(L, 1), lua_isfunction(L, 1)) {
        lua_getinfo(L, ">u", &info);
    }
    lua_pushinteger(L, info.nparams);
    return 1;
}

static int core_is_pool(lua_State *L)
{
    lua_pushboolean(L, handle_test(L, 1, pool_type_name) != NULL);
    return 1;
}

static int core_refuse(lua_State *L)
{
    raise_unsupported(L, luaL_checkstring(L, 1), luaL_checkstring(L, 2), luaL_checkstring(L, 3),
                      luaL_checkstring(L, 4));
}

static int core_is_interruption(lua_State *L)
{
    lua_pushboolean(L, error_is_interruption(L, 1));
    return 1;
}

static int core_new_list(lua_State *L)
{
    lua_Integer length = lua_tointeger(L, 1);
    lua_createtable(L, length < INT_MAX ? (int)length : 0, 0);
    return 1;
}

/* A table's list part comes first and in order, so the usual list needs no more than this. */
static int core_length_if_plain_list(lua_State *L)
{
    lua_Integer length = 0;
    lua_settop(L, 1);
    if (!lua_istable(L, 1) || lua_getmetatable(L, 1)) {
        return 0;
    }
    for (lua_pushnil(L); lua_next(L, 1); lua_settop(L, 2)) {
        if (!lua_isinteger(L, 2) || lua_tointeger(L, 2) != ++length) {
            return 0;
        }
    }
    lua_pushinteger(L, length);
    return 1;
}

static int core_deadline(lua_State *L)
{
    lua_pushinteger(L, check_deadline(L, 1));
    return 1;
}

static int core_has_terminal(lua_State *L)
{
    lua_pushboolean(L, isatty(STDERR_FILENO) && !in_sandbox());
    return 1;
}

/* (text) or () to leave the bar standing. */
static int core_set_bar(lua_State *L)
{
    static const char installed_key;
    const char *text = luaL_optstring(L, 1, NULL);
    /* The script's own print must know of the bar too. */
    if (!is_task_state(L) && lua_rawgetp(L, LUA_REGISTRYINDEX, &installed_key) == LUA_TNIL) {
        output_install(L);
        lua_pushboolean(L, true);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &installed_key);
    }
    console_set_bar(text);
    return 0;
}

static int core_caller(lua_State *L)
{
    push_caller_position(L);
    return 1;
}

static int core_warn(lua_State *L)
{
    pool_warn(check_pool(L, 1), luaL_checkstring(L, 2));
    return 0;
}

static int core_check_delay(lua_State *L)
{
    lua_pushnumber(L, span_to_seconds(check_span(L, 1, "delay")));
    return 1;
}

int module_now(lua_State *L)
{
    lua_pushnumber(L, span_to_seconds(clock_now()));
    return 1;
}

static void push_core(lua_State *L)
{
    static const luaL_Reg functions[] = {{"import", core_import},
                                         {"raise_at_caller", core_raise_at_caller},
                                         {"raise_pending", core_raise_pending},
                                         {"is_shared", core_is_shared},
                                         {"is_future", core_is_future},
                                         {"is_callable", core_is_callable},
                                         {"is_pool", core_is_pool},
                                         {"count_parameters", core_count_parameters},
                                         {"deadline", core_deadline},
                                         {"now", module_now},
                                         {"has_terminal", core_has_terminal},
                                         {"set_bar", core_set_bar},
                                         {"caller", core_caller},
                                         {"warn", core_warn},
                                         {"create", core_create},
                                         {"remote_pool", core_remote_pool},
                                         {"configure", core_configure},
                                         {"choices", core_choices},
                                         {"settings", core_settings},
                                         {"check_key", core_check_key},
                                         {"channel_of", core_channel_of},
                                         {"refuse", core_refuse},
                                         {"is_interruption", core_is_interruption},
                                         {"new_list", core_new_list},
                                         {"length_if_plain_list", core_length_if_plain_list},
                                         {"request", core_request},
                                         {"submit", core_submit},
                                         {"after", core_after},
                                         {"every", core_every},
                                         {"when", core_when},
                                         {"leave_scope", core_leave_scope},
                                         {"run", core_run},

                                         {"check_delay", core_check_delay},

                                         {"mark_read", core_mark_read},
                                         {"inbox", core_inbox},
                                         {"open_map", core_open_map},
                                         {"open_lines", core_open_lines},
                                         {"poll_lines", core_poll_lines},
                                         {"skip_lines_to", core_skip_lines_to},
                                         {"line_of_record", core_line_of_record},
                                         {"describe_lines", core_describe_lines},
                                         {"lines_of_part", lines_of_part},
                                         {"is_array", core_is_array},
                                         {"copy", core_copy},

                                         {"actor", core_actor},
                                         {"note_wait", core_note_wait},
                                         {"check_object", core_check_object},
                                         {"wrap_error", core_wrap_error},
                                         {"note_position", core_note_position},
                                         {NULL, NULL}};
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &core_key) == LUA_TNIL) {
        lua_pop(L, 1);
        luaL_newlibtable(L, functions);
        luaL_setfuncs(L, functions, 0);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &core_key);
    }
}

int core_open(lua_State *L)
{
    push_core(L);
    luaL_setfuncs(L, remote_functions, 0);
    return 1;
}

static void push_module(lua_State *L, const char *name)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &modules_key) == LUA_TNIL) {
        lua_pop(L, 1);
        lua_newtable(L);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &modules_key);
    }
    if (lua_getfield(L, -1, name) == LUA_TNIL) {
        lua_pop(L, 1);
        search_load_built_in(L, name);
        push_core(L);
        lua_call(L, 1, 1);
        lua_pushvalue(L, -1);
        lua_setfield(L, -3, name);
    }
    lua_remove(L, -2);
}

static int return_everything(lua_State *L, int status, lua_KContext context)
{
    (void)status;
    (void)context;
    return lua_gettop(L);
}

/* With a continuation, so that a map's iterator or progress callback may yield. */
int call_built_in(lua_State *L, const char *module, const char *function)
{
    push_module(L, module);
    lua_getfield(L, -1, function);
    lua_insert(L, 1);
    lua_pop(L, 1);
    lua_callk(L, lua_gettop(L) - 1, LUA_MULTRET, 0, return_everything);
    return lua_gettop(L);
}
