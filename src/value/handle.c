#include "value/handle.h"

#include "value/depot.h"

#include <limits.h>

enum { NOTABLE_SIZE = 4 << 10 };

static const char handle_marker;

void handle_mark_metatable(lua_State *L)
{
    lua_pushboolean(L, true);
    lua_rawsetp(L, -2, &handle_marker);
    lua_pushcfunction(L, handle_equal);
    lua_setfield(L, -2, "__eq");
    /* Hidden, or a sandboxed task could set a __gc of its own. */
    lua_getfield(L, -1, "__name");
    lua_setfield(L, -2, "__metatable");
}

struct handle *handle_at(lua_State *L, int index)
{
    struct handle *handle = lua_touserdata(L, index);
    if (!handle || !lua_getmetatable(L, index)) {
        return NULL;
    }
    bool marked = lua_rawgetp(L, -1, &handle_marker) != LUA_TNIL;
    lua_pop(L, 2);
    return marked ? handle : NULL;
}

void *handle_test(lua_State *L, int index, const struct handle_type *type)
{
    const struct handle *handle = handle_at(L, index);
    return handle && handle->type == type ? handle->object : NULL;
}

void *handle_check(lua_State *L, int index, const struct handle_type *type)
{
    void *object = handle_test(L, index, type);
    if (!object) {
        const struct handle *handle = handle_at(L, index);
        luaL_argcheck(L, !handle || handle->type != type, index, "it has been closed or collected");
        luaL_typeerror(L, index, type->name);
    }
    return object;
}

void handle_drop(struct handle *handle)
{
    void *object = handle->object;
    handle->object = NULL;
    list_remove(&handle->link);
    if (object) {
        handle->type->release(object);
    }
}

static int collect(lua_State *L)
{
    handle_drop(lua_touserdata(L, 1));
    return 0;
}

int handle_equal(lua_State *L)
{
    const struct handle *one = handle_at(L, 1);
    const struct handle *other = handle_at(L, 2);
    lua_pushboolean(L, one && other && one->object == other->object);
    return 1;
}

static void push_metatable(lua_State *L, const struct handle_type *type)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, type) == LUA_TTABLE) {
        return;
    }
    lua_pop(L, 1);
    lua_createtable(L, 0, 8);
    lua_pushstring(L, type->name);
    lua_setfield(L, -2, "__name");
    lua_pushcfunction(L, collect);
    lua_setfield(L, -2, "__gc");
    handle_mark_metatable(L);
    if (type->metamethods) {
        luaL_setfuncs(L, type->metamethods, 0);
    }
    if (type->methods) {
        lua_createtable(L, 0, 8);
        luaL_setfuncs(L, type->methods, 0);
        lua_setfield(L, -2, "__index");
    }
    lua_pushvalue(L, -1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, type);
}

struct handle *handle_new(lua_State *L, const struct handle_type *type)
{
    struct depot *depot = depot_get(L);
    struct handle *handle = lua_newuserdatauv(L, sizeof *handle, 0);
    *handle = (struct handle){.type = type};
    push_metatable(L, type);
    lua_setmetatable(L, -2);
    list_append(&depot->handles, &handle->link);
    return handle;
}

void handle_push(lua_State *L, const struct handle_type *type, void *object)
{
    if (type->push) {
        type->push(L, object);
        return;
    }
    handle_new(L, type)->object = object;
    type->retain(object);
}

void handle_weigh(lua_State *L, size_t size)
{
    /* Inside a finalizer, lua_gc answers -1. */
    if (size >= NOTABLE_SIZE && lua_gc(L, LUA_GCISRUNNING) == 1) {
        lua_gc(L, LUA_GCSTEP, size >> 10 > INT_MAX ? INT_MAX : (int)(size >> 10));
    }
}
