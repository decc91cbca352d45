#include "stdlib/modules.h"

#include "stdlib/left_behind.h"
#include "stdlib/library.h"
#include "stdlib/load_watch.h"
#include "stdlib/luv.h"
#include "value/code.h"
#include "value/code_cache.h"
#include "value/error.h"

#include <lualib.h>

/* Pushes the chunk or a memory error, and sets `status`. False if it is not cached. */
static bool load_cached(lua_State *L, const char *name, const struct file_version *version,
                        int *status)
{
    struct blob *code = code_cache_find_file(name, version);
    if (code) {
        *status = luaL_loadbufferx(L, code->bytes, code->size, name, "b");
        blob_release(code);
    }
    return code != NULL;
}

/* Caches the chunk on top of the stack, memory permitting. */
static void store(lua_State *L, const char *name, const struct file_version *version)
{
    struct blob *code = code_dump(L, name);
    if (code) {
        code_cache_add_file(code, version);
        blob_release(code);
    }
}

static int load_file(lua_State *L, const char *path)
{
    struct load_watch *watch = library_current()->watch;
    struct file_version version;
    bool is_settled = read_file_version(path, &version);
    if (watch) {
        load_watch_note_file(watch, path, is_settled ? &version : NULL);
    }
    if (!is_settled) {
        return luaL_loadfile(L, path);
    }
    int status;
    if (!load_cached(L, path, &version, &status) && (status = luaL_loadfile(L, path)) == LUA_OK) {
        store(L, path, &version);
    }
    return status;
}

void modules_load_built_in(lua_State *L, const char *name)
{
    static const struct file_version only_version;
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

static int base_require(lua_State *L);

static bool is_inside_require(lua_State *L)
{
    lua_Debug frame;
    bool found = false;
    for (int level = 1; level < 32 && !found && lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "f", &frame);
        found = lua_tocfunction(L, -1) == base_require;
        lua_pop(L, 1);
    }
    return found;
}

/* Lua's runs in our frame, and looks for the package table in its first upvalue. It returns a
 * second value if it loaded the module, which an outer module may still change. */
static int base_require(lua_State *L)
{
    struct library *library = library_current();
    lua_CFunction require = lua_tocfunction(L, lua_upvalueindex(2));
    int results = library->watch
                      ? load_watch_require(L, library->watch, require, !is_inside_require(L))
                      : require(L);
    if (results > 1 && strcmp(lua_tostring(L, 1), "luv") == 0) {
        luv_adopt(L);
    }
    if (results > 1 && !is_inside_require(L)) {
        left_behind_note_modules(library->left_behind, L, library->pool_serial,
                                 library->is_in_init ? LOADED_BY_INIT : LOADED_BY_TASK);
    }
    return results;
}

void modules_install(lua_State *L)
{
    enum { LUA_SEARCHER = 2 };
    lua_getglobal(L, LUA_LOADLIBNAME);
    lua_pushvalue(L, -1);
    lua_getglobal(L, "require");
    lua_pushcclosure(L, base_require, 2);
    lua_setglobal(L, "require");
    library_current()->require = base_require;
    lua_getfield(L, -1, "searchers");
    lua_pushvalue(L, -2);
    lua_getfield(L, -1, "searchpath");
    lua_pushcclosure(L, search_lua, 2);
    lua_rawseti(L, -2, LUA_SEARCHER);
    /* Its finalizer would unload C libraries, whose static data and threads outlive a task. */
    lua_getfield(L, LUA_REGISTRYINDEX, "_CLIBS");
    lua_pushnil(L);
    lua_setmetatable(L, -2);
    lua_pop(L, 3);
}
