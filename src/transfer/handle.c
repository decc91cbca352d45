#include "transfer/handle.h"

#include "os/external.h"
#include "transfer/error.h"
#include "transfer/transfer_cache.h"
#include "transfer/weak_table.h"

#include <stdlib.h>
#include <string.h>

enum { NOTABLE_GROWTH = 4 << 20, NOTABLE_DESCRIPTORS = 64 };

const char handle_marker;

void handle_fill_metatable(lua_State *L)
{
    lua_pushcfunction(L, handle_equal);
    lua_setfield(L, -2, "__eq");
    /* Hidden, or a sandboxed task could set a __gc of its own. */
    lua_getfield(L, -1, "__name");
    lua_setfield(L, -2, "__metatable");
}

void *handle_test(lua_State *L, int index, const char *name)
{
    const struct handle *handle = handle_at(L, index);
    return handle && handle->type->name == name ? handle_object(handle) : NULL;
}

static bool has_method(lua_State *L, const char *type, const char *name)
{
    int top = lua_gettop(L);
    bool found = lua_rawgetp(L, LUA_REGISTRYINDEX, type) == LUA_TTABLE &&
                 lua_getfield(L, -1, "__index") == LUA_TTABLE &&
                 lua_getfield(L, -1, name) != LUA_TNIL;
    lua_settop(L, top);
    return found;
}

void *handle_check(lua_State *L, int index, const char *name)
{
    void *object = handle_test(L, index, name);
    if (!object) {
        const struct handle *handle = handle_at(L, index);
        luaL_argcheck(L, !handle || handle->type->name != name, index,
                      "it has been closed or collected");
        lua_Debug frame;
        if (index == 1 && lua_getstack(L, 0, &frame) && lua_getinfo(L, "n", &frame) &&
            strcmp(frame.namewhat, "field") == 0 && has_method(L, name, frame.name)) {
            luaL_error(L, "'%s' is a method of a %s: call it with a colon", frame.name, name);
        }
        luaL_typeerror(L, index, name);
    }
    return object;
}

static void claim_release(struct claim *claim)
{
    struct claim released = *claim;
    list_remove(&claim->link);
    if (!released.type->own_claim || !released.object ||
        (char *)claim != (char *)released.object + released.type->own_claim) {
        free(claim);
    }
    if (released.object) {
        released.type->release(released.object);
    }
}

void handle_drop(struct handle *handle)
{
    if (handle->cache && handle_is_live(handle)) {
        struct claim *claim = handle->claim;
        handle->claim = NULL;
        claim_release(claim);
    }
}

int handle_close(lua_State *L)
{
    struct handle *handle = handle_at(L, 1);
    luaL_argexpected(L, handle && !handle->type->push_proxy, 1, "a handle");
    handle_drop(handle);
    return 0;
}

int handle_equal(lua_State *L)
{
    const struct handle *one = handle_at(L, 1);
    const struct handle *other = handle_at(L, 2);
    lua_pushboolean(L, one && other && handle_object(one) == handle_object(other));
    return 1;
}

static void push_metatable(lua_State *L, const struct handle_type *type)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, type->name) == LUA_TTABLE) {
        return;
    }
    lua_pop(L, 1);
    lua_createtable(L, 0, 8);
    lua_pushstring(L, type->name);
    lua_setfield(L, -2, "__name");
    lua_pushcfunction(L, handle_close);
    lua_setfield(L, -2, "__gc");
    handle_fill_metatable(L);
    if (type->metamethods) {
        luaL_setfuncs(L, type->metamethods, 0);
    }
    if (type->methods) {
        lua_createtable(L, 0, 8);
        luaL_setfuncs(L, type->methods, 0);
        if (type->unlisted) {
            lua_createtable(L, 0, 2);
            luaL_setfuncs(L, type->unlisted, 0);
            if (strcmp(type->unlisted->name, "__index") != 0) {
                lua_pushvalue(L, -1);
                lua_setfield(L, -2, "__index");
            }
            lua_setmetatable(L, -2);
        }
        lua_setfield(L, -2, "__index");
    }
    lua_pushvalue(L, -1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, type->name);
}

/* A handle is small, and what it holds may grow after it is made, so the collector would let
 * dropped ones keep any amount. It runs whenever that memory has grown by more than a collection
 * costs. A step would not do: in generational mode it passes over old handles. */
static void collect_if_outgrown(lua_State *L, struct transfer_cache *cache)
{
    ptrdiff_t bytes = external_bytes();
    if (bytes < cache->external_floor) {
        cache->external_floor = bytes;
    }
    ptrdiff_t excess = bytes - cache->external_floor - NOTABLE_GROWTH - cache->external_floor / 2;
    int descriptors = atomic_load_explicit(&external_descriptors, memory_order_relaxed);
    if (descriptors < cache->descriptors_floor) {
        cache->descriptors_floor = descriptors;
    }
    bool has_many = descriptors > cache->descriptors_floor + NOTABLE_DESCRIPTORS;
    /* Inside a finalizer, lua_gc answers -1. */
    if ((excess > 0 || has_many) && lua_gc(L, LUA_GCISRUNNING) == 1 &&
        (has_many || excess >> 10 > lua_gc(L, LUA_GCCOUNT))) {
        lua_gc(L, LUA_GCCOLLECT);
        cache->external_floor = external_bytes();
        cache->descriptors_floor = external_descriptors;
    }
}

