#include "names/loaders.h"

#include <lauxlib.h>
#include <string.h>

THREAD_LOCAL struct blob *loaders_current, *loaders_lent;

struct loader loaders_find(const struct blob *loaders, const char *module)
{
    for (size_t at = 0; loaders && at < loaders->size;) {
        const char *name = loaders->bytes + at;
        struct loader_header header;
        at += strlen(name) + 1;
        memcpy(&header, loaders->bytes + at, sizeof header);
        const char *text = loaders->bytes + at + sizeof header;
        at += sizeof header + (size_t)header.size;
        if (strcmp(name, module) == 0) {
            const char *code = text + strlen(text) + 1;
            const char *end = loaders->bytes + at;
            return (struct loader){header.hash, text, code < end ? code : NULL, end};
        }
    }
    return (struct loader){0};
}

/* The second argument first. Gives what follows the last. */
static const char *push_upvalues(lua_State *L, const char *next)
{
    for (struct loader_upvalue upvalue;;) {
        memcpy(&upvalue, next, sizeof upvalue);
        next += sizeof upvalue;
        luaL_checkstack(L, 2, NULL);
        switch (upvalue.type) {
        case END_OF_UPVALUES:
            return next;
        case LUA_TTABLE:
            lua_pushglobaltable(L);
            break;
        case LUA_TSTRING:
            lua_pushlstring(L, next, (size_t)upvalue.integer);
            next += upvalue.integer;
            break;
        case LUA_TNUMBER:
            lua_pushnumber(L, upvalue.real);
            break;
        case UPVALUE_INTEGER:
            lua_pushinteger(L, upvalue.integer);
            break;
        case LUA_TBOOLEAN:
            lua_pushboolean(L, upvalue.integer != 0);
            break;
        default:
            lua_pushnil(L);
        }
    }
}

void loader_push(lua_State *L, const struct loader *loader)
{
    int function = lua_gettop(L) + 1;
    const char *code = push_upvalues(L, loader->code);
    lua_remove(L, function);
    if (luaL_loadbufferx(L, code, (size_t)(loader->end - code), "=?", "b") != LUA_OK) {
        lua_error(L);
    }
    lua_insert(L, function);
    while (lua_gettop(L) > function) {
        lua_setupvalue(L, function, lua_gettop(L) - function);
    }
}

void loader_push_argument(lua_State *L, const struct loader *loader)
{
    int argument = lua_gettop(L) + 1;
    push_upvalues(L, loader->code);
    lua_settop(L, argument);
}

bool searcher_is_standard(lua_State *L, int package)
{
    int top = lua_gettop(L);
    bool is_standard =
        lua_iscfunction(L, top) && lua_getupvalue(L, top, 1) && lua_rawequal(L, -1, package);
    lua_settop(L, top);
    return is_standard;
}
