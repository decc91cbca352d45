#include "transfer/homes.h"

#include "os/hash.h"
#include "os/platform.h"
#include "transfer/error.h"
#include "transfer/identity.h"
#include "transfer/module_index.h"
#include "transfer/standard.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

enum { DEEPEST_MEMBER = 6 };

static void *base_of(const void *address)
{
    uintptr_t offset;
    platform_file_of(address, &offset);
    return (char *)address - offset;
}

void home_push_new(lua_State *L, enum home_kind kind)
{
    static const enum home_field tables[] = {HOME_ROOTS, HOME_BASELINES, HOME_REGISTRY,
                                             HOME_PRIVATE};
    lua_createtable(L, HOME_PRIVATE, 0);
    lua_pushinteger(L, kind);
    lua_rawseti(L, -2, HOME_KIND);
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++) {
        lua_newtable(L);
        lua_rawseti(L, -2, tables[i]);
    }
}

void home_push_version(lua_State *L, const char *file)
{
    struct stat status = {0};
    stat(file, &status);
    lua_pushfstring(L, "%I %I", (lua_Integer)status.st_size, (lua_Integer)status.st_mtime);
}

/* Pushes the home of the library that has the C function at `index`, or nil. */
static int push_library_of(lua_State *L, int index)
{
    lua_pushlightuserdata(L, base_of((const void *)stand_in_unwrap(L, index)));
    int type = state_table_get(L, HOME_LIST, lua_gettop(L));
    lua_remove(L, -2);
    return type;
}

int home_push(lua_State *L, int object)
{
    int type = state_table_get(L, HOMES, object);
    if (type != LUA_TNIL || !lua_iscfunction(L, object)) {
        return type;
    }
    lua_pop(L, 1);
    return push_library_of(L, object);
}

bool home_is_private(lua_State *L, int home, int table)
{
    lua_rawgeti(L, home, HOME_PRIVATE);
    bool is_private = raw_lookup(L, lua_gettop(L), table) != LUA_TNIL;
    lua_pop(L, 2);
    return is_private;
}

/* ---- A library's members ---- */

struct survey {
    int home, homes, met;
    bool enters_closures; /* only in the second round, so that what has a name is never private */
};

/* Pops the value. */
static void add_member(lua_State *L, const struct survey *survey, int depth, bool is_private)
{
    int value = lua_gettop(L);
    int type = lua_type(L, value);
    error_need_stack(L, LUA_MINSTACK);
    bool is_object = type == LUA_TLIGHTUSERDATA ? lua_touserdata(L, value) != NULL
                                                : type >= LUA_TTABLE && (type != LUA_TFUNCTION ||
                                                                         lua_iscfunction(L, value));
    const char *name = depth > 0 && type == LUA_TTABLE ? module_index_push_name(L, value) : NULL;
    bool is_a_module = name && lua_rawlen(L, -1) == strlen(name) + 1;
    if (!is_object || is_a_module || depth > DEEPEST_MEMBER ||
        raw_lookup(L, survey->met, value) != LUA_TNIL || standard_number_of(L, value)) {
        lua_settop(L, value - 1);
        return;
    }
    lua_pushboolean(L, true);
    raw_store(L, survey->met, value);
    if (raw_lookup(L, survey->homes, value) == LUA_TNIL) {
        if (type != LUA_TFUNCTION || push_library_of(L, value) == LUA_TNIL) {
            lua_pushvalue(L, survey->home);
        }
        raw_store(L, survey->homes, value);
        if (is_private && type == LUA_TTABLE) {
            lua_rawgeti(L, survey->home, HOME_PRIVATE);
            lua_pushboolean(L, true);
            raw_store(L, lua_gettop(L) - 1, value);
        }
    }
    if (type == LUA_TTABLE && !is_private) {
        for (lua_pushnil(L); lua_next(L, value);) {
            add_member(L, survey, depth + 1, false);
        }
        if (lua_getmetatable(L, value)) {
            add_member(L, survey, depth + 1, false);
        }
    }
    for (int i = 1; type == LUA_TFUNCTION && survey->enters_closures && lua_getupvalue(L, value, i);
         i++) {
        add_member(L, survey, depth + 1, true);
    }
    lua_settop(L, value - 1);
}

