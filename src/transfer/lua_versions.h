/* The releases of Lua that tidepool accepts, and what differs between them. */
#pragma once

#include <lauxlib.h>
#include <stdbool.h>
#include <string.h>

#if LUA_VERSION_NUM < 504 || LUA_VERSION_RELEASE_NUM < 50404
#error                                                                                             \
    "tidepool needs Lua 5.4.4 or later: before that, a finalizer can keep a task from being stopped"
#endif

/* Lua 5.5 has the same limit, but keeps it out of its headers. */
#ifdef LUAI_MAXSTACK
enum { MOST_STACK_SLOTS = LUAI_MAXSTACK };
#else
enum { MOST_STACK_SLOTS = 1000000 };
#endif

/* lua_pushexternalstring: such a string owns memory outside its state, and has no finalizer. */
enum { HAS_EXTERNAL_STRINGS = LUA_VERSION_NUM >= 505 };

static inline lua_State *create_lua_state(lua_Alloc allocate, void *data)
{
#if LUA_VERSION_NUM >= 505
    return lua_newstate(allocate, data, luaL_makeseed(NULL));
#else
    return lua_newstate(allocate, data);
#endif
}

struct dump_target {
    lua_Writer write;
    void *data;
};

static inline int dump_to_target(lua_State *L)
{
    const struct dump_target *target = lua_touserdata(L, 1);
    lua_pushboolean(L, lua_dump(L, target->write, target->data, false) == 0);
    return 1;
}

/* Dumps the function on top of the stack, and never raises. In Lua 5.5, lua_dump allocates. */
static inline bool dump_function(lua_State *L, lua_Writer write, void *data)
{
    if (LUA_VERSION_NUM < 505) {
        return lua_dump(L, write, data, false) == 0;
    }
    if (!lua_checkstack(L, 3)) {
        return false;
    }
    lua_pushcfunction(L, dump_to_target);
    lua_pushlightuserdata(L, &(struct dump_target){write, data});
    lua_pushvalue(L, -3);
    bool is_whole = lua_pcall(L, 2, 1, 0) == LUA_OK && lua_toboolean(L, -1);
    lua_pop(L, 1);
    return is_whole;
}

/* Returns the previous pause. */
static inline int set_collector_pause(lua_State *L, int pause)
{
#if LUA_VERSION_NUM >= 505
    return lua_gc(L, LUA_GCPARAM, LUA_GCPPAUSE, pause);
#else
    return lua_gc(L, LUA_GCSETPAUSE, pause);
#endif
}

static inline int close_thread(lua_State *coroutine, lua_State *from)
{
#if LUA_VERSION_RELEASE_NUM >= 50406
    return lua_closethread(coroutine, from);
#elif LUA_VERSION_RELEASE_NUM == 50405
    return lua_resetthread(coroutine, from);
#else
    (void)from;
    return lua_resetthread(coroutine);
#endif
}

/* As file:write shows it. In Lua 5.4 that adds no ".0", unlike tostring. */
static inline void push_float_as_written(lua_State *L, int index)
{
#if LUA_VERSION_NUM >= 505
    lua_pushvalue(L, index);
#else
    char digits[64];
    lua_number2str(digits, sizeof digits, lua_tonumber(L, index));
    lua_pushstring(L, digits);
#endif
}

/* What a failed file:write returns. Lua 5.5 adds the count. */
static inline int push_write_failure(lua_State *L, size_t written)
{
    int results = luaL_fileresult(L, 0, NULL);
    if (LUA_VERSION_NUM >= 505) {
        lua_pushinteger(L, (lua_Integer)written);
        results++;
    }
    return results;
}
