#pragma once

#include <lua.h>

/* Of the table on top of the stack. `mode` is as __mode. */
static inline void set_weak(lua_State *L, const char *mode)
{
    lua_createtable(L, 0, 1);
    lua_pushstring(L, mode);
    lua_setfield(L, -2, "__mode");
    lua_setmetatable(L, -2);
}

static inline void push_weak_table(lua_State *L, const char *mode)
{
    lua_newtable(L);
    set_weak(L, mode);
}

/* The state's one table under that key in the registry. Its values are weak. */
static inline void push_weak_registry_table(lua_State *L, const void *key)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) == LUA_TNIL) {
        lua_pop(L, 1);
        push_weak_table(L, "v");
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, key);
    }
}
