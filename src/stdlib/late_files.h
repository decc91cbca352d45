/* Lua does not finalize what a finalizer makes while the state closes. A process flushes such a
 * file when it exits, but a task would lose its text and keep its descriptor. */
#pragma once

#include <lua.h>

void late_files_install(lua_State *L);
void late_files_close(lua_State *L);
