#include "state/module_search.h"

#include "state/library.h"
#include "state/load_inputs.h"
#include "transfer/code.h"
#include "transfer/error.h"

#include <limits.h>

static const char chunks_key; /* path -> chunk, and chunk -> its file's version */

static int load_and_cache(lua_State *L, const char *name, const struct file_version *version,
                          const char *source)
{
    struct blob *code = code_cache_find_file(name, version);
    int status = code     ? luaL_loadbufferx(L, code->bytes, code->size, name, "b")
                 : source ? luaL_loadbuffer(L, source, strlen(source), name)
                          : luaL_loadfile(L, name);
    if (!code && status == LUA_OK && (code = code_dump(L, name))) {
        code_cache_add_file(code, version);
    }
    blob_release(code);
    return status;
}

void search_load_built_in(lua_State *L, const char *name)
{
    const struct built_in *module = built_ins;
    while (module->name && strcmp(module->name, name) != 0) {
        module++;
    }
    if (!module->name) {
        luaL_error(L, "tidepool has no part named '%s'", name);
    }
    const char *chunk_name = lua_pushfstring(L, BUILT_IN_SOURCE "%s", name);
    if (load_and_cache(L, chunk_name, &(struct file_version){0}, module->source) != LUA_OK) {
        lua_error(L);
    }
    lua_remove(L, -2);
}

bool search_each_file(lua_State *L, const char *name, const char *templates, const char *separator,
                      const char *replacement, bool (*visit)(const char *path, void *data),
                      void *data)
{
    int top = lua_gettop(L);
    if (*separator && strchr(name, *separator)) {
        name = luaL_gsub(L, name, separator, replacement);
    }
    char path[PATH_MAX];
    size_t name_size = strlen(name);
    for (const char *next = templates; *next; next += *next != '\0') {
        size_t size = 0;
        for (; *next && *next != *LUA_PATH_SEP; next++) {
            size_t piece = *next == *LUA_PATH_MARK ? name_size : 1;
            if (size + piece < sizeof path) {
                memcpy(path + size, *next == *LUA_PATH_MARK ? name : next, piece);
            }
            size += piece;
        }
        if (size < sizeof path && (path[size] = '\0', visit(path, data))) {
            lua_settop(L, top);
            lua_pushstring(L, path);
            return true;
        }
    }
    lua_settop(L, top);
    return false;
}

static bool push_chunk(lua_State *L, const char *path, struct file_version *version)
{
    struct stat file;
    return stat(path, &file) == 0 && file_version_of(&file, version) &&
           load_and_cache(L, path, version, NULL) == LUA_OK;
}

void search_keep_chunk(lua_State *L, const char *path)
{
    int top = lua_gettop(L);
    struct file_version version;
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &chunks_key) != LUA_TTABLE) {
        lua_newtable(L);
        lua_copy(L, -1, top + 1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &chunks_key);
    }
    if (push_chunk(L, path, &version)) {
        lua_pushvalue(L, -1);
        lua_setfield(L, top + 1, path);
        lua_pushlstring(L, (const char *)&version, sizeof version);
        lua_rawset(L, top + 1);
    }
    lua_settop(L, top);
}

void search_drop_chunks(lua_State *L)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &chunks_key) != LUA_TNIL) {
        lua_pushnil(L);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &chunks_key);
    }
    lua_pop(L, 1);
}

/* The path is on top of the stack. A chunk serves once, since running it may change its _ENV. */
static bool push_kept_chunk(lua_State *L, const struct file_version *version)
{
    int path = lua_gettop(L);
    bool is_kept = lua_rawgetp(L, LUA_REGISTRYINDEX, &chunks_key) == LUA_TTABLE &&
                   (lua_pushvalue(L, path), lua_rawget(L, path + 1) == LUA_TFUNCTION) &&
                   (lua_pushvalue(L, -1), lua_rawget(L, path + 1) == LUA_TSTRING) &&
                   memcmp(lua_tostring(L, -1), version, sizeof *version) == 0;
    if (is_kept) {
        lua_pushvalue(L, path);
        lua_pushnil(L);
        lua_rawset(L, path + 1);
        lua_copy(L, path + 2, path + 1);
    } else if (library_current()->missed_chunks) {
        buffer_append(library_current()->missed_chunks, lua_tostring(L, path),
                      (size_t)lua_rawlen(L, path) + 1);
    }
    lua_settop(L, path + is_kept);
    return is_kept;
}

/* The path is on top of the stack. */
static int load_file(lua_State *L, const struct stat *file)
{
    const char *path = lua_tostring(L, -1);
    struct file_version version;
    if (!file || !file_version_of(file, &version)) {
        return luaL_loadfile(L, path);
    }
    return push_kept_chunk(L, &version) ? LUA_OK : load_and_cache(L, path, &version, NULL);
}

static bool exists(const char *path, void *file)
{
    return stat(path, file) == 0;
}

/* Its upvalues are the package table and package.searchpath. That opens each file, which costs
 * several times a look at it. So it is asked only for its message, for a file that cannot be read,
 * and under a watch, which notes what it tries. */
static int search_lua(lua_State *L)
{
    enum { NAME = 1, TEMPLATES, PATH };
    const char *name = luaL_checkstring(L, NAME);
    lua_settop(L, NAME);
    lua_getfield(L, lua_upvalueindex(1), "path");
    if (!lua_isstring(L, TEMPLATES)) {
        return luaL_error(L, "'package.path' must be a string");
    }
    struct stat file;
    int status = !library_current()->watch && search_each_file(L, name, lua_tostring(L, TEMPLATES),
                                                               ".", LUA_DIRSEP, exists, &file)
                     ? load_file(L, &file)
                     : LUA_ERRFILE;
    if (status == LUA_ERRFILE) {
        lua_settop(L, TEMPLATES);
        lua_pushvalue(L, lua_upvalueindex(2));
        lua_pushvalue(L, NAME);
        lua_pushvalue(L, TEMPLATES);
        lua_call(L, 2, 2);
        if (lua_isnil(L, PATH)) {
            return 1;
        }
        lua_settop(L, PATH);
        status = load_file(L, exists(lua_tostring(L, PATH), &file) ? &file : NULL);
    }
    if (status == LUA_ERRMEM) {
        return lua_error(L);
    }
    if (status != LUA_OK) {
        return luaL_error(L, "error loading module '%s' from file '%s':\n\t%s", name,
                          lua_tostring(L, PATH), lua_tostring(L, -1));
    }
    lua_pushvalue(L, PATH);
    return 2;
}

void search_install(lua_State *L)
{
    enum { LUA_SEARCHER = 2 };
    lua_getfield(L, -1, "searchers");
    lua_pushvalue(L, -2);
    lua_getfield(L, -1, "searchpath");
    lua_pushcclosure(L, search_lua, 2);
    lua_rawseti(L, -2, LUA_SEARCHER);
    lua_pop(L, 1);
}
