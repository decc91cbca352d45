/* A Lua function's bytecode, with debug information, labelled with its file:line. */
#pragma once

#include "base/blob.h"

#include <lua.h>

/* A new blob of the Lua function on top of the stack, or NULL when out of memory. */
struct blob *code_dump(lua_State *L, const char *label);

/* The code of the Lua function at the absolute `index`, borrowed until Lua next runs. */
struct blob *code_of(lua_State *L, int index);

/* Only the cached code, if this very closure was sent lately. Raises only if there is no cache. */
struct blob *code_recall(lua_State *L, int index);

/* A blob that only says where the function at `index` was defined. NULL when out of memory. */
struct blob *code_label_only(lua_State *L, int index);
