#include "names/module_index.h"

#include "base/text.h"
#include "names/load_order.h"
#include "names/loaders.h"
#include "value/error.h"
#include "value/transfer_cache.h"
#include "value/weak_table.h"

#include <lauxlib.h>
#include <lualib.h>

/* The index is a table of these. */
enum {
    NAMES = 1, /* value -> names */
    ORIGINALS, /* module -> name -> value */
    INDEXED,   /* module's name -> module */
    LOADED,
    WATCHER, /* the metatable of package.loaded */
    ADAPTER,
    PENDING, /* values and names, each module before its fields, that the first two lack so far */
    IS_STALE
};

enum { MAX_NAMES_SIZE = 1024, MAX_NAME_SIZE = 512, MAX_SCRIPTS = 8, USUAL_PENDING = 48 };

static const char index_key;

struct scan {
    lua_State *L;
    int target;         /* if set, only its names are collected, in the string at `names` */
    int names, pending; /* stack indices */
    lua_Integer pending_count;
    const char *scripts[MAX_SCRIPTS]; /* sources whose functions are not a module's own */
    int script_count;
    size_t script_methods, own_methods; /* of the table that was entered last */
    char name[MAX_NAME_SIZE];
    size_t name_size;
};

bool module_is_standard(const char *name)
{
    static const char *const modules[] = {"_G",    "coroutine", "debug",    "io",
                                          "math",  "os",        "package",  "string",
                                          "table", "utf8",      "tidepool", NULL};
    return is_among(name, modules);
}

/* Adds the key beneath the top of the stack to the name. False if no name can hold it. */
static bool extend_name(struct scan *scan)
{
    size_t size;
    const char *key =
        lua_type(scan->L, -2) == LUA_TSTRING ? lua_tolstring(scan->L, -2, &size) : NULL;
    if (!key || scan->name_size + size >= MAX_NAME_SIZE || strlen(key) != size) {
        return false;
    }
    memcpy(scan->name + scan->name_size, key, size + 1);
    scan->name_size += size + 1;
    scan->name[0]++;
    return true;
}

/* Gives the value on top of the stack the present name. */
static void record(struct scan *scan)
{
    lua_State *L = scan->L;
    if (scan->target) {
        if (lua_rawequal(L, -1, scan->target) && lua_rawlen(L, scan->names) < MAX_NAMES_SIZE) {
            lua_pushvalue(L, scan->names);
            lua_pushlstring(L, scan->name, scan->name_size);
            lua_concat(L, 2);
            lua_replace(L, scan->names);
        }
        return;
    }
    lua_pushvalue(L, -1);
    lua_rawseti(L, scan->pending, ++scan->pending_count);
    lua_pushlstring(L, scan->name, scan->name_size);
    lua_rawseti(L, scan->pending, ++scan->pending_count);
}

/* Pops a value and its name. */
static void add_name(lua_State *L, int names)
{
    lua_pushvalue(L, -2);
    if (lua_rawget(L, names) == LUA_TNIL) {
        lua_pop(L, 1);
    } else if (lua_rawlen(L, -1) < MAX_NAMES_SIZE) {
        lua_concat(L, 2);
    } else {
        lua_remove(L, -2);
    }
    lua_rawset(L, names);
}

/* Most tasks that require a module hand none of it over, and these tables cost more than the scan.
 */
static void enter_pending(lua_State *L, int index)
{
    int list = lua_gettop(L) + 1;
    int names = list + 1;
    int all_originals = list + 2;
    int originals = list + 3;
    error_need_stack(L, LUA_MINSTACK);
    lua_rawgeti(L, index, PENDING);
    lua_rawgeti(L, index, NAMES);
    lua_rawgeti(L, index, ORIGINALS);
    lua_pushnil(L);
    lua_pushnil(L); /* first, since a finalizer may hand something over meanwhile */
    lua_rawseti(L, index, PENDING);
    for (lua_Integer i = 1; lua_rawgeti(L, list, i) != LUA_TNIL && lua_rawgeti(L, list, i + 1);
         i += 2, lua_settop(L, originals)) {
        if (*lua_tostring(L, -1) > 1) {
            lua_pushvalue(L, -1);
            lua_pushvalue(L, -3);
            lua_rawset(L, originals);
        } else {
            lua_pushvalue(L, -2);
            if (lua_rawget(L, all_originals) == LUA_TNIL) {
                lua_newtable(L);
                lua_replace(L, -2);
                lua_pushvalue(L, -3);
                lua_pushvalue(L, -2);
                lua_rawset(L, all_originals);
            }
            lua_replace(L, originals);
        }
        add_name(L, names);
    }
    lua_settop(L, list - 1);
}

