/* Lists of plain Lua values as MessagePack arrays. docs/queue-format.md gives the rules. */
#include "redis/native.h"

#include "os/text.h"

#include <math.h>
#include <msgpack.h>

enum { NULL_EXTENSION = 0, MOST_VALUES = 100000 };

/* Of the metatable that keeps an empty map apart from an empty list, in the way of dkjson. */
static const char object_key;

struct encoder {
    lua_State *L;
    msgpack_packer packer;
    msgpack_sbuffer out;
    bool is_too_large, is_out_of_memory, met_metatable;
};

static int write_bytes(void *data, const char *bytes, size_t size)
{
    struct encoder *encoder = data;
    encoder->is_too_large |= size > MOST_BYTES - encoder->out.size;
    encoder->is_out_of_memory |=
        !encoder->is_too_large && msgpack_sbuffer_write(&encoder->out, bytes, size) != 0;
    return 0;
}

static bool is_utf8(const char *text, size_t size)
{
    size_t done = 0;
    for (size_t length; done < size && (length = text_character_length(text + done)) > 0;) {
        done += length;
    }
    return done == size;
}

static void encode_string(struct encoder *encoder, const char *text, size_t size)
{
    (is_utf8(text, size) ? msgpack_pack_str : msgpack_pack_bin)(&encoder->packer, size);
    write_bytes(encoder, text, size);
}

static const char *encode_value(struct encoder *encoder, int depth);

/* These give NULL, or what cannot be encoded. */
static const char *encode_table(struct encoder *encoder, int depth)
{
    lua_State *L = encoder->L;
    int table = lua_gettop(L);
    bool is_object = lua_getmetatable(L, table);
    if (is_object && !(lua_rawgetp(L, LUA_REGISTRYINDEX, &object_key) && lua_rawequal(L, -1, -2))) {
        encoder->met_metatable = true;
        return "a table with a metatable";
    }
    lua_settop(L, table);
    if (depth > DEEPEST) {
        return "a table that holds itself, or is nested more than 30 deep";
    }
    lua_Integer count = 0;
    lua_Integer largest = 0;
    for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1), count++) {
        if (lua_type(L, -2) != LUA_TNUMBER && lua_type(L, -2) != LUA_TSTRING &&
            !lua_isboolean(L, -2)) {
            return "a key that is not a string, a number or a boolean";
        }
        lua_Integer key = lua_isinteger(L, -2) && lua_tointeger(L, -2) > 0 ? lua_tointeger(L, -2)
                                                                           : LUA_MAXINTEGER;
        largest = key > largest ? key : largest;
    }
    const char *problem = NULL;
    if (largest == count && !(is_object && count == 0)) {
        msgpack_pack_array(&encoder->packer, (size_t)count);
        for (lua_Integer i = 1; i <= count && !problem; i++, lua_settop(L, table)) {
            lua_rawgeti(L, table, i);
            problem = encode_value(encoder, depth + 1);
        }
        return problem;
    }
    msgpack_pack_map(&encoder->packer, (size_t)count);
    for (lua_pushnil(L); !problem && lua_next(L, table); lua_settop(L, table + 1)) {
        lua_pushvalue(L, -2);
        encode_value(encoder, depth + 1);
        lua_pop(L, 1);
        problem = encode_value(encoder, depth + 1);
    }
    return problem;
}

static const char *encode_value(struct encoder *encoder, int depth)
{
    lua_State *L = encoder->L;
    msgpack_packer *packer = &encoder->packer;
    int type = lua_type(L, -1);
    bool is_null = type == LUA_TLIGHTUSERDATA && !lua_touserdata(L, -1);
    if (encoder->is_too_large || encoder->is_out_of_memory) {
        return "";
    }
    if (type == LUA_TNIL || (is_null && depth > 1)) {
        msgpack_pack_nil(packer);
    } else if (is_null) {
        msgpack_pack_ext(packer, 0, NULL_EXTENSION);
    } else if (type == LUA_TBOOLEAN) {
        (lua_toboolean(L, -1) ? msgpack_pack_true : msgpack_pack_false)(packer);
    } else if (lua_isinteger(L, -1)) {
        msgpack_pack_int64(packer, lua_tointeger(L, -1));
    } else if (type == LUA_TNUMBER) {
        msgpack_pack_double(packer, lua_tonumber(L, -1));
    } else if (type == LUA_TSTRING) {
        encode_string(encoder, lua_tostring(L, -1), (size_t)lua_rawlen(L, -1));
    } else {
        return type == LUA_TTABLE      ? encode_table(encoder, depth)
               : type == LUA_TFUNCTION ? "a function"
               : type == LUA_TTHREAD   ? "a coroutine"
                                       : "a userdata";
    }
    return NULL;
}

