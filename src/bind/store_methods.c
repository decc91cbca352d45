/* tidepool.store. */
#include "bind/bind.h"
#include "shared/store.h"

#include "os/forks.h"
#include "state/guard.h"
#include "transfer/error.h"

/* The task of a worker process may send the store to its parent while a thread of its own pool uses
 * it. That thread stays with the local half, and its call raises once it has returned. */
static const struct store_ops *ops_of(const struct store *store)
{
    return thread_self()->is_worker ? &local_store : store->ops;
}

static int finish(lua_State *L, const struct store *store, int results)
{
    check_reachable(L, store->ops != &local_store);
    return results;
}

static struct store *check_store(lua_State *L)
{
    struct store *store = handle_check(L, 1, store_type.name);
    if (is_from_before_fork(store->generation)) {
        raise_inherited(L);
    }
    check_reachable(L, store->ops != &local_store);
    return store;
}

static struct number number_at(lua_State *L, int index)
{
    return lua_isinteger(L, index)
               ? (struct number){NUMBER_INTEGER, .integer = lua_tointeger(L, index)}
               : (struct number){NUMBER_REAL, .real = lua_tonumber(L, index)};
}

static void push_number(lua_State *L, struct number number)
{
    if (number.kind == NUMBER_INTEGER) {
        lua_pushinteger(L, number.integer);
    } else if (number.kind == NUMBER_REAL) {
        lua_pushnumber(L, number.real);
    } else {
        lua_pushnil(L);
    }
}

static struct key check_key(lua_State *L, union key_bytes *storage)
{
    struct key key;
    if (!read_key(L, 2, storage, &key)) {
        raise_at_caller(L, "a store's key must be a string, a number or a boolean (got %s)",
                        lua_type(L, 2) == LUA_TNUMBER ? "nan" : luaL_typename(L, 2));
    }
    return key;
}

/* Of the value on top of the stack. */
static struct store_item *create_item(lua_State *L, const struct store *store,
                                      const struct key *key)
{
    struct parcel parcel = {0};
    struct number number = {NUMBER_NOT};
    if (lua_type(L, -1) == LUA_TNUMBER) {
        number = number_at(L, -1);
    } else {
        struct sending sending = {"value", "stored", .from_sandbox = in_sandbox(),
                                  .to_process = store->ops != &local_store};
        parcel_pack(L, 1, &sending, &parcel);
    }
    struct store_item *item = store_item_create(key, number, &parcel);
    if (!item) {
        error_raise_memory(L);
    }
    return item;
}

/* Gives the version of what it pushes. */
static uint64_t push_value(lua_State *L, struct store *store, const struct key *key)
{
    struct store_value value = ops_of(store)->get(store, key);
    if (!value.item) {
        push_number(L, value.number);
        return value.version;
    }
    int status = parcel_try_unpack(L, &value.item->parcel, in_sandbox());
    store_item_release(value.item);
    if (status != LUA_OK) {
        lua_error(L);
    }
    return value.version;
}

/* Sets the key to the value on top of the stack, if it is still at a version that `ops` gave. */
static bool set_if_current(lua_State *L, struct store *store, const struct key *key,
                           uint64_t version, const struct store_ops *ops)
{
    struct store_item *item = lua_isnil(L, -1) ? NULL : create_item(L, store, key);
    bool is_set = (!ops || ops == ops_of(store)) && ops_of(store)->set(store, key, version, item);
    if (!is_set && item) {
        parcel_recall(&item->parcel);
        store_item_release(item);
    }
    return is_set;
}

static int method_get(lua_State *L)
{
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    push_value(L, store, &key);
    return finish(L, store, 1);
}

