/* Most values are trees of plain data. Those are read straight from Lua's memory, which is several
 * times faster than the general walk, and needs none of its preparations. The bytes are the same.
 */
#include "names/module_index.h"
#include "names/standard.h"
#include "parcel/packer.h"
#include "value/layout.h"

struct plain_walk {
    struct buffer out;
    const void *numbers, *names, *standard; /* the state's tables; each may be NULL */
    struct key_slots keys;
    struct seen seen;
};

static bool is_first_meeting(struct plain_walk *walk, const void *address)
{
    size_t before = walk->seen.count;
    return seen_at(&walk->seen, address) && walk->seen.count > before;
}

static bool put_table(struct plain_walk *walk, const void *table, int depth);

static inline bool put_plain(struct plain_walk *walk, const struct slot *value, int depth)
{
    switch (value->type) {
    case SLOT_INTEGER:
        put_integer(&walk->out, value->integer);
        return true;
    case LUA_TNUMBER:
        put_float(&walk->out, value->real);
        return true;
    case LUA_TBOOLEAN:
        put_tag(&walk->out, value->integer ? TAG_TRUE : TAG_FALSE);
        return true;
    case LUA_TSTRING:
        return (value->size <= SHORT_STRING || is_first_meeting(walk, value->address)) &&
               (put_string(&walk->out, value->text, value->size), true);
    case LUA_TLIGHTUSERDATA:
        return !value->address && (put_pointer(&walk->out, NULL), true);
    default:
        return value->type == LUA_TTABLE && put_table(walk, value->address, depth + 1);
    }
}

static bool put_table(struct plain_walk *walk, const void *table, int depth)
{
    if (depth >= MAX_RECURSION || table_has_metatable(table) || !is_first_meeting(walk, table) ||
        (walk->numbers && table_has_key(walk->numbers, table)) ||
        (walk->names && table_has_key(walk->names, table))) {
        return false;
    }
    uint32_t counts[2] = {0, 0}; /* items, pairs */
    size_t header = walk->out.size + 1;
    put_tagged(&walk->out, TAG_TABLE, counts, sizeof counts);
    struct slot key;
    struct slot value;
    for (size_t place = 0; table_next(table, &place, &key, &value);) {
        bool is_item = key.type == SLOT_INTEGER && counts[1] == 0 && key.integer == counts[0] + 1;
        bool is_text = key.type == LUA_TSTRING;
        counts[!is_item]++;
        if ((is_text && key.text[0] == '_' && key.text[1] == '_') ||
            !(is_item || (is_text && put_key_slot(&walk->keys, &walk->out, key.address)) ||
              put_plain(walk, &key, depth)) ||
            !put_plain(walk, &value, depth)) {
            return false;
        }
    }
    put_tag(&walk->out, TAG_NIL);
    if (!walk->out.failed) {
        memcpy(walk->out.data + header, counts, sizeof counts);
    }
    /* The other standard tables have functions. */
    return counts[0] + counts[1] > 0 || !walk->standard ||
           list_find_address(walk->standard, table, STD_REGISTRY) == STD_REGISTRY;
}

static const void *address_in_slot(lua_State *L, enum state_table which)
{
    state_slot_push(L, which);
    const void *address = lua_topointer(L, -1);
    lua_pop(L, 1);
    return address;
}

bool parcel_pack_plain(lua_State *L, int count, struct parcel *parcel)
{
    char storage[512];
    struct plain_walk walk;
    bool has_table = false;
    for (int index = -count; index < 0; index++) {
        int type = lua_type(L, index);
        if (type > LUA_TTABLE ||
            (type == LUA_TTABLE && table_has_metatable(lua_topointer(L, index)))) {
            return false;
        }
        has_table |= type == LUA_TTABLE;
    }
    if (has_table) {
        error_need_stack(L, LUA_MINSTACK);
        module_index_refresh(L);
        walk.numbers = address_in_slot(L, NUMBERS);
        walk.names = address_in_slot(L, NAMES);
        walk.standard = address_in_slot(L, STANDARD);
    }
    walk.out = BUFFER_OVER(storage);
    walk.keys.are_in_use = false;
    seen_init(&walk.seen);
    bool is_plain = true;
    for (int index = -count; is_plain && index < 0; index++) {
        int type = lua_type(L, index);
        if (!put_scalar(L, &walk.out, index, type)) {
            struct slot value = {type, .address = lua_topointer(L, index)};
            value.text = type == LUA_TSTRING ? lua_tolstring(L, index, &value.size) : NULL;
            is_plain = count == 1 && value.text
                           ? (put_string(&walk.out, value.text, value.size), true)
                           : put_plain(&walk, &value, -1);
        }
    }
    if (walk.seen.slots) {
        seen_free(&walk.seen);
    }
    walk.out.failed |= !is_plain;
    if (!parcel_seal(parcel, &walk.out, count, 0)) {
        return false;
    }
    parcel->scalar = true;
    lua_pop(L, count);
    return true;
}