static int push_bytes(lua_State *L)
{
    const msgpack_sbuffer *out = lua_touserdata(L, 1);
    lua_pushlstring(L, out->data, out->size);
    return 1;
}

/* Nothing raises while the buffer is held. */
int values_encode(lua_State *L)
{
    int count = lua_gettop(L);
    luaL_checkstack(L, 4 * DEEPEST + LUA_MINSTACK, NULL);
    struct encoder encoder = {L, {&encoder, write_bytes}};
    const char *problem = count > MOST_VALUES ? "past the limit of 100,000 values" : NULL;
    int place = problem ? MOST_VALUES + 1 : 0;
    msgpack_pack_array(&encoder.packer, (size_t)count);
    for (; place < count && !problem; lua_settop(L, count)) {
        lua_pushvalue(L, ++place);
        problem = encode_value(&encoder, 1);
    }
    problem = encoder.is_out_of_memory ? "too large for the memory that is left"
              : encoder.is_too_large   ? "past the limit of 16 MiB in all"
                                       : problem;
    lua_pushcfunction(L, push_bytes);
    lua_pushlightuserdata(L, &encoder.out);
    int status = problem ? LUA_OK : lua_pcall(L, 1, 1, 0);
    msgpack_sbuffer_destroy(&encoder.out);
    if (!problem) {
        return status == LUA_OK ? 1 : lua_error(L);
    }
    lua_pushnil(L);
    lua_pushinteger(L, place);
    lua_pushstring(L, problem);
    lua_pushstring(L, encoder.is_too_large || encoder.is_out_of_memory || count > MOST_VALUES
                          ? "size"
                      : encoder.met_metatable ? "metatable"
                                              : "type");
    return 4;
}

static void push_object(lua_State *L, const msgpack_object *object, int depth);

static void push_table(lua_State *L, const msgpack_object *object, int depth)
{
    bool is_list = object->type == MSGPACK_OBJECT_ARRAY;
    uint32_t count = is_list ? object->via.array.size : object->via.map.size;
    luaL_checkstack(L, 4, NULL);
    lua_createtable(L, is_list ? (int)count : 0, is_list ? depth == 0 : (int)count);
    if (!is_list && count == 0) {
        lua_rawgetp(L, LUA_REGISTRYINDEX, &object_key);
        lua_setmetatable(L, -2);
    }
    for (uint32_t i = 0; i < count; i++) {
        if (is_list) {
            lua_pushinteger(L, i + 1);
        } else {
            push_object(L, &object->via.map.ptr[i].key, depth + 1);
        }
        if (lua_istable(L, -1) || lua_islightuserdata(L, -1) ||
            (lua_type(L, -1) == LUA_TNUMBER && isnan(lua_tonumber(L, -1)))) {
            luaL_error(L, "a key is not a string, a number or a boolean");
        }
        push_object(L, is_list ? &object->via.array.ptr[i] : &object->via.map.ptr[i].val,
                    depth + 1);
        lua_rawset(L, -3);
    }
}

static void push_object(lua_State *L, const msgpack_object *object, int depth)
{
    const msgpack_object_union *via = &object->via;
    switch (object->type) {
    case MSGPACK_OBJECT_NIL:
        depth > 1 ? lua_pushlightuserdata(L, NULL) : lua_pushnil(L);
        break;
    case MSGPACK_OBJECT_BOOLEAN:
        lua_pushboolean(L, via->boolean);
        break;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        if (object->type == MSGPACK_OBJECT_POSITIVE_INTEGER && via->u64 > INT64_MAX) {
            luaL_error(L, "an integer is too large for Lua");
        }
        lua_pushinteger(L, via->i64);
        break;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        lua_pushnumber(L, via->f64);
        break;
    case MSGPACK_OBJECT_STR:
        lua_pushlstring(L, via->str.ptr, via->str.size);
        break;
    case MSGPACK_OBJECT_BIN:
        lua_pushlstring(L, via->bin.ptr, via->bin.size);
        break;
    case MSGPACK_OBJECT_EXT:
        if (via->ext.type != NULL_EXTENSION || via->ext.size != 0) {
            luaL_error(L, "it has an unknown extension type");
        }
        lua_pushlightuserdata(L, NULL);
        break;
    default:
        push_table(L, object, depth);
    }
}

