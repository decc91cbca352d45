/* Arguments, and the ways that a call ends in an error. */
#include "bind/bind.h"

#include "os/channel.h"
#include "state/guard.h"
#include "transfer/error.h"

#include <math.h>

const char pool_type_name[] = "tidepool.pool", future_type_name[] = "tidepool.future";

void push_caller_position(lua_State *L)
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

void raise_at_caller(lua_State *L, const char *format, ...)
{
    push_caller_position(L);
    va_list arguments;
    va_start(arguments, format);
    lua_pushvfstring(L, format, arguments);
    va_end(arguments);
    lua_concat(L, 2);
    error_throw(L);
}

void raise_unsupported(lua_State *L, const char *what, const char *where, const char *reason,
                       const char *instead)
{
    raise_at_caller(L, "%s cannot work %s: %s. Use %s instead", what, where, reason, instead);
}

bool is_callable(lua_State *L, int index)
{
    return lua_isfunction(L, index) ||
           (luaL_getmetafield(L, index, "__call") != LUA_TNIL && (lua_pop(L, 1), true));
}

int64_t check_span(lua_State *L, int index, const char *what)
{
    bool is_number = lua_type(L, index) == LUA_TNUMBER;
    if (!is_number || isnan(lua_tonumber(L, index))) {
        raise_at_caller(L, "the %s must be a number of seconds (got %s)", what,
                        is_number ? luaL_tolstring(L, index, NULL) : luaL_typename(L, index));
    }
    return lua_tonumber(L, index) > 0 ? span_from_seconds(lua_tonumber(L, index)) : 0;
}

int64_t check_deadline(lua_State *L, int index)
{
    return lua_isnoneornil(L, index) ? FOREVER : deadline_after(check_span(L, index, "timeout"));
}

void check_task_function(lua_State *L, int index)
{
    if (!is_callable(L, index)) {
        raise_at_caller(L, "a task must be a function (got %s)", luaL_typename(L, index));
    }
}

void check_not_sandboxed(lua_State *L, const char *what)
{
    if (in_sandbox()) {
        raise_at_caller(L, "%s is not allowed in a sandbox", what);
    }
}

/* A worker process has one link to its parent, which only the task's own thread may use. */
void check_reachable(lua_State *L, bool is_remote)
{
    if (is_remote && thread_self()->is_worker) {
        error_raise(
            L, OUTCOME_TRANSFER,
            "a pool that was made inside a worker process cannot reach that process's parent, "
            "nor a channel or store that has crossed to or from it: return the values, and let the "
            "task that made the pool pass them on");
    }
}

void push_refusal(lua_State *L, struct pool *pool, enum admission admission)
{
    lua_pushfstring(L, "pool '%s' refuses: %s", pool_label(pool), admission_reason(admission));
    error_wrap(L, admission == REFUSED_NO_MEMORY ? OUTCOME_MEMORY : OUTCOME_REJECTED);
}

struct pool *check_pool(lua_State *L, int index)
{
    struct pool *pool = handle_check(L, index, pool_type_name);
    if (pool_inherited(pool)) {
        push_refusal(L, pool, REFUSED_INHERITED);
        error_throw(L);
    }
    return pool;
}

void raise_inherited(lua_State *L)
{
    error_raise(
        L, OUTCOME_REJECTED,
        "this pool, future or channel was created before the process forked; make a new one");
}

static THREAD_LOCAL bool is_hopeless;

enum park_result give_up_wait(void)
{
    is_hopeless = true;
    return PARK_SIGNALLED;
}

static int do_nothing(lua_State *L)
{
    (void)L;
    return 0;
}

bool must_wait_again(lua_State *L, enum wait_result result, struct message *owned)
{
    if (result == WAIT_DONE || result == WAIT_TIMED_OUT) {
        return false;
    }
    if (result == WAIT_SIGNALLED && is_hopeless) {
        is_hopeless = false;
        push_caller_position(L);
        lua_pushliteral(L, "this wait can never end, since with isolation = \"none\" the script "
                           "goes on only after the task: give a channel room for all its values, "
                           "fill it first, or use a pool of threads");
        lua_concat(L, 2);
    } else if (result == WAIT_SIGNALLED) {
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
