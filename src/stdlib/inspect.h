/* Walks over all that a state, or one module, can reach. These may raise a memory error. */
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

/* True if nothing in the state may own something outside it: it has no coroutine, no table with a
 * finalizer, and no userdata but those that every state has, borrowed handles, and the objects of
 * known modules. Pushes a list of the last. */
bool inspect_is_self_contained(lua_State *L);

/* Of the module on top of the stack. Equal for two loads that left the same behind. */
uint64_t inspect_digest(lua_State *L);
