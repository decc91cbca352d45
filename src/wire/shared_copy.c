/* Both ways go through a Lua state of their own, so that there is one builder of frozen tables. */
#include "wire/codec.h"

#include "shared/frozen.h"

static int pack_table(lua_State *L)
{
    struct parcel *parcel = lua_touserdata(L, 2);
    lua_pushcfunction(L, shared_copy_all);
    lua_pushvalue(L, 1);
    lua_call(L, 1, 1);
    parcel_pack(L, 1, &(struct sending){"table", "shared", .from_sandbox = true}, parcel);
    return 0;
}

static int freeze_parcel(lua_State *L)
{
    const struct frozen_table **table = lua_touserdata(L, 2);
    parcel_unpack(L, lua_touserdata(L, 1), 0);
    luaL_checktype(L, -1, LUA_TTABLE);
    lua_replace(L, 1);
    lua_settop(L, 1);
    *table = frozen_create(L, true);
    return 0;
}

static bool run(lua_CFunction function, const void *from, void *to)
{
    lua_State *L = luaL_newstate();
    if (!L) {
        return false;
    }
    lua_gc(L, LUA_GCSTOP);
    lua_pushcfunction(L, function);
    lua_pushlightuserdata(L, (void *)from);
    lua_pushlightuserdata(L, to);
    bool succeeded = lua_pcall(L, 2, 0, 0) == LUA_OK;
    lua_close(L);
    return succeeded;
}

bool shared_to_parcel(const struct frozen *frozen, struct parcel *empty)
{
    return run(pack_table, frozen, empty);
}

const struct frozen_table *shared_from_parcel(const struct parcel *parcel)
{
    const struct frozen_table *table = NULL;
    run(freeze_parcel, parcel, &table);
    return table;
}
