#include "names/load_order.h"

#include "base/clock.h"

#include <lualib.h>
#include <stdbool.h>

enum { DEEPEST_REQUIRE = 400 };

/* Tables by a module's name. The first has the last rank that was given at 1. */
static const char ranks_key, reloads_key;

static void push_table(lua_State *L, const void *key)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) == LUA_TNIL) {
        lua_newtable(L);
        lua_copy(L, -1, -2);
        lua_rawsetp(L, LUA_REGISTRYINDEX, key);
    }
}

/* Pops the name. A rank is negative until its module is stored, and one that is loaded again gets
 * a new one. */
static void give_rank(lua_State *L, int ranks, bool is_stored)
{
    int name = lua_gettop(L);
    lua_pushvalue(L, name);
    lua_rawget(L, ranks);
    lua_Integer rank = lua_tointeger(L, -1);
    lua_pushvalue(L, name);
    if (lua_type(L, name) == LUA_TSTRING && (is_stored || lua_rawget(L, 1) == LUA_TNIL)) {
        if (rank > 0) {
            push_table(L, &reloads_key);
            lua_pushvalue(L, name);
            lua_pushinteger(L, clock_now());
            lua_rawset(L, -3);
        }
        if (rank >= 0) {
            lua_rawgeti(L, ranks, 1);
            rank = -(lua_tointeger(L, -1) + 1);
            lua_pushinteger(L, -rank);
            lua_rawseti(L, ranks, 1);
        }
        lua_pushvalue(L, name);
        lua_pushinteger(L, is_stored ? -rank : rank);
        lua_rawset(L, ranks);
    }
    lua_settop(L, name - 1);
}

/* Modules rank by when they began to load, since one may prepare what those that it requires will
 * see. So those that are still loading go first. Their `require`s are the C functions on the stack
 * that have the package table as their first upvalue. package.loaded and the name are at 1 and 2.
 */
void load_order_note(lua_State *L)
{
    int top = lua_gettop(L);
    push_table(L, &ranks_key);
    lua_pushliteral(L, LUA_LOADLIBNAME);
    lua_rawget(L, 1);
    lua_Debug frame;
    int level = 1;
    while (level < DEEPEST_REQUIRE && lua_getstack(L, level, &frame)) {
        level++;
    }
    for (; --level > 0 && lua_getstack(L, level, &frame); lua_settop(L, top + 2)) {
        lua_getinfo(L, "f", &frame);
        if (lua_iscfunction(L, -1) && lua_getupvalue(L, -1, 1) && lua_rawequal(L, -1, top + 2) &&
            lua_getlocal(L, &frame, 1)) {
            give_rank(L, top + 1, false);
        }
    }
    lua_pushvalue(L, 2);
    give_rank(L, top + 1, true);
    lua_settop(L, top);
}

static lua_Integer look_up(lua_State *L, const void *key, const char *module)
{
    int top = lua_gettop(L);
    bool is_noted =
        lua_rawgetp(L, LUA_REGISTRYINDEX, key) == LUA_TTABLE && lua_getfield(L, -1, module);
    lua_Integer value = is_noted ? lua_tointeger(L, -1) : 0;
    lua_settop(L, top);
    return value;
}

lua_Integer load_order_rank(lua_State *L, const char *module)
{
    lua_Integer rank = look_up(L, &ranks_key, module);
    return rank < 0 ? -rank : rank;
}

int64_t load_order_reloaded_at(lua_State *L, const char *module)
{
    return look_up(L, &reloads_key, module);
}