struct handle *handle_new_unclaimed(lua_State *L, struct transfer_cache *cache,
                                    const struct handle_type *type)
{
    collect_if_outgrown(L, cache);
    struct handle *handle = lua_newuserdatauv(L, sizeof *handle, type->user_values);
    *handle = (struct handle){&handle_marker, type, .cache = cache};
    if (!type->own_claim) {
        push_metatable(L, type);
    } else if (!cache->numbers[CACHE_METATABLE]) {
        push_metatable(L, type);
        lua_pushvalue(L, -1);
        transfer_cache_set(L, cache, CACHE_METATABLE);
    } else {
        transfer_cache_push(L, cache, CACHE_METATABLE);
    }
    lua_setmetatable(L, -2);
    return handle;
}

static void add_claim(lua_State *L, struct handle *handle, struct claim *claim, void *object)
{
    if (!claim) {
        error_raise_memory(L);
    }
    *claim = (struct claim){.type = handle->type, .object = object};
    list_append(&handle->cache->claims, &claim->link);
    handle->claim = claim;
}

void *handle_hold_first(lua_State *L, struct handle *handle, void *object)
{
    add_claim(L, handle, object ? (struct claim *)((char *)object + handle->type->own_claim) : NULL,
              object);
    return object;
}

struct handle *handle_new(lua_State *L, const struct handle_type *type)
{
    NOTE_STACK(L);
    struct handle *handle = handle_new_unclaimed(L, transfer_cache_get(L), type);
    add_claim(L, handle, malloc(sizeof *handle->claim), NULL);
    ASSERT_STACK(L, 1);
    return handle;
}

void *handle_hold(lua_State *L, struct handle *handle, void *object)
{
    if (!object) {
        error_raise_memory(L);
    }
    return handle->claim->object = object;
}

void handle_push(lua_State *L, const struct handle_type *type, void *object, bool borrows)
{
    NOTE_STACK(L);
    if (type->push_proxy) {
        type->push_proxy(L, object, borrows);
    } else if (borrows) {
        struct handle *handle = lua_newuserdatauv(L, sizeof *handle, type->user_values);
        *handle = (struct handle){&handle_marker, type, .claim = NULL};
        handle->borrowed = object;
        push_metatable(L, type);
        lua_setmetatable(L, -2);
    } else {
        type->retain(handle_hold(L, handle_new(L, type), object));
    }
    ASSERT_STACK(L, 1);
}

/* ---- The cache ---- */

static const char cache_key;

static void create(lua_State *L)
{
    struct transfer_cache *cache = lua_newuserdatauv(L, sizeof *cache, 0);
    *cache = (struct transfer_cache){.external_floor = external_bytes()};
    list_init(&cache->claims);
    /* A finalizer may have made one while we allocated. */
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &cache_key) != LUA_TUSERDATA) {
        lua_copy(L, -2, -1);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &cache_key);
    }
    lua_remove(L, -2);
}

struct transfer_cache *transfer_cache_get(lua_State *L)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &cache_key) != LUA_TUSERDATA) {
        lua_pop(L, 1);
        create(L);
    }
    struct transfer_cache *cache = lua_touserdata(L, -1);
    lua_pop(L, 1);
    if (cache->closed) {
        error_raise(L, OUTCOME_CLOSED, "tidepool cannot be used: this Lua state is closing");
    }
    return cache;
}

void transfer_cache_set(lua_State *L, struct transfer_cache *cache, enum cached_value which)
{
    if (cache->numbers[which]) {
        lua_rawseti(L, LUA_REGISTRYINDEX, cache->numbers[which]);
    } else {
        cache->numbers[which] = luaL_ref(L, LUA_REGISTRYINDEX);
    }
}

void transfer_cache_push_weak(lua_State *L, struct transfer_cache *cache, enum cached_value which,
                              const char *mode)
{
    if (!cache->numbers[which]) {
        push_weak_table(L, mode);
        if (cache->numbers[which]) { /* a finalizer has made one while we allocated */
            lua_pop(L, 1);
        } else {
            transfer_cache_set(L, cache, which);
        }
    }
    transfer_cache_push(L, cache, which);
}

struct transfer_cache *transfer_cache_find(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &cache_key);
    struct transfer_cache *cache = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return cache;
}

void transfer_cache_close(lua_State *L)
{
    struct transfer_cache *cache = transfer_cache_find(L);
    if (!cache || cache->closed) {
        return;
    }
    cache->closed = true;
    for (struct list *link; (link = list_pop(&cache->claims));) {
        claim_release(CONTAINER_OF(link, struct claim, link));
    }
    blob_release(cache->reach_code);
    for (int slot = 0; slot <= CODE_SLOTS; slot++) {
        blob_release(cache->code_by_closure[slot]);
    }
}
