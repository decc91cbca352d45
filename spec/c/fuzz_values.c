/* The input chooses a graph of Lua values, which must come back from a parcel alike. It must
 * also pass the check that a worker process's parcels get. */
#include "c/check.h"
#include "process/check.h"

#include <lualib.h>

static int round_trip(lua_State *L)
{
    struct parcel parcel = {0};
    parcel_pack(L, lua_gettop(L), &(struct sending){"value", "sent"}, &parcel);
    CHECK(!parcel_check(&parcel, TRUST_POINTERS));
    int count = parcel_unpack(L, &parcel, false);
    parcel_clear(&parcel);
    return count;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static lua_State *L;
    if (!L) {
        L = luaL_newstate();
        luaL_openlibs(L);
        CHECK(!luaL_loadstring(L, "local graphs, round_trip, input = require 'graphs', ...\n"
                                  "local next_byte = input:gmatch '.'\n"
                                  "local graph = graphs.build(function(limit)\n"
                                  "  return (next_byte() or '0'):byte() % limit + 1\n"
                                  "end)\n"
                                  "return graphs.are_alike(graph, round_trip(graph))"));
    }
    lua_settop(L, 1);
    lua_pushvalue(L, 1);
    lua_pushcfunction(L, round_trip);
    lua_pushlstring(L, (const char *)data, size);
    lua_call(L, 2, 1);
    CHECK(lua_toboolean(L, -1));
    return 0;
}
