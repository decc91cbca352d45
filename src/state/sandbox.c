/* Takes from a prepared state whatever reaches outside it. Libraries are emptied in place, so that
 * a module which kept one in a local loses it too. */
#include "os/text.h"
#include "state/guard.h"
#include "state/library.h"
#include "state/modules.h"
#include "transfer/standard.h"

#include <lualib.h>
#include <stdbool.h>
#include <string.h>

static const char *const libraries[] = {LUA_IOLIBNAME, LUA_DBLIBNAME, LUA_LOADLIBNAME, NULL};
static const char *const loaders[] = {"dofile", "loadfile", NULL};

void sandbox_restrict_load(lua_State *L)
{
    if (lua_gettop(L) < 3) {
        lua_settop(L, 3);
    }
    lua_pushstring(L, strchr(luaL_optstring(L, 3, "t"), 't') ? "t" : "");
    lua_replace(L, 3);
}

/* Hooks do not run in a finalizer, so an endless one could not be stopped. */
static int base_setmetatable(lua_State *L)
{
    if (in_sandbox() && lua_istable(L, 2)) {
        lua_pushliteral(L, "__gc");
        luaL_argcheck(L, lua_rawget(L, 2) == LUA_TNIL, 2, "__gc is not allowed in a sandbox");
    }
    return library_call_replaced(L);
}

/* Its upvalue is the loader of tidepool itself. */
static int base_require(lua_State *L)
{
    const char *name = luaL_checkstring(L, 1);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    if (lua_getfield(L, -1, name) != LUA_TNIL) {
        return 1;
    }
    if (strcmp(name, "tidepool") != 0) {
        return luaL_error(L, "module '%s' is not in this sandbox, which has only what init loaded",
                          name);
    }
    luaL_requiref(L, name, lua_tocfunction(L, lua_upvalueindex(1)), false);
    return 1;
}

static bool is_harmless(lua_State *L, const char *library, int key)
{
    const char *name = lua_type(L, key) == LUA_TSTRING ? lua_tostring(L, key) : "";
    return strcmp(library, LUA_OSLIBNAME) == 0 &&
           is_among(name, (const char *const[]){"time", "clock", "date", "difftime", NULL});
}

static void empty_library(lua_State *L, int loaded, const char *library)
{
    if (lua_getfield(L, loaded, library) == LUA_TTABLE) {
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
            if (!is_harmless(L, library, -2)) {
                lua_pushvalue(L, -2);
                lua_pushnil(L);
                lua_rawset(L, -5);
            }
        }
    }
    lua_pop(L, 1);
}

static void remove_field(lua_State *L, int table, const char *name)
{
    lua_pushstring(L, name);
    lua_pushnil(L);
    lua_rawset(L, table);
}

/* Before init, since modules keep it in a local, and would lend tasks the real one. */
void sandbox_prepare(lua_State *L)
{
    static const luaL_Reg base[] = {{"setmetatable", base_setmetatable}, {NULL, NULL}};
    library_replace(L, LUA_GNAME, base, true);
    purity_set(base_setmetatable, SETS_METATABLE);
}

void sandbox_seal(lua_State *L)
{
    lua_pushglobaltable(L);
    int globals = lua_gettop(L);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    int loaded = globals + 1;
    for (size_t i = 0; libraries[i]; i++) {
        empty_library(L, loaded, libraries[i]);
        remove_field(L, loaded, libraries[i]);
        remove_field(L, globals, libraries[i]);
    }
    empty_library(L, loaded, LUA_OSLIBNAME);
    for (size_t i = 0; loaders[i]; i++) {
        remove_field(L, globals, loaders[i]);
    }

    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    lua_pushliteral(L, "require");
    lua_getfield(L, -2, "tidepool");
    lua_pushcclosure(L, base_require, 1);
    lua_rawset(L, globals);
    lua_settop(L, globals - 1);
    standard_capture(L, true);
}
