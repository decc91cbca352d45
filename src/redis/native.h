/* The C half of tidepool.redis, a module of its own that uses nothing of the core but through Lua.
 * lua/types/redis_native.lua describes these functions. */
#pragma once

#include <lauxlib.h>

enum { MOST_BYTES = 16 << 20 }; /* of a job's arguments, or of its outcome */
enum { DEEPEST = 30 };          /* msgpack-c reads 32 levels, and an outcome has two of its own */

int connection_open(lua_State *L);
int connection_await(lua_State *L);

void values_open(lua_State *L);
int values_sort_keys(lua_State *L);
int values_encode(lua_State *L);
int values_decode(lua_State *L);
