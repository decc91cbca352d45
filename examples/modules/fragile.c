/* Stands for a native library with a bug: it crashes on a text that has no colon. */
#include <lauxlib.h>
#include <string.h>

static int value_of(lua_State *L)
{
    const char *colon = strchr(luaL_checkstring(L, 1), ':');
    lua_pushlstring(L, colon + 1, strlen(colon + 1));
    return 1;
}

int luaopen_fragile(lua_State *L)
{
    lua_newtable(L);
    lua_pushcfunction(L, value_of);
    lua_setfield(L, -2, "value_of");
    return 1;
}
