/* Lua's table keys as keys of a hash table: as in Lua, 1.0 is 1. */
#pragma once

#include "os/hash_table.h"

#include <lua.h>

enum { KEY_STRING, KEY_INTEGER, KEY_REAL, KEY_BOOLEAN };

union key_bytes {
    lua_Integer integer;
    lua_Number real;
};

/* The key points into `storage`, or into the string. False for NaN, and for what is no string,
 * number or boolean. */
bool read_key(lua_State *L, int index, union key_bytes *storage, struct key *key);
void push_key(lua_State *L, const struct key *key);
