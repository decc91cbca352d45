/* Which values are more than data, and so keep their identity. */
#include "os/text.h"
#include "transfer/describer.h"
#include "transfer/error.h"
#include "transfer/module_index.h"
#include "transfer/standard.h"

enum { LONGEST_INHERITANCE = 32 };

uint64_t number_of(lua_State *L, int object, bool *is_new)
{
    state_table_push(L, NUMBERS);
    int numbers = lua_gettop(L);
    int type = raw_lookup(L, numbers, object);
    uint64_t number = type == LUA_TNIL ? identity_next_number()
                      : type == LUA_TNUMBER
                          ? (uint64_t)lua_tointeger(L, -1)
                          : ((const struct record *)lua_touserdata(L, -1))->number;
    if ((*is_new = type == LUA_TNIL)) {
        state_table_push(L, OBJECTS);
        lua_pushvalue(L, object);
        lua_rawseti(L, -2, (lua_Integer)number);
        push_wide(L, number);
        raw_store(L, numbers, object);
    }
    lua_settop(L, numbers - 1);
    return number;
}

/* The metatable of an empty table is on top of the stack. It may only name or lock the table. An
 * __index that raises is part of a lock; any other says what the table holds. */
static bool is_of_a_sentinel(lua_State *L)
{
    static const char *const names_and_locks[] = {"__name", "__tostring", "__metatable",
                                                  "__newindex", NULL};
    int metatable = lua_gettop(L);
    bool is_locked = raw_field(L, metatable, "__newindex") != LUA_TNIL;
    for (lua_pushnil(L); lua_next(L, metatable); lua_pop(L, 1)) {
        const char *key = lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : "";
        if (strncmp(key, "__", 2) == 0 && !is_among(key, names_and_locks) &&
            !(is_locked && strcmp(key, "__index") == 0 && lua_isfunction(L, -1))) {
            return false;
        }
    }
    return true;
}

/* Some libraries keep a class apart from the metatable of its instances, which it then holds. */
bool is_class_or_sentinel(lua_State *L, int table)
{
    int metatable = lua_gettop(L) + 1;
    bool has_metatable = lua_getmetatable(L, table);
    bool may_be_apart = has_metatable && raw_field(L, metatable, "__index") != LUA_TNIL &&
                        !lua_rawequal(L, -1, metatable);
    bool is_empty = true;
    bool found = false;
    lua_settop(L, metatable);
    for (lua_pushnil(L); !found && lua_next(L, table); lua_settop(L, metatable + 1)) {
        is_empty = false;
        found = lua_type(L, -2) == LUA_TSTRING &&
                (is_metamethod(L) ||
                 (may_be_apart && lua_istable(L, -1) && !lua_rawequal(L, -1, metatable) &&
                  raw_field(L, metatable + 2, "__index") != LUA_TNIL));
    }
    found = found || (is_empty && has_metatable && is_of_a_sentinel(L));
    lua_settop(L, metatable - 1);
    return found;
}

static int probe_for_globals(lua_State *L)
{
    lua_pushvalue(L, 1);
    for (int hops = 0; hops < LONGEST_INHERITANCE && luaL_getmetafield(L, -1, "__index"); hops++) {
        if (lua_isfunction(L, -1)) {
            lua_insert(L, -2);
            lua_pushliteral(L, LUA_GNAME);
            lua_call(L, 2, 1);
            break;
        }
        if (standard_number_of(L, lua_gettop(L)) == STD_GLOBALS) {
            break;
        }
    }
    return 1;
}

bool inherits_globals(lua_State *L, int table)
{
    lua_pushcfunction(L, probe_for_globals);
    lua_pushvalue(L, table);
    bool inherits = error_try_call(L, 1, 1) && standard_number_of(L, lua_gettop(L)) == STD_GLOBALS;
    lua_pop(L, 1);
    return inherits;
}

/* The number lets a reader that has this very object, or a copy of it, take that. */
bool put_name(lua_State *L, struct buffer *out, struct buffer *attachments, uint32_t *paths,
              int index, bool takes_data)
{
    const char *name = module_index_push_name(L, index);
    size_t size = name ? (size_t)lua_rawlen(L, -1) : 0;
    bool is_named = name && (takes_data || size == strlen(name) + 1 || lua_isfunction(L, index) ||
                             is_class_or_sentinel(L, index));
    bool is_everywhere = is_named && module_is_standard(name);
    if (is_named && !is_everywhere && *paths == NO_ATTACHMENT &&
        buffer_reserve(attachments, sizeof(struct attachment))) {
        struct blob *copy = paths_copy(L);
        *paths = copy ? attachments_add(L, attachments, NULL, copy) : NO_ATTACHMENT;
        blob_release(copy);
    }
    if (is_named) {
        bool has_number =
            !module_is_ours(name) && (state_slot_flag(L, IS_LASTING) || record_of_copy(L, index));
        uint64_t words[] = {has_number ? number_of(L, index, &(bool){0}) : 0,
                            fingerprint_of(L, index)};
        put_tagged(out, TAG_NAME, words, sizeof words);
        buffer_append(out, (uint32_t[]){is_everywhere ? NO_ATTACHMENT : *paths, (uint32_t)size},
                      2 * sizeof(uint32_t));
        buffer_append(out, name, size);
    }
    lua_pop(L, 1);
    return is_named;
}
