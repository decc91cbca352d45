/* package.preload is simply read. A searcher cannot travel, and Lua keeps no record of what it
 * gave, so it is asked once more for each module that the script has loaded. */
#include "names/loaders.h"

#include "base/buffer.h"
#include "base/hash.h"
#include "names/module_index.h"
#include "value/error.h"

#include <lauxlib.h>

/* What is kept of each module that the searchers were asked for: a table of these. */
enum { MODULE = 1, RANK, LOADER, LOADER_DATA };

/* ---- Changes to package.preload ---- */

/* Of the value on top of the stack, which is not popped. */
static struct loader_upvalue describe_upvalue(lua_State *L)
{
    struct loader_upvalue upvalue = {lua_isinteger(L, -1) ? UPVALUE_INTEGER : lua_type(L, -1)};
    if (upvalue.type == LUA_TNUMBER) {
        upvalue.real = lua_tonumber(L, -1);
    } else {
        upvalue.integer = upvalue.type == UPVALUE_INTEGER ? lua_tointeger(L, -1)
                          : upvalue.type == LUA_TSTRING   ? (lua_Integer)lua_rawlen(L, -1)
                                                          : lua_toboolean(L, -1);
    }
    return upvalue;
}

/* An address stands for one object only while that lives, so `anchors`, unless 0, gets each. */
static uint64_t add_to_digest(lua_State *L, uint64_t digest, int index, int anchors)
{
    if (anchors) {
        lua_pushvalue(L, index);
        lua_rawseti(L, anchors, (lua_Integer)lua_rawlen(L, anchors) + 1);
    }
    return hash_mix(digest ^ (uintptr_t)lua_topointer(L, index)) + 1;
}

static uint64_t digest_of_preload(lua_State *L, const struct transfer_cache *cache, int anchors)
{
    uint64_t digest = 0;
    transfer_cache_push(L, cache, CACHE_PRELOAD);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        digest = add_to_digest(L, add_to_digest(L, digest, -2, anchors), -1, anchors);
        for (int i = 1; cache->loaders_have_upvalues && lua_getupvalue(L, -1, i); i++) {
            struct loader_upvalue upvalue = describe_upvalue(L);
            digest = add_to_digest(L, hash_seeded(digest, (const char *)&upvalue, sizeof upvalue),
                                   -1, anchors);
            lua_pop(L, 1);
        }
    }
    lua_pop(L, 1);
    return digest;
}

bool loaders_are_unchanged(lua_State *L, const struct transfer_cache *cache)
{
    return digest_of_preload(L, cache, 0) == cache->preload_digest;
}

/* ---- Asking the searchers ---- */

static bool is_luas_own(lua_State *L, int searcher, int package)
{
    int top = lua_gettop(L);
    bool is_own = lua_iscfunction(L, searcher) && lua_getupvalue(L, searcher, 1) &&
                  lua_rawequal(L, -1, package);
    lua_settop(L, top);
    return is_own;
}

static bool has_own_searcher(lua_State *L, int package, int searchers)
{
    bool found = false;
    for (lua_Integer i = 1; !found && lua_rawgeti(L, searchers, i) != LUA_TNIL; i++) {
        found = !is_luas_own(L, lua_gettop(L), package);
        lua_pop(L, 1);
    }
    lua_settop(L, searchers);
    return found;
}

/* Pushes the file that Lua's own searchers would find, or nil. */
static const char *push_file(lua_State *L, int package, const char *module, const char *field)
{
    lua_getfield(L, package, "searchpath");
    lua_pushstring(L, module);
    lua_getfield(L, package, field);
    if (!error_try_call(L, 2, 1)) {
        lua_pop(L, 1);
        lua_pushnil(L);
    }
    return lua_tostring(L, -1);
}

/* LuaRocks' searcher, for one, only passes on what Lua's own find. */
static bool comes_from(lua_State *L, int loader, const char *lua_file, const char *c_file)
{
    lua_Debug function;
    lua_pushvalue(L, loader);
    lua_getinfo(L, ">S", &function);
    return *function.what == 'C'
               ? c_file != NULL
               : lua_file && *function.source == '@' && strcmp(function.source + 1, lua_file) == 0;
}

/* Fills in the record on top of the stack, if it is a searcher of the script's that finds the
 * module. The first of Lua's own looks in package.preload, and the others for files. */
