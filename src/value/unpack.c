/* Bytes to Lua values. It holds nothing but the stack, so it may raise anywhere. */
#include "value/classes.h"
#include "value/error.h"
#include "value/format.h"
#include "value/names.h"

enum { STACK_PER_LEVEL = 16 };

struct unpacker {
    lua_State *L;
    const struct parcel *parcel;
    const char *start, *next;
    int shared; /* stack index of a table of keys and objects; nil until needed */
    int depth;
    unsigned flags;
    bool has_discards;
};

/* Places in the table of what is referred to again. */
#define KEY_SLOT(slot) ((slot) + 1)
#define OBJECT_SLOT(offset) ((offset) + KEY_SLOTS + 1)
#define DISCARD_SLOT(offset) (-(offset)-1) /* the copy of an object whose original is here */

static void unpack_object(struct unpacker *unpacker, const char *tag);

#define READ(unpacker, type) (*(type *)read_into(unpacker, &(type){0}, sizeof(type)))

static inline void *read_into(struct unpacker *unpacker, void *value, size_t size)
{
    memcpy(value, unpacker->next, size);
    unpacker->next += size;
    return value;
}

static void push_bytes(struct unpacker *unpacker, size_t size)
{
    lua_pushlstring(unpacker->L, unpacker->next, size);
    unpacker->next += size;
}

static inline void unpack_value(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    const char *tag = unpacker->next++;
    switch (*tag) {
    case TAG_NIL:
        lua_pushnil(L);
        break;
    case TAG_FALSE:
    case TAG_TRUE:
        lua_pushboolean(L, *tag == TAG_TRUE);
        break;
    case TAG_INT32:
        lua_pushinteger(L, READ(unpacker, int32_t));
        break;
    case TAG_INT64:
        lua_pushinteger(L, READ(unpacker, int64_t));
        break;
    case TAG_FLOAT:
        lua_pushnumber(L, READ(unpacker, double));
        break;
    case TAG_POINTER:
        lua_pushlightuserdata(L, READ(unpacker, void *));
        break;
    case TAG_SHORT_STRING:
        push_bytes(unpacker, READ(unpacker, uint8_t));
        break;
    case TAG_OLD_KEY:
        lua_rawgeti(L, unpacker->shared, KEY_SLOT(READ(unpacker, uint8_t)));
        break;
    default:
        unpack_object(unpacker, tag);
    }
}

static void keep(struct unpacker *unpacker, lua_Integer number)
{
    lua_State *L = unpacker->L;
    if (lua_isnil(L, unpacker->shared)) {
        lua_createtable(L, number > 0 && number <= KEY_SLOTS ? KEY_SLOTS : 0, 0);
        lua_replace(L, unpacker->shared);
    }
    lua_pushvalue(L, -1);
    lua_rawseti(L, unpacker->shared, number);
}

static void remember(struct unpacker *unpacker, const char *tag)
{
    if (*tag & FLAG_SHARED) {
        keep(unpacker, OBJECT_SLOT(tag - unpacker->start));
    }
}

/* Returns the object's tag. */
static const char *recall(struct unpacker *unpacker)
{
    int64_t offset = READ(unpacker, int64_t);
    lua_rawgeti(unpacker->L, unpacker->shared, OBJECT_SLOT(offset));
    return unpacker->start + offset;
}

/* Pushes the copy that is read only to be dropped, or nothing. */
static bool push_discarded(const struct unpacker *unpacker, const char *tag)
{
    if (!unpacker->has_discards) {
        return false;
    }
    bool is_discarded =
        lua_rawgeti(unpacker->L, unpacker->shared, DISCARD_SLOT(tag - unpacker->start)) != LUA_TNIL;
    lua_pop(unpacker->L, !is_discarded);
    return is_discarded;
}

static void unpack_mark(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    int object = lua_gettop(L) + 1;
    unpacker->next++;
    const char *tag = recall(unpacker);
    identity arrived = READ(unpacker, uint64_t);
    if (!push_discarded(unpacker, tag)) {
        class_note_arrival(L, object, arrived);
    }
    lua_settop(L, object - 1);
}

