#include "names/classes.h"

#include "base/hash.h"
#include "names/module_index.h"
#include "value/error.h"
#include "value/weak_table.h"

#include <stdatomic.h>

/* The tables in a list that the registry keeps. Each is made when it is first needed. */
enum table {
    IDENTITIES = 1, /* own object -> identity */
    ARRIVALS,       /* copy -> identity */
    DIGESTS,        /* copy -> digest */
    ORIGINALS,      /* number -> own object */
    COPIES,         /* number -> the latest copy */
    OF_MAP,         /* number -> a copy that came with the map's function; the only strong one */
};

enum { FEW_PARTS = 8 };

static const char tables_key;
static atomic_uint_fast64_t last_number;

void classes_number_after(uint64_t number)
{
    last_number = number;
}

static lua_Integer number_of(identity whole)
{
    return (lua_Integer)(whole >> IDENTITY_FLAG_BITS);
}

/* Pushes it, or nil. */
static int push_if_made(lua_State *L, enum table table)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &tables_key) != LUA_TTABLE) {
        return LUA_TNIL;
    }
    int type = lua_rawgeti(L, -1, table);
    lua_replace(L, -2);
    return type;
}

static void push_table(lua_State *L, enum table table)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &tables_key) != LUA_TTABLE) {
        lua_createtable(L, OF_MAP, 0);
        lua_copy(L, -1, -2);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &tables_key);
    }
    if (lua_rawgeti(L, -1, table) != LUA_TTABLE) {
        push_weak_table(L, table <= DIGESTS ? "k" : table == OF_MAP ? "" : "v", FEW_PARTS);
        lua_copy(L, -1, -2);
        lua_rawseti(L, -3, table);
    }
    lua_replace(L, -2);
}

static void set_numbered(lua_State *L, enum table table, identity whole, int object)
{
    push_table(L, table);
    lua_pushvalue(L, object);
    lua_rawseti(L, -2, number_of(whole));
    lua_pop(L, 1);
}

static int push_numbered(lua_State *L, enum table table, identity whole)
{
    if (push_if_made(L, table) == LUA_TNIL) {
        return LUA_TNIL;
    }
    int type = lua_rawgeti(L, -1, number_of(whole));
    lua_replace(L, -2);
    return type;
}

static void set_integer(lua_State *L, int table, int object, uint64_t integer)
{
    lua_pushvalue(L, object);
    lua_pushinteger(L, (lua_Integer)integer);
    lua_rawset(L, table);
}

identity class_identity(lua_State *L, int object)
{
    push_table(L, IDENTITIES);
    lua_pushvalue(L, object);
    lua_rawget(L, -2);
    identity own = (identity)lua_tointeger(L, -1);
    if (own == 0) {
        own = ++last_number << IDENTITY_FLAG_BITS;
        set_numbered(L, ORIGINALS, own, object);
        set_integer(L, lua_gettop(L) - 1, object, own);
    }
    lua_pop(L, 2);
    return own;
}

void class_note_arrival(lua_State *L, int object, identity arrived)
{
    if (arrived & IS_OF_MAP) {
        set_numbered(L, OF_MAP, arrived, object);
    }
    set_numbered(L, COPIES, arrived, object);
    push_table(L, DIGESTS);
    parts_take_digests(L, object, lua_gettop(L));
    push_table(L, ARRIVALS);
    set_integer(L, lua_gettop(L), object, arrived);
    lua_pop(L, 2);
}

void classes_push_arrivals(lua_State *L)
{
    if (push_if_made(L, ARRIVALS) == LUA_TNIL) {
        lua_pushnil(L);
    } else {
        push_table(L, DIGESTS);
    }
}

int class_find(lua_State *L, identity wanted)
{
    int type = push_numbered(L, ORIGINALS, wanted);
    if (type == LUA_TNIL) {
        lua_pop(L, 1);
        type = push_numbered(L, COPIES, wanted);
    }
    return type;
}

bool class_is_of_the_map(lua_State *L, int object, identity arrived)
{
    push_numbered(L, OF_MAP, arrived);
    bool is_of_it = lua_rawequal(L, -1, object);
    lua_pop(L, 1);
    return is_of_it;
}

