#include "value/handle.h"

#include "value/error.h"

#include <limits.h>
#include <stdlib.h>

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
    return handle && handle->type == type ? handle_object(handle) : NULL;
}

void *handle_check(lua_State *L, int index, const struct handle_type *type)
{
    void *object = handle_test(L, index, type);
    if (!object) {
        const struct handle *handle = handle_at(L, index);
        luaL_argcheck(L, !handle || handle->type != type, index, "it has been closed or collected");
        lua_Debug frame;
        if (index == 1 && type->methods && lua_getstack(L, 0, &frame) &&
            lua_getinfo(L, "n", &frame) && strcmp(frame.namewhat, "field") == 0) {
            luaL_error(L, "'%s' is a method of a %s: call it with a colon", frame.name, type->name);
        }
        luaL_typeerror(L, index, type->name);
    }
    return object;
}

void claim_release(struct claim *claim)
{
    struct claim released = *claim;
    list_remove(&claim->link);
    free(claim);
    if (released.object) {
        released.type->release(released.object);
    }
}

void handle_drop(struct handle *handle)
{
    if (handle_is_live(handle)) {
        struct claim *claim = handle->claim;
        handle->claim = NULL;
        claim_release(claim);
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
    lua_pushboolean(L, one && other && handle_object(one) == handle_object(other));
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
    *handle = (struct handle){.type = type, .depot = depot};
    push_metatable(L, type);
    lua_setmetatable(L, -2);
    handle->claim = malloc(sizeof *handle->claim);
    if (!handle->claim) {
        error_raise_memory(L);
    }
    *handle->claim = (struct claim){.type = type};
    list_append(&depot->claims, &handle->claim->link);
    return handle;
}

void *handle_hold(lua_State *L, struct handle *handle, void *object)
{
    if (!object) {
        error_raise_memory(L);
    }
    return handle->claim->object = object;
}

void handle_push(lua_State *L, const struct handle_type *type, void *object)
{
    if (type->push_view) {
        type->push_view(L, object);
    } else {
        type->retain(handle_hold(L, handle_new(L, type), object));
    }
}

void handle_weigh(lua_State *L, size_t size)
{
    /* Inside a finalizer, lua_gc answers -1. */
    if (size >= NOTABLE_SIZE && lua_gc(L, LUA_GCISRUNNING) == 1) {
        lua_gc(L, LUA_GCSTEP, size >> 10 > INT_MAX ? INT_MAX : (int)(size >> 10));
    }
}
