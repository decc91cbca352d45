/* What transfers keep in one lua_State: its handles, and caches. Made on first use, so a task that
 * deals only in plain data has none. */
#pragma once

#include "base/blob.h"
#include "base/list.h"

#include <lua.h>

enum { CODE_SLOTS = 64 };

/* Its user values. */
enum {
    CACHE_CLOSURES = 1,
    CACHE_NAMES,
    CACHE_PACKAGE,
    CACHE_PATH_KEY,
    CACHE_CPATH_KEY,
    CACHE_PATH,
    CACHE_CPATH,
    CACHE_VALUES = CACHE_CPATH
};

struct transfer_cache {
    bool closed;
    struct list claims;
    ptrdiff_t external_floor; /* the least external memory seen since the last collection for it */
    int descriptors_floor;    /* likewise */
    struct blob *paths;
    const void *path, *cpath; /* the strings that `paths` was made from */
    struct blob *code_by_closure[CODE_SLOTS + 1];
};

/* Leaves its userdata on the stack. Raises after transfer_cache_close. */
struct transfer_cache *transfer_cache_push(lua_State *L);
struct transfer_cache *transfer_cache_get(lua_State *L);

/* Releases all that the state still holds. The state's owner calls it from the last finalizer:
 * Lua does not finalize a handle that another finalizer made while the state was closing. */
void transfer_cache_close(lua_State *L);
