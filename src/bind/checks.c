/* Arguments, and the ways that a call ends in an error. */
#include "bind/bind.h"

#include "pool/channel.h"
#include "state/guard.h"
#include "value/error.h"

static void push_script_position(lua_State *L)
{
    lua_Debug frame;
    for (int level = 1; lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "S", &frame);
        if (*frame.what != 'C' && !is_built_in(frame.source)) {
            luaL_where(L, level);
            return;
        }
    }
    lua_pushliteral(L, "");
}

void complain(lua_State *L, const char *format, ...)
{
    push_script_position(L);
    va_list arguments;
    va_start(arguments, format);
    lua_pushvfstring(L, format, arguments);
    va_end(arguments);
    lua_concat(L, 2);
    error_throw(L);
}

int64_t check_span(lua_State *L, int index, const char *what)
{
    bool is_number = lua_type(L, index) == LUA_TNUMBER;
    if (!is_number || !(lua_tonumber(L, index) >= 0)) {
        complain(L, "the %s must be a number of seconds, 0 or more (got %s)", what,
                 is_number ? luaL_tolstring(L, index, NULL) : luaL_typename(L, index));
    }
    return span_from_seconds(lua_tonumber(L, index));
}

int64_t check_deadline(lua_State *L, int index)
{
    return lua_isnoneornil(L, index) ? FOREVER : deadline_after(check_span(L, index, "timeout"));
}

void check_task_function(lua_State *L, int index)
{
    if (!lua_isfunction(L, index)) {
        complain(L, "a task must be a function (got %s)", luaL_typename(L, index));
    }
}

void check_not_sandboxed(lua_State *L, const char *what)
{
    if (in_sandbox()) {
        complain(L, "%s is not allowed in a sandbox", what);
    }
}

void raise_inherited(lua_State *L)
{
    error_raise(
        L, OUTCOME_REJECTED,
        "this pool, future or channel was created before the process forked; make a new one");
}

static int do_nothing(lua_State *L)
{
    (void)L;
    return 0;
}

bool wait_goes_on(lua_State *L, enum wait_result result, struct message *owned)
{
    if (result == WAIT_DONE || result == WAIT_TIMED_OUT) {
        return false;
    }
    if (result == WAIT_SIGNALLED) {
        /* Interpreters answer Ctrl-C by setting a hook, and a call lets it fire. */
        lua_pushcfunction(L, do_nothing);
        if (lua_pcall(L, 0, 0, 0) == LUA_OK) {
            return true;
        }
    }
    if (owned) {
        owned->destroy(owned);
    }
    if (result == WAIT_STOPPED) {
        guard_raise(L);
    }
    if (result == WAIT_INHERITED) {
        raise_inherited(L);
    }
    error_throw(L);
}
