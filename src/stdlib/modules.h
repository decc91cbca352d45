/* A task's `require`. It keeps C libraries loaded, and tells the pool what loading has cost. */
#pragma once

#include <lua.h>
#include <stdbool.h>

void modules_install(lua_State *L);

/* Whether the function at that level of the stack is `require`, and whether one at any level is. */
bool modules_is_require_at(lua_State *L, int level);
bool modules_are_loading(lua_State *L);

/* Whether the state has a C library that tidepool does not know. If so, it keeps them all loaded,
 * even through a whole lua_close. */
bool modules_pin_if_unknown(lua_State *L);
