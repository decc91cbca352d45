/* What transfers keep in one lua_State: its handles, and caches. Made on first use, so a task that
 * deals only in plain data has none. */
#pragma once

#include "os/blob.h"
#include "os/list.h"

#include <lua.h>
#include <stdint.h>

enum { CODE_SLOTS = 64 };

/* Lua values that it keeps. Every submit needs several, and the registry gives one by its number in
 * a tenth of the time that it takes by an address. */
enum cached_value {
    CACHE_CLOSURES,
    CACHE_METATABLE, /* of futures */
    CACHE_VALUES
};

struct transfer_cache {
    bool closed;
    int numbers[CACHE_VALUES]; /* in the registry; 0 until the value is set */
    struct list claims;
    ptrdiff_t external_floor; /* the least external memory seen since the last collection for it */
    int descriptors_floor;    /* likewise */
    void *generator;          /* of math.random, once it has been needed */
    uint64_t after_draw;      /* its first word, after a hand-over has drawn from it */

    /* The last that was looked up: see transfer/reach.h. */
    const struct reach *reach;
    struct blob *reach_code; /* a reference */
    uint64_t reach_key;

    struct blob *code_by_closure[CODE_SLOTS + 1];
};

/* NULL if the state has none yet. */
struct transfer_cache *transfer_cache_find(lua_State *L);

/* Raises after transfer_cache_close. */
struct transfer_cache *transfer_cache_get(lua_State *L);

static inline int transfer_cache_push(lua_State *L, const struct transfer_cache *cache,
                                      enum cached_value which)
{
    return cache->numbers[which] ? lua_rawgeti(L, LUA_REGISTRYINDEX, cache->numbers[which])
                                 : (lua_pushnil(L), LUA_TNIL);
}

/* Pops a value that is not nil. */
void transfer_cache_set(lua_State *L, struct transfer_cache *cache, enum cached_value which);

/* As transfer_cache_push, for a weak table that is made when it is first needed. */
void transfer_cache_push_weak(lua_State *L, struct transfer_cache *cache, enum cached_value which,
                              const char *mode);

/* Releases all that the state still holds. The state's owner calls it from the last finalizer:
 * Lua does not finalize a handle that another finalizer made while the state was closing. */
void transfer_cache_close(lua_State *L);