static void ask_searchers(lua_State *L, struct transfer_cache *cache, int package, int searchers,
                          const char *module)
{
    int record = lua_gettop(L);
    const char *lua_file = push_file(L, package, module, "path");
    const char *c_file = push_file(L, package, module, "cpath");
    int loader = lua_gettop(L) + 1;
    int luas_own = 0;
    for (lua_Integer i = 1; lua_rawgeti(L, searchers, i) != LUA_TNIL;
         i++, lua_settop(L, loader - 1)) {
        if (is_luas_own(L, loader, package)) {
            if (++luas_own > 1 && (lua_file || c_file)) {
                break;
            }
            continue;
        }
        lua_pushstring(L, module);
        cache->is_asking_searchers = true;
        int status = lua_pcall(L, 1, 2, 0);
        cache->is_asking_searchers = false;
        if (status == LUA_ERRMEM) {
            lua_error(L);
        }
        if (status == LUA_OK && lua_isfunction(L, loader)) {
            if (!comes_from(L, loader, lua_file, c_file)) {
                lua_rawseti(L, record, LOADER_DATA);
                lua_rawseti(L, record, LOADER);
            }
            break;
        }
    }
    lua_settop(L, record);
}

/* The module's name and the module are on top of the stack. Pushes its earlier record, unless it
 * has been loaded again since, or else a new one that has no rank yet. */
static void push_record(lua_State *L, int earlier)
{
    int module = lua_gettop(L);
    lua_pushvalue(L, module - 1);
    bool is_current = lua_istable(L, earlier) && lua_rawget(L, earlier) == LUA_TTABLE &&
                      (lua_rawgeti(L, module + 1, MODULE), lua_rawequal(L, -1, module)) &&
                      lua_rawgeti(L, module + 1, RANK) &&
                      lua_tointeger(L, -1) == module_index_rank(L, lua_tostring(L, module - 1));
    lua_settop(L, module + is_current);
    if (!is_current) {
        lua_createtable(L, LOADER_DATA, 0);
        lua_pushvalue(L, module);
        lua_rawseti(L, -2, MODULE);
    }
}

/* Pushes the records by name. A searcher may load modules, so all are listed before it is asked. */
static void push_records(lua_State *L, struct transfer_cache *cache, int package, int searchers)
{
    lua_newtable(L);
    int records = lua_gettop(L);
    transfer_cache_push(L, cache, CACHE_SEARCHED);
    lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    for (lua_pushnil(L); lua_next(L, records + 2); lua_pop(L, 1)) {
        if (lua_type(L, -2) == LUA_TSTRING && !module_is_standard(lua_tostring(L, -2))) {
            push_record(L, records + 1);
            lua_setfield(L, records, lua_tostring(L, -3));
        }
    }
    for (lua_pushnil(L); lua_next(L, records); lua_pop(L, 1)) {
        const char *module = lua_tostring(L, -2);
        bool is_new = lua_rawgeti(L, -1, RANK) == LUA_TNIL;
        lua_pop(L, 1);
        if (is_new) {
            ask_searchers(L, cache, package, searchers, module);
            lua_pushinteger(L, module_index_rank(L, module));
            lua_rawseti(L, -2, RANK);
        }
    }
    lua_settop(L, records);
}

/* ---- Writing the blob. Nothing here raises. ---- */

static int append_piece(lua_State *L, const void *piece, size_t size, void *out)
{
    (void)L;
    if (size > 0) {
        buffer_append(out, piece, size);
    }
    return ((struct buffer *)out)->failed;
}

static bool are_globals(lua_State *L)
{
    lua_pushglobaltable(L);
    bool are_same = lua_rawequal(L, -1, -2);
    lua_pop(L, 1);
    return are_same;
}

/* Of the function on top of the stack. A table could change with no sign of it. */
static bool explain_if_it_stays(lua_State *L, struct transfer_cache *cache, struct buffer *out)
{
    if (lua_iscfunction(L, -1)) {
        buffer_format(out,
                      "the script's loader for it is a C function, which does not travel: give it "
                      "to tasks in the pool's `setup`%c",
                      '\0');
        return true;
    }
    const char *name;
    for (int i = 1; (name = lua_getupvalue(L, -1, i)); i++) {
        int type = lua_type(L, -1);
        bool is_other = !are_globals(L);
        lua_pop(L, 1);
        cache->loaders_have_upvalues |= is_other;
        if (is_other && (type > LUA_TSTRING || type == LUA_TLIGHTUSERDATA)) {
            buffer_format(
                out,
                "the script's loader for it does not travel, since its upvalue '%s' is a %s: make "
                "that inside the loader, or set the loader in the pool's `init`%c",
                name, lua_typename(L, type), '\0');
            return true;
        }
    }
    return false;
}

