#include "stdlib/left_behind.h"

#include "base/hash.h"
#include "base/text.h"

#include <inttypes.h>
#include <lauxlib.h>

enum { MOST_FIELDS = 500, MOST_INNER_FIELDS = 50, LONGEST_TEXT = 60 };

static void put_value(lua_State *L, struct buffer *out)
{
    size_t size;
    lua_Debug function;
    if (lua_type(L, -1) == LUA_TSTRING) {
        const char *text = lua_tolstring(L, -1, &size);
        if (size > LONGEST_TEXT) {
            buffer_format(out, "a long string (%08" PRIx32 ")", (uint32_t)hash_bytes(text, size));
        } else {
            buffer_format(out, "\"%s\"", label_of(text).text);
        }
    } else if (lua_isinteger(L, -1)) {
        buffer_format(out, LUA_INTEGER_FMT, lua_tointeger(L, -1));
    } else if (lua_type(L, -1) == LUA_TNUMBER) {
        buffer_format(out, LUA_NUMBER_FMT, lua_tonumber(L, -1));
    } else if (lua_isboolean(L, -1)) {
        buffer_format(out, lua_toboolean(L, -1) ? "true" : "false");
    } else if (lua_isfunction(L, -1) && !lua_iscfunction(L, -1)) {
        lua_pushvalue(L, -1);
        lua_getinfo(L, ">S", &function);
        const char *file = strrchr(function.short_src, '/');
        buffer_format(out, "the function at %s:%d",
                      label_of(file ? file + 1 : function.short_src).text, function.linedefined);
    } else {
        buffer_format(out, "a %s", lua_typename(L, lua_type(L, -1)));
    }
    buffer_append(out, "", 1);
}

/* Of the table on top of the stack. Another module has its own description. */
static bool is_a_module(lua_State *L)
{
    int table = lua_gettop(L);
    bool found = false;
    if (lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE) == LUA_TTABLE) {
        for (lua_pushnil(L); !found && lua_next(L, table + 1); lua_pop(L, 1)) {
            found = lua_rawequal(L, -1, table);
        }
    }
    lua_settop(L, table);
    return found;
}

static bool describe(lua_State *L, struct buffer *out, const char *outer)
{
    size_t start = out->size;
    int left = outer ? MOST_INNER_FIELDS : MOST_FIELDS;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        if (--left < 0) {
            out->size = start;
            lua_pop(L, 2);
            return false;
        }
        if (lua_type(L, -2) != LUA_TSTRING) {
            continue;
        }
        struct label key = label_of(lua_tostring(L, -2));
        buffer_format(out, "%s%s%s", outer ? outer : "", outer ? "." : "", key.text);
        buffer_append(out, "", 1);
        put_value(L, out);
        if (!outer && lua_istable(L, -1) && !is_a_module(L)) {
            describe(L, out, key.text);
        }
    }
    return true;
}

bool module_fields_describe(lua_State *L, struct buffer *fields)
{
    return lua_checkstack(L, 12) && describe(L, fields, NULL) && !fields->failed;
}

const char *module_fields_find(const char *fields, size_t size, const char *key)
{
    for (const char *next = fields; next < fields + size;) {
        const char *value = next + strlen(next) + 1;
        if (strcmp(next, key) == 0) {
            return value;
        }
        next = value + strlen(value) + 1;
    }
    return "nil";
}
