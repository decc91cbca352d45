/* The metatable of package.loaded, through which every `require` passes twice: as it looks for its
 * module, and as it stores it. A task's package.preload has it too. */
#include "state/modules.h"

#include "state/baselines.h"
#include "state/library.h"
#include "state/module_search.h"
#include "transfer/module_index.h"
#include "transfer/overlay.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

#include <lualib.h>

enum { TABLE = 1, NAME, MODULE };

static bool is_in_task(lua_State *L)
{
    return lua_getallocf(L, NULL) == arena_allocate;
}

static int look_for_module(lua_State *L)
{
    lua_settop(L, NAME);
    if (!is_in_task(L)) {
        random_note_load(L);
        return 0;
    }
    int table = standard_number_of(L, TABLE);
    if ((table == STD_LOADED || table == STD_PRELOAD) && overlay_serve(L, table) &&
        table == STD_PRELOAD && placeholder_at(L, -1)) {
        if (!state_slot_flag(L, HAS_SETUP) && !state_slot_flag(L, MODULE_BEING_LOADED)) {
            placeholder_fail(L, MODULE);
        }
        return 0;
    }
    return lua_gettop(L) - NAME;
}

/* Lua code may store a module that it has yet to fill, so that one is indexed at the next
 * hand-over. */
static void note_module(lua_State *L, bool is_finished)
{
    lua_pushvalue(L, NAME);
    overlay_note_served(L);
    lua_settop(L, MODULE);
    thread_safety_adapt(L);
    lua_settop(L, MODULE);
    state_slot_set_flag(L, is_finished ? HOMES_ARE_STALE : INDEX_IS_STALE, true);
    if (!is_finished) {
        return;
    }
    module_index_add(L);
    bool has_drawn = !is_in_task(L) && random_module_has_drawn(L);
    if ((has_drawn || state_slot_flag(L, KEEPS_BASELINES)) &&
        (lua_istable(L, MODULE) || lua_isfunction(L, MODULE)) &&
        !module_is_ours(lua_tostring(L, NAME)) && !standard_number_of(L, MODULE)) {
        baseline_keep(L, NAME, MODULE, has_drawn ? DRAWS_NUMBERS : MAY_BE_OWN);
    }
}

static int read_finished_module(lua_State *L)
{
    standard_push(L, STD_LOADED);
    lua_replace(L, TABLE);
    if (raw_lookup(L, TABLE, NAME) != LUA_TNIL) {
        note_module(L, true);
    }
    lua_settop(L, MODULE);
    return 1;
}

/* Once a module has stored itself, no metamethod of package.loaded sees its load end. But `require`
 * then reads the entry back, from the table that is second on its stack: a proxy takes that place.
 * False if no `require` is loading this name. */
static bool watch_for_end_of_load(lua_State *L)
{
    int level = 0;
    do {
        lua_settop(L, MODULE);
        level = modules_push_loading(L, level + 1);
    } while (level && !lua_rawequal(L, -1, NAME));
    lua_Debug frame;
    if (level && lua_getstack(L, level, &frame) && lua_getlocal(L, &frame, 2) &&
        lua_rawequal(L, -1, TABLE)) {
        lua_newtable(L);
        lua_createtable(L, 0, 2);
        lua_pushcfunction(L, read_finished_module);
        lua_setfield(L, -2, "__index");
        lua_pushvalue(L, TABLE);
        lua_setfield(L, -2, "__newindex");
        lua_setmetatable(L, -2);
        lua_setlocal(L, &frame, 2);
    }
    lua_settop(L, MODULE);
    return level != 0;
}

static int store_module(lua_State *L)
{
    luaL_checktype(L, TABLE, LUA_TTABLE);
    lua_settop(L, MODULE);
    lua_pushvalue(L, MODULE);
    raw_store(L, TABLE, NAME);
    if (standard_number_of(L, TABLE) != STD_LOADED || lua_type(L, NAME) != LUA_TSTRING) {
        return 0;
    }
    lua_Debug caller;
    bool is_early = !modules_is_require_at(L, 1) && watch_for_end_of_load(L);
    bool is_by_lua =
        lua_getstack(L, 1, &caller) && lua_getinfo(L, "S", &caller) && *caller.what != 'C';
    if (is_early && !lua_isnil(L, MODULE) && state_slot_flag(L, MODULE_BEING_LOADED)) {
        state_table_add(L, STORED_EARLY, MODULE);
    } else if (is_by_lua && !is_early && modules_are_loading(L)) {
        state_table_push(L, STORED_BY_MODULES);
        lua_pushvalue(L, MODULE);
        raw_store(L, MODULE + 1, NAME);
    }
    note_module(L, !is_by_lua && !is_early);
    return 0;
}

