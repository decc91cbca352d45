/* tidepool.move: an open file or socket, on its way to one other state. */
#pragma once

#include <lua.h>

int moved_move(lua_State *L);
