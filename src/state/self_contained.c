#include "state/modules.h"

#include "state/library.h"
#include "transfer/error.h"
#include "transfer/handle.h"
#include "transfer/lua_versions.h"
#include "transfer/parts.h"
#include "transfer/placeholder.h"

struct walk {
    lua_State *L;
    int met, backlog; /* stack indices of a set and of a list */
    lua_Integer backlog_length;
    bool has_foreign_string;
};

/* An ordinary string's text follows its header, and that of a luaL_Buffer is from the arena. */
static bool is_foreign_string(lua_State *L)
{
    enum { LARGEST_HEADER = 64 };
    void *arena;
    lua_getallocf(L, &arena);
    const char *text = lua_tostring(L, -1);
    return (uintptr_t)text - (uintptr_t)lua_topointer(L, -1) > LARGEST_HEADER &&
           !arena_owns(arena, text);
}

/* Pops a value, and queues it if it is new. */
static bool meet(void *data, int part)
{
    (void)part;
    struct walk *walk = data;
    lua_State *L = walk->L;
    if (HAS_EXTERNAL_STRINGS && lua_type(L, -1) == LUA_TSTRING) {
        walk->has_foreign_string |= is_foreign_string(L);
    }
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
    return true;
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
                  : lua_tothread(L, object) == L || placeholder_at(L, object) ||
                        lua_touserdata(L, object) == library_current()->generator;
}

bool inspect_is_self_contained(lua_State *L)
{
    lua_newtable(L);
    int known = lua_gettop(L);
    error_need_stack(L, LUA_MINSTACK);
    lua_newtable(L);
    lua_newtable(L);
    struct walk walk = {L, known + 1, known + 2};
    int object = walk.backlog + 1;
    lua_getfield(L, LUA_REGISTRYINDEX, "_CLIBS"); /* its libraries are never unloaded */
    lua_pushboolean(L, true);
    lua_rawset(L, walk.met);
    lua_pushvalue(L, LUA_REGISTRYINDEX);
    meet(&walk, PART_VALUE);
    lua_pushliteral(L, "");
    lua_pushnil(L);
    lua_pushboolean(L, true);
    lua_pushinteger(L, 0);
    lua_pushlightuserdata(L, NULL);
    for (; lua_gettop(L) >= object; lua_pop(L, 1)) {
        visit_parts(L, lua_gettop(L), meet, &walk); /* the metatables of whole types */
    }
    bool is_self_contained = true;
    while (is_self_contained && take_next(&walk)) {
        visit_parts(L, object, meet, &walk);
        if (known_modules_own(L, object)) {
            lua_pushvalue(L, object);
            lua_rawseti(L, known, (lua_Integer)lua_rawlen(L, known) + 1);
        } else if (lua_type(L, object) > LUA_TFUNCTION ||
                   luaL_getmetafield(L, object, "__gc") != LUA_TNIL) {
            is_self_contained = is_harmless(L, object);
        }
    }
    lua_settop(L, known);
    return is_self_contained && !walk.has_foreign_string;
}
