/* Userdata that stand for objects outside any Lua state. Those of a type with `retain` travel. */
#pragma once

#include "base/list.h"

#include <lauxlib.h>

struct handle_type {
    const char *name; /* as "tidepool.channel" */
    const luaL_Reg *methods;
    const luaL_Reg *metamethods;
    void (*retain)(void *object);
    void (*release)(void *object);
    void (*push)(lua_State *L, void *object); /* if it is not handle_push */
    bool enters_sandbox;
};

struct handle {
    void *object; /* NULL before it is set and after it is finalized */
    const struct handle_type *type;
    struct list link; /* in the depot */
};

/* An empty handle. The owner comes first, so that no error can leak what it will own. */
struct handle *handle_new(lua_State *L, const struct handle_type *type);

/* Takes a new reference. */
void handle_push(lua_State *L, const struct handle_type *type, void *object);

/* Marks the metatable on top of the stack as that of userdata that start as a struct handle. */
void handle_mark_metatable(lua_State *L);

/* NULL if the value is no handle. */
struct handle *handle_at(lua_State *L, int index);

/* The object, or NULL if the value is not a live handle of this type. */
void *handle_test(lua_State *L, int index, const struct handle_type *type);
void *handle_check(lua_State *L, int index, const struct handle_type *type);

void handle_drop(struct handle *handle);
int handle_equal(lua_State *L);

/* Tells the collector that a small handle keeps `size` bytes alive. */
void handle_weigh(lua_State *L, size_t size);
