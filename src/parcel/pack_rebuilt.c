/* Objects with __transfer. */
#include "parcel/packer.h"

enum { MAX_REBUILD_DEPTH = 400 };

/* Calls the __transfer on top of the stack, and returns how many results replace it. */
static int call_transfer(struct packer *packer, int index)
{
    lua_State *L = packer->L;
    int first = lua_gettop(L);
    if (lua_type(L, first) < LUA_TTABLE) {
        pack_refuse(packer, index, "an object", ": make its __transfer a function");
    }
    lua_pushvalue(L, index);
    bool succeeded = error_try_call(L, 1, LUA_MULTRET);
    packer->keys.are_in_use = false; /* it may have freed one */
    int count = lua_gettop(L) - first + 1;
    error_need_stack(L, STACK_PER_LEVEL);
    if (!succeeded) {
        const char *reason = error_push_text(L, -1);
        pack_refuse(packer, index, "an object",
                    lua_pushfstring(L, ": its __transfer raised: %s", reason));
    }
    if (count == 0 || !lua_isfunction(L, first)) {
        pack_refuse(packer, index, "an object",
                    ": its __transfer must return a function first, and then the arguments from "
                    "which that makes the object");
    }
    /* For the path in an error. */
    ensure_table(L, packer->walk.rebuilt, 0, 0);
    lua_pushvalue(L, index);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushvalue(L, first + i);
        lua_rawseti(L, -2, i + 1);
    }
    lua_rawset(L, packer->walk.rebuilt);
    return count;
}

void pack_rebuilt(struct packer *packer, int index)
{
    lua_State *L = packer->L;
    const void *address = lua_topointer(L, index);
    if (!packer->pins) {
        packer->met_transfer = true;
        lua_pop(L, 1);
        return;
    }
    if (packer->depth >= MAX_REBUILD_DEPTH) {
        pack_refuse(
            packer, index, "an object",
            ": objects with __transfer are nested too deep; let the outer ones return plain data");
    }
    /* Its arguments may be tables written earlier, with parts still deferred. */
    if (packer->backlog_length > 0 && packer->depth < MAX_REBUILD_DEPTH / 2) {
        pack_backlog(packer, 0);
        lua_pop(L, 1);
        pack_object(packer, index, lua_type(L, index), AS_VALUE);
        return;
    }
    int first = lua_gettop(L);
    int count = call_transfer(packer, index);
    lua_Integer backlog_before = packer->backlog_length;
    place(packer, entry_for(packer, address), MARK_REBUILDING);
    put_tagged(&packer->out, TAG_REBUILD, &(uint32_t){(uint32_t)count}, sizeof(uint32_t));
    descend(packer);
    packer->rebuilding++;
    for (int i = 0; i < count; i++) {
        pack_value(packer, first + i, AS_VALUE);
    }
    pack_backlog(packer, backlog_before); /* the function must find its arguments whole */
    packer->rebuilding--;
    packer->depth--;
    put_tag(&packer->out, TAG_END);
    entry_for(packer, address)->mark = MARK_COPIED;
    lua_settop(L, first - 1);
}
