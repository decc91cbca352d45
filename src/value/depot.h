/* What transfers keep in one lua_State: its handles, and caches. Made on first use, so a task that
 * deals only in plain data has none. */
#pragma once

#include "base/blob.h"
#include "base/list.h"

#include <lua.h>

enum { CODE_SLOTS = 64 };

/* Its user values. */
enum {
    DEPOT_CLOSURES = 1,
    DEPOT_NAMES,
    DEPOT_PACKAGE,
    DEPOT_PATH_KEY,
    DEPOT_CPATH_KEY,
    DEPOT_PATH,
    DEPOT_CPATH,
    DEPOT_VALUES = DEPOT_CPATH
};

struct depot {
    bool closed;
    struct list claims;
    struct blob *paths;
    const void *path, *cpath; /* the strings that `paths` was made from */
    struct blob *code_by_closure[CODE_SLOTS];
};

/* Leaves its userdata on the stack. Raises after depot_close. */
struct depot *depot_push(lua_State *L);
struct depot *depot_get(lua_State *L);

/* Releases all that the state still holds. The state's owner calls it from the last finalizer:
 * Lua does not finalize a handle that another finalizer made while the state was closing. */
void depot_close(lua_State *L);
