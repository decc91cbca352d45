/* pcall, xpcall, load and coroutines that let a stop through, and keep track of who is running. */
#include "state/guard.h"
#include "state/library.h"
#include "state/module_search.h"
#include "transfer/error.h"
#include "transfer/lua_versions.h"

#include <lualib.h>

/* Past this depth a wrapped coroutine goes without its protective frame, which would otherwise
 * halve the nesting that Lua's limit on C calls allows. */
enum { PROTECTED_WRAPS = 8 };

static const char wrapper_key;

/* A call that began before the stop must not return to its caller. One that a <close> handler made
 * may, while there is time. */
static void let_stop_through(lua_State *L, bool began_in_cleanup)
{
    const struct guard *guard = guard_current;
    if (guard_is_stopping(guard) && (!began_in_cleanup || stop_is_due(guard->stop))) {
        guard_raise(L);
    }
}

/* The context holds how many slots lie below the first result, and whether clean-up had begun. */
static int finish_protected(lua_State *L, int status, lua_KContext context)
{
    let_stop_through(L, context & 1);
    if (status == LUA_OK || status == LUA_YIELD) {
        return lua_gettop(L) - (int)(context >> 1);
    }
    lua_pushboolean(L, false);
    lua_insert(L, -2);
    return 2;
}

/* The stack holds the handler, if there is one, then the function and its arguments. */
static int call_protected(lua_State *L, int handler)
{
    lua_KContext context = handler << 1 | guard_is_cleaning_up(guard_current);
    lua_pushboolean(L, true);
    lua_insert(L, handler + 1);
    int status =
        lua_pcallk(L, lua_gettop(L) - handler - 2, LUA_MULTRET, handler, context, finish_protected);
    return finish_protected(L, status, context);
}

static int base_pcall(lua_State *L)
{
    luaL_checkany(L, 1);
    return call_protected(L, 0);
}

static int is_stop(lua_State *L)
{
    const struct guard *guard = guard_current;
    error_push_stop(L);
    lua_pushboolean(L, guard_is_stopping(guard) &&
                           (lua_rawequal(L, 1, -1) || stop_is_due(guard->stop)));
    return 1;
}

/* Lua calls a message handler with hooks off when a hook raised, so there an endless one could not
 * be stopped. The wrapper skips it then, and otherwise tail-calls it, which keeps stack levels. */
static void push_handler_wrapper(lua_State *L)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &wrapper_key) == LUA_TNIL) {
        lua_pop(L, 1);
        search_load_built_in(L, "xpcall_handler");
        lua_pushcfunction(L, is_stop);
        lua_call(L, 1, 1);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &wrapper_key);
    }
}

static int base_xpcall(lua_State *L)
{
    luaL_checktype(L, 2, LUA_TFUNCTION);
    lua_pushvalue(L, 2);
    if (!lua_iscfunction(L, 2)) {
        push_handler_wrapper(L);
        lua_insert(L, -2);
        lua_call(L, 1, 1);
    }
    lua_copy(L, 1, 2);
    lua_replace(L, 1);
    return call_protected(L, 1);
}

int control_call_catching(lua_State *L)
{
    bool began_in_cleanup = guard_is_cleaning_up(guard_current);
    int results = library_call_replaced(L);
    let_stop_through(L, began_in_cleanup);
    return results;
}

/* It catches what its reader raises. */
static int base_load(lua_State *L)
{
    if (in_sandbox()) {
        sandbox_restrict_load(L);
    }
    return control_call_catching(L);
}

/* Moves the arguments in and the results out. Returns their number, or -1 with an error pushed. */
static int resume(lua_State *L, lua_State *coroutine, int arguments)
{
    struct guard *guard = guard_current;
    int results;
    if (!lua_checkstack(coroutine, arguments)) {
        lua_pushliteral(L, "too many arguments to resume");
        return -1;
    }
    lua_xmove(L, coroutine, arguments);
    lua_State *resumer = guard_switch(guard, coroutine);
    guard->coroutine_depth++;
    int status = lua_resume(coroutine, L, arguments, &results);
    guard->coroutine_depth--;
    guard_switch(guard, resumer);
    if (status != LUA_OK && status != LUA_YIELD) {
        lua_xmove(coroutine, L, 1);
        return -1;
    }
    if (!lua_checkstack(L, results + 1)) {
        lua_pop(coroutine, results);
        lua_pushliteral(L, "too many results to resume");
        return -1;
    }
    lua_xmove(coroutine, L, results);
    return results;
}

static bool has_failed(lua_State *coroutine)
{
    return lua_status(coroutine) != LUA_OK && lua_status(coroutine) != LUA_YIELD;
}

