#include "vm/inspect.h"

#include <lauxlib.h>
#include <stdbool.h>

enum { GENERATOR = 1, MET, BACKLOG };

/* Pops a value, and queues it if it is new. */
static void meet(lua_State *L, lua_Integer *backlog)
{
    int type = lua_type(L, -1);
    if (type >= LUA_TTABLE) {
        lua_pushvalue(L, -1);
        if (lua_rawget(L, MET) == LUA_TNIL) {
            lua_pushvalue(L, -2);
            lua_pushboolean(L, true);
            lua_rawset(L, MET);
            lua_pushvalue(L, -2);
            lua_rawseti(L, BACKLOG, ++*backlog);
        }
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
}

static bool is_in_every_state(lua_State *L, int object)
{
    const luaL_Stream *stream = luaL_testudata(L, object, LUA_FILEHANDLE);
    if (stream) {
        return stream->f == stdin || stream->f == stdout || stream->f == stderr;
    }
    return lua_tothread(L, object) == L ||
           lua_touserdata(L, object) == lua_touserdata(L, GENERATOR);
}

static void meet_parts(lua_State *L, int object, lua_Integer *backlog)
{
    if (lua_getmetatable(L, object)) {
        meet(L, backlog);
    }
    if (lua_istable(L, object)) {
        for (lua_pushnil(L); lua_next(L, object);) {
            meet(L, backlog);
            lua_pushvalue(L, -1);
            meet(L, backlog);
        }
    }
    for (int i = 1; lua_isfunction(L, object) && lua_getupvalue(L, object, i); i++) {
        meet(L, backlog);
    }
}

int inspect_is_self_contained(lua_State *L)
{
    lua_Integer backlog = 0;
    lua_newtable(L);
    lua_newtable(L);
    lua_pushvalue(L, LUA_REGISTRYINDEX);
    meet(L, &backlog);
    lua_pushliteral(L, "");
    lua_pushnil(L);
    lua_pushboolean(L, true);
    lua_pushinteger(L, 0);
    lua_pushlightuserdata(L, NULL);
    for (; lua_gettop(L) > BACKLOG; lua_pop(L, 1)) {
        meet_parts(L, lua_gettop(L), &backlog); /* the metatables of whole types */
    }
    bool self_contained = true;
    for (; self_contained && backlog > 0; lua_settop(L, BACKLOG)) {
        int type = lua_rawgeti(L, BACKLOG, backlog--);
        meet_parts(L, BACKLOG + 1, &backlog);
        if (type > LUA_TFUNCTION || luaL_getmetafield(L, BACKLOG + 1, "__gc") != LUA_TNIL) {
            self_contained = is_in_every_state(L, BACKLOG + 1);
        }
    }
    lua_pushboolean(L, self_contained);
    return 1;
}
