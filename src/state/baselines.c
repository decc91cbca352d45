#include "state/baselines.h"

#include "transfer/reach.h"
#include "transfer/standard.h"

/* Pushes the name that the next `require` from this level of the stack is loading, or nil. */
static int push_next_required(lua_State *L, int *level)
{
    int top = lua_gettop(L);
    for (lua_Debug frame; lua_getstack(L, (*level)++, &frame); lua_settop(L, top)) {
        lua_getinfo(L, "f", &frame);
        if (standard_number_of(L, top + 1) == standard_field(STD_GLOBALS, "require") &&
            lua_getlocal(L, &frame, 1)) {
            lua_replace(L, top + 1);
            return lua_type(L, -1);
        }
    }
    lua_pushnil(L);
    return LUA_TNIL;
}

bool module_is_being_required(lua_State *L, int name)
{
    bool is_it = false;
    int level = 0;
    for (bool has_more = true; has_more && !is_it; lua_pop(L, 1)) {
        has_more = push_next_required(L, &level) != LUA_TNIL;
        is_it = lua_rawequal(L, -1, name);
    }
    return is_it;
}

/* The module's name among the roots of a library, or else its own. */
static const char *name_as_root(lua_State *L, int home, int name, int module)
{
    const char *text = lua_tostring(L, name);
    bool is_library = lua_rawgeti(L, home, HOME_FILE) != LUA_TNIL;
    lua_rawgeti(L, home, HOME_ROOTS);
    for (lua_pushnil(L); is_library && lua_next(L, -2); lua_pop(L, 1)) {
        text = lua_rawequal(L, -1, module) ? lua_tostring(L, -2) : text;
    }
    lua_settop(L, home);
    return text;
}

void baseline_keep(lua_State *L, int name, int module, enum home_kind kind)
{
    int home = lua_gettop(L) + 1;
    int baselines = home + 1;
    homes_refresh(L);
    if (home_push(L, module) == LUA_TNIL) {
        lua_pop(L, 1);
        home_push_new(L, kind);
        lua_rawgeti(L, home, HOME_ROOTS);
        lua_pushvalue(L, module);
        raw_store(L, home + 1, name);
    }
    const char *owner = name_as_root(L, home, name, module);
    bool is_library = lua_rawgeti(L, home, HOME_FILE) != LUA_TNIL;
    lua_pop(L, 1);
    lua_rawgeti(L, home, HOME_BASELINES);
    /* Only the module that is requiring it can be its Lua half: before any later one, the script
     * may have changed it. */
    if (is_library && strcmp(owner, lua_tostring(L, name)) == 0) {
        int level = 0;
        push_next_required(L, &level);
        lua_pop(L, 1);
        push_next_required(L, &level);
        raw_store(L, baselines, module);
    }
    lua_pushvalue(L, module);
    reach_push_baseline(L, owner, home);
    lua_remove(L, -2);
    raw_store(L, baselines, name);
    lua_settop(L, home - 1);
}

void baseline_note_missing(lua_State *L, int module)
{
    int top = lua_gettop(L);
    if (home_push(L, module) == LUA_TNIL) {
        state_table_push(L, HOMES);
        home_push_new(L, MAY_BE_OWN);
        raw_store(L, top + 2, module);
    }
    lua_settop(L, top);
}
