/* Descriptions that go with no parcel: of `package`, and of a module as it was loaded. */
#include "transfer/reach.h"

#include "transfer/homes.h"

/* (describer, module, home) */
static int describe_alone(lua_State *L)
{
    enum { MODULE = 2, HOME };
    struct describer *describer = lua_touserdata(L, 1);
    describer_push_slots(describer);
    homes_refresh(L);
    if (describer->module) {
        describe(describer, MODULE, false);
    }
    struct handle *keeper = handle_new(L, &description_type);
    struct description *made = keeper->claim->object = describer_finish(describer);
    if (!describer->module) {
        reach_push_finished(describer, made);
        handle_drop(keeper);
        return 1;
    }
    description_note_keeper(L);
    state_table_push(L, HOMES);
    int homes = lua_gettop(L);
    for (size_t i = 0; i < describer->queued; i++, lua_settop(L, homes)) {
        describer_push_queued(describer, i);
        if (home_push(L, homes + 1) == LUA_TNIL) {
            lua_pushvalue(L, HOME);
            raw_store(L, homes, homes + 1);
        }
    }
    lua_pop(L, 1);
    return 1;
}

/* Pops two values, and pushes one. */
static void call_describer(lua_State *L, enum coverage coverage, const char *module)
{
    struct describer describer;
    describer_init(&describer, L, coverage);
    describer.module = module;
    describer.to_process = true;
    lua_pushcfunction(L, describe_alone);
    lua_pushlightuserdata(L, &describer);
    lua_rotate(L, -4, 2);
    int status = lua_pcall(L, 3, 1, 0);
    describer_free(&describer);
    if (status != LUA_OK) {
        lua_error(L);
    }
}

struct description *reach_of_package(lua_State *L)
{
    reach_push_kept(L, PACKAGE_KEY);
    struct reach *reach = lua_touserdata(L, -1);
    if (!reach || !reach_is_unchanged(L, reach)) {
        lua_pushnil(L);
        call_describer(L, DESCRIBES_PACKAGE, NULL);
        reach = lua_touserdata(L, -1);
        lua_pushvalue(L, -1);
        reach_keep(L, PACKAGE_KEY);
    }
    reach->idle_cycles = 0;
    lua_pop(L, 1);
    return reach->description;
}

void reach_push_baseline(lua_State *L, const char *module, int home)
{
    lua_pushvalue(L, -1);
    lua_pushvalue(L, home);
    call_describer(L, DESCRIBES_MODULE, module);
}
