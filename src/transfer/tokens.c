/* What a parcel's reader and a description's have in common. */
#include "transfer/cursor.h"

#include "transfer/error.h"

void push_scalar(lua_State *L, const struct token *token)
{
    switch (token->tag) {
    case TAG_FALSE:
    case TAG_TRUE:
        lua_pushboolean(L, token->tag == TAG_TRUE);
        break;
    case TAG_INT32:
    case TAG_INT64:
        lua_pushinteger(L, token->integer);
        break;
    case TAG_FLOAT:
        lua_pushnumber(L, token->real);
        break;
    case TAG_POINTER:
        lua_pushlightuserdata(L, token->pointer);
        break;
    default:
        lua_pushnil(L);
    }
}

void unpack_function(lua_State *L, const struct parcel *parcel, const struct token *function)
{
    const struct blob *code = parcel_attachment(parcel, function->attachment).object;
    if (luaL_loadbufferx(L, code->bytes, code->size, code->label, "b") != LUA_OK) {
        lua_error(L);
    }
    if (count_upvalues(L, -1) != function->upvalues) { /* which process/check.c went by */
        error_raise(L, OUTCOME_TRANSFER, "a function arrived with the wrong upvalues");
    }
}

void unpack_handle(lua_State *L, struct attachment handle, unsigned flags)
{
    if (flags & UNPACK_IN_SANDBOX && !handle.type->enters_sandbox) {
        error_raise(L, OUTCOME_TRANSFER, "a %s cannot enter a sandbox: use a channel in its place",
                    handle.type->name);
    }
    if (handle.type->deliver) {
        handle.type->deliver(L, handle.object);
    } else {
        handle_push(L, handle.type, handle.object, flags & UNPACK_BORROWING);
    }
}

void unpack_inherit_globals(lua_State *L, int table)
{
    lua_createtable(L, 0, 1);
    lua_pushglobaltable(L);
    lua_setfield(L, -2, "__index");
    lua_setmetatable(L, table);
}

void unpack_call_rebuild(lua_State *L, int arguments)
{
    bool has_returned = error_try_call(L, arguments, 1);
    if (!has_returned || lua_isnil(L, -1)) {
        error_raise(L, OUTCOME_TRANSFER,
                    "an object with __transfer could not be rebuilt: %s; correct the function that "
                    "its __transfer returns",
                    has_returned ? "the result is nil" : error_push_text(L, -1));
    }
}
