/* A task works on copies. If it returns nothing, and has changed what it was given, it was most
 * likely the body of a loop, whose work is now lost. Stack indices here are absolute. */
#pragma once

#include <lua.h>
#include <stdbool.h>

/* Before the call: pushes what the next two need, or nil. The arguments are the `count` values on
 * top of the stack, and `role` is their name. */
void writes_watch(lua_State *L, int function, int count, const char *role);

/* After a call that has returned nothing. Raises `transfer` for a local. For a global, an
 * argument or a helper's write, it gives the pool's one warning to `warn`, if that is not NULL. */
typedef void write_warner(const char *text);
void writes_check(lua_State *L, int list, write_warner *warn);

/* lua_call with those two around it. */
void writes_call(lua_State *L, int arguments, int results, const char *role, write_warner *warn);

/* For --stats: the name of a local table that the function or its helpers have changed, or NULL. */
const char *writes_push_memo(lua_State *L, int function);
