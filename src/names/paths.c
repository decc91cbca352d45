#include "names/paths.h"

#include "names/loaders.h"
#include "value/error.h"
#include "value/transfer_cache.h"

#include <lauxlib.h>
#include <lualib.h>

static const char require_key, failures_key;

/* Pushes package.loaded, the package table, its path and its cpath; nils where one is missing. */
static bool push_paths(lua_State *L)
{
    int top = lua_gettop(L);
    bool present = lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE) == LUA_TTABLE &&
                   lua_getfield(L, -1, LUA_LOADLIBNAME) == LUA_TTABLE &&
                   lua_getfield(L, -1, "path") == LUA_TSTRING &&
                   lua_getfield(L, -2, "cpath") == LUA_TSTRING;
    if (!present) {
        lua_settop(L, top + 4);
    }
    return present;
}

/* Asked at every submit, so the table and its keys are kept at hand. */
static bool are_unchanged(lua_State *L, const struct transfer_cache *cache)
{
    transfer_cache_push(L, cache, CACHE_PACKAGE);
    transfer_cache_push(L, cache, CACHE_PATH_KEY);
    lua_rawget(L, -2);
    transfer_cache_push(L, cache, CACHE_CPATH_KEY);
    lua_rawget(L, -3);
    bool unchanged = lua_topointer(L, -2) == cache->path && lua_topointer(L, -1) == cache->cpath;
    lua_pop(L, 3);
    return unchanged && (!cache->is_a_scripts ? cache->paths->more == loaders_current
                                              : loaders_are_unchanged(L, cache));
}

/* A task passes on the loaders that it was given. What its `init` adds, another task's does too. */
static bool find_loaders(lua_State *L, struct transfer_cache *cache)
{
    int top = lua_gettop(L);
    bool will_last =
        !cache->is_a_scripts || !push_paths(L) || (lua_pop(L, 2), loaders_collect(L, cache));
    lua_settop(L, top);
    return will_last;
}

struct blob *paths_current(lua_State *L)
{
    return paths_in(L, transfer_cache_get(L));
}

struct blob *paths_in(lua_State *L, struct transfer_cache *cache)
{
    NOTE_STACK(L);
    if (cache->path && are_unchanged(L, cache)) {
        return cache->paths;
    }
    cache->path = NULL;
    bool will_last = find_loaders(L, cache);
    lua_pushliteral(L, "path");
    transfer_cache_set(L, cache, CACHE_PATH_KEY);
    lua_pushliteral(L, "cpath");
    transfer_cache_set(L, cache, CACHE_CPATH_KEY);
    if (!push_paths(L)) {
        lua_pop(L, 4);
        return NULL;
    }
    size_t size;
    const char *path = lua_tostring(L, -2);
    const char *cpath = lua_tolstring(L, -1, &size);
    const void *addresses[] = {lua_topointer(L, -2), lua_topointer(L, -1)};
    /* Anchored, so that an equal address means an equal string. */
    transfer_cache_set(L, cache, CACHE_CPATH);
    transfer_cache_set(L, cache, CACHE_PATH);
    transfer_cache_set(L, cache, CACHE_PACKAGE);
    lua_pop(L, 1);
    struct blob *loaders = cache->is_a_scripts ? cache->loaders : loaders_current;
    if (!blob_holds(cache->paths, path, cpath, size) || cache->paths->more != loaders) {
        struct blob *paths = blob_create(path, cpath, size);
        if (!paths) {
            error_raise_memory(L);
        }
        paths->more = blob_retain(loaders);
        blob_release(cache->paths);
        cache->paths = paths;
    }
    cache->path = will_last ? addresses[0] : NULL;
    cache->cpath = addresses[1];
    ASSERT_STACK(L, 0);
    return cache->paths;
}

