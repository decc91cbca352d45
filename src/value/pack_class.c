/* Which tables keep their identity (see classes.h). Data must not, since every result is a copy:
 *
 * - a class has a metamethod;
 * - a tag is a metatable with none, which holds nothing but scalars. An upvalue that is empty, or
 * has only keys like __name, is taken for one if it comes back as a metatable;
 * - a sentinel is empty, and has a class or a tag that makes it neither an object nor a cache. */
#include "value/classes.h"
#include "value/packer.h"

enum { SMALL_TABLE = 64 };

struct shape {
    size_t fields, special_fields;
    bool has_metamethod, has_objects;
};

static struct shape shape_of(lua_State *L, int table)
{
    struct shape shape = {0};
    int top = lua_gettop(L);
    shape.has_objects = lua_getmetatable(L, table);
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
        bool is_named = lua_type(L, -2) == LUA_TSTRING;
        shape.special_fields += is_named && strncmp(lua_tostring(L, -2), "__", 2) == 0;
        shape.has_metamethod |= is_named && is_metamethod(L);
        shape.has_objects |= lua_type(L, -1) >= LUA_TTABLE || lua_type(L, -2) >= LUA_TTABLE;
        if (++shape.fields == SMALL_TABLE) {
            shape.has_objects = true;
            break;
        }
    }
    lua_settop(L, top);
    return shape;
}

static bool is_sentinel(struct packer *packer, int table)
{
    lua_State *L = packer->L;
    int metatable = lua_gettop(L) + 1;
    bool found = lua_getmetatable(L, table) && (lua_pushnil(L), !lua_next(L, table)) &&
                 luaL_getmetafield(L, table, "__index") != LUA_TTABLE &&
                 luaL_getmetafield(L, table, "__mode") == LUA_TNIL;
    if (found) {
        /* A tag that has been written as data comes back as a copy, which the original would lack.
         */
        struct shape shape = shape_of(L, metatable);
        bool is_new = entry_for(packer, lua_topointer(L, metatable))->mark == MARK_NEW;
        found = shape.has_metamethod ||
                (!shape.has_objects && (is_new || class_has_number(L, metatable)));
    }
    lua_settop(L, metatable - 1);
    return found;
}

static bool is_tag(lua_State *L, int table, enum position position)
{
    struct shape shape =
        position == AS_VALUE ? (struct shape){.has_objects = true} : shape_of(L, table);
    return !shape.has_objects && (position == AS_METATABLE || shape.special_fields == shape.fields);
}

/* A class that this state has only received keeps its number, unless a map needs one of our own. */
void pack_class_mark(struct packer *packer, int table, enum position position, bool has_metamethod)
{
    lua_State *L = packer->L;
    const struct sending *sending = packer->walk.sending;
    bool is_a_tag = !has_metamethod && is_tag(L, table, position);
    if (sending->from_sandbox || !(has_metamethod || is_a_tag || is_sentinel(packer, table))) {
        return;
    }
    unsigned flags = (sending->route == AS_MAP_FUNCTION ? CLASS_OF_MAP : 0U) |
                     (is_a_tag && position != AS_METATABLE ? CLASS_IF_METATABLE : 0U);
    uint64_t number = packer->received && !(flags & CLASS_OF_MAP)
                          ? class_received_as(L, packer->received, table, true, &(bool){0})
                          : 0;
    number = number ? number : class_number(L, table);
    if (flags & CLASS_OF_MAP) {
        lua_pushvalue(L, table);
        lua_pushinteger(L, (lua_Integer)number);
        lua_rawset(L, packer->map_classes);
    }
    put_tagged(&packer->out, TAG_CLASS_MARK, &number, sizeof number);
    buffer_append(&packer->out, &(uint8_t){(uint8_t)flags}, 1);
}

uint64_t class_known_as(struct packer *packer, int table, enum position position, bool *is_sure)
{
    lua_State *L = packer->L;
    enum route route = packer->walk.sending->route;
    uint64_t number = 0;
    *is_sure = route == AS_MAP_ITEM;
    if (route == AS_MAP_ITEM) {
        lua_pushvalue(L, table);
        lua_rawget(L, packer->map_classes);
        number = (uint64_t)lua_tointeger(L, -1);
        lua_pop(L, 1);
    } else if (route == TO_ITSELF) {
        bool keeps_identity = shape_of(L, table).has_metamethod ||
                              (position == AS_METATABLE && is_tag(L, table, position)) ||
                              is_sentinel(packer, table);
        number = keeps_identity ? class_number(L, table) : 0;
    } else if (packer->received && (route == TO_ANYONE || route == AS_MAP_RESULT)) {
        number = class_received_as(L, packer->received, table, position == AS_METATABLE, is_sure);
        *is_sure &= route == AS_MAP_RESULT;
    }
    return number;
}
