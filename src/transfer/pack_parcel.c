/* Starts and finishes a parcel, with a walk only if its values need one. */
#include "transfer/module_index.h"

#include "transfer/code.h"
#include "transfer/layout.h"
#include "transfer/packer.h"
#include "transfer/standard.h"

/* ---- Plain data ---- */

/* Most values are trees of plain data. Those are read straight from Lua's memory, which is several
 * times faster than the general walk, and needs none of its preparations. The bytes are the same.
 */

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
            value.text = type == LUA_TSTRING ? lua_tolstring(L, index, &value.size) : "";
            is_plain = count == 1 && type == LUA_TSTRING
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

/* ---- Parcels ---- */

enum { MOST_WALKS = 4 }; /* a __transfer may make new objects each time */

static void walk(struct packer *packer)
{
    packer->describer.has_collided = false;
    for (int index = 1; index <= packer->walk.count; index++) {
        pack_value(packer, index, AS_VALUE);
    }
    pack_backlog(packer, 0);
}

/* A walk is repeated if it has copied something that has since been described. And objects are
 * known by address, so one that __transfer makes could pass for one since freed, as from a weak
 * table: the first walk calls none, and a later one keeps all that it meets alive. */
static void walk_again(struct packer *packer)
{
    attachments_recall(&packer->attachments);
    packer->out.size = 0;
    packer->paths = NO_ATTACHMENT;
    packer->last_described = NULL;
    packer->keys.are_in_use = packer->has_copied_a_cell = false;
    lua_pushnil(packer->L);
    lua_replace(packer->L, packer->cells_of_copies);
    seen_free(&packer->seen);
    seen_init(&packer->seen);
    if (packer->met_transfer && !packer->pins) {
        lua_newtable(packer->L);
        packer->pins = lua_gettop(packer->L);
    }
    walk(packer);
}

static void walk_until_settled(struct packer *packer)
{
    struct describer *describer = &packer->describer;
    bool has_world = packer->walk.sending->route >= TO_TASK;
    walk(packer);
    for (int walks = 1; walks < MOST_WALKS; walks++) {
        if (has_world) {
            describer_settle(describer);
        }
        if (!describer->has_collided && (!packer->met_transfer || packer->pins)) {
            break;
        }
        walk_again(packer);
    }
}

/* Its first arguments are the values. Gives the hand-over's reach. */
static int pack_all(lua_State *L)
{
    struct packer *packer = lua_touserdata(L, -1);
    const struct sending *sending = packer->walk.sending;
    int count = packer->walk.count;
    error_need_stack(L, 2 * STACK_PER_LEVEL);
    packer->reach = (struct reach_slots){sending->leads_with_function, count + 1, count + 2};
    lua_settop(L, count + 7);
    packer->backlog = count + 4;
    packer->walk.rebuilt = count + 5;
    packer->survey_list = count + 6;
    packer->cells_of_copies = count + 7;
    module_index_refresh(L);
    packer->describes_classes =
        sending->route < AS_COPY && !sending->from_sandbox && state_slot_flag(L, IS_LASTING);
    if (sending->route >= TO_TASK || packer->describes_classes) {
        state_table_push(L, NUMBERS);
    } else {
        state_slot_push(L, NUMBERS);
    }
    state_slot_push(L, NAMES);
    state_slot_push(L, STANDARD);
    lua_pushglobaltable(L);
    packer->numbers = count + 8;
    packer->names = count + 9;
    packer->standard = lua_topointer(L, -2);
    packer->globals = lua_topointer(L, -1);
    struct describer *describer = &packer->describer;
    describer_push_slots(describer);
    describer->to_process = sending->to_process;
    describer->copied = &packer->seen;
    if (sending->hand_over) {
        reach_begin(describer, sending, packer->reach);
    }
    walk_until_settled(packer);
    if (sending->route >= TO_TASK || describer->queued > 0) {
        packer->made = describer_finish(describer);
    }
    if (packer->made && description_push_refused(L, packer->made)) {
        pack_refuse(packer, lua_gettop(L), NULL, NULL);
    }
    if (!(sending->route >= TO_TASK &&
          reach_end(describer, sending, packer->reach, packer->made)) &&
        packer->made) {
        attachments_add(L, &packer->attachments, &description_type, packer->made);
        packer->has_description = true;
    }
    lua_settop(L, count + 1);
    return 1;
}

static void push_if_given(lua_State *L, int index)
{
    if (index) {
        lua_pushvalue(L, index);
    } else {
        lua_pushnil(L);
    }
}

