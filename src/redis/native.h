/* src/redis: the C half of tidepool.redis: connections, and MessagePack. It is a module of its own,
 * and uses the core only through Lua. lua/types/redis_native.lua describes these functions.
 *
 * Who owns what: a connection is a userdata, which only its own state uses.
 *
 * Invariants:
 * - Nothing raises while a buffer or a reply of a library is held.
 * - Stored bytes are never trusted: what cannot be decoded is an error for that job alone. */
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