/* Pushes the first C function in the table on top of the stack that is not a standard one. */
static bool push_own_function(lua_State *L)
{
    int table = lua_gettop(L);
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
        if (lua_iscfunction(L, -1) && !standard_number_of(L, table + 2)) {
            return true;
        }
    }
    return false;
}

/* A library keeps its metatables in the registry, where its Lua half may add to them. */
static void add_registry_entries(lua_State *L, int home)
{
    lua_rawgeti(L, home, HOME_REGISTRY);
    int entries = lua_gettop(L);
    for (lua_pushnil(L); lua_next(L, LUA_REGISTRYINDEX); lua_settop(L, entries + 1)) {
        if (lua_type(L, -2) == LUA_TSTRING && lua_istable(L, -1) &&
            !standard_number_of(L, entries + 2) &&
            (push_own_function(L) ||
             (raw_field(L, entries + 2, "__index") == LUA_TTABLE && push_own_function(L))) &&
            push_library_of(L, lua_gettop(L)) && lua_rawequal(L, -1, home)) {
            lua_pushvalue(L, entries + 2);
            raw_store(L, entries, entries + 1);
        }
    }
    lua_pop(L, 1);
}

static void add_members(lua_State *L, int home)
{
    int top = lua_gettop(L);
    add_registry_entries(L, home);
    state_table_push(L, HOMES);
    struct survey survey = {home, top + 1, top + 2};
    for (int round = 0; round < 2; round++, lua_settop(L, top + 1)) {
        survey.enters_closures = round > 0;
        lua_newtable(L);
        for (int field = HOME_ROOTS; field <= HOME_REGISTRY; field += HOME_REGISTRY - HOME_ROOTS) {
            lua_rawgeti(L, home, field);
            for (lua_pushnil(L); lua_next(L, -2);) {
                add_member(L, &survey, 0, false);
            }
        }
    }
    lua_settop(L, top);
}

/* ---- Which modules are C ---- */

/* Pushes the home of the library that exports the module's opener, if one does. */
static bool push_library(lua_State *L, const char *module)
{
    int top = lua_gettop(L);
    const char *dash = strchr(module, '-');
    lua_pushlstring(L, module, dash ? (size_t)(dash - module) : strlen(module));
    const char *opener =
        lua_pushfstring(L, "luaopen_%s", luaL_gsub(L, lua_tostring(L, -1), ".", "_"));
    int libraries = lua_gettop(L) + 1;
    void *address = NULL;
    bool has_any = lua_getfield(L, LUA_REGISTRYINDEX, "_CLIBS") == LUA_TTABLE;
    for (lua_pushnil(L); has_any && !address && lua_next(L, libraries); lua_pop(L, 1)) {
        address = lua_type(L, -2) == LUA_TSTRING && lua_islightuserdata(L, -1)
                      ? dlsym(lua_touserdata(L, -1), opener)
                      : NULL;
    }
    if (!address) {
        lua_settop(L, top);
        return false;
    }
    char real[PATH_MAX];
    const char *file = realpath(lua_tostring(L, -1), real) ? real : lua_tostring(L, -1);
    state_table_push(L, HOME_LIST);
    if (lua_rawgetp(L, -1, base_of(address)) == LUA_TNIL) {
        lua_pop(L, 1);
        home_push_new(L, IN_LIBRARY);
        lua_pushstring(L, file);
        lua_rawseti(L, -2, HOME_FILE);
        home_push_version(L, file);
        lua_rawseti(L, -2, HOME_VERSION);
        lua_pushstring(L, opener);
        lua_rawseti(L, -2, HOME_OPENER);
        lua_pushlightuserdata(L, address);
        lua_rawseti(L, -2, HOME_ADDRESS);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, -3, base_of(address));
    }
    lua_replace(L, top + 1);
    lua_settop(L, top + 1);
    return true;
}