static bool is_from_a_script(const struct scan *scan)
{
    lua_Debug function;
    lua_pushvalue(scan->L, -1);
    lua_getinfo(scan->L, ">S", &function);
    for (int i = 0; i < scan->script_count; i++) {
        if (scan->scripts[i] == function.source) {
            return true;
        }
    }
    return false;
}

static bool has_index_field(lua_State *L)
{
    lua_pushliteral(L, "__index");
    bool found = lua_rawget(L, -2) != LUA_TNIL;
    lua_pop(L, 1);
    return found;
}

static void scan_fields(struct scan *scan, int depth_left, bool takes_lua_functions);

static void scan_field(struct scan *scan, int depth_left, bool takes_lua_functions)
{
    lua_State *L = scan->L;
    if (lua_istable(L, -1) && depth_left > 0) {
        scan->script_methods = scan->own_methods = 0;
        scan_fields(scan, depth_left - 1, has_index_field(L));
        if (scan->script_methods == 0 || scan->own_methods > 0) {
            record(scan);
        }
    } else if (lua_iscfunction(L, -1) || (scan->target && lua_isuserdata(L, -1))) {
        record(scan);
    } else if (lua_isfunction(L, -1) && takes_lua_functions) {
        if (scan->script_count > 0 && is_from_a_script(scan)) {
            scan->script_methods++;
        } else {
            scan->own_methods++;
            record(scan);
        }
    }
}

static void scan_fields(struct scan *scan, int depth_left, bool takes_lua_functions)
{
    lua_State *L = scan->L;
    size_t size = scan->name_size;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        if (lua_type(L, -1) >= LUA_TTABLE && extend_name(scan)) {
            scan_field(scan, depth_left, takes_lua_functions);
            scan->name_size = size;
            scan->name[0]--;
        }
    }
}

/* A module's name and the module are on top of the stack. */
static bool begin_name(struct scan *scan)
{
    scan->name[0] = 0;
    scan->name_size = 1;
    return lua_type(scan->L, -1) >= LUA_TTABLE && extend_name(scan);
}

/* Likewise. The functions of the standard modules are left to module_index_search, so that a new
 * state pays for few names. */
static void index_module(struct scan *scan, int index)
{
    lua_State *L = scan->L;
    int module = lua_gettop(L);
    error_need_stack(L, 2 * LUA_MINSTACK);
    if (!begin_name(scan)) {
        return;
    }
    if (lua_rawgeti(L, index, PENDING) == LUA_TNIL) {
        lua_createtable(L, USUAL_PENDING, 0);
        lua_copy(L, -1, -2);
        lua_rawseti(L, index, PENDING);
    }
    scan->pending = module + 1;
    scan->pending_count = (lua_Integer)lua_rawlen(L, -1);
    lua_pushvalue(L, module);
    record(scan);
    if (lua_istable(L, module) && !module_is_standard(scan->name + 1)) {
        scan_fields(scan, 1, true);
    }
    lua_rawgeti(L, index, INDEXED);
    lua_pushvalue(L, module - 1);
    lua_pushvalue(L, module);
    lua_rawset(L, -3);
    lua_settop(L, module);
}

static void set_stale(lua_State *L, int index, bool is_stale)
{
    lua_pushboolean(L, is_stale);
    lua_rawseti(L, index, IS_STALE);
}

/* The __newindex of package.loaded. `require` stores a finished module. Lua code may store one that
 * it has yet to fill, so that waits for the next hand-over. */
static int note_module(lua_State *L)
{
    enum { INDEX = 4 };
    luaL_checktype(L, 1, LUA_TTABLE);
    lua_settop(L, 3);
    lua_pushvalue(L, 2);
    lua_pushvalue(L, 3);
    lua_rawset(L, 1);
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &index_key) != LUA_TTABLE) {
        return 0;
    }
    struct transfer_cache *cache = transfer_cache_find(L);
    if (cache) {
        loaders_note_module(L, cache);
    }
    load_order_note(L);
    if (lua_rawgeti(L, INDEX, ADAPTER) == LUA_TFUNCTION) {
        lua_CFunction adapt = lua_tocfunction(L, -1);
        lua_pushvalue(L, 3);
        adapt(L);
    }
    lua_settop(L, INDEX);
    lua_rawgeti(L, INDEX, IS_STALE);
    bool was_stale = lua_toboolean(L, -1);
    set_stale(L, INDEX, true);
    lua_Debug caller;
    if (!lua_getstack(L, 1, &caller) || (lua_getinfo(L, "S", &caller) && *caller.what == 'C')) {
        lua_pushvalue(L, 2);
        lua_pushvalue(L, 3);
        index_module(&(struct scan){.L = L}, INDEX);
        set_stale(L, INDEX, was_stale);
    }
    return 0;
}

