#include "value/transfer_cache.h"

#include "base/external.h"
#include "value/error.h"
#include "value/handle.h"
#include "value/weak_table.h"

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
