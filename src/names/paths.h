/* Where a state's modules come from: its package.path (the blob's label), its package.cpath (the
 * bytes), and its other loaders (`more`; see loaders.h). */
#pragma once

#include "base/blob.h"
#include "value/transfer_cache.h"

#include <lua.h>

/* Borrowed until the next call. NULL if the state has no such paths. */
struct blob *paths_current(lua_State *L);
struct blob *paths_in(lua_State *L, struct transfer_cache *cache); /* the same, sooner */

/* Makes `require` look in `paths`. They replace what the state has if that is still `previous`, or
 * if `previous` is NULL; what someone has changed since is kept behind them. */
void paths_apply(lua_State *L, const struct blob *paths, const struct blob *previous);

/* Calls `require`, looking in `paths` first, and pushes the module. `paths` may be NULL. */
void paths_require(lua_State *L, const char *module, const struct blob *paths);

/* Names of modules, each ended by a NUL. */
struct module_list {
    const char *names;
    size_t size;
};

/* Requires those that are not loaded. One that raises must neither end the hand-over, which may
 * have other names for its values, nor run twice. So its error waits for paths_require. False if
 * any has raised. */
bool paths_require_all(lua_State *L, struct module_list modules, const struct blob *paths);

/* Makes the function on top of the stack, which it pops, the `require` for paths_require. */
void paths_set_require(lua_State *L);
