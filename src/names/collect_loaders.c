/* package.preload is simply read. A searcher cannot travel, and Lua keeps no record of what it
 * gave, so it is asked once more for each module that the script has loaded. */
#include "names/loaders.h"

#include "base/buffer.h"
#include "base/hash.h"
#include "names/module_index.h"
#include "value/code.h"
#include "value/error.h"
#include "value/lua_versions.h"

#include <lauxlib.h>
#include <lualib.h>

/* What is kept of each loaded module: a table of these. Until they are asked, it has the searchers
 * as they were when it was loaded, unless those were only Lua's own. */
enum { ADDRESS = 1, SEARCHERS, LOADER, LOADER_DATA };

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

/* Pushes a record of the module on top of the stack. */
static void push_new_record(lua_State *L, int package)
{
    lua_createtable(L, LOADER_DATA, 0);
    int record = lua_gettop(L);
    lua_pushlightuserdata(L, (void *)lua_topointer(L, record - 1));
    lua_rawseti(L, record, ADDRESS);
    bool has_own = false;
    lua_pushliteral(L, "searchers");
    bool has_list = lua_rawget(L, package) == LUA_TTABLE;
    lua_newtable(L);
    for (lua_Integer i = 1; has_list && lua_rawgeti(L, record + 1, i) != LUA_TNIL; i++) {
        has_own |= !searcher_is_standard(L, package);
        lua_rawseti(L, record + 2, i);
    }
    lua_settop(L, record + 2);
    if (has_own) {
        lua_rawseti(L, record, SEARCHERS);
    }
    lua_settop(L, record);
}