static int step(lua_State *L)
{
    luaL_checktype(L, TABLE, LUA_TTABLE);
    lua_settop(L, NAME);
    return lua_next(L, TABLE) ? 2 : 0;
}

static int list_modules(lua_State *L)
{
    overlay_serve_all(L);
    lua_pushcfunction(L, step);
    lua_pushvalue(L, TABLE);
    return 2;
}

/* ---- Modules that were loaded before tidepool ---- */

static int try_for_draws(lua_State *L)
{
    luaL_openlibs(L);
    search_load_built_in(L, "draws_in_load");
    for (int i = 1; i <= 3; i++) {
        lua_pushstring(L, lua_touserdata(L, i));
    }
    lua_call(L, 3, 1);
    return 1;
}

static bool mentions_random(const char *file)
{
    FILE *source = fopen(file, "r");
    const char *wanted = "random";
    for (int byte; source && *wanted && (byte = getc(source)) != EOF;) {
        wanted = byte == *wanted ? wanted + 1 : &"random"[byte == 'r'];
    }
    if (source) {
        fclose(source);
    }
    return !*wanted;
}

static bool stop_at_file(const char *path, void *found)
{
    return *(bool *)found = mentions_random(path);
}

/* Nobody saw them load, so each whose file has the word is tried in a state of its own. */
static int find_early_draws(lua_State *L)
{
    struct blob *paths = lua_touserdata(L, 1);
    lua_settop(L, 0);
    standard_push(L, STD_LOADED);
    for (lua_pushnil(L); lua_next(L, TABLE); lua_settop(L, NAME)) {
        const char *name = lua_type(L, NAME) == LUA_TSTRING ? lua_tostring(L, NAME) : LUA_GNAME;
        bool draws = false;
        if (lua_type(L, MODULE) >= LUA_TTABLE && !module_is_standard(name)) {
            search_each_file(L, name, paths->label, ".", LUA_DIRSEP, stop_at_file, &draws);
        }
        lua_State *trial = draws ? luaL_newstate() : NULL;
        if (trial) {
            lua_pushcfunction(trial, try_for_draws);
            lua_pushlightuserdata(trial, (void *)name);
            lua_pushlightuserdata(trial, (void *)paths->label);
            lua_pushlightuserdata(trial, paths->bytes);
            draws = lua_pcall(trial, 3, 1, 0) == LUA_OK && lua_toboolean(trial, -1);
            lua_close(trial);
        }
        if (trial && draws) {
            lua_settop(L, MODULE);
            baseline_keep(L, NAME, MODULE, DRAWS_NUMBERS);
        }
    }
    return 0;
}

void modules_watch(lua_State *L)
{
    static const luaL_Reg events[] = {{"__index", look_for_module},
                                      {"__newindex", store_module},
                                      {"__pairs", list_modules},
                                      {NULL, NULL}};
    int top = lua_gettop(L);
    luaL_newlib(L, events);
    lua_pushvalue(L, -1);
    state_slot_set(L, WATCHER);
    for (int table = STD_LOADED; table <= (is_in_task(L) ? STD_PRELOAD : STD_LOADED);
         table++, lua_settop(L, top + 1)) {
        if (standard_push(L, table) == LUA_TTABLE && !lua_getmetatable(L, -1)) {
            lua_pushvalue(L, top + 1);
            lua_setmetatable(L, -2);
        }
    }
    state_slot_set_flag(L, INDEX_IS_STALE, !is_in_task(L));
    struct blob *paths = is_in_task(L) ? NULL : (module_index_refresh(L), paths_copy(L));
    if (paths) {
        lua_pushcfunction(L, find_early_draws);
        lua_pushlightuserdata(L, paths);
        int status = lua_pcall(L, 1, 0, 0);
        blob_release(paths);
        if (status != LUA_OK) {
            lua_error(L);
        }
    }
    lua_settop(L, top);
}
