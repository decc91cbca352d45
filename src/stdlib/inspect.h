/* Walks over all that a state can reach. It may raise a memory error. */
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

/* True if nothing in the state may own something outside it: it has no coroutine, no external
 * string, no table with a finalizer, and no userdata but those that every state has, borrowed
 * handles, and the objects of known modules. Pushes a list of the last. */
bool inspect_is_self_contained(lua_State *L);