void classes_forget_map(lua_State *L)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &tables_key) == LUA_TTABLE) {
        lua_pushnil(L);
        lua_rawseti(L, -2, OF_MAP);
    }
    lua_pop(L, 1);
}

/* ---- Parts ---- */

static uint64_t digest_value(lua_State *L, int index, part_visitor *visit, void *data)
{
    int type = lua_type(L, index);
    uint64_t bits = 0;
    if (type == LUA_TSTRING) {
        size_t size;
        const char *text = lua_tolstring(L, index, &size);
        bits = hash_bytes(text, size);
    } else if (type == LUA_TNUMBER && lua_isinteger(L, index)) {
        bits = (uint64_t)lua_tointeger(L, index);
    } else if (type == LUA_TNUMBER) {
        memcpy(&bits, &(double){lua_tonumber(L, index)}, sizeof(double));
        type = LUA_NUMTYPES; /* so that no float passes for an integer */
    } else if (type == LUA_TBOOLEAN) {
        bits = (uint64_t)lua_toboolean(L, index);
    } else if (type != LUA_TNIL) {
        bits = (uintptr_t)lua_topointer(L, index);
        if (type != LUA_TLIGHTUSERDATA) {
            lua_pushvalue(L, index);
            visit(L, data);
        }
    }
    return hash_mix(hash_mix(bits + (uint64_t)(type + 1) * GOLDEN_RATIO) ^ GOLDEN_RATIO);
}

uint64_t parts_visit(lua_State *L, int object, part_visitor *visit, void *data)
{
    uint64_t digest = 0;
    if (lua_isfunction(L, object)) {
        for (int i = 1; lua_getupvalue(L, object, i); i++, lua_pop(L, 1)) {
            digest = hash_mix(digest) + digest_value(L, lua_gettop(L), visit, data);
        }
        return digest | 1;
    }
    int key = lua_gettop(L) + 1;
    for (lua_pushnil(L); lua_next(L, object); lua_pop(L, 1)) { /* a sum, since order may change */
        digest += hash_mix(hash_mix(digest_value(L, key, visit, data)) +
                           digest_value(L, key + 1, visit, data));
    }
    if (lua_getmetatable(L, object)) {
        digest += digest_value(L, key, visit, data);
        lua_pop(L, 1);
    }
    return digest | 1;
}

bool parts_are_its_own(lua_State *L, int object, int names)
{
    if (!lua_istable(L, object) && (!lua_isfunction(L, object) || lua_iscfunction(L, object))) {
        return false;
    }
    lua_pushvalue(L, object);
    bool is_named = lua_rawget(L, names) != LUA_TNIL;
    lua_pop(L, 1);
    return !is_named;
}

struct backlog {
    int digests, list;
    lua_Integer length;
};

/* Even an object that is not looked into gets an entry, or a new one at its address would pass. */
static void add_if_new(lua_State *L, void *data)
{
    struct backlog *backlog = data;
    int object = lua_gettop(L);
    lua_pushvalue(L, object);
    if (lua_rawget(L, backlog->digests) == LUA_TNIL) {
        set_integer(L, backlog->digests, object, 0);
        if (lua_isnil(L, backlog->list)) {
            lua_createtable(L, FEW_PARTS, 0);
            lua_replace(L, backlog->list);
        }
        lua_pushvalue(L, object);
        lua_rawseti(L, backlog->list, ++backlog->length);
    }
    lua_settop(L, object - 1);
}

void parts_take_digests(lua_State *L, int object, int digests)
{
    int top = lua_gettop(L);
    lua_pushvalue(L, object);
    if (lua_rawget(L, digests) != LUA_TNIL) {
        lua_pop(L, 1);
        return;
    }
    struct backlog backlog = {digests, top + 1};
    error_need_stack(L, LUA_MINSTACK);
    module_index_push(L);
    int names = top + 2;
    int next = top + 3;
    set_integer(L, digests, object, 0);
    for (lua_pushvalue(L, object);; lua_rawgeti(L, backlog.list, backlog.length--)) {
        if (parts_are_its_own(L, next, names)) {
            set_integer(L, digests, next, parts_visit(L, next, add_if_new, &backlog));
        }
        lua_settop(L, names);
        if (backlog.length == 0) {
            break;
        }
    }
    lua_settop(L, top);
}
