/* Decides whether a prepared state may become an image. */
#pragma once

#include <lua.h>

/* A lua_CFunction, given the generator of math.random as light userdata. Returns true if nothing
 * that the state can reach may own something outside it: no userdata, coroutine or table with a
 * finalizer, but for those that every state has. */
int inspect_is_self_contained(lua_State *L);
