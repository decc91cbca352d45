/* The process's set of C functions that touch nothing outside their state. A module that calls only
 * those as it loads comes out the same each time. */
#pragma once

#include <lua.h>
#include <stdbool.h>

void pure_functions_add(lua_CFunction function); /* NULL is harmless */
void pure_functions_add_all(lua_State *L);       /* of the table on top of the stack */
bool pure_functions_include(lua_CFunction function);
