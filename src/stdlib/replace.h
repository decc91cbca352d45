/* Putting our functions in the place of Lua's. */
#pragma once

#include <lauxlib.h>
#include <stdbool.h>

/* Sets each function in the library's table, with what it replaces as its upvalue if `wraps`.
 * LUA_FILEHANDLE stands for the methods of files. */
void library_replace(lua_State *L, const char *library, const luaL_Reg *functions, bool wraps);

/* The same in an application's state, which keeps whatever it has removed or replaced itself. */
void library_replace_stock(lua_State *L, const char *library, const luaL_Reg *functions,
                           bool wraps);

typedef void library_replacer(lua_State *L, const char *library, const luaL_Reg *functions,
                              bool wraps);

/* Calls the replaced function with the same arguments, in this frame, so that errors name ours. */
static inline int library_call_replaced(lua_State *L)
{
    return lua_tocfunction(L, lua_upvalueindex(1))(L);
}
