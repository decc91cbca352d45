/* tidepool.array: numbers of one type, which every state reads and writes in place. */
#include "shared/region.h"

#include "transfer/error.h"

#include <float.h>
#include <limits.h>
#include <math.h>

static const char *const type_names[] = {"f64", "f32", "i64", "i32", "u16", "u8", NULL};
static const uint8_t size_shifts[] = {3, 2, 3, 2, 1, 0};

struct array {
    char *bytes;
    enum region_kind kind;
    unsigned shift; /* a number has 1 << shift bytes */
    lua_Integer length;
};

static struct array check_array(lua_State *L)
{
    const struct region *region = handle_check(L, 1, array_type.name);
    unsigned shift = size_shifts[region->form.kind];
    return (struct array){region->bytes, (enum region_kind)region->form.kind, shift,
                          (lua_Integer)(region->form.size >> shift)};
}

/* Tasks may use one element at once. These cost nothing, and keep that from being undefined. */
#define LOAD(type) atomic_load_explicit((const _Atomic(type) *)bytes + place, memory_order_relaxed)
#define STORE(type, value)                                                                         \
    atomic_store_explicit((_Atomic(type) *)bytes + place, value, memory_order_relaxed)

/* `place` counts from 0. */
static inline void push_number(lua_State *L, enum region_kind kind, const void *bytes, size_t place)
{
    switch (kind) {
    case REGION_F64:
        lua_pushnumber(L, LOAD(double));
        break;
    case REGION_F32:
        lua_pushnumber(L, LOAD(float));
        break;
    case REGION_I64:
        lua_pushinteger(L, LOAD(int64_t));
        break;
    case REGION_I32:
        lua_pushinteger(L, LOAD(int32_t));
        break;
    case REGION_U16:
        lua_pushinteger(L, LOAD(uint16_t));
        break;
    default:
        lua_pushinteger(L, LOAD(uint8_t));
    }
}

/* Of the value on top of the stack. False, and nothing is written, if the type cannot hold it. */
static inline bool put_number(lua_State *L, enum region_kind kind, void *bytes, size_t place)
{
    if (lua_type(L, -1) != LUA_TNUMBER) {
        return false;
    }
    if (kind == REGION_F64) {
        STORE(double, lua_tonumber(L, -1));
        return true;
    }
    if (kind == REGION_F32) {
        double real = lua_tonumber(L, -1);
        bool fits = !(fabs(real) > FLT_MAX) || isinf(real);
        return fits && (STORE(float, (float)real), true);
    }
    int is_whole;
    lua_Integer whole = lua_tointegerx(L, -1, &is_whole);
    switch (is_whole ? kind : REGION_FILE) {
    case REGION_I64:
        return (STORE(int64_t, whole), true);
    case REGION_I32:
        return whole >= INT32_MIN && whole <= INT32_MAX && (STORE(int32_t, (int32_t)whole), true);
    case REGION_U16:
        return whole >= 0 && whole <= UINT16_MAX && (STORE(uint16_t, (uint16_t)whole), true);
    case REGION_U8:
        return whole >= 0 && whole <= UINT8_MAX && (STORE(uint8_t, (uint8_t)whole), true);
    default:
        return false;
    }
}

static const char *describe(lua_State *L, int index)
{
    return lua_type(L, index) == LUA_TNUMBER ? luaL_tolstring(L, index, NULL)
                                             : luaL_typename(L, index);
}

static int refuse_number(lua_State *L, const struct array *array, lua_Integer index)
{
    return luaL_error(L, "an array of %s cannot hold %s%s (at index %I)", type_names[array->kind],
                      lua_type(L, -1) == LUA_TNUMBER ? "" : "a value of type ", describe(L, -1),
                      index);
}

/* Gives how many numbers that is. None may lie anywhere, as in a `for`. */
static size_t check_span(lua_State *L, const struct array *array, lua_Integer first,
                         lua_Integer last)
{
    if (first <= last && (first < 1 || last > array->length)) {
        luaL_error(L, "indices %I to %I are outside an array of %I numbers", first, last,
                   array->length);
    }
    return first <= last ? (size_t)(last - first + 1) : 0;
}

static int method_read(lua_State *L)
{
    enum { FIRST = 2, LAST, INTO };
    struct array array = check_array(L);
    lua_Integer first = luaL_checkinteger(L, FIRST);
    size_t count = check_span(L, &array, first, luaL_checkinteger(L, LAST));
    lua_settop(L, INTO);
    if (lua_isnil(L, INTO)) {
        lua_createtable(L, count < INT_MAX ? (int)count : 0, 0);
        lua_replace(L, INTO);
    }
    luaL_checktype(L, INTO, LUA_TTABLE);
    for (size_t i = 0; i < count; i++) {
        push_number(L, array.kind, array.bytes, (size_t)first - 1 + i);
        lua_rawseti(L, INTO, (lua_Integer)i + 1);
    }
    for (lua_Unsigned stale = lua_rawlen(L, INTO); stale > count; stale--) {
        lua_pushnil(L);
        lua_rawseti(L, INTO, (lua_Integer)stale);
    }
    return 1;
}

/* The list is converted apart, so that a bad value leaves the array as it was. */
static const char *convert_list(lua_State *L, const struct array *array, lua_Integer first,
                                size_t count, void *room)
{
    enum { VALUES = 3 };
    bool is_plain =
        lua_istable(L, VALUES) && !(lua_getmetatable(L, VALUES) && (lua_pop(L, 1), true));
    for (size_t i = 0; i < count; i++) {
        (is_plain ? lua_rawgeti : lua_geti)(L, VALUES, (lua_Integer)i + 1);
        if (!put_number(L, array->kind, room, i)) {
            refuse_number(L, array, first + (lua_Integer)i);
        }
        lua_pop(L, 1);
    }
    return room;
}

