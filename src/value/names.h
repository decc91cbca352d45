/* Values that travel by name. A name is a byte that counts its parts, then a module and up to two
 * keys, each ended by a NUL. A value with several names sends a few, the likeliest first, since
 * some may be aliases that only this side has. */
#pragma once

#include "base/blob.h"
#include "value/seen.h"

#include <lua.h>

/* Marks every loaded module that is a table or userdata; with `fields`, the tables in them too. */
void names_mark(lua_State *L, struct seen *seen, bool fields);

/* Each pushes the names of the value at the absolute `index`, or returns false. */
bool name_recall(lua_State *L, int index);
bool name_search(lua_State *L, int index);

/* False if the Lua function at the absolute `index` was in no module when the present modules were
 * first asked about. Cheaper than a search. */
bool name_is_possible(lua_State *L, int index);

/* False if their modules are in every state. */
bool names_need_paths(const char *names, size_t size);

/* Pushes the value, loading its module if need be, or raises `transfer`. */
void name_resolve(lua_State *L, const char *names, size_t size, const struct blob *paths);
