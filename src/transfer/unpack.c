/* Bytes to Lua values. It holds nothing but the stack, so it may raise anywhere. */
#include "transfer/error.h"
#include "transfer/overlay.h"

enum { STACK_PER_LEVEL = 20 };

struct unpacker {
    lua_State *L;
    const struct parcel *parcel;
    struct cursor cursor;
    int shared; /* stack index of a table of keys and objects; nil until needed */
    int depth;
    unsigned flags;
    const struct description *description; /* the parcel's own, or NULL */
};

/* Places in the table of what is referred to again. */
#define KEY_SLOT(slot) ((lua_Integer)(slot) + 1)
#define OBJECT_SLOT(offset) ((lua_Integer)(offset) + KEY_SLOTS + 1)

static void unpack_object(struct unpacker *unpacker);

/* The commonest values are read here, where the loops of a table can have them inline. */
__attribute__((always_inline)) static inline void unpack_value(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    struct cursor *cursor = &unpacker->cursor;
    switch (cursor_peek(cursor)) {
    case TAG_INT32:
        lua_pushinteger(L, cursor_read(cursor).integer);
        break;
    case TAG_FLOAT:
        lua_pushnumber(L, cursor_read(cursor).real);
        break;
    case TAG_SHORT_STRING: {
        struct token string = cursor_read(cursor);
        lua_pushlstring(L, string.bytes, string.size);
        break;
    }
    case TAG_OLD_KEY:
        lua_rawgeti(L, unpacker->shared, KEY_SLOT(cursor_read(cursor).slot));
        break;
    default:
        unpack_object(unpacker);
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

static void remember(struct unpacker *unpacker, const struct token *token)
{
    if (token->flags & FLAG_SHARED) {
        keep(unpacker, OBJECT_SLOT(token->offset));
    }
}

static void unpack_table_body(struct unpacker *unpacker, const struct token *table)
{
    lua_State *L = unpacker->L;
    for (uint32_t item = 1, items = table->items; item <= items; item++) {
        unpack_value(unpacker);
        lua_rawseti(L, -2, item);
    }
    for (uint32_t left = table->pairs; left > 0; left--) {
        unpack_value(unpacker);
        unpack_value(unpacker);
        lua_rawset(L, -3);
    }
    /* The metatable comes last, so that no __gc or __mode sees a table that is half made. */
    if (cursor_peek(&unpacker->cursor) != TAG_NIL) {
        unpack_object(unpacker);
        if (!lua_istable(L, -1)) {
            error_raise(L, OUTCOME_TRANSFER, "a metatable arrived as a %s", luaL_typename(L, -1));
        }
        lua_setmetatable(L, -2);
        return;
    }
    cursor_take(&unpacker->cursor, 1);
    if (table->tag == TAG_ENVIRONMENT) {
        unpack_inherit_globals(L, lua_gettop(L));
    }
}

static void unpack_function_body(struct unpacker *unpacker, const struct token *function)
{
    lua_State *L = unpacker->L;
    for (int i = 1; i <= function->upvalues; i++) {
        int joined =
            cursor_peek(&unpacker->cursor) == TAG_JOIN ? cursor_read(&unpacker->cursor).slot : -1;
        unpack_value(unpacker);
        if (joined < 0) {
            lua_setupvalue(L, -2, i);
            continue;
        }
        if (!lua_isfunction(L, -1) || lua_iscfunction(L, -1) || !lua_upvalueid(L, -1, joined)) {
            error_raise(L, OUTCOME_TRANSFER, "a function shares an upvalue that does not exist");
        }
        lua_upvaluejoin(L, -2, i, -1, joined);
        lua_pop(L, 1);
    }
}

static void unpack_body(struct unpacker *unpacker, const struct token *object)
{
    NOTE_STACK(unpacker->L);
    if (++unpacker->depth > 2) { /* parcel_unpack_onto has made room for the first two levels */
        error_need_stack(unpacker->L, STACK_PER_LEVEL);
    }
    if (object->tag == TAG_FUNCTION) {
        unpack_function_body(unpacker, object);
    } else {
        unpack_table_body(unpacker, object);
    }
    unpacker->depth--;
    ASSERT_STACK(unpacker->L, 0);
}

static void unpack_fill(struct unpacker *unpacker, uint64_t offset)
{
    struct token object = cursor_reread(&unpacker->cursor, offset);
    lua_rawgeti(unpacker->L, unpacker->shared, OBJECT_SLOT(offset));
    unpack_body(unpacker, &object);
    lua_pop(unpacker->L, 1);
}

static void unpack_fills(struct unpacker *unpacker)
{
    while (cursor_peek(&unpacker->cursor) == TAG_FILL) {
        unpack_fill(unpacker, cursor_read(&unpacker->cursor).target);
    }
}

static void unpack_copy(struct unpacker *unpacker, const struct token *object)
{
    if (object->tag == TAG_FUNCTION) {
        unpack_function(unpacker->L, unpacker->parcel, object);
    } else {
        lua_createtable(unpacker->L, (int)object->items, (int)object->pairs);
    }
    remember(unpacker, object); /* still empty, so that its own body can refer to it */
    if (!(object->flags & FLAG_DEFERRED)) {
        unpack_body(unpacker, object);
    }
}

static void unpack_rebuilt(struct unpacker *unpacker, int count)
{
    lua_State *L = unpacker->L;
    error_need_stack(L, count + 2 * STACK_PER_LEVEL);
    for (int i = 0; i < count; i++) {
        unpack_object(unpacker);
    }
    unpack_fills(unpacker); /* the function is about to see its arguments, so they must be whole */
    cursor_take(&unpacker->cursor, 1);
    unpack_call_rebuild(L, count - 1);
}

/* What could not cross to this process has come as a refusal, which raises. */
static const struct description *as_description(const struct unpacker *unpacker,
                                                struct attachment attachment)
{
    if (attachment.type != &description_type) {
        unpack_handle(unpacker->L, attachment, unpacker->flags);
        error_raise(unpacker->L, OUTCOME_TRANSFER, "a description is missing");
    }
    return attachment.object;
}

static void unpack_object(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    struct token token = cursor_read(&unpacker->cursor);
    switch (token.tag) {
    case TAG_NIL:
    case TAG_FALSE:
    case TAG_TRUE:
    case TAG_INT32:
    case TAG_INT64:
    case TAG_FLOAT:
    case TAG_POINTER:
        push_scalar(L, &token);
        return;
    case TAG_SHORT_STRING:
    case TAG_STRING:
        lua_pushlstring(L, token.bytes, token.size);
        break;
    case TAG_NEW_KEY:
        unpack_value(unpacker);
        keep(unpacker, KEY_SLOT(token.slot));
        return;
    case TAG_OLD_KEY:
        lua_rawgeti(L, unpacker->shared, KEY_SLOT(token.slot));
        return;
    case TAG_REFERENCE:
        lua_rawgeti(L, unpacker->shared, OBJECT_SLOT(token.target));
        break;
    case TAG_FILL:
        unpack_fill(unpacker, token.target);
        unpack_fills(unpacker);
        unpack_object(unpacker);
        return;
    case TAG_GLOBALS:
        lua_pushglobaltable(L);
        break;
    case TAG_ERROR_METATABLE:
        error_push_metatable(L);
        break;
    case TAG_NUMBERED:
        overlay_push(L, unpacker->description, token.number, unpacker->flags);
        break;
    case TAG_DESCRIBED:
        overlay_push(
            L, as_description(unpacker, parcel_attachment(unpacker->parcel, token.attachment)),
            token.number, unpacker->flags);
        break;
    case TAG_NAME:
        overlay_push_name(L, unpacker->parcel, &token, unpacker->flags);
        break;
    case TAG_HANDLE:
        unpack_handle(L, parcel_attachment(unpacker->parcel, token.attachment), unpacker->flags);
        break;
    case TAG_REBUILD:
        unpack_rebuilt(unpacker, (int)token.items);
        break;
    default:
        unpack_copy(unpacker, &token);
        return;
    }
    remember(unpacker, &token);
}

/* Globals and modules are only for the task that the parcel is the input of. */
static void take_description(struct unpacker *unpacker, struct attachment attachment)
{
    const struct description *own = unpacker->description = as_description(unpacker, attachment);
    if (own->coverage == DESCRIBES_CLASSES) {
        overlay_update(unpacker->L, own, unpacker->flags);
    } else if (unpacker->flags & UNPACK_AS_INPUT) {
        overlay_apply(unpacker->L, own, unpacker->flags);
    }
}

int parcel_unpack_onto(lua_State *L, const struct parcel *parcel, unsigned flags)
{
    NOTE_STACK(L);
    int count = (int)parcel->count;
    error_need_stack(L, count + STACK_PER_LEVEL + 8);
    struct unpacker unpacker = {L, parcel, cursor_open(parcel), lua_gettop(L), 0, flags};
    if (parcel->has_description) {
        take_description(&unpacker, parcel_attachment(parcel, parcel->attachments - 1U));
    }
    bool has_function = !lua_isnil(L, -1);
    if (has_function) {
        lua_pushnil(L);
        lua_insert(L, -2);
        struct token function = cursor_read(&unpacker.cursor);
        remember(&unpacker, &function);
        unpack_body(&unpacker, &function);
    }
    for (int i = has_function; i < count; i++) {
        unpack_value(&unpacker);
    }
    unpack_fills(&unpacker);
    lua_remove(L, unpacker.shared);
    ASSERT(!unpacker.cursor.is_cut_short && cursor_peek(&unpacker.cursor) < 0);
    ASSERT_STACK(L, count - 1);
    return count;
}

int parcel_unpack(lua_State *L, const struct parcel *parcel, unsigned flags)
{
    struct cursor cursor = {parcel->inline_bytes, parcel->inline_bytes,
                            parcel->inline_bytes + PARCEL_INLINE};
    if (parcel->count == 1 && parcel->inline_size == 1 + sizeof(int32_t) &&
        *cursor.next == TAG_INT32) {
        lua_pushinteger(L, cursor_read(&cursor).integer); /* the commonest parcel of all */
        return 1;
    }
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