static int method_write(lua_State *L)
{
    enum { FIRST = 2, VALUES };
    struct array array = check_array(L);
    lua_Integer first = luaL_checkinteger(L, FIRST);
    int type = lua_type(L, VALUES);
    luaL_argexpected(L, type == LUA_TTABLE || type == LUA_TSTRING || type == LUA_TUSERDATA, VALUES,
                     "a list or a string");
    lua_Integer length = luaL_len(L, VALUES);
    if (type == LUA_TSTRING && length % (1 << array.shift) != 0) {
        luaL_error(L, "%I bytes are not a whole number of %s values", length,
                   type_names[array.kind]);
    }
    length >>= type == LUA_TSTRING ? array.shift : 0;
    lua_Integer last =
        first > 0 && length > LUA_MAXINTEGER - first ? LUA_MAXINTEGER : first + (length - 1);
    size_t count = length > 0 ? check_span(L, &array, first, last) : 0;
    size_t size = count << array.shift;
    int64_t small[2048];
    const char *bytes =
        type == LUA_TSTRING
            ? lua_tostring(L, VALUES)
            : convert_list(L, &array, first, count,
                           size <= sizeof small ? small : lua_newuserdatauv(L, size, 0));
    if (count > 0) {
        memcpy(check_array(L).bytes + ((size_t)(first - 1) << array.shift), bytes, size);
    }
    return 0;
}

static int method_bytes(lua_State *L)
{
    struct array array = check_array(L);
    lua_Integer first = luaL_optinteger(L, 2, 1);
    size_t count = check_span(L, &array, first, luaL_optinteger(L, 3, array.length));
    lua_pushlstring(L, count > 0 ? array.bytes + ((size_t)(first - 1) << array.shift) : "",
                    count << array.shift);
    return 1;
}

/* From 1, or 0 for a key that is outside. */
static lua_Integer index_of_key(lua_State *L, const struct array *array)
{
    lua_Integer index = lua_type(L, 2) == LUA_TNUMBER ? lua_tointeger(L, 2) : 0;
    return index >= 1 && index <= array->length ? index : 0;
}

static int get(lua_State *L)
{
    static const luaL_Reg methods[] = {
        {"read", method_read}, {"write", method_write}, {"bytes", method_bytes}};
    struct array array = check_array(L);
    lua_Integer index = index_of_key(L, &array);
    if (index) {
        push_number(L, array.kind, array.bytes, (size_t)index - 1);
        return 1;
    }
    for (size_t i = 0; lua_type(L, 2) == LUA_TSTRING && i < sizeof methods / sizeof *methods; i++) {
        if (strcmp(lua_tostring(L, 2), methods[i].name) == 0) {
            lua_pushcfunction(L, methods[i].func);
            return 1;
        }
    }
    return 0;
}

static int set(lua_State *L)
{
    struct array array = check_array(L);
    lua_Integer index = index_of_key(L, &array);
    if (!index) {
        return luaL_error(L, "index %s is outside an array of %I numbers",
                          luaL_tolstring(L, 2, NULL), array.length);
    }
    return put_number(L, array.kind, array.bytes, (size_t)index - 1)
               ? 0
               : refuse_number(L, &array, index);
}

static int length(lua_State *L)
{
    lua_pushinteger(L, check_array(L).length);
    return 1;
}

static int to_string(lua_State *L)
{
    struct array array = check_array(L);
    lua_pushfstring(L, "tidepool.array: %I of %s", array.length, type_names[array.kind]);
    return 1;
}

struct region *array_create(enum region_kind kind, uint64_t length)
{
    return length <= (uint64_t)PTRDIFF_MAX >> size_shifts[kind]
               ? region_create(kind, (size_t)length << size_shifts[kind])
               : NULL;
}

size_t array_length(const struct region *region)
{
    return (size_t)(region->form.size >> size_shifts[region->form.kind]);
}

int array_new(lua_State *L)
{
    int kind = 0;
    const char *name = lua_type(L, 1) == LUA_TSTRING ? lua_tostring(L, 1) : luaL_typename(L, 1);
    while (type_names[kind] && strcmp(type_names[kind], name) != 0) {
        kind++;
    }
    if (!type_names[kind]) {
        luaL_error(L,
                   "an array's type must be \"f64\", \"f32\", \"i64\", \"i32\", \"u16\" or \"u8\" "
                   "(got %s)",
                   name);
    }
    int is_whole = false;
    lua_Integer count = lua_type(L, 2) == LUA_TNUMBER ? lua_tointegerx(L, 2, &is_whole) : 0;
    if (!is_whole || count < 0) {
        luaL_error(L, "an array's length must be a whole number, 0 or more (got %s)",
                   describe(L, 2));
    }
    struct handle *handle = handle_new(L, &array_type);
    struct region *region = array_create((enum region_kind)kind, (uint64_t)count);
    if (!region) {
        error_raise(L, OUTCOME_MEMORY, "not enough memory for an array of %I numbers of %s", count,
                    name);
    }
    handle_hold(L, handle, region);
    return 1;
}

const struct handle_type array_type = {.name = "tidepool.array",
                                       .metamethods = (const luaL_Reg[]){{"__index", get},
                                                                         {"__newindex", set},
                                                                         {"__len", length},
                                                                         {"__tostring", to_string},
                                                                         {NULL, NULL}},
                                       .retain = region_retain,
                                       .release = region_release,
                                       .crossing = CROSSES_AS_REGION,
                                       .enters_sandbox = true};