/* The module is on top of the stack. One with a C function of no library is the application's. */
static bool push_host(lua_State *L)
{
    int module = lua_gettop(L);
    bool is_hosts =
        (lua_istable(L, module) ? push_own_function(L)
                                : lua_iscfunction(L, module) && !standard_number_of(L, module));
    int function = lua_gettop(L);
    const char *name = is_hosts ? module_index_push_name(L, function) : NULL;
    is_hosts = is_hosts && !(name && module_is_ours(name)) &&
               push_library_of(L, function) == LUA_TNIL && !standard_place_of(L, function);
    lua_settop(L, module);
    if (is_hosts) {
        home_push_new(L, IN_HOST);
    }
    return is_hosts;
}

/* Libraries come first, since a Lua module may have borrowed their functions. */
void homes_refresh(lua_State *L)
{
    module_index_refresh(L);
    if (!state_slot_flag(L, HOMES_ARE_STALE)) {
        return;
    }
    enum { LOADED = 1, SEEN, TOUCHED, NAME, MODULE, HOME };
    int top = lua_gettop(L);
    error_need_stack(L, 2 * LUA_MINSTACK);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    state_table_push(L, CLASSIFIED);
    lua_newtable(L);
    for (int round = 0; round < 2; round++) {
        for (lua_pushnil(L); lua_next(L, top + LOADED); lua_settop(L, top + NAME)) {
            const char *name = lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : "tidepool";
            const void *address = lua_topointer(L, -1);
            bool is_seen =
                raw_lookup(L, top + SEEN, top + NAME) && lua_touserdata(L, -1) == address;
            lua_pop(L, 1);
            if (is_seen || module_is_standard(name) || module_is_ours(name)) {
                continue;
            }
            bool has_home = round == 0 ? push_library(L, name) : push_host(L);
            if (has_home) {
                lua_rawgeti(L, top + HOME, HOME_ROOTS);
                lua_pushvalue(L, top + MODULE);
                raw_store(L, top + HOME + 1, top + NAME);
                lua_pushboolean(L, true);
                raw_store(L, top + TOUCHED, top + HOME);
            }
            if (has_home || round > 0) {
                lua_pushlightuserdata(L, (void *)address);
                raw_store(L, top + SEEN, top + NAME);
            }
        }
    }
    for (lua_pushnil(L); lua_next(L, top + TOUCHED); lua_pop(L, 1)) {
        add_members(L, top + NAME);
        state_table_push(L, NUMBERS); /* with more modules, it is another home to the other side */
        lua_pushnil(L);
        raw_store(L, lua_gettop(L) - 1, top + NAME);
        lua_pop(L, 1);
    }
    state_slot_set_flag(L, HOMES_ARE_STALE, false);
    lua_settop(L, top);
}

/* ---- Values of C modules that can travel ---- */

#define PATTERN_TYPE "lpeg-pattern"

/* In cjson, two tables of 256 entries and the start of a buffer come before the settings. */
enum {
    JSON_TABLES = 256 * (sizeof(int) + 1),
    JSON_SETTINGS_FROM = JSON_TABLES + sizeof(char *) + 2 * sizeof(int)
};
enum { MOST_PARTS = 3 }; /* of one setting */

bool json_may_be_settings(lua_State *L, int index)
{
    return lua_type(L, index) == LUA_TUSERDATA && lua_rawlen(L, index) > JSON_SETTINGS_FROM;
}

enum known_value known_value_push_home(lua_State *L, int userdata)
{
    int top = lua_gettop(L);
    enum known_value known = UNKNOWN_VALUE;
    if (luaL_getmetafield(L, userdata, "__gc") == LUA_TFUNCTION &&
        home_push(L, top + 1) == LUA_TTABLE && lua_rawgeti(L, -1, HOME_OPENER) == LUA_TSTRING) {
        const char *opener = lua_tostring(L, -1);
        known = strcmp(opener, "luaopen_lpeg") == 0 && luaL_testudata(L, userdata, PATTERN_TYPE)
                    ? LPEG_PATTERN
                : strncmp(opener, "luaopen_cjson", strlen("luaopen_cjson")) == 0 &&
                        json_may_be_settings(L, userdata)
                    ? JSON_SETTINGS
                    : UNKNOWN_VALUE;
        lua_copy(L, top + 2, top + 1);
    }
    lua_settop(L, top + (known != UNKNOWN_VALUE));
    lua_settop(L, top + 1);
    return known;
}

/* ---- cjson. Its setters give the present values, and leave alone what they get nil for. ---- */

