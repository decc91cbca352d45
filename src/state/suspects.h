/* Which missing globals may have caused an error. Whoever reads the error knows which of them the
 * submitting script defines. */
#pragma once

#include <lua.h>

/* In a message handler: pushes names, each followed by a space, for the error at `index`. */
void suspects_push(lua_State *L, int index);