static void unpack_table_body(struct unpacker *unpacker, const char *tag)
{
    lua_State *L = unpacker->L;
    uint32_t counts[2];
    memcpy(counts, tag + 1, sizeof counts);
    for (uint32_t item = 1; item <= counts[0]; item++) {
        unpack_value(unpacker);
        lua_rawseti(L, -2, item);
    }
    for (uint32_t pair = 0; pair < counts[1]; pair++) {
        unpack_value(unpacker);
        unpack_value(unpacker);
        lua_rawset(L, -3);
    }
    if (*unpacker->next != TAG_NIL) {
        unpack_value(unpacker);
        if (!lua_istable(L, -1)) {
            error_raise(L, OUTCOME_TRANSFER, "a metatable arrived as a %s", luaL_typename(L, -1));
        }
        lua_setmetatable(L, -2);
        return;
    }
    unpacker->next++;
    if ((*tag & TAG_MASK) == TAG_ENVIRONMENT) {
        lua_createtable(L, 0, 1);
        lua_pushglobaltable(L);
        lua_setfield(L, -2, "__index");
        lua_setmetatable(L, -2);
    }
}

static void unpack_function_body(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    for (int i = 1; lua_getupvalue(L, -1, i); i++) {
        lua_pop(L, 1);
        if (*unpacker->next == TAG_JOIN) {
            unpacker->next++;
            int number = READ(unpacker, uint8_t);
            unpack_value(unpacker);
            if (!lua_isfunction(L, -1) || lua_iscfunction(L, -1) || !lua_upvalueid(L, -1, number)) {
                error_raise(L, OUTCOME_TRANSFER,
                            "a function shares an upvalue that does not exist");
            }
            lua_upvaluejoin(L, -2, i, -1, number);
            lua_pop(L, 1);
        } else {
            unpack_value(unpacker);
            lua_setupvalue(L, -2, i);
        }
    }
}

static void unpack_body(struct unpacker *unpacker, const char *tag)
{
    if (++unpacker->depth > 2) {
        error_need_stack(unpacker->L, STACK_PER_LEVEL);
    }
    if ((*tag & TAG_MASK) == TAG_FUNCTION) {
        unpack_function_body(unpacker);
    } else {
        unpack_table_body(unpacker, tag);
    }
    unpacker->depth--;
}

static void unpack_fill(struct unpacker *unpacker)
{
    unpacker->next++;
    const char *tag = recall(unpacker);
    if (push_discarded(unpacker, tag)) {
        lua_remove(unpacker->L, -2);
    }
    unpack_body(unpacker, tag);
    lua_pop(unpacker->L, 1);
}

/* Pushes the table or the function, still empty. */
static void make_copy(struct unpacker *unpacker, const char *tag)
{
    lua_State *L = unpacker->L;
    uint32_t first = READ(unpacker, uint32_t);
    if ((*tag & TAG_MASK) != TAG_FUNCTION) {
        lua_createtable(L, (int)first, (int)READ(unpacker, uint32_t));
    } else {
        const struct blob *code = parcel_attachment(unpacker->parcel, first).object;
        if (luaL_loadbufferx(L, code->bytes, code->size, code->label, "b") != LUA_OK) {
            lua_error(L);
        }
        if (count_upvalues(L, -1) != READ(unpacker, uint8_t)) { /* which wire/check.c went by */
            error_raise(L, OUTCOME_TRANSFER, "a function arrived with the wrong upvalues");
        }
    }
}

static void unpack_copy(struct unpacker *unpacker, const char *tag)
{
    make_copy(unpacker, tag);
    remember(unpacker, tag);
    if (!(*tag & FLAG_DEFERRED)) {
        unpack_body(unpacker, tag);
    }
}

/* If the original is here, the copy is still read, since other values may refer to its strings. */
static void unpack_returned(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    int type = class_find(L, READ(unpacker, uint64_t));
    const char *tag = unpacker->next++;
    if (type != ((*tag & TAG_MASK) == TAG_FUNCTION ? LUA_TFUNCTION : LUA_TTABLE)) {
        lua_pop(L, 1);
        unpack_copy(unpacker, tag);
        return;
    }
    remember(unpacker, tag);
    make_copy(unpacker, tag);
    keep(unpacker, DISCARD_SLOT(tag - unpacker->start));
    unpacker->has_discards = true;
    if (!(*tag & FLAG_DEFERRED)) {
        unpack_body(unpacker, tag);
    }
    lua_pop(L, 1);
}

static void unpack_rebuilt(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    int count = (int)READ(unpacker, uint32_t);
    error_need_stack(L, count + 2 * STACK_PER_LEVEL);
    for (int i = 0; i < count; i++) {
        unpack_value(unpacker);
    }
    while (*unpacker->next == TAG_FILL) {
        unpack_fill(unpacker);
    }
    unpacker->next++;
    if (!error_try_call(L, count - 1, 1)) {
        error_raise(L, OUTCOME_TRANSFER, "an object with __transfer could not be rebuilt: %s",
                    error_push_text(L, -1));
    }
}

