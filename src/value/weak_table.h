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
