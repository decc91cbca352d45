/* Keeps luv from ending the process. By itself it calls `exit` when a callback raises, which a stop
 * does too. In a task, such an error fails that task and ends its loop. */
#pragma once

#include <lua.h>

/* The module and the path of its library are on top of the stack, and stay there. */
void luv_adopt(lua_State *L);

/* Stands in for uv.spawn, so that a stop ends the command. */
int luv_spawn(lua_State *L);
