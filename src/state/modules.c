#include "state/modules.h"

#include "os/hash.h"
#include "state/library.h"
#include "state/load_watch.h"
#include "state/module_search.h"
#include "state/replace.h"
#include "transfer/description.h"
#include "transfer/lua_versions.h"
#include "transfer/standard.h"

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
    lua_CFunction function = lua_tocfunction(L, -1);
    bool is_require = function == base_require ||
                      standard_is_stock(standard_field(STD_GLOBALS, "require"), function);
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

int modules_push_loading(lua_State *L, int level)
{
    for (lua_Debug frame; lua_getstack(L, level, &frame); level++) {
        if (modules_is_require_at(L, level) && lua_getlocal(L, &frame, 1)) {
            return level;
        }
    }
    return 0;
}

/* A worker reports each module once, which spares its later tasks the process-wide locks. */
static bool is_news(struct library *library, const char *name)
{
    uint64_t hash = hash_seeded(0, name, strlen(name));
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

/* No cure is safe for a module that has drawn a number: its tasks would share that. */
static void report_load(lua_State *L, struct library *library, const char *name, bool has_drawn)
{
    if (library->phase == IN_TASK && !library->is_kept && is_news(library, name)) {
        const struct description *current = state_slot_pointer(L, CURRENT_DESCRIPTION);
        bool is_for_a_copy = state_slot_flag(L, MODULE_BEING_LOADED);
        enum cure cure = has_drawn ? CURE_UNKNOWN
                         : current && current->coverage == DESCRIBES_ALL && !is_for_a_copy
                             ? CURE_BY_SCRIPT
                             : CURE_BY_INIT;
        struct verdict verdict =
            verdict_of(name, cure, "%s",
                       !is_for_a_copy ? "a task requires it as it runs"
                       : has_drawn    ? "it draws a random number as it loads"
                                      : "it is a C module that tidepool does not know");
        if (!is_for_a_copy || has_drawn || !known_modules_include(name)) {
            load_report_add(library->report, &verdict);
        }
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
    state_slot_push(L, MODULE_BEING_LOADED);
    bool counts = (is_outermost || lua_rawequal(L, -1, 1)) && !module_is_standard(name);
    lua_pop(L, 1);
    const struct generator before = *library->generator;
    int64_t began = counts ? clock_now() : 0;
    int results =
        library->watch ? load_watch_require(L, library->watch, require, is_outermost) : require(L);
    if (results > 1) {
        note_c_module(L, name);
    }
    if (is_outermost && library->is_seeded_by_module) {
        library->is_seeded_by_module = false;
        *library->generator = library->own_generator;
    }
    if (results > 1 && counts) {
        library->load_time += clock_now() - began;
        report_load(L, library, name, memcmp(&before, library->generator, sizeof before) != 0);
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
    bool has_unknown = state_slot_flag(L, HAS_SETUP) || any_library(L, is_unknown);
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
