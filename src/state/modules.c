#include "state/modules.h"

#include "base/hash.h"
#include "base/platform.h"
#include "base/process.h"
#include "state/library.h"
#include "value/code.h"
#include "value/error.h"

#include <lualib.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>

/* A file changed twice within one tick of its clock would look unchanged, so a young one is not
 * cached. */
enum { SETTLED_AFTER_SECONDS = 2, BUCKETS = 256 };

struct version {
    uint64_t device, inode, size;
    struct timespec changed;
};

struct compiled {
    struct compiled *next;
    struct version version;
    struct blob *code; /* labelled with the file's name */
};

static struct compiled *cache[BUCKETS]; /* under LOCK_BYTECODE; kept for the life of the process */

static struct compiled **find(const char *name)
{
    struct compiled **link = &cache[hash_bytes(name, strlen(name)) % BUCKETS];
    while (*link && strcmp((*link)->code->label, name) != 0) {
        link = &(*link)->next;
    }
    return link;
}

/* Pushes the chunk or a memory error, and sets `status`. False if it is not cached. */
static bool load_cached(lua_State *L, const char *name, const struct version *version, int *status)
{
    process_lock(LOCK_BYTECODE);
    const struct compiled *entry = *find(name);
    bool fresh = entry && memcmp(&entry->version, version, sizeof *version) == 0;
    struct blob *code = fresh ? blob_retain(entry->code) : NULL;
    process_unlock(LOCK_BYTECODE);
    if (fresh) {
        *status = luaL_loadbufferx(L, code->bytes, code->size, name, "b");
        blob_release(code);
    }
    return fresh;
}

/* Caches the chunk on top of the stack, memory permitting. */
static void store(lua_State *L, const char *name, const struct version *version)
{
    struct blob *code = code_dump(L, name);
    if (!code) {
        return;
    }
    process_lock(LOCK_BYTECODE);
    struct compiled **link = find(name);
    if (*link || (*link = calloc(1, sizeof **link))) {
        struct blob *outdated = (*link)->code;
        (*link)->code = code;
        (*link)->version = *version;
        code = outdated;
    }
    process_unlock(LOCK_BYTECODE);
    blob_release(code);
}

static int load_file(lua_State *L, const char *path)
{
    struct stat file;
    if (stat(path, &file) != 0 || time(NULL) - file.st_ctime < SETTLED_AFTER_SECONDS) {
        return luaL_loadfile(L, path);
    }
    struct version version = {file.st_dev, file.st_ino, (uint64_t)file.st_size, file.st_ctim};
    int status;
    if (!load_cached(L, path, &version, &status) && (status = luaL_loadfile(L, path)) == LUA_OK) {
        store(L, path, &version);
    }
    return status;
}

void modules_load_built_in(lua_State *L, const char *name)
{
    static const struct version only_version;
    const struct built_in *module = built_ins;
    while (module->name && strcmp(module->name, name) != 0) {
        module++;
    }
    if (!module->name) {
        luaL_error(L, "tidepool has no part named '%s'", name);
        return;
    }
    const char *chunk_name = lua_pushfstring(L, BUILT_IN_SOURCE "%s", name);
    int status;
    if (!load_cached(L, chunk_name, &only_version, &status) &&
        (status = luaL_loadbuffer(L, module->source, strlen(module->source), chunk_name)) ==
            LUA_OK) {
        store(L, chunk_name, &only_version);
    }
    if (status != LUA_OK) {
        lua_error(L);
    }
    lua_remove(L, -2);
}

/* Its upvalues are the package table and package.searchpath. */
static int search_lua(lua_State *L)
{
    const char *name = luaL_checkstring(L, 1);
    lua_pushvalue(L, lua_upvalueindex(2));
    lua_pushvalue(L, 1);
    lua_getfield(L, lua_upvalueindex(1), "path");
    if (!lua_isstring(L, -1)) {
        return luaL_error(L, "'package.path' must be a string");
    }
    lua_call(L, 2, 2);
    const char *path = lua_tostring(L, -2);
    if (!path) {
        return 1;
    }
    int status = load_file(L, path);
    if (status == LUA_ERRMEM) {
        return lua_error(L);
    }
    if (status != LUA_OK) {
        return luaL_error(L, "error loading module '%s' from file '%s':\n\t%s", name, path,
                          lua_tostring(L, -1));
    }
    lua_pushvalue(L, -3);
    return 2;
}

static int search_and_pin(lua_State *L)
{
    lua_pushvalue(L, lua_upvalueindex(1));
    lua_insert(L, 1);
    lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
    if (lua_isfunction(L, 1)) {
        platform_pin_library(lua_tostring(L, 2));
    }
    return lua_gettop(L);
}

static int package_loadlib(lua_State *L)
{
    int results = library_call_replaced(L);
    platform_pin_library(lua_tostring(L, 1));
    return results;
}

void modules_install(lua_State *L)
{
    enum { LUA_SEARCHER = 2, LAST_C_SEARCHER = 4 };
    static const luaL_Reg package[] = {{"loadlib", package_loadlib}, {NULL, NULL}};
    library_replace(L, LUA_LOADLIBNAME, package, true);
    lua_getglobal(L, LUA_LOADLIBNAME);
    lua_getfield(L, -1, "searchers");
    lua_pushvalue(L, -2);
    lua_getfield(L, -1, "searchpath");
    lua_pushcclosure(L, search_lua, 2);
    lua_rawseti(L, -2, LUA_SEARCHER);
    for (int searcher = LUA_SEARCHER + 1; searcher <= LAST_C_SEARCHER; searcher++) {
        lua_rawgeti(L, -1, searcher);
        lua_pushcclosure(L, search_and_pin, 1);
        lua_rawseti(L, -2, searcher);
    }
    lua_pop(L, 2);
}
