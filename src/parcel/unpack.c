/* Bytes to Lua values. It holds nothing but the stack, so it may raise anywhere. */
#include "names/classes.h"
#include "names/names.h"
#include "parcel/cursor.h"
#include "value/error.h"

enum { STACK_PER_LEVEL = 16 };

struct unpacker {
    lua_State *L;
    const struct parcel *parcel;
    struct cursor cursor;
    int shared; /* stack index of a table of keys and objects; nil until needed */
    int depth;
    unsigned flags;
    bool has_discards;
};

/* Places in the table of what is referred to again. */
#define KEY_SLOT(slot) ((lua_Integer)(slot) + 1)
#define OBJECT_SLOT(offset) ((lua_Integer)(offset) + KEY_SLOTS + 1)
#define DISCARD_SLOT(offset) (-(lua_Integer)(offset)-1) /* a copy whose original is here */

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

/* Pushes the object that a fill or a mark is for. True if that is a copy which is read only to be
 * dropped, since the original must not change. */
static bool push_target(const struct unpacker *unpacker, uint64_t offset)
{
    lua_State *L = unpacker->L;
    if (unpacker->has_discards) {
        if (lua_rawgeti(L, unpacker->shared, DISCARD_SLOT(offset)) != LUA_TNIL) {
            return true;
        }
        lua_pop(L, 1);
    }
    lua_rawgeti(L, unpacker->shared, OBJECT_SLOT(offset));
    return false;
}

static void unpack_mark(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    int object = lua_gettop(L) + 1;
    struct token mark = cursor_read(&unpacker->cursor);
    if (!push_target(unpacker, mark.target)) {
        class_note_arrival(L, object, mark.identity);
    }
    lua_settop(L, object - 1);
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
        lua_createtable(L, 0, 1);
        lua_pushglobaltable(L);
        lua_setfield(L, -2, "__index");
        lua_setmetatable(L, -2);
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
    push_target(unpacker, offset);
    unpack_body(unpacker, &object);
    lua_pop(unpacker->L, 1);
}

static void unpack_fills(struct unpacker *unpacker)
{
    while (cursor_peek(&unpacker->cursor) == TAG_FILL) {
        unpack_fill(unpacker, cursor_read(&unpacker->cursor).target);
    }
}

/* Pushes the table or the function, still empty, so that its own body can refer to it. */
static void make_copy(struct unpacker *unpacker, const struct token *object)
{
    lua_State *L = unpacker->L;
    if (object->tag != TAG_FUNCTION) {
        lua_createtable(L, (int)object->items, (int)object->pairs);
        return;
    }
    const struct blob *code = parcel_attachment(unpacker->parcel, object->attachment).object;
    if (luaL_loadbufferx(L, code->bytes, code->size, code->label, "b") != LUA_OK) {
        lua_error(L);
    }
    if (count_upvalues(L, -1) != object->upvalues) { /* which wire/check.c went by */
        error_raise(L, OUTCOME_TRANSFER, "a function arrived with the wrong upvalues");
    }
}

static void unpack_copy(struct unpacker *unpacker, const struct token *object)
{
    make_copy(unpacker, object);
    remember(unpacker, object);
    if (!(object->flags & FLAG_DEFERRED)) {
        unpack_body(unpacker, object);
    }
}

/* If the original is here, the copy is still read, since other values may refer to its strings. */
static void unpack_returned(struct unpacker *unpacker, identity original)
{
    lua_State *L = unpacker->L;
    int type = class_find(L, original);
    struct token copy = cursor_read(&unpacker->cursor);
    if (type != (copy.tag == TAG_FUNCTION ? LUA_TFUNCTION : LUA_TTABLE)) {
        lua_pop(L, 1);
        unpack_copy(unpacker, &copy);
        return;
    }
    remember(unpacker, &copy);
    make_copy(unpacker, &copy);
    keep(unpacker, DISCARD_SLOT(copy.offset));
    unpacker->has_discards = true;
    if (!(copy.flags & FLAG_DEFERRED)) {
        unpack_body(unpacker, &copy);
    }
    lua_pop(L, 1);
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
    if (!error_try_call(L, count - 1, 1)) {
        error_raise(L, OUTCOME_TRANSFER, "an object with __transfer could not be rebuilt: %s",
                    error_push_text(L, -1));
    }
}

static void unpack_name(struct unpacker *unpacker, const struct token *name)
{
    const struct blob *paths = name->attachment == NO_ATTACHMENT
                                   ? NULL
                                   : parcel_attachment(unpacker->parcel, name->attachment).object;
    names_resolve(unpacker->L, name->bytes, (uint32_t)name->size, paths,
                  parcel_modules(unpacker->parcel));
}

static void unpack_handle(struct unpacker *unpacker, struct attachment handle)
{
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

static void unpack_object(struct unpacker *unpacker)
{
    lua_State *L = unpacker->L;
    struct token token = cursor_read(&unpacker->cursor);
    switch (token.tag) {
    case TAG_NIL:
        lua_pushnil(L);
        return;
    case TAG_FALSE:
    case TAG_TRUE:
        lua_pushboolean(L, token.tag == TAG_TRUE);
        return;
    case TAG_INT32:
    case TAG_INT64:
        lua_pushinteger(L, token.integer);
        return;
    case TAG_FLOAT:
        lua_pushnumber(L, token.real);
        return;
    case TAG_POINTER:
        lua_pushlightuserdata(L, token.pointer);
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
    case TAG_RETURNED:
        unpack_returned(unpacker, token.identity);
        return;
    case TAG_ORIGINAL:
        class_find(L, token.identity);
        break;
    case TAG_NAME:
        unpack_name(unpacker, &token);
        break;
    case TAG_HANDLE:
        unpack_handle(unpacker, parcel_attachment(unpacker->parcel, token.attachment));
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

int parcel_unpack_onto(lua_State *L, const struct parcel *parcel, unsigned flags)
{
    NOTE_STACK(L);
    int count = (int)parcel->count;
    error_need_stack(L, count + STACK_PER_LEVEL + 8);
    struct unpacker unpacker = {L, parcel, cursor_open(parcel), lua_gettop(L), 0, flags};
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
    while (cursor_peek(&unpacker.cursor) == TAG_MARK) {
        unpack_mark(&unpacker);
    }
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
