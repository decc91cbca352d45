/* Takes the place of those functions of known modules that cannot run on two threads at once, or
 * that start something which a stop must end. */
#pragma once

#include <lua.h>

/* For module_index_adapt_with. */
int thread_safety_adapt(lua_State *L);
