#include "stdlib/replace.h"

#include "names/identity.h"
#include "names/standard.h"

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

void library_replace(lua_State *L, const char *library, const luaL_Reg *functions, bool wraps)
{
    int which = strcmp(library, LUA_FILEHANDLE) == 0 ? STD_FILE_METHODS : 1;
    while (which != STD_FILE_METHODS && strcmp(standard_name(which), library) != 0) {
        which++;
    }
    bool is_a_scripts = state_slot_flag(L, STANDARD); /* a task's is captured afterwards */
    for (bool is_open = push_library(L, library); is_open && functions->name; functions++) {
        raw_field(L, lua_gettop(L), functions->name);
        int field = is_a_scripts ? standard_field(which, functions->name) : 0;
        if (is_a_scripts && !standard_is_stock(field, lua_tocfunction(L, -1))) {
            lua_pop(L, 1);
            continue;
        }
        lua_pop(L, !wraps);
        lua_pushcclosure(L, functions->func, wraps);
        if (is_a_scripts) {
            lua_pushvalue(L, -1);
            standard_set(L, field);
        }
        lua_setfield(L, -2, functions->name);
    }
    lua_pop(L, 2);
}
