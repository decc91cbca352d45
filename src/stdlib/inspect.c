#include "stdlib/inspect.h"

#include "base/hash.h"
#include "stdlib/known_modules.h"
#include "stdlib/library.h"
#include "value/error.h"
#include "value/handle.h"

struct walk {
    lua_State *L;
    int met, backlog; /* stack indices of a set and of a list */
    lua_Integer backlog_length;
    bool digests;
};

static struct walk begin_walk(lua_State *L, bool digests)
{
    error_need_stack(L, LUA_MINSTACK);
    lua_newtable(L);
    lua_newtable(L);
    return (struct walk){L, lua_gettop(L) - 1, lua_gettop(L), 0, digests};
}

/* Of the value on top of the stack, by what does not depend on addresses. */
static uint64_t shallow_digest(lua_State *L)
{
    int type = lua_type(L, -1);
    uint64_t bits = (uint64_t)lua_toboolean(L, -1);
    if (type == LUA_TSTRING) {
        bits = hash_bytes(lua_tostring(L, -1), (size_t)lua_rawlen(L, -1));
    } else if (type == LUA_TNUMBER) {
        memcpy(&bits, &(double){lua_tonumber(L, -1)}, sizeof(double));
        bits += (uint64_t)lua_tointeger(L, -1) + (uint64_t)lua_isinteger(L, -1);
    } else if (lua_iscfunction(L, -1)) {
        bits = (uintptr_t)lua_tocfunction(L, -1);
    } else if (type == LUA_TFUNCTION) {
        lua_Debug function;
        lua_pushvalue(L, -1);
        lua_getinfo(L, ">S", &function);
        bits = hash_seeded((uint64_t)function.linedefined << 16, function.short_src,
                           strlen(function.short_src));
    }
    return hash_mix(bits + (uint64_t)type * GOLDEN_RATIO);
}

/* Pops a value, and queues it if it is new. */
static uint64_t meet(struct walk *walk)
{
    lua_State *L = walk->L;
    uint64_t digest = walk->digests ? shallow_digest(L) : 0;
    if (lua_type(L, -1) >= LUA_TTABLE) {
        lua_pushvalue(L, -1);
        if (lua_rawget(L, walk->met) == LUA_TNIL) {
            lua_pushvalue(L, -2);
            lua_pushboolean(L, true);
            lua_rawset(L, walk->met);
            lua_pushvalue(L, -2);
            lua_rawseti(L, walk->backlog, ++walk->backlog_length);
        }
        lua_pop(L, 1);
    }
    lua_pop(L, 1);
    return digest;
}

static uint64_t meet_parts(struct walk *walk, int object)
{
    lua_State *L = walk->L;
    uint64_t sum = lua_getmetatable(L, object) ? meet(walk) : 0;
    if (lua_istable(L, object)) {
        for (lua_pushnil(L); lua_next(L, object);) {
            uint64_t value = meet(walk);
            lua_pushvalue(L, -1);
            sum += hash_mix(3 * value + meet(walk));
        }
    }
    for (int i = 1; lua_isfunction(L, object) && lua_getupvalue(L, object, i); i++) {
        sum = hash_mix(sum) + meet(walk);
    }
    for (int i = 1;
         lua_type(L, object) == LUA_TUSERDATA && lua_getiuservalue(L, object, i) != LUA_TNONE;
         i++) {
        sum = hash_mix(sum) + meet(walk);
    }
    return sum;
}

/* Leaves the next object just above the walk's own tables. */
static bool take_next(struct walk *walk)
{
    lua_settop(walk->L, walk->backlog);
    return walk->backlog_length > 0 && lua_rawgeti(walk->L, walk->backlog, walk->backlog_length--);
}

static bool is_harmless(lua_State *L, int object)
{
    const luaL_Stream *stream = luaL_testudata(L, object, LUA_FILEHANDLE);
    if (stream) {
        return stream->f == stdin || stream->f == stdout || stream->f == stderr;
    }
    const struct handle *handle = handle_at(L, object);
    return handle ? handle_is_borrowed(handle)
                  : lua_tothread(L, object) == L ||
                        lua_touserdata(L, object) == library_current()->generator.bytes;
}

bool inspect_is_self_contained(lua_State *L)
{
    lua_newtable(L);
    int known = lua_gettop(L);
    struct walk walk = begin_walk(L, false);
    int object = walk.backlog + 1;
    lua_pushvalue(L, LUA_REGISTRYINDEX);
    meet(&walk);
    lua_pushliteral(L, "");
    lua_pushnil(L);
    lua_pushboolean(L, true);
    lua_pushinteger(L, 0);
    lua_pushlightuserdata(L, NULL);
    for (; lua_gettop(L) >= object; lua_pop(L, 1)) {
        meet_parts(&walk, lua_gettop(L)); /* the metatables of whole types */
    }
    bool is_self_contained = true;
    while (is_self_contained && take_next(&walk)) {
        meet_parts(&walk, object);
        if (known_modules_own(L, object)) {
            lua_pushvalue(L, object);
            lua_rawseti(L, known, (lua_Integer)lua_rawlen(L, known) + 1);
        } else if (lua_type(L, object) > LUA_TFUNCTION ||
                   luaL_getmetafield(L, object, "__gc") != LUA_TNIL) {
            is_self_contained = is_harmless(L, object);
        }
    }
    lua_settop(L, known);
    return is_self_contained;
}

uint64_t inspect_digest(lua_State *L)
{
    int module = lua_gettop(L);
    struct walk walk = begin_walk(L, true);
    /* Other modules, the globals among them, have their own. */
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_pushvalue(L, -1);
    lua_pushboolean(L, true);
    lua_rawset(L, walk.met);
    for (lua_pushnil(L); lua_next(L, -2);) {
        bool is_other = !lua_rawequal(L, -1, module) && lua_istable(L, -1);
        if (is_other) {
            lua_pushboolean(L, true);
            lua_rawset(L, walk.met);
        } else {
            lua_pop(L, 1);
        }
    }
    lua_pushvalue(L, module);
    uint64_t sum = meet(&walk);
    while (take_next(&walk)) {
        sum += hash_mix(meet_parts(&walk, walk.backlog + 1));
    }
    lua_settop(L, module);
    return sum;
}