static void apply(lua_State *L, int package, const char *field, const char *wanted,
                  const char *replaceable)
{
    lua_getfield(L, package, field);
    const char *current = lua_tostring(L, -1);
    size_t length = strlen(wanted);
    if (!replaceable || strcmp(current, replaceable) == 0) {
        lua_pushstring(L, wanted);
    } else if (strncmp(current, wanted, length) == 0 && strchr(";", current[length])) {
        lua_pushvalue(L, -1);
    } else {
        lua_pushfstring(L, "%s;%s", wanted, current);
    }
    lua_setfield(L, package, field);
    lua_pop(L, 1);
}

void paths_apply(lua_State *L, const struct blob *paths, const struct blob *previous)
{
    NOTE_STACK(L);
    if (push_paths(L)) {
        int package = lua_absindex(L, -3);
        apply(L, package, "path", paths->label, previous ? previous->label : NULL);
        apply(L, package, "cpath", paths->bytes, previous ? previous->bytes : NULL);
    }
    lua_pop(L, 4);
    ASSERT_STACK(L, 0);
}

void paths_set_require(lua_State *L)
{
    lua_rawsetp(L, LUA_REGISTRYINDEX, &require_key);
}

/* Unless the module has changed it: what it added may be needed later. */
static void give_back(lua_State *L, int package, const char *field, int own, int lent)
{
    lua_getfield(L, package, field);
    if (lua_rawequal(L, -1, lent)) {
        lua_pushvalue(L, own);
        lua_setfield(L, package, field);
    }
    lua_pop(L, 1);
}

/* Pushes the error that waits for the module, or nil, above the table of those or nil. */
static bool push_failure(lua_State *L, const char *module)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &failures_key) == LUA_TTABLE) {
        return lua_getfield(L, -1, module) != LUA_TNIL;
    }
    lua_pushnil(L);
    return false;
}

void paths_require(lua_State *L, const char *module, const struct blob *paths)
{
    NOTE_STACK(L);
    if (push_failure(L, module)) {
        lua_pushnil(L);
        lua_setfield(L, -3, module);
        lua_error(L);
    }
    lua_pop(L, 2);
    int base = lua_gettop(L);
    int package = base + 2;
    bool borrows = push_paths(L) && paths;
    if (borrows) {
        apply(L, package, "path", paths->label, "");
        apply(L, package, "cpath", paths->bytes, "");
        lua_getfield(L, package, "path");
        lua_getfield(L, package, "cpath");
    }
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &require_key) == LUA_TNIL) {
        lua_getglobal(L, "require");
    }
    lua_pushstring(L, module);
    struct blob *outer_loaders = loaders_lent;
    loaders_lent = paths ? paths->more : outer_loaders;
    int status = lua_pcall(L, 1, 1, 0);
    loaders_lent = outer_loaders;
    if (borrows) {
        give_back(L, package, "path", package + 1, package + 3);
        give_back(L, package, "cpath", package + 2, package + 4);
    }
    if (status != LUA_OK) {
        lua_error(L);
    }
    lua_replace(L, base + 1);
    lua_settop(L, base + 1);
    ASSERT_STACK(L, 1);
}

static int require_protected(lua_State *L)
{
    paths_require(L, lua_touserdata(L, 1), lua_touserdata(L, 2));
    return 0;
}

bool paths_require_all(lua_State *L, struct module_list modules, const struct blob *paths)
{
    int top = lua_gettop(L);
    bool succeeded = true;
    for (size_t at = 0; at < modules.size; at += strlen(modules.names + at) + 1) {
        const char *module = modules.names + at;
        bool has_failed = push_failure(L, module);
        lua_pushcfunction(L, require_protected);
        lua_pushlightuserdata(L, (void *)module);
        lua_pushlightuserdata(L, (void *)paths);
        if (!has_failed && (has_failed = !error_try_call(L, 2, 0))) {
            if (lua_rawgetp(L, LUA_REGISTRYINDEX, &failures_key) != LUA_TTABLE) {
                lua_newtable(L);
                lua_copy(L, -1, -2);
                lua_rawsetp(L, LUA_REGISTRYINDEX, &failures_key);
            }
            lua_insert(L, -2);
            lua_setfield(L, -2, module);
        }
        succeeded &= !has_failed;
        lua_settop(L, top);
    }
    return succeeded;
}
