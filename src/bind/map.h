/* A pool's side of a map: each item in flight is a task with no future. lua/tidepool/window.lua
 * describes the methods, and calls them. */
#pragma once

#include "bind/bind.h"
#include "monitor/inbox.h"

/* The stack of each method starts with the map's handle. These are its user values. */
enum { MAP = 1 };
enum { MAP_CLASSES = 1, MAP_REQUEST, MAP_POOL, MAP_FUNCTION, MAP_VALUES = MAP_FUNCTION };

struct map {
    struct inbox inbox;
    struct pool *pool;
    const struct task_request *request; /* may be NULL */
    struct map_function *function;
    struct job *held; /* between two calls that may raise */
    size_t workers, in_flight;
    lua_Integer window, grain;
    lua_Integer length; /* LUA_MAXINTEGER for an iterator */
    bool is_inline;
    bool is_in_use, must_close; /* see call_exclusively */
};

/* What adding an item comes to. The last two push an error. */
enum addition { ITEM_ADDED, ITEM_REFUSED, MAP_CUT_OFF };
