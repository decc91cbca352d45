/* Userdata that stand for objects outside any Lua state. Those of a type with `retain` travel. */
#pragma once

#include "value/depot.h"

#include <lauxlib.h>

struct handle_type {
    const char *name; /* as "tidepool.channel" */
    const luaL_Reg *methods;
    const luaL_Reg *metamethods;
    void (*retain)(void *object);
    void (*release)(void *object);
    void (*push_view)(lua_State *L, void *object); /* if its handles are views */
    bool enters_sandbox;
};

/* What a handle owns. It lies outside the userdata, which Lua frees without its finalizer if that
 * cannot be called, as at a C stack overflow. The depot then still finds it. */
struct claim {
    struct list link;
    const struct handle_type *type;
    void *object;
};

struct handle {
    const struct handle_type *type;
    union {
        struct {
            struct claim *claim; /* NULL once dropped */
            const struct depot *depot;
        };
        struct { /* in a view */
            void *part;
            const struct handle *whole;
        };
    };
};

static inline bool handle_is_live(const struct handle *owner)
{
    return owner->claim && !owner->depot->closed;
}

/* NULL once it is dropped or finalized. */
static inline void *handle_object(const struct handle *handle)
{
    if (handle->type->push_view) {
        return handle_is_live(handle->whole) ? handle->part : NULL;
    }
    return handle_is_live(handle) ? handle->claim->object : NULL;
}

/* An empty handle. The owner comes first, so that no error can leak what it will own. */
struct handle *handle_new(lua_State *L, const struct handle_type *type);

/* Gives a new handle its object, and returns that. Raises `memory` if it is NULL. */
void *handle_hold(lua_State *L, struct handle *handle, void *object);

/* Takes a new reference. */
void handle_push(lua_State *L, const struct handle_type *type, void *object);

/* Marks the metatable on top of the stack as that of userdata that are a struct handle. */
void handle_mark_metatable(lua_State *L);

/* NULL if the value is no handle. */
struct handle *handle_at(lua_State *L, int index);

/* The object, or NULL if the value is not a live handle of this type. */
void *handle_test(lua_State *L, int index, const struct handle_type *type);
void *handle_check(lua_State *L, int index, const struct handle_type *type);

void handle_drop(struct handle *handle);
void claim_release(struct claim *claim);
int handle_equal(lua_State *L);

/* Tells the collector that a small handle keeps `size` bytes alive. */
void handle_weigh(lua_State *L, size_t size);
