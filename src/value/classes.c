#include "value/classes.h"

#include "value/error.h"
#include "value/module_index.h"
#include "value/seen.h"
#include "value/weak_table.h"

#include <stdatomic.h>

enum { MOST_FIELDS = 10000, FREE_FIELDS = 200, MOST_DEPTH = 24 };

/* Registry keys. */
static const char numbers_key;  /* own table -> number */
static const char tables_key;   /* number -> own table */
static const char copies_key;   /* number -> the latest copy */
static const char received_key; /* copy -> struct arrival */
static const char map_key;      /* number -> a copy that came with the map's function; strong */

struct arrival {
    uint64_t number, digest, flags;
};

static atomic_uint_fast64_t last_number;

void classes_number_after(uint64_t number)
{
    last_number = number;
}

static void push_registered(lua_State *L, const void *key, const char *mode)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) != LUA_TTABLE) {
        lua_pop(L, 1);
        push_weak_table(L, mode);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, key);
    }
}

static void set_numbered(lua_State *L, const void *key, const char *mode, uint64_t number,
                         int table)
{
    push_registered(L, key, mode);
    lua_pushvalue(L, table);
    lua_rawseti(L, -2, (lua_Integer)number);
    lua_pop(L, 1);
}

static int push_numbered(lua_State *L, const void *key, uint64_t number)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, key) != LUA_TTABLE) {
        return LUA_TNIL;
    }
    int type = lua_rawgeti(L, -1, (lua_Integer)number);
    lua_remove(L, -2);
    return type;
}

bool class_has_number(lua_State *L, int table)
{
    push_registered(L, &numbers_key, "k");
    lua_pushvalue(L, table);
    bool has = lua_rawget(L, -2) != LUA_TNIL;
    lua_pop(L, 2);
    return has;
}

uint64_t class_number(lua_State *L, int table)
{
    push_registered(L, &numbers_key, "k");
    lua_pushvalue(L, table);
    lua_rawget(L, -2);
    uint64_t number = (uint64_t)lua_tointeger(L, -1);
    if (number == 0) {
        number = ++last_number;
        set_numbered(L, &tables_key, "v", number, table);
        lua_pushvalue(L, table);
        lua_pushinteger(L, (lua_Integer)number);
        lua_rawset(L, -4);
    }
    lua_pop(L, 2);
    return number;
}

/* A digest covers the class's fields, the tables in them, and the upvalues of __index and
 * __newindex, where an object may keep its data. It allocates nothing in Lua. */
struct digester {
    lua_State *L;
    int names;
    const void *globals;
    size_t fields_left; /* 0 once it has given up */
    struct seen seen;
};

static uint64_t digest_table(struct digester *digester, int depth);

static uint64_t digest_value(struct digester *digester, int index, int depth)
{
    lua_State *L = digester->L;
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
        bits = ~bits;
    } else if (type == LUA_TBOOLEAN) {
        bits = (uint64_t)lua_toboolean(L, index);
    } else {
        bits = (uintptr_t)lua_topointer(L, index);
    }
    if (type == LUA_TTABLE) {
        lua_pushvalue(L, index);
        bits += digest_table(digester, depth + 1);
        lua_pop(L, 1);
    }
    return hash_mix(bits + (uint64_t)type * GOLDEN_RATIO);
}

static bool is_index_function(lua_State *L)
{
    const char *key = lua_type(L, -1) == LUA_TFUNCTION && lua_type(L, -2) == LUA_TSTRING
                          ? lua_tostring(L, -2)
                          : "";
    return key[0] == '_' && (strcmp(key, "__index") == 0 || strcmp(key, "__newindex") == 0);
}

/* False for a table that is not the class's own: the globals, or one of a module. */
static bool is_to_be_entered(struct digester *digester, int depth)
{
    lua_State *L = digester->L;
    const void *address = lua_topointer(L, -1);
    struct seen_entry *entry = seen_at(&digester->seen, address);
    if (!entry || depth > MOST_DEPTH || !lua_checkstack(L, 6)) {
        digester->fields_left = 0;
    }
    if (digester->fields_left == 0 || entry->mark != MARK_NEW || address == digester->globals) {
        return false;
    }
    entry->mark = MARK_OPAQUE;
    lua_pushvalue(L, -1);
    bool is_named = depth > 0 && lua_rawget(L, digester->names) != LUA_TNIL;
    lua_pop(L, 1);
    return !is_named;
}

