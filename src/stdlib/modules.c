#include "stdlib/modules.h"

#include "base/hash.h"
#include "names/module_index.h"
#include "stdlib/left_behind.h"
#include "stdlib/library.h"
#include "stdlib/load_watch.h"
#include "stdlib/module_search.h"
#include "stdlib/replace.h"
#include "value/lua_versions.h"

#include <dlfcn.h>
#include <lualib.h>

enum { MOST_REPORTED = 256 };

static const char known_libraries_key; /* a set of paths */

static int base_require(lua_State *L);

bool modules_is_require_at(lua_State *L, int level)
{
    lua_Debug frame;
    if (!lua_checkstack(L, 1) || !lua_getstack(L, level, &frame)) {
        return false;
    }
    lua_getinfo(L, "f", &frame);
    bool is_require = lua_tocfunction(L, -1) == base_require;
    lua_pop(L, 1);
    return is_require;
}

bool modules_are_loading(lua_State *L)
{
    lua_Debug frame;
    for (int level = 1; lua_getstack(L, level, &frame); level++) {
        if (modules_is_require_at(L, level)) {
            return true;
        }
    }
    return false;
}

/* A worker reports each module once, which spares its later tasks the process-wide locks. */
static bool is_news(struct library *library, const char *name)
{
    uint64_t hash = hash_seeded(library->phase, name, strlen(name));
    const uint64_t *reported = (const void *)library->reported.data;
    size_t count = library->reported.size / sizeof hash;
    for (size_t i = 0; i < count; i++) {
        if (reported[i] == hash) {
            return false;
        }
    }
    if (count < MOST_REPORTED) {
        buffer_append(&library->reported, &hash, sizeof hash);
    }
    return true;
}

static void report_load(lua_State *L, struct library *library, const char *name)
{
    if (!is_news(library, name)) {
        return;
    }
    library->has_open_notes |= library->phase == BEFORE_TASK;
    left_behind_note_modules(library->left_behind, L, library->pool_serial,
                             library->phase == IN_TASK ? LOADED_BY_TASK : LOADED_IN_PREPARING);
    struct verdict verdict;
    if (library->phase == IN_TASK && !library->is_kept) {
        verdict = verdict_of(name, CURE_BY_INIT, "%s requires it as it runs", "a task");
        load_report_add(library->report, &verdict);
    }
}

/* The module and the path that it came from are on top of the stack. */
static void note_c_module(lua_State *L, const char *name)
{
    if (strcmp(name, "luv") == 0) {
        luv_adopt(L);
    }
    if (HAS_EXTERNAL_STRINGS && known_modules_include(name) && lua_isstring(L, -1)) {
        if (lua_rawgetp(L, LUA_REGISTRYINDEX, &known_libraries_key) != LUA_TTABLE) {
            lua_newtable(L);
            lua_copy(L, -1, -2);
            lua_rawsetp(L, LUA_REGISTRYINDEX, &known_libraries_key);
        }
        lua_pushboolean(L, true);
        lua_setfield(L, -2, lua_tostring(L, -3));
        lua_pop(L, 1);
    }
}

static bool is_loaded(lua_State *L)
{
    lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_pushvalue(L, 1);
    bool loaded = lua_istable(L, -2) && lua_rawget(L, -2) != LUA_TNIL && lua_toboolean(L, -1);
    if (!loaded) {
        lua_pop(L, 2);
    }
    return loaded;
}

/* Lua's runs in our frame, and looks for the package table in its first upvalue. It returns a
 * second value if it loaded the module, which an outer module may still change. */
static int base_require(lua_State *L)
{
    struct library *library = library_current();
    const char *name = luaL_checkstring(L, 1);
    if (!library->watch && is_loaded(L)) {
        return 1;
    }
    lua_CFunction require = lua_tocfunction(L, lua_upvalueindex(2));
    bool is_outermost = !modules_are_loading(L);
    bool counts = is_outermost && !module_is_standard(name);
    int64_t began = counts ? clock_now() : 0;
    int results =
        library->watch ? load_watch_require(L, library->watch, require, is_outermost) : require(L);
    if (results > 1) {
        note_c_module(L, name);
    }
    if (results > 1 && counts) {
        library->load_time += clock_now() - began;
        report_load(L, library, name);
    }
    return results;
}

/* Visits the path of each C library, until `visit` gives true. */
static bool any_library(lua_State *L, bool (*visit)(lua_State *L))
{
    int top = lua_gettop(L);
    bool found = false;
    lua_getfield(L, LUA_REGISTRYINDEX, "_CLIBS");
    for (lua_pushnil(L); !found && lua_next(L, top + 1); lua_settop(L, top + 2)) {
        lua_pushvalue(L, -2);
        found = lua_type(L, -1) == LUA_TSTRING && visit(L);
    }
    lua_settop(L, top);
    return found;
}

static bool is_unknown(lua_State *L)
{
    return lua_rawgetp(L, LUA_REGISTRYINDEX, &known_libraries_key) != LUA_TTABLE ||
           (lua_insert(L, -2), lua_rawget(L, -2) == LUA_TNIL);
}

static bool pin(lua_State *L)
{
    dlopen(lua_tostring(L, -1), RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    return false;
}

bool modules_pin_if_unknown(lua_State *L)
{
    bool has_unknown = library_current()->has_setup || any_library(L, is_unknown);
    if (has_unknown) {
        any_library(L, pin);
    }
    return has_unknown;
}

void modules_install(lua_State *L)
{
    lua_getglobal(L, LUA_LOADLIBNAME);
    search_install(L);
    lua_getglobal(L, "require");
    lua_pushcclosure(L, base_require, 2);
    lua_setglobal(L, "require");
    /* Its finalizer would unload C libraries, whose static data and threads outlive a task. */
    lua_getfield(L, LUA_REGISTRYINDEX, "_CLIBS");
    lua_pushnil(L);
    lua_setmetatable(L, -2);
    lua_pop(L, 1);
}
