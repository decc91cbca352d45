/* An application may have a copy of Lua that it does not export, and then the library runs on
 * another. Each has its own static data, and perhaps its own way to raise, so a state works with
 * only one. Lua does not say which made a state, but the functions of its base library do. */
#include "bind/bind.h"

#include "base/console.h"

#include <lualib.h>

/* A program may replace or remove some, so one that is ours is proof, and a few others are needed.
 */
static const char *const witnesses[] = {"error",  "ipairs", "next", "rawequal",
                                        "rawget", "select", "type"};
enum { WITNESSES = sizeof witnesses / sizeof *witnesses, FEWEST_OTHERS = 3 };

/* Without allocating, which could raise. Gives how many are C functions. */
static int find_witnesses(lua_State *L, lua_CFunction found[WITNESSES])
{
    int count = 0;
    lua_pushglobaltable(L);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        for (int i = 0; i < WITNESSES && lua_type(L, -2) == LUA_TSTRING; i++) {
            if (lua_iscfunction(L, -1) && strcmp(lua_tostring(L, -2), witnesses[i]) == 0) {
                found[i] = lua_tocfunction(L, -1);
                count++;
            }
        }
    }
    lua_pop(L, 1);
    return count;
}

static bool find_our_witnesses(lua_CFunction found[WITNESSES])
{
    lua_State *L = luaL_newstate();
    if (!L) {
        return false;
    }
    lua_pushcfunction(L, luaopen_base);
    bool is_open = lua_pcall(L, 0, 0, 0) == LUA_OK && find_witnesses(L, found) == WITNESSES;
    lua_close(L);
    return is_open;
}

bool is_foreign_state(lua_State *L)
{
    lua_CFunction theirs[WITNESSES] = {NULL};
    lua_CFunction ours[WITNESSES] = {NULL};
    if (!lua_checkstack(L, 3) || is_task_state(L) || transfer_cache_find(L) ||
        find_witnesses(L, theirs) < FEWEST_OTHERS || !find_our_witnesses(ours)) {
        return false;
    }
    for (int i = 0; i < WITNESSES; i++) {
        if (theirs[i] == ours[i]) {
            return false;
        }
    }
    return true;
}

const char foreign_state_problem[] =
    "this lua_State belongs to another copy of Lua than the one that tidepool is linked with: "
    "link libtidepool.a, or compile the amalgamation, with the application's own Lua";

/* By the state's own `error`, since our Lua could not reach a pcall of the other. */
int refuse_foreign_state(lua_State *L)
{
    lua_CFunction theirs[WITNESSES] = {NULL};
    find_witnesses(L, theirs);
    if (!theirs[0]) {
        console_warn(foreign_state_problem);
        return 0;
    }
    lua_settop(L, 0);
    lua_pushstring(L, foreign_state_problem);
    return theirs[0](L);
}
