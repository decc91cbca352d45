#include "transfer/module_index.h"

#include "os/hash.h"
#include "os/platform.h"
#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/identity.h"
#include "transfer/standard.h"

enum { MOST_TABLES = 10000 }; /* of one module, which may be all data */

/* ---- The index ---- */

/* A value and its name are on top of the stack. The module that has a value first is its owner,
 * since those that borrow it are loaded later. */
static void add_fields(lua_State *L, int names, int levels, size_t *tables_left)
{
    int table = lua_gettop(L) - 1;
    int key = table + 2;
    int value = table + 3;
    for (lua_pushnil(L); lua_next(L, table); lua_settop(L, key)) {
        int type = lua_type(L, value);
        if ((type != LUA_TFUNCTION && (type != LUA_TTABLE || *tables_left == 0)) ||
            lua_type(L, key) != LUA_TSTRING || strlen(lua_tostring(L, key)) != lua_rawlen(L, key) ||
            raw_lookup(L, names, value) != LUA_TNIL || standard_number_of(L, value)) {
            continue;
        }
        *tables_left -= type == LUA_TTABLE;
        lua_copy(L, table + 1, -1);
        lua_pushvalue(L, key);
        lua_pushlstring(L, "", 1);
        lua_concat(L, 3);
        lua_pushvalue(L, -1);
        raw_store(L, names, value);
        if (type == LUA_TTABLE && levels > 1) {
            add_fields(L, names, levels - 1, tables_left);
        }
    }
}

void module_index_add(lua_State *L)
{
    int module = lua_gettop(L);
    const char *name = lua_type(L, module - 1) == LUA_TSTRING ? lua_tostring(L, module - 1) : NULL;
    if (!name || (!lua_istable(L, module) && !lua_isfunction(L, module)) ||
        standard_number_of(L, module)) {
        return;
    }
    error_need_stack(L, LUA_MINSTACK);
    state_table_push(L, INDEXED);
    lua_pushvalue(L, module);
    raw_store(L, module + 1, module - 1);
    state_table_push(L, NAMES);
    lua_pushvalue(L, module);
    /* One table may be two modules. The first is then the one that the other has required. */
    const char *earlier = module_index_push_name(L, module);
    if (!earlier || lua_rawlen(L, -1) > strlen(earlier) + 1) {
        lua_pushlstring(L, name, strlen(name) + 1);
        raw_store(L, module + 2, module);
    }
    lua_pop(L, 1);
    lua_pushlstring(L, name, strlen(name) + 1);
    if (lua_istable(L, module)) {
        add_fields(L, module + 2, 2, &(size_t){MOST_TABLES});
    }
    lua_settop(L, module);
}

void module_index_refresh(lua_State *L)
{
    int loaded = lua_gettop(L) + 1;
    bool is_watched =
        standard_push(L, STD_LOADED) != LUA_TTABLE ||
        (lua_getmetatable(L, loaded) && state_slot_push(L, WATCHER) && lua_rawequal(L, -1, -2));
    if (lua_istable(L, loaded) && (!is_watched || state_slot_flag(L, INDEX_IS_STALE))) {
        lua_settop(L, loaded);
        for (lua_pushnil(L); lua_next(L, loaded); lua_pop(L, 1)) {
            bool is_indexed = state_table_get(L, INDEXED, loaded + 1) && lua_rawequal(L, -1, -2);
            lua_pop(L, 1);
            if (!is_indexed && lua_type(L, -1) >= LUA_TTABLE &&
                !standard_number_of(L, loaded + 2)) {
                module_index_add(L);
                state_slot_set_flag(L, HOMES_ARE_STALE, true);
            }
        }
        state_slot_set_flag(L, INDEX_IS_STALE, false);
    }
    lua_settop(L, loaded - 1);
}

const char *module_index_push_name(lua_State *L, int index)
{
    if (state_table_get(L, NAMES, index) != LUA_TSTRING) {
        return NULL;
    }
    const char *name = lua_tostring(L, -1);
    lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    bool is_loaded = raw_field(L, lua_gettop(L), name) != LUA_TNIL &&
                     (lua_rawlen(L, -3) > strlen(name) + 1 || lua_rawequal(L, -1, index));
    lua_pop(L, 2);
    return is_loaded ? name : NULL;
}

/* ---- Stand-ins and fingerprints ---- */

void stand_in_wrap(lua_State *L, lua_CFunction stand_in)
{
    int real = lua_gettop(L);
    state_table_push(L, STAND_INS);
    lua_pushvalue(L, real);
    lua_pushcclosure(L, stand_in, 1);
    lua_pushvalue(L, -1);
    raw_store(L, real + 1, real);
    lua_replace(L, real);
    lua_pop(L, 1);
}

