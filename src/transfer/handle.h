/* Userdata that stand for objects outside any Lua state. Those of a type with `retain` travel. */
#pragma once

#include "transfer/transfer_cache.h"

#include <lauxlib.h>

/* How an object gets to another process. */
enum crossing {
    CROSSES_NEVER,
    CROSSES_AS_CHANNEL,
    CROSSES_AS_STORE,
    CROSSES_AS_SHARED,
    CROSSES_AS_REGION,
    CROSSES_AS_DESCRIPTION,
    CROSSES_AS_OUTPUT,
    CROSSES_AS_MOVED
};

struct handle_type {
    const char *name; /* as "tidepool.channel"; a type is known by this very pointer */
    const luaL_Reg *methods;
    const luaL_Reg *metamethods;
    const luaL_Reg *unlisted; /* methods that are there only to explain a mistake, or an __index */
    void (*retain)(void *object);
    void (*release)(void *object);
    void (*push_proxy)(lua_State *L, void *object, bool borrows); /* if its handles are proxies */

    /* These two are for an object that arrives as something else, and only once. */
    void (*deliver)(lua_State *L, void *object);
    void (*unload)(void *object, bool was_sent); /* for a parcel, in place of `release` */

    size_t own_claim; /* only for futures: where an object has room for the claim of its first
                         handle */

    enum crossing crossing;
    int user_values;
    bool enters_sandbox;
};

/* What a handle owns. It lies outside the userdata, which Lua frees without its finalizer if that
 * cannot be called, as at a C stack overflow. The cache then still finds it. */
struct claim {
    struct list link;
    const struct handle_type *type;
    void *object;
};

extern const char handle_marker;

struct handle {
    const char *marker; /* &handle_marker. The debug library can put a metatable on anything */
    const struct handle_type *type;
    union {
        struct {
            struct claim *claim;          /* NULL once dropped */
            struct transfer_cache *cache; /* NULL if borrowed */
        };
        void *borrowed; /* an object that someone else keeps alive, as for an image */
        struct {        /* in a proxy */
            void *part;
            const struct handle *whole;
        };
    };
};

static inline bool handle_is_live(const struct handle *owner)
{
    return !owner->cache || (owner->claim && !owner->cache->closed);
}

/* NULL once it is dropped or finalized. */
static inline void *handle_object(const struct handle *handle)
{
    if (handle->type->push_proxy) {
        return handle_is_live(handle->whole) ? handle->part : NULL;
    }
    if (!handle->cache) {
        return handle->borrowed;
    }
    return handle_is_live(handle) ? handle->claim->object : NULL;
}

/* An empty handle. The owner comes first, so that no error can leak what it will own. */
struct handle *handle_new(lua_State *L, const struct handle_type *type);

/* The same two steps for a type with `own_claim`, which spare a look-up and an allocation. Nothing
 * may raise in between. */
struct handle *handle_new_unclaimed(lua_State *L, struct transfer_cache *cache,
                                    const struct handle_type *type);
void *handle_hold_first(lua_State *L, struct handle *handle, void *object);

/* Gives a new handle its object, and returns that. Raises `memory` if it is NULL. */
void *handle_hold(lua_State *L, struct handle *handle, void *object);

/* Takes a new reference, unless it `borrows`. */
void handle_push(lua_State *L, const struct handle_type *type, void *object, bool borrows);

/* True if it holds no reference. */
static inline bool handle_is_borrowed(const struct handle *handle)
{
    return !(handle->type->push_proxy ? handle->whole : handle)->cache;
}

/* Gives the metatable on top of the stack, which has a __name, what that of every handle has. */
void handle_fill_metatable(lua_State *L);

/* NULL if the value is no handle. */
static inline struct handle *handle_at(lua_State *L, int index)
{
    struct handle *handle = lua_touserdata(L, index);
    bool is_handle =
        handle && lua_rawlen(L, index) == sizeof *handle && handle->marker == &handle_marker;
    return is_handle ? handle : NULL;
}

/* The object, or NULL if the value is not a live handle of this type. */
void *handle_test(lua_State *L, int index, const char *name);
void *handle_check(lua_State *L, int index, const char *name);

void handle_drop(struct handle *handle);
int handle_close(lua_State *L); /* drops its argument */
int handle_equal(lua_State *L);