static int push_list(lua_State *L)
{
    const msgpack_object *list = lua_touserdata(L, 1);
    push_table(L, list, 0);
    lua_pushinteger(L, list->via.array.size);
    lua_setfield(L, -2, "n");
    return 1;
}

void values_open(lua_State *L)
{
    lua_createtable(L, 0, 1);
    lua_pushliteral(L, "object");
    lua_setfield(L, -2, "__jsontype");
    lua_rawsetp(L, LUA_REGISTRYINDEX, &object_key);
}

/* A key is a scalar, and `str` and `bin` are laid out alike. */
static int compare_keys(const void *one, const void *other)
{
    const msgpack_object *a = &((const msgpack_object_kv *)one)->key;
    const msgpack_object *b = &((const msgpack_object_kv *)other)->key;
    if (a->type != b->type || a->type == MSGPACK_OBJECT_BOOLEAN) {
        return a->type != b->type ? (int)a->type - (int)b->type : a->via.boolean - b->via.boolean;
    }
    if (a->type != MSGPACK_OBJECT_STR && a->type != MSGPACK_OBJECT_BIN) {
        return (a->via.u64 > b->via.u64) - (a->via.u64 < b->via.u64);
    }
    return a->via.str.size != b->via.str.size
               ? (a->via.str.size > b->via.str.size ? 1 : -1)
               : memcmp(a->via.str.ptr, b->via.str.ptr, a->via.str.size);
}

static void sort_maps(msgpack_object *object)
{
    for (uint32_t i = 0; object->type == MSGPACK_OBJECT_ARRAY && i < object->via.array.size; i++) {
        sort_maps(&object->via.array.ptr[i]);
    }
    if (object->type == MSGPACK_OBJECT_MAP && object->via.map.size > 0) {
        qsort(object->via.map.ptr, object->via.map.size, sizeof(msgpack_object_kv), compare_keys);
        for (uint32_t i = 0; i < object->via.map.size; i++) {
            sort_maps(&object->via.map.ptr[i].val);
        }
    }
}

int values_sort_keys(lua_State *L)
{
    size_t size;
    const char *bytes = luaL_checklstring(L, 1, &size);
    struct encoder encoder = {L, {&encoder, write_bytes}};
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    bool is_read =
        msgpack_unpack_next(&unpacked, bytes, size, &(size_t){0}) == MSGPACK_UNPACK_SUCCESS;
    if (is_read) {
        sort_maps(&unpacked.data);
        msgpack_pack_object(&encoder.packer, unpacked.data);
    }
    msgpack_unpacked_destroy(&unpacked);
    lua_pushcfunction(L, push_bytes);
    lua_pushlightuserdata(L, &encoder.out);
    int status = lua_pcall(L, 1, 1, 0);
    msgpack_sbuffer_destroy(&encoder.out);
    if (!is_read || encoder.is_out_of_memory || encoder.is_too_large) {
        lua_settop(L, 1);
        return 1;
    }
    return status == LUA_OK ? 1 : lua_error(L);
}

int values_decode(lua_State *L)
{
    size_t size;
    size_t used = 0;
    const char *bytes = luaL_checklstring(L, 1, &size);
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    msgpack_unpack_return result = size > MOST_BYTES
                                       ? MSGPACK_UNPACK_CONTINUE
                                       : msgpack_unpack_next(&unpacked, bytes, size, &used);
    bool is_list = result == MSGPACK_UNPACK_SUCCESS && used == size &&
                   unpacked.data.type == MSGPACK_OBJECT_ARRAY;
    lua_pushnil(L);
    lua_pushcfunction(L, push_list);
    lua_pushlightuserdata(L, &unpacked.data);
    int status = is_list ? lua_pcall(L, 1, 1, 0) : LUA_OK;
    msgpack_unpacked_destroy(&unpacked);
    if (is_list) {
        return status == LUA_OK ? 1 : 2;
    }
    lua_pushnil(L);
    lua_pushstring(L, size > MOST_BYTES ? "it is past the limit of 16 MiB"
                      : result == MSGPACK_UNPACK_NOMEM_ERROR
                          ? "it is nested too deep, or claims too many items"
                          : "it is not one MessagePack array");
    return 2;
}