/* In protected mode, since what the packer holds must be released whatever is raised. */
static void pack_objects(lua_State *L, int count, const struct sending *sending,
                         struct parcel *parcel)
{
    char storage[512];
    struct attachment attachments[8];
    struct packer packer;
    struct hand_over *hand_over = sending->hand_over;
    error_need_stack(L, 4);
    memset(&packer, 0, offsetof(struct packer, seen));
    packer.keys.are_in_use = false;
    seen_init(&packer.seen);
    seen_init(&packer.surveyed);
    describer_init(&packer.describer, L,
                   sending->route >= TO_TASK ? DESCRIBES_ALL : DESCRIBES_CLASSES);
    packer.L = L;
    packer.out = BUFFER_OVER(storage);
    packer.attachments = BUFFER_OVER(attachments);
    packer.walk = (struct walk){.sending = sending,
                                .seen = &packer.seen,
                                .described = &packer.describer.seen,
                                .first = 1,
                                .count = count};
    packer.paths = NO_ATTACHMENT;

    push_if_given(L, hand_over ? hand_over->reach : 0);
    push_if_given(L, hand_over ? hand_over->init : 0);
    lua_pushcfunction(L, pack_all);
    lua_insert(L, -count - 3);
    lua_pushlightuserdata(L, &packer);
    int status = lua_pcall(L, count + 3, 1, 0);

    if (sending->module) {
        buffer_append(&packer.out, sending->module, strlen(sending->module) + 1);
        buffer_append(&packer.out, &(uint32_t){(uint32_t)strlen(sending->module) + 1},
                      sizeof(uint32_t));
    }
    buffer_append(&packer.out, packer.attachments.data, packer.attachments.size);
    packer.out.failed |= status != LUA_OK;
    bool sealed = parcel_seal(parcel, &packer.out, count,
                              packer.attachments.size / sizeof(struct attachment));
    if (sealed) {
        parcel->has_pointer = packer.met_pointer;
        parcel->has_module = sending->module != NULL;
        parcel->has_description = packer.has_description;
        parcel->has_effects =
            packer.met_transfer || packer.met_moved || (packer.made && packer.made->has_effects);
        description_release(packer.made);
    } else {
        attachments_recall(&packer.attachments);
        if (packer.made) {
            description_type.unload(packer.made, false);
        }
    }
    buffer_free(&packer.attachments);
    seen_free(&packer.seen);
    seen_free(&packer.surveyed);
    describer_free(&packer.describer);
    if (status != LUA_OK) {
        lua_error(L);
    }
    if (!sealed) {
        error_raise_memory(L);
    }
    if (hand_over && hand_over->reach) {
        lua_copy(L, -1, hand_over->reach);
    }
    lua_pop(L, 1);
}

/* A function that deals only in numbers cannot tell what has become of the strings' metatable. One
 * whose reach has records may share a cell with those, or be among them. */
bool parcel_pack_simple_call(lua_State *L, int count, struct parcel *parcel, struct blob *code,
                             const struct reach *reach)
{
    char storage[256];
    struct buffer out = BUFFER_OVER(storage);
    int function = lua_gettop(L) - count + 1;
    bool is_simple = !reach || !reach->has_functions;
    unsigned flags = reach ? reach->flags : REACHES_GLOBALS;
    bool may_tell = flags != 0;
    int upvalues = 0;
    put_tagged(&out, TAG_FUNCTION, "\0\0\0\0", sizeof(uint32_t) + 1);
    for (; is_simple && lua_getupvalue(L, function, upvalues + 1); upvalues++, lua_pop(L, 1)) {
        int type = lua_type(L, -1);
        may_tell |= type == LUA_TSTRING;
        if (!put_scalar(L, &out, -1, type)) {
            lua_pushglobaltable(L);
            is_simple = lua_rawequal(L, -1, -2) && flags & REACHES_GLOBALS;
            lua_pop(L, 1);
            put_tag(&out, TAG_GLOBALS);
        }
    }
    out.data[1 + sizeof(uint32_t)] = (char)upvalues;
    for (int index = 1 - count; is_simple && index < 0; index++) {
        int type = lua_type(L, index);
        may_tell |= type == LUA_TSTRING;
        is_simple = put_scalar(L, &out, index, type);
    }
    buffer_append(&out, &(struct attachment){NULL, code}, sizeof(struct attachment));
    out.failed |= !is_simple || (reach && may_tell && !reach_is_unchanged(L, reach));
    if (!parcel_seal(parcel, &out, count, 1)) {
        return false;
    }
    lua_pop(L, count);
    return blob_retain(code);
}

void parcel_pack(lua_State *L, int count, const struct sending *sending, struct parcel *parcel)
{
    NOTE_STACK(L);
    if (sending->module || !parcel_pack_plain(L, count, parcel)) {
        pack_objects(L, count, sending, parcel);
    }
    ASSERT_STACK(L, -count);
}
