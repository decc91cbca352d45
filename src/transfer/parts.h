/* What a Lua object holds directly. Every walk over a graph of objects is built on this. */
#pragma once

#include <lua.h>
#include <stdbool.h>

/* From 1 on, a part is the upvalue or the user value of that number. */
enum { PART_METATABLE = -2, PART_KEY, PART_VALUE };

/* Pops the part. A value's key is beneath it. False ends the visit. */
typedef bool part_visitor(void *data, int part);

/* `object` is absolute. False if the visitor has ended it, which may leave a key on the stack. */
static inline bool visit_parts(lua_State *L, int object, part_visitor *visit, void *data)
{
    int type = lua_type(L, object);
    bool goes_on = true;
    if (type == LUA_TTABLE) {
        for (lua_pushnil(L); goes_on && lua_next(L, object);) {
            goes_on = visit(data, PART_VALUE) && (lua_pushvalue(L, -1), visit(data, PART_KEY));
        }
    }
    for (int i = 1; goes_on && type == LUA_TFUNCTION && lua_getupvalue(L, object, i); i++) {
        goes_on = visit(data, i);
    }
    for (int i = 1; goes_on && type == LUA_TUSERDATA; i++) {
        if (lua_getiuservalue(L, object, i) == LUA_TNONE) {
            lua_pop(L, 1);
            break;
        }
        goes_on = visit(data, i);
    }
    return goes_on && (!lua_getmetatable(L, object) || visit(data, PART_METATABLE));
}
