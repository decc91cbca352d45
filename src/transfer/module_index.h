/* Values that belong to a loaded module, and how they travel by name.
 *
 * A name is the module and up to two keys, each ended by a NUL. A module is indexed once, as it
 * enters package.loaded, so what a script stores in it afterwards is the script's own. */
#pragma once

#include "os/blob.h"

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

/* The module's name and the module are on top of the stack, and stay. */
void module_index_add(lua_State *L);

/* Indexes what has entered package.loaded unseen. */
void module_index_refresh(lua_State *L);

/* Pushes the name of the value at the absolute index, or nil. NULL also if its module is no longer
 * the one that is loaded. */
const char *module_index_push_name(lua_State *L, int index);

/* Of the value at the absolute index: a function's code, and of anything else only its type. */
uint64_t fingerprint_of(lua_State *L, int index);

/* Pushes the value of that name, or raises `transfer`. `paths` may be NULL. */
void module_index_resolve(lua_State *L, const char *name, size_t size, uint64_t fingerprint,
                          const struct blob *paths);

/* A new blob, with package.path as its label and package.cpath as its bytes; or NULL. */
struct blob *paths_copy(lua_State *L);

/* Calls the state's own `require`, which first looks in these paths unless they are NULL. Pushes
 * the module or the error, and raises only a stop or a memory error. */
bool module_try_require(lua_State *L, const char *module, const char *path, const char *cpath);
void module_require(lua_State *L, const char *module);

/* Replaces the C function on top of the stack with `stand_in`, which has it as its first upvalue,
 * and which other states take for the same. */
void stand_in_wrap(lua_State *L, lua_CFunction stand_in);

/* The C function at the absolute index, or the one that it stands in for. */
lua_CFunction stand_in_unwrap(lua_State *L, int index);
