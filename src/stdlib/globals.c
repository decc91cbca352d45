#include "stdlib/globals.h"

#include "stdlib/left_behind.h"
#include "stdlib/library.h"

#include <lualib.h>

enum { WATCHED_READS = 10000 }; /* a loop that tests a missing global must not stay slow */

static void note(struct library *library, const char *name)
{
    struct missing_globals *missing = &library->missing_globals;
    if (strlen(name) >= GLOBAL_NAME_SIZE || (library->guard.sandboxed && sandbox_removes(name))) {
        return;
    }
    for (unsigned i = 0; i < missing->count && i < KEPT_GLOBALS; i++) {
        if (strcmp(missing->names[i], name) == 0) {
            return;
        }
    }
    memcpy(missing->names[missing->count++ % KEPT_GLOBALS], name, strlen(name) + 1);
    left_behind_note_global(library->left_behind, name);
}

static int on_missing(lua_State *L)
{
    struct library *library = library_current();
    luaL_checktype(L, 1, LUA_TTABLE);
    if (lua_type(L, 2) == LUA_TSTRING) {
        note(library, lua_tostring(L, 2));
    }
    if (++library->missing_globals.reads == WATCHED_READS && lua_getmetatable(L, 1) &&
        lua_rawequal(L, -1, lua_upvalueindex(1))) {
        lua_pushnil(L);
        lua_setmetatable(L, 1);
    }
    return 0;
}

/* Code that gives the globals a metatable first asks whether they have one. */
static int base_getmetatable(lua_State *L)
{
    library_call_replaced(L);
    if (lua_rawequal(L, -1, lua_upvalueindex(2))) {
        lua_pushnil(L);
    }
    return 1;
}

void globals_install(lua_State *L)
{
    lua_pushglobaltable(L);
    lua_createtable(L, 0, 1);
    lua_pushvalue(L, -1);
    lua_pushcclosure(L, on_missing, 1);
    lua_setfield(L, -2, "__index");
    lua_getfield(L, -2, "getmetatable");
    lua_pushvalue(L, -2);
    lua_pushcclosure(L, base_getmetatable, 2);
    lua_setfield(L, -3, "getmetatable");
    lua_setmetatable(L, -2);
    lua_pop(L, 1);
}

/* Lua does not name a nil that is passed or compared, so then each is a suspect. */
void globals_push_suspects(lua_State *L, int index)
{
    static const char named[] = "nil value (global '";
    const struct missing_globals *missing = &library_current()->missing_globals;
    const char *message = lua_type(L, index) == LUA_TSTRING ? lua_tostring(L, index) : "";
    const char *name = strstr(message, named);
    lua_pushliteral(L, "");
    if (name) {
        name += sizeof named - 1;
        if (!sandbox_removes(lua_pushlstring(L, name, strcspn(name, "'"))) || !in_sandbox()) {
            lua_pushliteral(L, " ");
            lua_concat(L, 3);
        } else {
            lua_pop(L, 1);
        }
    } else if (strstr(message, "got nil") || strstr(message, "with nil") ||
               strstr(message, "nil with") || strstr(message, "(field '?')") ||
               strstr(message, "index a nil value")) {
        for (unsigned age = 1; age <= missing->count && age <= KEPT_GLOBALS; age++) {
            lua_pushfstring(L, "%s ", missing->names[(missing->count - age) % KEPT_GLOBALS]);
            lua_concat(L, 2);
        }
    }
}
