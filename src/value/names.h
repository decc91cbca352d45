/* Values that travel by name. A name is a module and up to two keys, each ended by a NUL. */
#pragma once

#include "base/blob.h"
#include "value/seen.h"

#include <lua.h>

/* Marks every loaded module that is a table or userdata; with `fields`, the tables in them too. */
void names_mark(lua_State *L, struct seen *seen, bool fields);

/* Each pushes the name of the value at the absolute `index`, or returns false. */
bool name_recall(lua_State *L, int index);
bool name_search(lua_State *L, int index);

/* True if the module is in every state, so that no search path is needed. */
bool name_is_standard(const char *name);

/* Pushes the value, loading its module if need be, or raises `transfer`. */
void name_resolve(lua_State *L, const char *name, size_t size, const struct blob *paths);