/* No Lua may run under the store's lock, so it tries until nobody has come in between. */
static int method_update(lua_State *L)
{
    enum { FUNCTION = 3, VALUE, RESULT, REASON };
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    luaL_argexpected(L, is_callable(L, FUNCTION), FUNCTION, "function");
    for (bool is_set = false; !is_set; lua_settop(L, VALUE)) {
        const struct store_ops *ops = ops_of(store); /* fn may send the store to another process */
        lua_settop(L, FUNCTION);
        uint64_t version = push_value(L, store, &key);
        lua_pushvalue(L, FUNCTION);
        lua_pushvalue(L, VALUE);
        lua_call(L, 1, LUA_MULTRET);
        if (lua_gettop(L) >= REASON && lua_isnil(L, RESULT) && !lua_isnil(L, REASON)) {
            lua_settop(L, REASON);
            return finish(L, store, 2);
        }
        lua_copy(L, lua_isnone(L, RESULT) ? VALUE : RESULT, VALUE);
        lua_settop(L, VALUE);
        lua_pushvalue(L, VALUE);
        is_set = set_if_current(L, check_store(L), &key, version, ops);
    }
    return finish(L, store, 1);
}

static int method_set(lua_State *L)
{
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    lua_settop(L, 3);
    set_if_current(L, store, &key, ANY_VERSION, NULL);
    return finish(L, store, 0);
}

static int method_claim(lua_State *L)
{
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    luaL_argcheck(L, !lua_isnoneornil(L, 3), 3, "nil cannot claim a key");
    lua_settop(L, 3);
    lua_pushboolean(L, set_if_current(L, store, &key, 0, NULL));
    return finish(L, store, 1);
}

static int method_add(lua_State *L)
{
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    lua_settop(L, 3);
    if (lua_isnil(L, 3)) {
        lua_pushinteger(L, 1);
    } else {
        luaL_checktype(L, 3, LUA_TNUMBER);
    }
    struct number sum = ops_of(store)->add(store, &key, number_at(L, -1));
    if (sum.kind == NUMBER_ABSENT) {
        error_raise_memory(L);
    }
    if (sum.kind == NUMBER_NOT) {
        raise_at_caller(L, "cannot add to the key '%s': its value is not a number",
                        label_of(luaL_tolstring(L, 2, NULL)).text);
    }
    push_number(L, sum);
    return finish(L, store, 1);
}

static int push_snapshot(lua_State *L)
{
    const struct store_snapshot *snapshot = lua_touserdata(L, 1);
    lua_newtable(L);
    for (size_t i = 0; i < snapshot->count; i++) {
        const struct store_value *value = &snapshot->values[i];
        push_key(L, &value->item->node.key);
        if (value->number.kind == NUMBER_NOT) {
            parcel_unpack(L, &value->item->parcel, in_sandbox());
        } else {
            push_number(L, value->number);
        }
        lua_rawset(L, -3);
    }
    return 1;
}

static int method_snapshot(lua_State *L)
{
    struct store *store = check_store(L);
    struct store_snapshot *snapshot = ops_of(store)->snapshot(store);
    if (!snapshot) {
        error_raise_memory(L);
    }
    lua_pushcfunction(L, push_snapshot);
    lua_pushlightuserdata(L, snapshot);
    int status = lua_pcall(L, 1, 1, 0);
    store_snapshot_free(snapshot);
    return status == LUA_OK ? finish(L, store, 1) : lua_error(L);
}

static int length(lua_State *L)
{
    struct store *store = check_store(L);
    lua_pushinteger(L, (lua_Integer)ops_of(store)->length(store));
    return finish(L, store, 1);
}

int store_new(lua_State *L)
{
    struct handle *handle = handle_new(L, &store_type);
    handle_hold(L, handle, store_create());
    return 1;
}

static void retain(void *store)
{
    refcount_add(&((struct store *)store)->references);
}

static void release(void *store)
{
    store_release(store);
}

const struct handle_type store_type = {.name = "tidepool.store",
                                       .methods = (const luaL_Reg[]){{"get", method_get},
                                                                     {"set", method_set},
                                                                     {"claim", method_claim},
                                                                     {"add", method_add},
                                                                     {"update", method_update},
                                                                     {"snapshot", method_snapshot},
                                                                     {NULL, NULL}},
                                       .metamethods =
                                           (const luaL_Reg[]){{"__len", length}, {NULL, NULL}},
                                       .retain = retain,
                                       .release = release,
                                       .crossing = CROSSES_AS_STORE,
                                       .enters_sandbox = true};