static uint64_t digest_table(struct digester *digester, int depth)
{
    lua_State *L = digester->L;
    uint64_t sum = 0;
    if (!is_to_be_entered(digester, depth)) {
        return sum;
    }
    int table = lua_gettop(L);
    for (lua_pushnil(L); digester->fields_left > 0 && lua_next(L, table); lua_pop(L, 1)) {
        digester->fields_left--;
        uint64_t field =
            3 * digest_value(digester, table + 1, depth) + digest_value(digester, table + 2, depth);
        bool keeps_data = is_index_function(L);
        for (int i = 1; keeps_data && lua_getupvalue(L, -1, i); i++, lua_pop(L, 1)) {
            field = hash_mix(field) + digest_value(digester, table + 3, depth);
        }
        sum += hash_mix(field);
    }
    if (lua_getmetatable(L, table)) {
        sum += digest_value(digester, -1, depth);
    }
    lua_settop(L, table);
    return sum;
}

/* Returns how many fields it has left. */
static size_t digest_class(lua_State *L, int table, size_t most_fields, uint64_t *digest)
{
    struct digester digester;
    error_need_stack(L, LUA_MINSTACK);
    module_index_push(L);
    lua_pushglobaltable(L);
    digester.L = L;
    digester.names = lua_gettop(L) - 1;
    digester.globals = lua_topointer(L, -1);
    digester.fields_left = most_fields;
    seen_init(&digester.seen);
    lua_pushvalue(L, table);
    *digest = digest_table(&digester, 0);
    seen_free(&digester.seen);
    lua_pop(L, 3);
    return digester.fields_left;
}

void class_note_arrival(lua_State *L, int table, uint64_t number, unsigned flags, size_t *allowance)
{
    if (flags & CLASS_OF_MAP) {
        set_numbered(L, &map_key, "", number, table);
    }
    set_numbered(L, &copies_key, "v", number, table);
    struct arrival arrival = {number, 0, flags};
    size_t most = *allowance >= MOST_FIELDS ? MOST_FIELDS : FREE_FIELDS;
    size_t left = digest_class(L, table, most, &arrival.digest);
    *allowance -= most - left > FREE_FIELDS ? most - left : 0;
    if (left > 0) {
        push_registered(L, &received_key, "k");
        lua_pushvalue(L, table);
        lua_pushlstring(L, (const char *)&arrival, sizeof arrival);
        lua_rawset(L, -3);
        lua_pop(L, 1);
    }
}

void classes_push_received(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &received_key);
}

uint64_t class_received_as(lua_State *L, int received, int table, bool is_metatable,
                           bool *is_of_the_map)
{
    struct arrival arrival = {0};
    uint64_t digest;
    lua_pushvalue(L, table);
    if (lua_rawget(L, received) == LUA_TSTRING) {
        memcpy(&arrival, lua_tostring(L, -1), sizeof arrival);
    }
    lua_pop(L, 1);
    if (arrival.number == 0 || (arrival.flags & CLASS_IF_METATABLE && !is_metatable) ||
        !digest_class(L, table, MOST_FIELDS, &digest) || digest != arrival.digest) {
        return 0;
    }
    push_numbered(L, &map_key, arrival.number);
    *is_of_the_map = lua_rawequal(L, -1, table);
    lua_pop(L, 1);
    return arrival.number;
}

int class_find(lua_State *L, uint64_t number)
{
    int type = push_numbered(L, &tables_key, number);
    if (type == LUA_TNIL) {
        lua_pop(L, 1);
        type = push_numbered(L, &copies_key, number);
    }
    return type;
}

void classes_forget_map(lua_State *L)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &map_key) != LUA_TNIL) {
        lua_pushnil(L);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &map_key);
    }
    lua_pop(L, 1);
}
