#include "stdlib/replace.h"

#include <lualib.h>
#include <string.h>

/* Pushes two values, the second of which is the library if the state has it. */
static bool push_library(lua_State *L, const char *library)
{
    bool is_methods = strcmp(library, LUA_FILEHANDLE) == 0;
    if (lua_getfield(L, LUA_REGISTRYINDEX, is_methods ? library : LUA_LOADED_TABLE) != LUA_TTABLE) {
        lua_pushnil(L);
        return false;
    }
    return lua_getfield(L, -1, is_methods ? "__index" : library) == LUA_TTABLE;
}

static void replace_one(lua_State *L, const luaL_Reg *function, bool wraps)
{
    if (wraps) {
        lua_getfield(L, -1, function->name);
    }
    lua_pushcclosure(L, function->func, wraps);
    lua_setfield(L, -2, function->name);
}

void library_replace(lua_State *L, const char *library, const luaL_Reg *functions, bool wraps)
{
    for (push_library(L, library); functions->name; functions++) {
        replace_one(L, functions, wraps);
    }
    lua_pop(L, 2);
}

struct stock_function {
    const char *library, *name;
    lua_CFunction found;
};

static int find_stock_function(lua_State *L)
{
    struct stock_function *wanted = lua_touserdata(L, 1);
    luaL_openlibs(L);
    push_library(L, wanted->library);
    lua_getfield(L, -1, wanted->name);
    wanted->found = lua_tocfunction(L, -1);
    return 0;
}

/* Only a new state can say which function is Lua's own. */
static bool is_stock(lua_CFunction function, const char *library, const char *name)
{
    struct stock_function wanted = {library, name};
    lua_State *scratch = function ? luaL_newstate() : NULL;
    if (scratch) {
        lua_pushcfunction(scratch, find_stock_function);
        lua_pushlightuserdata(scratch, &wanted);
        lua_pcall(scratch, 1, 0, 0);
        lua_close(scratch);
    }
    return function && function == wanted.found;
}

void library_replace_stock(lua_State *L, const char *library, const luaL_Reg *functions, bool wraps)
{
    for (bool is_open = push_library(L, library); is_open && functions->name; functions++) {
        lua_pushstring(L, functions->name);
        lua_rawget(L, -2);
        lua_CFunction present = lua_tocfunction(L, -1);
        lua_pop(L, 1);
        if (present != functions->func && is_stock(present, library, functions->name)) {
            replace_one(L, functions, wraps);
        }
    }
    lua_pop(L, 2);
}