lua_CFunction stand_in_unwrap(lua_State *L, int index)
{
    int top = lua_gettop(L);
    bool stands_in = lua_getupvalue(L, index, 1) && lua_iscfunction(L, -1) &&
                     state_table_get(L, STAND_INS, top + 1) && lua_rawequal(L, -1, index);
    lua_CFunction real = lua_tocfunction(L, stands_in ? top + 1 : index);
    lua_settop(L, top);
    return real;
}

/* Libraries are mapped at whole pages, so a C function's place in its page is the same anywhere. */
uint64_t fingerprint_of(lua_State *L, int index)
{
    if (lua_iscfunction(L, index)) {
        return (uintptr_t)stand_in_unwrap(L, index) % 4096;
    }
    lua_pushvalue(L, index);
    uint64_t print = lua_isfunction(L, -1) ? code_hash(L) : (uint64_t)lua_type(L, -1);
    lua_pop(L, 1);
    return print;
}

/* ---- The other side ---- */

struct blob *paths_copy(lua_State *L)
{
    int package = lua_gettop(L) + 1;
    struct blob *paths = NULL;
    if (standard_push(L, STD_PACKAGE) == LUA_TTABLE &&
        raw_field(L, package, "path") == LUA_TSTRING &&
        raw_field(L, package, "cpath") == LUA_TSTRING) {
        paths = blob_create(lua_tostring(L, -2), lua_tostring(L, -1), (size_t)lua_rawlen(L, -1));
    }
    lua_settop(L, package - 1);
    return paths;
}

/* Pushes the field as it was, and as it is now. */
static void put_in_front(lua_State *L, int package, const char *field, const char *path)
{
    raw_field(L, package, field);
    lua_pushfstring(L, "%s;%s", path, lua_isstring(L, -1) ? lua_tostring(L, -1) : "");
    lua_pushvalue(L, -1);
    lua_setfield(L, package, field);
}

/* Unless the module has changed it: what it added may be needed later. */
static void take_back(lua_State *L, int package, const char *field, int former)
{
    if (raw_field(L, package, field) && lua_rawequal(L, -1, former + 1)) {
        lua_pushvalue(L, former);
        lua_setfield(L, package, field);
    }
    lua_pop(L, 1);
}

bool module_try_require(lua_State *L, const char *module, const char *path, const char *cpath)
{
    int package = lua_gettop(L) + 1;
    error_need_stack(L, LUA_MINSTACK);
    bool lends = standard_push(L, STD_PACKAGE) == LUA_TTABLE && path;
    if (lends) {
        put_in_front(L, package, "path", path);
        put_in_front(L, package, "cpath", cpath);
    }
    if (standard_push(L, standard_field(STD_GLOBALS, "require")) != LUA_TFUNCTION) {
        lua_getglobal(L, "require");
    }
    lua_pushstring(L, module);
    int status = lua_pcall(L, 1, 1, 0);
    if (lends) {
        take_back(L, package, "path", package + 1);
        take_back(L, package, "cpath", package + 3);
    }
    lua_replace(L, package);
    lua_settop(L, package);
    if (status == LUA_ERRMEM) {
        lua_error(L);
    }
    if (status != LUA_OK) {
        error_pass_on_stop(L);
    }
    return status == LUA_OK;
}

void module_require(lua_State *L, const char *module)
{
    if (!module_try_require(L, module, NULL, NULL)) {
        lua_error(L);
    }
}

void module_index_resolve(lua_State *L, const char *name, size_t size, uint64_t fingerprint,
                          const struct blob *paths)
{
    int value = lua_gettop(L) + 1;
    const char *end = name + size;
    const char *problem = NULL;
    lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    if (raw_field(L, value, name) == LUA_TNIL &&
        !module_try_require(L, name, paths ? paths->label : NULL, paths ? paths->bytes : NULL)) {
        problem = error_push_text(L, -1);
    }
    for (const char *key = name + strlen(name) + 1; !problem && key < end; key += strlen(key) + 1) {
        if (!lua_istable(L, -1) || raw_field(L, lua_gettop(L), key) == LUA_TNIL) {
            problem = lua_pushfstring(L, "module '%s' has no '%s' there", name, key);
        }
    }
    /* Ours may be in another file there, such as the command. */
    if (!problem && !module_is_ours(name) && fingerprint_of(L, lua_gettop(L)) != fingerprint) {
        problem = lua_pushfstring(L, "module '%s' has a different one there", name);
    }
    if (problem) {
        const char *dotted = name;
        for (const char *key = name + strlen(name) + 1; key < end; key += strlen(key) + 1) {
            dotted = lua_pushfstring(L, "%s.%s", dotted, key);
        }
        error_raise(L, OUTCOME_TRANSFER,
                    "'%s' travels by name, and the other side lacks it: %s; require the module "
                    "in the pool's `init`, or send plain data",
                    dotted, problem);
    }
    lua_replace(L, value);
    lua_settop(L, value);
}