/* Runs pending <close> handlers. Unless LUA_OK is returned, an error is pushed on L. */
static int close_coroutine(lua_State *L, lua_State *coroutine)
{
    struct guard *guard = guard_current;
    if (has_failed(coroutine) && guard_is_stopping(guard)) {
        guard_raise(L); /* if the hook killed it, hooks are off in it for good */
    }
    if (!thread_has_stack_for_lua()) {
        luaL_error(L, "C stack overflow"); /* Lua 5.4.4 does not count chained closes */
    }
    lua_State *closer = guard_switch(guard, coroutine);
    int status = close_thread(coroutine, L);
    guard_switch(guard, closer);
    if (status != LUA_OK) {
        lua_xmove(coroutine, L, 1);
    }
    return status;
}

static lua_State *check_coroutine(lua_State *L)
{
    luaL_checktype(L, 1, LUA_TTHREAD);
    return lua_tothread(L, 1);
}

static int coroutine_resume(lua_State *L)
{
    bool began_in_cleanup = guard_is_cleaning_up(guard_current);
    int results = resume(L, check_coroutine(L), lua_gettop(L) - 1);
    let_stop_through(L, began_in_cleanup);
    int count = results < 0 ? 1 : results;
    lua_pushboolean(L, results >= 0);
    lua_insert(L, -count - 1);
    return count + 1;
}

static int coroutine_close(lua_State *L)
{
    lua_State *coroutine = lua_tothread(L, 1);
    lua_Debug frame;
    if (!coroutine || coroutine == L ||
        (lua_status(coroutine) == LUA_OK && lua_getstack(coroutine, 0, &frame))) {
        return library_call_replaced(
            L); /* an error, or in Lua 5.5 a coroutine that closes itself */
    }
    bool began_in_cleanup = guard_is_cleaning_up(guard_current);
    int status = close_coroutine(L, coroutine);
    let_stop_through(L, began_in_cleanup);
    lua_pushboolean(L, status == LUA_OK);
    if (status != LUA_OK) {
        lua_insert(L, -2);
    }
    return status == LUA_OK ? 1 : 2;
}

static int finish_wrapped_body(lua_State *L, int status, lua_KContext context)
{
    (void)context;
    return status == LUA_OK || status == LUA_YIELD ? lua_gettop(L) : lua_error(L);
}

/* Catching a stop inside the coroutine turns hooks back on for its <close> handlers. */
static int run_wrapped_body(lua_State *L)
{
    int status = lua_pcallk(L, lua_gettop(L) - 1, LUA_MULTRET, 0, 0, finish_wrapped_body);
    return finish_wrapped_body(L, status, 0);
}

static int call_wrapped(lua_State *L)
{
    lua_State *coroutine = lua_tothread(L, lua_upvalueindex(1));
    bool began_in_cleanup = guard_is_cleaning_up(guard_current);
    int arguments = lua_gettop(L);
    if (!lua_isnil(L, lua_upvalueindex(2))) {
        lua_pushnil(L);
        lua_replace(L, lua_upvalueindex(2));
        if (guard_current->coroutine_depth < PROTECTED_WRAPS) {
            lua_xmove(coroutine, L, 1);
            lua_insert(L, 1);
            lua_pushcfunction(coroutine, run_wrapped_body);
            arguments++;
        }
    }
    int results = resume(L, coroutine, arguments);
    int status = results < 0 && has_failed(coroutine) ? close_coroutine(L, coroutine) : LUA_OK;
    let_stop_through(L, began_in_cleanup);
    if (results >= 0) {
        return results;
    }
    if (status != LUA_ERRMEM && lua_type(L, -1) == LUA_TSTRING) {
        luaL_where(L, 1);
        lua_insert(L, -2);
        lua_concat(L, 2);
    }
    return lua_error(L);
}

static int coroutine_wrap(lua_State *L)
{
    luaL_checktype(L, 1, LUA_TFUNCTION);
    lua_State *coroutine = lua_newthread(L);
    lua_pushvalue(L, 1);
    lua_xmove(L, coroutine, 1);
    lua_pushboolean(L, true); /* not started yet */
    lua_pushcclosure(L, call_wrapped, 2);
    return 1;
}

void control_install(lua_State *L)
{
    static const luaL_Reg base[] = {{"pcall", base_pcall}, {"xpcall", base_xpcall}, {NULL, NULL}};
    static const luaL_Reg coroutine[] = {
        {"resume", coroutine_resume}, {"wrap", coroutine_wrap}, {NULL, NULL}};
    library_replace(L, LUA_GNAME, base, false);
    library_replace(L, LUA_GNAME, (const luaL_Reg[]){{"load", base_load}, {NULL, NULL}}, true);
    library_replace(L, LUA_COLIBNAME, coroutine, false);
    library_replace(L, LUA_COLIBNAME, (const luaL_Reg[]){{"close", coroutine_close}, {NULL, NULL}},
                    true);
}
