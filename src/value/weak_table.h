#pragma once

#include <lua.h>

/* `mode` is as __mode. Room for a few entries spares a small table three rehashes. */
static inline void push_weak_table(lua_State *L, const char *mode, int room)
{
    lua_createtable(L, 0, room);
    lua_createtable(L, 0, 1);
    lua_pushstring(L, mode);
    lua_setfield(L, -2, "__mode");
    lua_setmetatable(L, -2);
}

/* The state's one table under that key in the registry. Its values are weak. */
static inline void push_weak_registry_table(lua_State *L, const void *key)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) == LUA_TNIL) {
        lua_pop(L, 1);
        push_weak_table(L, "v", 0);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, key);
    }
}