static void unpack_name(struct unpacker *unpacker)
{
    uint32_t paths = READ(unpacker, uint32_t);
    uint32_t size = READ(unpacker, uint32_t);
    names_resolve(unpacker->L, unpacker->next, size,
                  paths == NO_ATTACHMENT ? NULL : parcel_attachment(unpacker->parcel, paths).object,
                  parcel_modules(unpacker->parcel));
    unpacker->next += size;
}

static void unpack_handle(struct unpacker *unpacker)
{
    struct attachment handle = parcel_attachment(unpacker->parcel, READ(unpacker, uint32_t));
    if (unpacker->flags & UNPACK_IN_SANDBOX && !handle.type->enters_sandbox) {
        error_raise(unpacker->L, OUTCOME_TRANSFER, "a %s cannot enter a sandbox",
                    handle.type->name);
    }
    if (handle.type->deliver) {
        handle.type->deliver(unpacker->L, handle.object);
    } else {
        handle_push(unpacker->L, handle.type, handle.object, unpacker->flags & UNPACK_BORROWING);
    }
}

static void unpack_object(struct unpacker *unpacker, const char *tag)
{
    switch (*tag & TAG_MASK) {
    case TAG_STRING:
        push_bytes(unpacker, (size_t)READ(unpacker, uint64_t));
        break;
    case TAG_NEW_KEY: {
        uint8_t slot = READ(unpacker, uint8_t);
        unpack_value(unpacker);
        keep(unpacker, KEY_SLOT(slot));
        break;
    }
    case TAG_REFERENCE:
        recall(unpacker);
        break;
    case TAG_FILL:
        for (unpacker->next = tag; *unpacker->next == TAG_FILL;) {
            unpack_fill(unpacker);
        }
        unpack_value(unpacker);
        return;
    case TAG_GLOBALS:
        lua_pushglobaltable(unpacker->L);
        break;
    case TAG_ERROR_METATABLE:
        error_push_metatable(unpacker->L);
        break;
    case TAG_RETURNED:
        unpack_returned(unpacker);
        return;
    case TAG_ORIGINAL:
        class_find(unpacker->L, READ(unpacker, uint64_t));
        break;
    case TAG_NAME:
        unpack_name(unpacker);
        break;
    case TAG_HANDLE:
        unpack_handle(unpacker);
        break;
    case TAG_REBUILD:
        unpack_rebuilt(unpacker);
        break;
    default:
        unpack_copy(unpacker, tag);
        return;
    }
    remember(unpacker, tag);
}

int parcel_unpack_onto(lua_State *L, const struct parcel *parcel, unsigned flags)
{
    int count = (int)parcel->count;
    const char *start = parcel_bytes(parcel);
    const char *end = parcel_modules(parcel).names;
    error_need_stack(L, count + STACK_PER_LEVEL + 8);
    struct unpacker unpacker = {L, parcel, start, start, lua_gettop(L), 0, flags};
    bool has_function = !lua_isnil(L, -1);
    if (has_function) {
        lua_pushnil(L);
        lua_insert(L, -2);
        unpacker.next += 2 + sizeof(uint32_t);
        remember(&unpacker, start);
        unpack_body(&unpacker, start);
    }
    for (int i = has_function; i < count; i++) {
        unpack_value(&unpacker);
    }
    while (unpacker.next < end) {
        (*unpacker.next == TAG_FILL ? unpack_fill : unpack_mark)(&unpacker);
    }
    lua_remove(L, unpacker.shared);
    return count;
}

int parcel_unpack(lua_State *L, const struct parcel *parcel, unsigned flags)
{
    lua_pushnil(L);
    return parcel_unpack_onto(L, parcel, flags);
}

static int unpack_protected(lua_State *L)
{
    return parcel_unpack(L, lua_touserdata(L, 1), (unsigned)lua_tointeger(L, 2));
}

int parcel_try_unpack(lua_State *L, const struct parcel *parcel, unsigned flags)
{
    lua_pushcfunction(L, unpack_protected);
    lua_pushlightuserdata(L, (void *)parcel);
    lua_pushinteger(L, flags);
    return lua_pcall(L, 2, LUA_MULTRET, 0);
}