/* Pushes a new instance, since the script may have changed the functions of any other. */
static void push_instance(lua_State *L, lua_CFunction opener)
{
    if (!opener) {
        error_raise(L, OUTCOME_TRANSFER, "cjson has changed on disk: start the program again");
    }
    lua_pushcfunction(L, opener);
    lua_call(L, 0, 1);
}

void json_push_new(lua_State *L, lua_CFunction opener)
{
    push_instance(L, opener);
    lua_getfield(L, -1, "encode_max_depth");
    lua_getupvalue(L, -1, 1);
    lua_replace(L, -3);
    lua_pop(L, 1);
}

/* The keys are the setters' names, each followed by the place of an argument. */
void json_push_settings(lua_State *L, lua_CFunction opener, int userdata)
{
    lua_newtable(L);
    int settings = lua_gettop(L);
    push_instance(L, opener);
    for (lua_pushnil(L); lua_next(L, settings + 1); lua_settop(L, settings + 2)) {
        const char *name = lua_tostring(L, -2);
        if (lua_iscfunction(L, -1) && strstr(name, "code_") == name + 2) {
            lua_pushvalue(L, userdata);
            lua_setupvalue(L, -2, 1);
            lua_call(L, 0, MOST_PARTS);
            for (int part = MOST_PARTS; part > 0; part--) {
                lua_pushfstring(L, "%s%d", name, part);
                lua_insert(L, -2);
                lua_rawset(L, settings);
            }
        }
    }
    lua_settop(L, settings);
}

void json_set(lua_State *L, lua_CFunction opener, int userdata)
{
    static const char setters_key;
    int value = lua_gettop(L);
    size_t size;
    const char *key = luaL_checklstring(L, value - 1, &size);
    int part = size > 0 ? key[size - 1] - '0' : 0;
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &setters_key) == LUA_TNIL) {
        lua_newtable(L);
        push_instance(L, opener);
        for (lua_pushnil(L); lua_next(L, value + 3); lua_pop(L, 1)) {
            if (lua_iscfunction(L, -1) && strstr(lua_tostring(L, -2), "code_")) {
                lua_pushlightuserdata(L, (void *)lua_tocfunction(L, -1));
                raw_store(L, value + 2, value + 4);
            }
        }
        lua_pushvalue(L, value + 2);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &setters_key);
        lua_pop(L, 1);
    }
    lua_pushlstring(L, key, size - (size > 0));
    if (part >= 1 && part <= MOST_PARTS && lua_rawget(L, -2) == LUA_TLIGHTUSERDATA) {
        lua_pushvalue(L, userdata);
        lua_pushcclosure(L, (lua_CFunction)lua_touserdata(L, -2), 1);
        lua_settop(L, lua_gettop(L) + part - 1);
        lua_pushvalue(L, value);
        lua_call(L, part, 0);
    }
    lua_settop(L, value - 2);
}

uint64_t json_digest(lua_State *L, int userdata)
{
    return hash_bytes((const char *)lua_touserdata(L, userdata) + JSON_SETTINGS_FROM,
                      (size_t)lua_rawlen(L, userdata) - JSON_SETTINGS_FROM) |
           1;
}

/* ---- LPeg. A pattern starts with its compiled code, which it makes again if that is NULL. The
 * tree that follows holds no address. ---- */

const char *pattern_bytes(lua_State *L, int userdata, size_t *size)
{
    *size = (size_t)lua_rawlen(L, userdata) - sizeof(void *);
    return (const char *)lua_touserdata(L, userdata) + sizeof(void *);
}

void pattern_push_new(lua_State *L, const char *bytes, size_t size)
{
    void **pattern = lua_newuserdatauv(L, sizeof *pattern + size, 1);
    *pattern = NULL;
    memcpy(pattern + 1, bytes, size);
    if (luaL_getmetatable(L, PATTERN_TYPE) == LUA_TNIL) {
        module_try_require(L, "lpeg", NULL, NULL);
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
    if (luaL_getmetatable(L, PATTERN_TYPE) != LUA_TTABLE) {
        error_raise(L, OUTCOME_TRANSFER,
                    "an LPeg pattern cannot arrive where LPeg is not loaded: require it in `init`");
    }
    lua_setmetatable(L, -2);
}
