#include "value/depot.h"

#include "value/error.h"
#include "value/handle.h"
#include "value/weak_table.h"

static const char depot_key;

static void create(lua_State *L)
{
    struct depot *depot = lua_newuserdatauv(L, sizeof *depot, DEPOT_VALUES);
    *depot = (struct depot){0};
    list_init(&depot->claims);
    push_weak_table(L, "v");
    lua_setiuservalue(L, -2, DEPOT_CLOSURES);
    push_weak_table(L, "k");
    lua_setiuservalue(L, -2, DEPOT_NAMES);
    /* A finalizer may have made one while we allocated. */
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &depot_key) != LUA_TUSERDATA) {
        lua_copy(L, -2, -1);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &depot_key);
    }
    lua_remove(L, -2);
}

struct depot *depot_push(lua_State *L)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &depot_key) != LUA_TUSERDATA) {
        lua_pop(L, 1);
        create(L);
    }
    struct depot *depot = lua_touserdata(L, -1);
    if (depot->closed) {
        error_raise(L, OUTCOME_CLOSED, "tidepool cannot be used: this Lua state is closing");
    }
    return depot;
}

struct depot *depot_get(lua_State *L)
{
    struct depot *depot = depot_push(L);
    lua_pop(L, 1);
    return depot;
}

void depot_close(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &depot_key);
    struct depot *depot = lua_touserdata(L, -1);
    lua_pop(L, 1);
    if (!depot || depot->closed) {
        return;
    }
    depot->closed = true;
    for (struct list *link; (link = list_pop(&depot->claims));) {
        claim_release(CONTAINER_OF(link, struct claim, link));
    }
    blob_release(depot->paths);
    for (int slot = 0; slot < CODE_SLOTS; slot++) {
        blob_release(depot->code_by_closure[slot]);
    }
}
