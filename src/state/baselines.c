#include "state/baselines.h"

#include "state/modules.h"
#include "transfer/reach.h"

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
    int own_level =
        is_library && strcmp(owner, lua_tostring(L, name)) == 0 ? modules_push_loading(L, 1) : 0;
    if (own_level && modules_push_loading(L, own_level + 1)) {
        raw_store(L, baselines, module);
    }
    lua_pushvalue(L, module);
    reach_push_baseline(L, owner, home);
    lua_remove(L, -2);
    raw_store(L, baselines, name);
    lua_settop(L, home - 1);
}