void loaders_note_module(lua_State *L, struct transfer_cache *cache)
{
    enum { LOADED = 1, NAME, MODULE };
    int top = lua_gettop(L);
    cache->path = NULL;
    lua_pushliteral(L, LUA_LOADLIBNAME);
    if (cache->is_a_scripts && lua_rawget(L, LOADED) == LUA_TTABLE) {
        if (transfer_cache_push(L, cache, CACHE_SEARCHED) == LUA_TNIL) {
            lua_newtable(L);
            lua_copy(L, -1, -2);
            transfer_cache_set(L, cache, CACHE_SEARCHED);
        }
        lua_pushvalue(L, NAME);
        lua_pushvalue(L, MODULE);
        push_new_record(L, top + 1);
        lua_remove(L, -2);
        lua_rawset(L, top + 2);
    }
    lua_settop(L, top);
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

/* LuaRocks' searcher, for one, only passes on what Lua's own find. The chunk's name and lines
 * count too, since errors show them. */
static bool comes_from(lua_State *L, int loader, const char *lua_file, const char *c_file)
{
    int top = lua_gettop(L);
    bool is_same = false;
    if (lua_iscfunction(L, loader)) {
        return c_file != NULL;
    }
    if (lua_file && luaL_loadfile(L, lua_file) == LUA_OK) {
        uint64_t of_file = code_hash(L, false);
        lua_pushvalue(L, loader);
        is_same = code_hash(L, false) == of_file;
    }
    lua_settop(L, top);
    return is_same;
}

/* A record and its searchers are on top of the stack. It gets a loader if one of the script's own
 * is the first to find the module. The first of Lua's looks in package.preload, and the others for
 * files. */
static void ask_searchers(lua_State *L, struct transfer_cache *cache, int package,
                          const char *module)
{
    int searchers = lua_gettop(L);
    const char *lua_file = push_file(L, package, module, "path");
    const char *c_file = push_file(L, package, module, "cpath");
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    bool is_preloaded = lua_getfield(L, -1, module) != LUA_TNIL;
    int loader = lua_gettop(L) + 1;
    int standard = 0;
    for (lua_Integer i = 1; lua_rawgeti(L, searchers, i) != LUA_TNIL;
         i++, lua_settop(L, loader - 1)) {
        if (searcher_is_standard(L, package)) {
            if (++standard == 1 ? is_preloaded : lua_file || c_file) {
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
                lua_rawseti(L, searchers - 1, LOADER_DATA);
                lua_rawseti(L, searchers - 1, LOADER);
            }
            break;
        }
    }
    lua_settop(L, searchers);
}

/* The module's name and the module are on top of the stack. Pushes its earlier record, or a new one
 * if it was loaded unseen. */
static void push_record(lua_State *L, int package, int earlier)
{
    int module = lua_gettop(L);
    lua_pushvalue(L, module - 1);
    bool is_current = lua_istable(L, earlier) && lua_rawget(L, earlier) == LUA_TTABLE &&
                      lua_rawgeti(L, module + 1, ADDRESS) &&
                      lua_touserdata(L, -1) == lua_topointer(L, module);
    lua_settop(L, module + is_current);
    if (!is_current) {
        push_new_record(L, package);
    }
}

/* Pushes the records by name. A searcher may load modules, so all are listed before it is asked. */
static void push_records(lua_State *L, struct transfer_cache *cache, int package)
{
    lua_newtable(L);
    int records = lua_gettop(L);
    transfer_cache_push(L, cache, CACHE_SEARCHED);
    lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    for (lua_pushnil(L); lua_next(L, records + 2); lua_pop(L, 1)) {
        if (lua_type(L, -2) == LUA_TSTRING && !module_is_standard(lua_tostring(L, -2))) {
            push_record(L, package, records + 1);
            lua_setfield(L, records, lua_tostring(L, -3));
        }
    }
    for (lua_pushnil(L); lua_next(L, records); lua_pop(L, 2)) {
        if (lua_rawgeti(L, -1, SEARCHERS) == LUA_TTABLE) {
            ask_searchers(L, cache, package, lua_tostring(L, -3));
            lua_pushnil(L);
            lua_rawseti(L, -3, SEARCHERS);
        }
    }
    lua_settop(L, records);
    lua_pushvalue(L, records);
    transfer_cache_set(L, cache, CACHE_SEARCHED);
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

/* Of the function on top of the stack; pushes its upvalue. A chunk may have set its own _ENV to
 * nil. */
static const char *push_upvalue(lua_State *L, int number)
{
    lua_Debug function;
    lua_pushvalue(L, -1);
    lua_getinfo(L, ">S", &function);
    const char *name = lua_getupvalue(L, -1, number);
    if (name && *function.what == 'm' && lua_isnil(L, -1)) {
        lua_pop(L, 1);
        lua_pushglobaltable(L);
    }
    return name;
}

static bool is_the_globals(lua_State *L)
{
    lua_pushglobaltable(L);
    bool are_same = lua_rawequal(L, -1, -2);
    lua_pop(L, 1);
    return are_same;
}

/* Pops the value. False, with the reason in place of the loader that began at `start`, if it is one
 * that could change with no sign of that. */
static bool put_value(lua_State *L, struct buffer *out, size_t start, const char *name)
{
    struct loader_upvalue value = describe_upvalue(L);
    bool travels =
        lua_isstring(L, -1) || lua_isnil(L, -1) || lua_isboolean(L, -1) || is_the_globals(L);
    if (travels) {
        buffer_append(out, &value, sizeof value);
        buffer_append(out, value.type == LUA_TSTRING ? lua_tostring(L, -1) : "",
                      value.type == LUA_TSTRING ? (size_t)value.integer : 0);
    } else {
        out->size = start;
        buffer_format(out,
                      "the script's loader for it does not travel, since its %s%s%s is a %s: make "
                      "that inside the loader, or set the loader in the pool's `init`%c",
                      name ? "upvalue '" : "second argument", name ? name : "", name ? "'" : "",
                      luaL_typename(L, -1), '\0');
    }
    lua_pop(L, 1);
    return travels;
}

/* The function and its second argument are on top of the stack. Pops the second. */
static void put_function(lua_State *L, struct transfer_cache *cache, struct buffer *out)
{
    size_t start = out->size;
    if (lua_iscfunction(L, -2)) {
        buffer_format(out,
                      "the script's loader for it is a C function, which does not travel: give it "
                      "to tasks in the pool's `setup`%c",
                      '\0');
        lua_pop(L, 1);
        return;
    }
    buffer_append(out, "", 1);
    bool travels = put_value(L, out, start, NULL);
    const char *name;
    for (int i = 1; travels && (name = push_upvalue(L, i)); i++) {
        cache->loaders_have_upvalues |= !is_the_globals(L);
        travels = put_value(L, out, start, name);
    }
    if (travels) {
        buffer_append(out, &(struct loader_upvalue){END_OF_UPVALUES},
                      sizeof(struct loader_upvalue));
        out->failed |= !dump_function(L, append_piece, out);
    }
}

/* As put_function, unless there is only a `reason`. */
static void put_loader(lua_State *L, struct transfer_cache *cache, struct buffer *out,
                       const char *module, const char *reason)
{
    struct loader_header header = {0};
    buffer_append(out, module, strlen(module) + 1);
    buffer_append(out, &header, sizeof header);
    size_t start = out->size;
    if (reason) {
        buffer_append(out, reason, strlen(reason) + 1);
    } else {
        put_function(L, cache, out);
    }
    if (!out->failed) {
        header.size = out->size - start;
        header.hash = hash_bytes(out->data + start, out->size - start) | 1;
        memcpy(out->data + start - sizeof header, &header, sizeof header);
    }
}

/* The records, ":preload:" and package.preload are on top of the stack. A module in both was found
 * by a searcher that comes first. */
static void put_all(lua_State *L, struct transfer_cache *cache, struct buffer *out)
{
    int preload = lua_gettop(L);
    for (lua_pushnil(L); lua_next(L, preload - 2); lua_pop(L, 2)) {
        if (lua_rawgeti(L, -1, LOADER) == LUA_TFUNCTION) {
            lua_rawgeti(L, -2, LOADER_DATA);
            put_loader(L, cache, out, lua_tostring(L, -4), NULL);
        }
    }
    for (lua_pushnil(L); lua_next(L, preload); lua_pop(L, 1)) {
        if (lua_type(L, -2) == LUA_TSTRING && lua_isfunction(L, -1) &&
            !module_is_standard(lua_tostring(L, -2))) {
            lua_pushvalue(L, preload - 1);
            put_loader(L, cache, out, lua_tostring(L, -3), NULL);
        }
    }
}

bool loaders_collect(lua_State *L, struct transfer_cache *cache)
{
    if (cache->is_asking_searchers) { /* and one of them hands something over */
        return false;
    }
    int package = lua_gettop(L);
    error_need_stack(L, 2 * LUA_MINSTACK);
    push_new_record(L, package);
    bool has_own_searchers = lua_rawgeti(L, -1, SEARCHERS) != LUA_TNIL;
    if (has_own_searchers) {
        module_index_push(L);
    }
    push_records(L, cache, package);
    lua_pushliteral(L, ":preload:");
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    struct buffer out = {0};
    cache->loaders_have_upvalues = false;
    put_all(L, cache, &out);
    if (has_own_searchers) {
        put_loader(L, cache, &out, OTHER_MODULES,
                   "the script's own searchers do not run in a task: require the module in the "
                   "script first");
    }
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
    return !has_own_searchers || module_index_is_watching(L);
}
