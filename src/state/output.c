/* print and write that make one call of fwrite, which other threads cannot cut into. */
#include "state/library.h"

#include <lualib.h>
#include <stdbool.h>

static int base_print(lua_State *L)
{
    int count = lua_gettop(L);
    luaL_Buffer line;
    luaL_buffinit(L, &line);
    for (int i = 1; i <= count; i++) {
        if (i > 1) {
            luaL_addchar(&line, '\t');
        }
        luaL_tolstring(L, i, NULL);
        luaL_addvalue(&line);
    }
    luaL_addchar(&line, '\n');
    fwrite(luaL_buffaddr(&line), 1, luaL_bufflen(&line), stdout);
    fflush(stdout);
    luaL_pushresultsize(&line, 0);
    return 0;
}

/* Arguments of a wrong type are left for Lua to complain of. */
static void join_arguments(lua_State *L, int first)
{
    int last = lua_gettop(L);
    bool joinable = last > first;
    for (int i = first; joinable && i <= last; i++) {
        joinable = lua_isstring(L, i);
    }
    if (!joinable) {
        return;
    }
    luaL_Buffer text;
    luaL_buffinit(L, &text);
    for (int i = first; i <= last; i++) {
        if (lua_type(L, i) == LUA_TNUMBER && !lua_isinteger(L, i)) {
            char digits[64]; /* write, unlike tostring, adds no ".0" */
            lua_number2str(digits, sizeof digits, lua_tonumber(L, i));
            luaL_addstring(&text, digits);
        } else {
            lua_pushvalue(L, i);
            luaL_addvalue(&text);
        }
    }
    luaL_pushresult(&text);
    lua_replace(L, first);
    lua_settop(L, first);
}

static int io_write(lua_State *L)
{
    join_arguments(L, 1);
    return library_call_replaced(L);
}

static int file_write(lua_State *L)
{
    join_arguments(L, 2);
    return library_call_replaced(L);
}

void output_install(lua_State *L)
{
    static const luaL_Reg base[] = {{"print", base_print}, {NULL, NULL}};
    static const luaL_Reg io[] = {{"write", io_write}, {NULL, NULL}};
    library_replace(L, LUA_GNAME, base, false);
    library_replace(L, LUA_IOLIBNAME, io, true);
    luaL_getmetatable(L, LUA_FILEHANDLE);
    lua_getfield(L, -1, "__index");
    lua_getfield(L, -1, "write");
    lua_pushcclosure(L, file_write, 1);
    lua_setfield(L, -2, "write");
    lua_pop(L, 2);
}
