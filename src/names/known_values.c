#include "names/homes.h"

#include "base/hash.h"
#include "names/identity.h"
#include "names/module_index.h"
#include "value/error.h"

#define PATTERN_TYPE "lpeg-pattern"

/* In cjson, two tables of 256 entries and the start of a buffer come before the settings. */
enum {
    JSON_TABLES = 256 * (sizeof(int) + 1),
    JSON_SETTINGS_FROM = JSON_TABLES + sizeof(char *) + 2 * sizeof(int)
};
enum { MOST_PARTS = 3 }; /* of one setting */

bool json_may_be_settings(lua_State *L, int index)
{
    return lua_type(L, index) == LUA_TUSERDATA && lua_rawlen(L, index) > JSON_SETTINGS_FROM;
}

enum known_value known_value_push_home(lua_State *L, int userdata)
{
    int top = lua_gettop(L);
    enum known_value known = UNKNOWN_VALUE;
    if (luaL_getmetafield(L, userdata, "__gc") == LUA_TFUNCTION &&
        home_push(L, top + 1) == LUA_TTABLE && lua_rawgeti(L, -1, HOME_OPENER) == LUA_TSTRING) {
        const char *opener = lua_tostring(L, -1);
        known = strcmp(opener, "luaopen_lpeg") == 0 && luaL_testudata(L, userdata, PATTERN_TYPE)
                    ? LPEG_PATTERN
                : strncmp(opener, "luaopen_cjson", strlen("luaopen_cjson")) == 0 &&
                        json_may_be_settings(L, userdata)
                    ? JSON_SETTINGS
                    : UNKNOWN_VALUE;
        lua_copy(L, top + 2, top + 1);
    }
    lua_settop(L, top + (known != UNKNOWN_VALUE));
    lua_settop(L, top + 1);
    return known;
}

/* ---- cjson. Its setters give the present values, and leave alone what they get nil for. ---- */

/* Pushes a new instance, since the script may have changed the functions of any other. */
static void push_instance(lua_State *L, lua_CFunction opener)
{
    lua_pushcfunction(L, opener);
    lua_call(L, 0, 1);
}

void json_push_new(lua_State *L, lua_CFunction opener)
{
    if (!opener) {
        error_raise(L, OUTCOME_TRANSFER, "cjson has changed on disk: start the program again");
    }
    push_instance(L, opener);
    lua_getfield(L, -1, "encode_max_depth");
    lua_getupvalue(L, -1, 1);
    lua_replace(L, -3);
    lua_pop(L, 1);
}

/* The keys are the setters' names, each followed by the place of an argument. */
void json_push_settings(lua_State *L, lua_CFunction opener, int userdata)
{
    lua_newtable(L);
    int settings = lua_gettop(L);
    push_instance(L, opener);
    for (lua_pushnil(L); lua_next(L, settings + 1); lua_settop(L, settings + 2)) {
        const char *name = lua_tostring(L, -2);
        if (lua_iscfunction(L, -1) && strstr(name, "code_") == name + 2) {
            lua_pushvalue(L, userdata);
            lua_setupvalue(L, -2, 1);
            lua_call(L, 0, MOST_PARTS);
            for (int part = MOST_PARTS; part > 0; part--) {
                lua_pushfstring(L, "%s%d", name, part);
                lua_insert(L, -2);
                lua_rawset(L, settings);
            }
        }
    }
    lua_settop(L, settings);
}

void json_set(lua_State *L, lua_CFunction opener, int userdata)
{
    static const char setters_key;
    int value = lua_gettop(L);
    size_t size;
    const char *key = luaL_checklstring(L, value - 1, &size);
    int part = size > 0 ? key[size - 1] - '0' : 0;
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &setters_key) == LUA_TNIL) {
        lua_newtable(L);
        push_instance(L, opener);
        for (lua_pushnil(L); lua_next(L, value + 3); lua_pop(L, 1)) {
            if (lua_iscfunction(L, -1) && strstr(lua_tostring(L, -2), "code_")) {
                lua_pushlightuserdata(L, (void *)lua_tocfunction(L, -1));
                raw_store(L, value + 2, value + 4);
            }
        }
        lua_pushvalue(L, value + 2);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &setters_key);
        lua_pop(L, 1);
    }
    lua_pushlstring(L, key, size - (size > 0));
    if (part >= 1 && part <= MOST_PARTS && lua_rawget(L, -2) == LUA_TLIGHTUSERDATA) {
        lua_pushvalue(L, userdata);
        lua_pushcclosure(L, (lua_CFunction)lua_touserdata(L, -2), 1);
        lua_settop(L, lua_gettop(L) + part - 1);
        lua_pushvalue(L, value);
        lua_call(L, part, 0);
    }
    lua_settop(L, value - 2);
}

uint64_t json_digest(lua_State *L, int userdata)
{
    return hash_bytes((const char *)lua_touserdata(L, userdata) + JSON_SETTINGS_FROM,
                      (size_t)lua_rawlen(L, userdata) - JSON_SETTINGS_FROM) |
           1;
}

/* ---- LPeg. A pattern starts with its compiled code, which it makes again if that is NULL. The
 * tree that follows holds no address. ---- */

const char *pattern_bytes(lua_State *L, int userdata, size_t *size)
{
    *size = (size_t)lua_rawlen(L, userdata) - sizeof(void *);
    return (const char *)lua_touserdata(L, userdata) + sizeof(void *);
}

void pattern_push_new(lua_State *L, const char *bytes, size_t size)
{
    void **pattern = lua_newuserdatauv(L, sizeof *pattern + size, 1);
    *pattern = NULL;
    memcpy(pattern + 1, bytes, size);
    if (luaL_getmetatable(L, PATTERN_TYPE) == LUA_TNIL) {
        module_try_require(L, "lpeg", NULL, NULL);
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
    if (luaL_getmetatable(L, PATTERN_TYPE) != LUA_TTABLE) {
        error_raise(L, OUTCOME_TRANSFER,
                    "an LPeg pattern cannot arrive where LPeg is not loaded: require it in `init`");
    }
    lua_setmetatable(L, -2);
}
