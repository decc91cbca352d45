/* Shared tables: the userdata through which Lua reads a frozen graph. */
#pragma once

#include <lua.h>
#include <stdbool.h>

int shared_share(lua_State *L);
int shared_copy(lua_State *L);
int shared_copy_all(lua_State *L); /* (struct frozen) Gives a list of all its tables. */
bool shared_is(lua_State *L, int index);

/* Its objects are frozen tables. */
extern const struct handle_type shared_type;
