#include "transfer/placeholder.h"

#include "transfer/error.h"
#include "transfer/identity.h"

static const char placeholder_marker;

const struct placeholder *placeholder_at(lua_State *L, int index)
{
    const struct placeholder *found = lua_touserdata(L, index);
    return found && lua_rawlen(L, index) == sizeof *found && found->marker == &placeholder_marker
               ? found
               : NULL;
}

const char *placeholder_push_reason(lua_State *L, int index)
{
    bool is_withheld = placeholder_at(L, index)->is_withheld;
    lua_getiuservalue(L, index, 1);
    const char *text = lua_tostring(L, -1);
    return !is_withheld
               ? text
               : lua_pushfstring(L,
                                 "global '%s' was not sent to the task, whose code does "
                                 "not name it: write `local _ = _G[\"%s\"]` in the task's function",
                                 text, text);
}

void placeholder_fail(lua_State *L, int index)
{
    const char *reason = placeholder_push_reason(L, index);
    if (state_slot_push(L, FAIL_TASK) == LUA_TFUNCTION) {
        lua_insert(L, -2);
        lua_call(L, 1, 0);
    }
    error_raise(L, OUTCOME_TRANSFER, "%s", reason);
}

static int fail_at_use(lua_State *L)
{
    int index = placeholder_at(L, 1) ? 1 : 2;
    luaL_argexpected(L, placeholder_at(L, index), 1, "a placeholder");
    placeholder_fail(L, index);
}

static void push_metatable(lua_State *L)
{
    static const char *const events[] = {
        "__index", "__newindex", "__call", "__len", "__pairs", "__tostring", "__concat", "__close",
        "__lt",    "__le",       "__add",  "__sub", "__mul",   "__div",      "__mod",    "__pow",
        "__unm",   "__idiv",     "__band", "__bor", "__bxor",  "__shl",      "__shr",    "__bnot"};
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &placeholder_marker) == LUA_TTABLE) {
        return;
    }
    lua_createtable(L, 0, sizeof events / sizeof *events + 1);
    for (size_t i = 0; i < sizeof events / sizeof *events; i++) {
        lua_pushcfunction(L, fail_at_use);
        lua_setfield(L, -2, events[i]);
    }
    /* A C function that checks its argument shows this. */
    lua_pushliteral(
        L,
        "a value that stayed in the script: name it in the task's function, or make it in `init`");
    lua_setfield(L, -2, "__name");
    lua_copy(L, -1, -2);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &placeholder_marker);
}

void placeholder_push(lua_State *L, int type, bool is_withheld)
{
    struct placeholder *made = lua_newuserdatauv(L, sizeof *made, 1);
    *made = (struct placeholder){&placeholder_marker, type, is_withheld};
    lua_insert(L, -2);
    lua_setiuservalue(L, -2, 1);
    push_metatable(L);
    lua_setmetatable(L, -2);
}