/* A script that is running may already have put its own functions in these modules. */
static void index_late_modules(lua_State *L, int index)
{
    struct scan scan = {.L = L};
    lua_Debug frame;
    for (int level = 0; level < 64 && lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "S", &frame);
        if (*frame.what == 'm' && scan.script_count < MAX_SCRIPTS) {
            scan.scripts[scan.script_count++] = frame.source;
        }
    }
    lua_rawgeti(L, index, INDEXED);
    lua_rawgeti(L, index, LOADED);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        lua_pushvalue(L, -2);
        lua_rawget(L, -5);
        bool is_indexed = lua_rawequal(L, -1, -2);
        lua_pop(L, 1);
        if (!is_indexed) {
            index_module(&scan, index);
        }
    }
    lua_pop(L, 2);
    set_stale(L, index, false);
}

static void create_index(lua_State *L)
{
    lua_createtable(L, IS_STALE, 0);
    int index = lua_gettop(L);
    for (int slot = NAMES; slot <= INDEXED; slot++) {
        push_weak_table(L, slot == INDEXED ? "v" : "k", 0);
        lua_rawseti(L, index, slot);
    }
    lua_createtable(L, 0, 1);
    lua_pushcfunction(L, note_module);
    lua_setfield(L, -2, "__newindex");
    lua_rawseti(L, index, WATCHER);
    set_stale(L, index, true);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_pushvalue(L, index);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &index_key);
    if (!lua_getmetatable(L, index + 1)) {
        lua_rawgeti(L, index, WATCHER);
        lua_setmetatable(L, index + 1);
    }
    lua_settop(L, index + 1);
    lua_rawseti(L, index, LOADED);
}

/* Under a metatable of someone else's, package.loaded must be looked through each time. */
static bool is_current(lua_State *L, int index)
{
    lua_rawgeti(L, index, IS_STALE);
    lua_rawgeti(L, index, WATCHER);
    lua_rawgeti(L, index, LOADED);
    bool has_seen_all = !lua_toboolean(L, -3) && lua_getmetatable(L, -1) && lua_rawequal(L, -1, -3);
    lua_settop(L, index);
    return has_seen_all;
}

bool module_index_is_watching(lua_State *L)
{
    int index = lua_gettop(L) + 1;
    bool is_watching =
        lua_rawgetp(L, LUA_REGISTRYINDEX, &index_key) == LUA_TTABLE && is_current(L, index);
    lua_settop(L, index - 1);
    return is_watching;
}

bool module_index_surely_lacks(lua_State *L, int value)
{
    int index = lua_gettop(L) + 1;
    bool lacks = lua_rawgetp(L, LUA_REGISTRYINDEX, &index_key) == LUA_TTABLE &&
                 is_current(L, index) && lua_rawgeti(L, index, PENDING) == LUA_TNIL;
    if (lacks) {
        lua_rawgeti(L, index, NAMES);
        lua_pushvalue(L, value);
        lacks = lua_rawget(L, -2) == LUA_TNIL;
    }
    lua_settop(L, index - 1);
    return lacks;
}

static void push_current_index(lua_State *L)
{
    int index = lua_gettop(L) + 1;
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &index_key) != LUA_TTABLE) {
        lua_pop(L, 1);
        create_index(L);
    }
    if (!is_current(L, index)) {
        index_late_modules(L, index);
    }
    bool has_pending = lua_rawgeti(L, index, PENDING) != LUA_TNIL;
    lua_pop(L, 1);
    if (has_pending) {
        enter_pending(L, index);
    }
}

void module_index_push(lua_State *L)
{
    push_current_index(L);
    lua_rawgeti(L, -1, NAMES);
    lua_remove(L, -2);
}

void module_index_adapt_with(lua_State *L, lua_CFunction adapter)
{
    push_current_index(L);
    lua_pushcfunction(L, adapter);
    lua_rawseti(L, -2, ADAPTER);
    lua_pop(L, 1);
}

int module_index_original(lua_State *L, const char *name, size_t size)
{
    push_current_index(L);
    lua_rawgeti(L, -1, ORIGINALS);
    lua_pushvalue(L, -3);
    if (lua_rawget(L, -2) == LUA_TTABLE) {
        lua_pushlstring(L, name, size);
        lua_rawget(L, -2);
        lua_remove(L, -2);
    }
    lua_replace(L, -3);
    lua_pop(L, 1);
    return lua_type(L, -1);
}

void module_index_search(lua_State *L, int target, bool everywhere)
{
    error_need_stack(L, 2 * LUA_MINSTACK);
    lua_pushliteral(L, "");
    struct scan scan = {.L = L, .target = target, .names = lua_gettop(L)};
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        if (lua_istable(L, -1) && begin_name(&scan)) {
            bool is_standard = module_is_standard(scan.name + 1);
            if (is_standard || everywhere) {
                scan_fields(&scan, !is_standard, false);
            }
        }
    }
    lua_pop(L, 1);
}
