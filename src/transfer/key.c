#include "transfer/key.h"

#include <math.h>
#include <string.h>

bool read_key(lua_State *L, int index, union key_bytes *storage, struct key *key)
{
    int type = lua_type(L, index);
    int is_integer;
    if (type == LUA_TSTRING) {
        size_t size;
        const char *text = lua_tolstring(L, index, &size);
        *key = key_of(KEY_STRING, text, size);
    } else if (type == LUA_TBOOLEAN) {
        storage->integer = lua_toboolean(L, index);
        *key = key_of(KEY_BOOLEAN, storage, sizeof *storage);
    } else if (type == LUA_TNUMBER && !isnan(lua_tonumber(L, index))) {
        storage->integer = lua_tointegerx(L, index, &is_integer);
        if (!is_integer) {
            storage->real = lua_tonumber(L, index);
        }
        *key = key_of(is_integer ? KEY_INTEGER : KEY_REAL, storage, sizeof *storage);
    } else {
        return false;
    }
    return true;
}

void push_key(lua_State *L, const struct key *key)
{
    if (key->kind == KEY_STRING) {
        lua_pushlstring(L, key->bytes, key->size);
        return;
    }
    union key_bytes value;
    memcpy(&value, key->bytes, sizeof value);
    if (key->kind == KEY_BOOLEAN) {
        lua_pushboolean(L, value.integer != 0);
    } else if (key->kind == KEY_INTEGER) {
        lua_pushinteger(L, value.integer);
    } else {
        lua_pushnumber(L, value.real);
    }
}
