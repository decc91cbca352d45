#define _GNU_SOURCE /* for getentropy */
#include "redis/native.h"

#include "state/module_search.h"
#include "tidepool.h"

#include <string.h>
#include <sys/random.h>
#include <unistd.h>

TIDEPOOL_API int luaopen_tidepool_redis(lua_State *L);

#ifndef TIDEPOOL_HIREDIS

int luaopen_tidepool_redis(lua_State *L)
{
    return luaL_error(L, "tidepool.redis was built without hiredis and msgpack-c. Install them "
                         "(Debian's libhiredis-dev and libmsgpack-dev), and build tidepool again");
}

#else

static int random_name(lua_State *L)
{
    unsigned char bytes[10];
    char text[2 * sizeof bytes];
    if (getentropy(bytes, sizeof bytes) != 0) {
        return luaL_error(L, "the system gives no random numbers");
    }
    for (size_t i = 0; i < sizeof text; i++) {
        text[i] = "0123456789abcdef"[bytes[i / 2] >> i % 2 * 4 & 15];
    }
    lua_pushlstring(L, text, sizeof text);
    return 1;
}

static int process_name(lua_State *L)
{
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    lua_pushfstring(L, "%s:%d", host, (int)getpid());
    return 1;
}

enum { CORE = 1, NATIVE, LOADED }; /* its upvalues */

/* (name) Gives a file of lua/redis, whose chunk gets `core`, `native` and this function. */
static int import(lua_State *L)
{
    const char *name = luaL_checkstring(L, 1);
    if (lua_getfield(L, lua_upvalueindex(LOADED), name) != LUA_TNIL) {
        return 1;
    }
    const struct built_in *part = built_ins;
    while (part->name && strcmp(part->name, name) != 0) {
        part++;
    }
    luaL_argcheck(L, part->name, 1, "no such part");
    if (luaL_loadbuffer(L, part->source, strlen(part->source),
                        lua_pushfstring(L, "=tidepool:redis/%s", name))) {
        return lua_error(L);
    }
    lua_pushvalue(L, lua_upvalueindex(CORE));
    lua_pushvalue(L, lua_upvalueindex(NATIVE));
    lua_getfield(L, LUA_REGISTRYINDEX, "tidepool.redis");
    lua_call(L, 3, 1);
    lua_pushvalue(L, -1);
    lua_setfield(L, lua_upvalueindex(LOADED), name);
    return 1;
}

int luaopen_tidepool_redis(lua_State *L)
{
    static const luaL_Reg native[] = {{"connect", connection_open},    {"await", connection_await},
                                      {"encode", values_encode},       {"decode", values_decode},
                                      {"sort_keys", values_sort_keys}, {"random_name", random_name},
                                      {"process_name", process_name},  {NULL, NULL}};
    lua_getglobal(L, "require");
    lua_pushliteral(L, "tidepool");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, "_VERSION");
    const char *version = lua_tostring(L, -1);
    if (!version || strcmp(version, "tidepool " TIDEPOOL_VERSION) != 0 ||
        lua_getfield(L, LUA_REGISTRYINDEX, "tidepool.core") != LUA_TFUNCTION) {
        return luaL_error(
            L, "this tidepool.redis is of version " TIDEPOOL_VERSION ", but the core is %s",
            version);
    }
    lua_call(L, 0, 1);
    values_open(L);
    luaL_newlibtable(L, native);
    luaL_setfuncs(L, native, 0);
    lua_pushinteger(L, MOST_BYTES);
    lua_setfield(L, -2, "most_bytes");
    lua_newtable(L);
    lua_pushcclosure(L, import, 3);
    lua_pushvalue(L, -1);
    lua_setfield(L, LUA_REGISTRYINDEX, "tidepool.redis");
    lua_pushliteral(L, "init");
    lua_call(L, 1, 1);
    return 1;
}

#endif