static void put_code(lua_State *L, struct buffer *out)
{
    for (int i = 1; lua_getupvalue(L, -1, i); i++, lua_pop(L, 1)) {
        struct loader_upvalue upvalue = describe_upvalue(L);
        buffer_append(out, &upvalue, sizeof upvalue);
        if (upvalue.type == LUA_TSTRING) {
            buffer_append(out, lua_tostring(L, -1), (size_t)upvalue.integer);
        }
    }
    buffer_append(out, &(struct loader_upvalue){END_OF_UPVALUES}, sizeof(struct loader_upvalue));
    lua_dump(L, append_piece, out, false);
}

/* Of the function on top of the stack, or with only `text` if that is something else. */
static void put_loader(lua_State *L, struct transfer_cache *cache, struct buffer *out,
                       const char *module, const char *text)
{
    struct loader_header header = {0};
    buffer_append(out, module, strlen(module) + 1);
    buffer_append(out, &header, sizeof header);
    size_t start = out->size;
    if (!lua_isfunction(L, -1)) {
        buffer_append(out, text, strlen(text) + 1);
    } else if (!explain_if_it_stays(L, cache, out)) {
        buffer_append(out, text, strlen(text) + 1);
        put_code(L, out);
    }
    if (!out->failed) {
        header.size = out->size - start;
        header.hash = hash_bytes(out->data + start, out->size - start) | 1;
        memcpy(out->data + start - sizeof header, &header, sizeof header);
    }
}

/* A module in both is found in the first. `records` is 0 if the script has no searcher of its own.
 */
static void put_all(lua_State *L, struct transfer_cache *cache, struct buffer *out, int preload,
                    int records)
{
    for (lua_pushnil(L); lua_next(L, preload); lua_pop(L, 1)) {
        if (lua_type(L, -2) == LUA_TSTRING && lua_isfunction(L, -1) &&
            !module_is_standard(lua_tostring(L, -2))) {
            put_loader(L, cache, out, lua_tostring(L, -2), ":preload:");
        }
    }
    if (!records) {
        return;
    }
    for (lua_pushnil(L); lua_next(L, records); lua_pop(L, 3)) {
        bool has_data = lua_rawgeti(L, -1, LOADER_DATA) == LUA_TSTRING;
        if (lua_rawgeti(L, -2, LOADER) == LUA_TFUNCTION) {
            put_loader(L, cache, out, lua_tostring(L, -4), has_data ? lua_tostring(L, -2) : "");
        }
    }
    lua_pushnil(L);
    put_loader(
        L, cache, out, OTHER_MODULES,
        "the script's own searchers do not run in a task: require the module in the script first");
    lua_pop(L, 1);
}

bool loaders_collect(lua_State *L, struct transfer_cache *cache)
{
    if (cache->is_asking_searchers) { /* and one of them hands something over */
        return false;
    }
    int package = lua_gettop(L);
    int records = 0;
    error_need_stack(L, 2 * LUA_MINSTACK);
    if (lua_getfield(L, package, "searchers") == LUA_TTABLE &&
        has_own_searcher(L, package, package + 1)) {
        module_index_push(L);
        push_records(L, cache, package, package + 1);
        records = lua_gettop(L);
        lua_pushvalue(L, records);
        transfer_cache_set(L, cache, CACHE_SEARCHED);
    }
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    struct buffer out = {0};
    cache->loaders_have_upvalues = false;
    put_all(L, cache, &out, lua_gettop(L), records);
    bool has_failed = out.failed;
    if (!has_failed && !blob_holds(cache->loaders, "", out.data, out.size)) {
        blob_release(cache->loaders);
        cache->loaders = out.size > 0 ? blob_create("", out.data, out.size) : NULL;
        has_failed = out.size > 0 && !cache->loaders;
    }
    buffer_free(&out);
    if (has_failed) {
        error_raise_memory(L);
    }
    transfer_cache_set(L, cache, CACHE_PRELOAD);
    lua_newtable(L);
    cache->preload_digest = digest_of_preload(L, cache, lua_gettop(L));
    transfer_cache_set(L, cache, CACHE_PRELOADED);
    lua_settop(L, package);
    return !records || module_index_is_watching(L);
}
