/* tidepool.store: a table that every state may change. No Lua runs under its lock. */
#include "bind/bind.h"

#include "base/external.h"
#include "base/hash_table.h"
#include "base/process.h"
#include "bind/key.h"
#include "guard/guard.h"
#include "sync/channel.h"
#include "sync/lock.h"
#include "value/error.h"

#include <stdlib.h>

enum { IS_PACKED = LUA_NUMTYPES, IS_INTEGER };

/* A key and its value. A reader takes a reference, so only a number is ever changed in place. */
struct item {
    struct hash_node node;
    struct message message; /* for messages_destroy */
    atomic_uint references;
    struct number {
        int kind; /* IS_INTEGER, LUA_TNUMBER, or IS_PACKED for any other value */
        union {
            lua_Integer integer;
            lua_Number real;
        };
    } number;
    struct parcel parcel;
    char key[];
};

struct store {
    atomic_uint references;
    unsigned generation;
    struct lock lock; /* guards the table, and its items' numbers */
    struct hash_table items;
};

static const struct handle_type store_type;

static struct item *item_of(struct hash_node *node)
{
    return node ? CONTAINER_OF(node, struct item, node) : NULL;
}

static void release_item(struct item *item)
{
    if (item && refcount_drop(&item->references)) {
        parcel_clear(&item->parcel);
        external_add(-(ptrdiff_t)(sizeof *item + item->node.key.size));
        free(item);
    }
}

static void release_message(struct message *message)
{
    release_item(CONTAINER_OF(message, struct item, message));
}

static struct store *check_store(lua_State *L)
{
    struct store *store = handle_check(L, 1, store_type.name);
    if (process_inherited(store->generation)) {
        raise_inherited(L);
    }
    return store;
}

static struct number number_at(lua_State *L, int index)
{
    return lua_isinteger(L, index) ? (struct number){IS_INTEGER, .integer = lua_tointeger(L, index)}
                                   : (struct number){LUA_TNUMBER, .real = lua_tonumber(L, index)};
}

static void push_number(lua_State *L, struct number number)
{
    if (number.kind == IS_INTEGER) {
        lua_pushinteger(L, number.integer);
    } else {
        lua_pushnumber(L, number.real);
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
static struct item *create_item(lua_State *L, const struct key *key)
{
    struct parcel parcel = {0};
    struct number number = {IS_PACKED};
    if (lua_type(L, -1) == LUA_TNUMBER) {
        number = number_at(L, -1);
    } else {
        parcel_pack(L, 1, &(struct sending){"value", "stored", .from_sandbox = in_sandbox()},
                    &parcel);
    }
    struct item *item = malloc(sizeof *item + key->size);
    if (!item) {
        parcel_recall(&parcel);
        parcel_clear(&parcel);
        error_raise_memory(L);
    }
    external_add((ptrdiff_t)(sizeof *item + key->size));
    *item = (struct item){.node.key = *key,
                          .message.destroy = release_message,
                          .references = 1,
                          .number = number,
                          .parcel = parcel};
    item->node.key.bytes = memcpy(item->key, key->bytes, key->size);
    return item;
}

static int method_get(lua_State *L)
{
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    lock_acquire(&store->lock);
    struct item *item = item_of(hash_table_find(&store->items, &key));
    struct number number = item ? item->number : (struct number){LUA_TNIL};
    if (number.kind == IS_PACKED) {
        refcount_add(&item->references);
    }
    lock_release(&store->lock);
    if (number.kind == IS_PACKED) {
        int status = parcel_try_unpack(L, &item->parcel, in_sandbox());
        release_item(item);
        return status == LUA_OK ? 1 : lua_error(L);
    }
    if (item) {
        push_number(L, number);
    } else {
        lua_pushnil(L);
    }
    return 1;
}

static int method_set(lua_State *L)
{
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    lua_settop(L, 3);
    struct item *item = lua_isnil(L, 3) ? NULL : create_item(L, &key);
    lock_acquire(&store->lock);
    struct hash_node *old = hash_table_find(&store->items, &key);
    if (old) {
        hash_table_remove(&store->items, old);
    }
    if (item) {
        hash_table_add(&store->items, &item->node);
    }
    lock_release(&store->lock);
    release_item(item_of(old));
    return 0;
}

static int method_claim(lua_State *L)
{
    struct store *store = check_store(L);
    struct key key = check_key(L, &(union key_bytes){0});
    luaL_argcheck(L, !lua_isnoneornil(L, 3), 3, "nil cannot claim a key");
    lua_settop(L, 3);
    struct item *item = create_item(L, &key);
    lock_acquire(&store->lock);
    bool is_free = !hash_table_find(&store->items, &key);
    if (is_free) {
        hash_table_add(&store->items, &item->node);
    }
    lock_release(&store->lock);
    if (!is_free) {
        parcel_recall(&item->parcel);
        release_item(item);
    }
    lua_pushboolean(L, is_free);
    return 1;
}

static lua_Number as_real(struct number number)
{
    return number.kind == IS_INTEGER ? (lua_Number)number.integer : number.real;
}

/* As Lua adds. */
static struct number sum_of(struct number one, struct number other)
{
    if (one.kind == IS_INTEGER && other.kind == IS_INTEGER) {
        return (struct number){IS_INTEGER, .integer = luaL_intop(+, one.integer, other.integer)};
    }
    return (struct number){LUA_TNUMBER, .real = as_real(one) + as_real(other)};
}

/* Gives the item's number afterwards. If the key is absent it adds `spare`, or gives LUA_TNIL. */
static struct number add(struct store *store, const struct key *key, struct number amount,
                         struct item **spare)
{
    lock_acquire(&store->lock);
    struct item *item = item_of(hash_table_find(&store->items, key));
    if (item && item->number.kind != IS_PACKED) {
        item->number = sum_of(item->number, amount);
    } else if (!item && (item = *spare)) {
        hash_table_add(&store->items, &item->node);
        *spare = NULL;
    }
    struct number sum = item ? item->number : (struct number){LUA_TNIL};
    lock_release(&store->lock);
    return sum;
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
    struct number amount = number_at(L, -1);
    struct item *spare = NULL;
    struct number sum = add(store, &key, amount, &spare);
    if (sum.kind == LUA_TNIL) {
        spare = create_item(L, &key);
        sum = add(store, &key, amount, &spare);
        release_item(spare);
    }
    if (sum.kind == IS_PACKED) {
        raise_at_caller(L, "cannot add to the key '%s': its value is not a number",
                        label_of(luaL_tolstring(L, 2, NULL)).text);
    }
    push_number(L, sum);
    return 1;
}

struct snapshot {
    size_t count;
    struct {
        struct item *item;
        struct number number;
    } items[];
};

static int push_snapshot(lua_State *L)
{
    const struct snapshot *snapshot = lua_touserdata(L, 1);
    lua_newtable(L);
    for (size_t i = 0; i < snapshot->count; i++) {
        push_key(L, &snapshot->items[i].item->node.key);
        if (snapshot->items[i].number.kind == IS_PACKED) {
            parcel_unpack(L, &snapshot->items[i].item->parcel, in_sandbox());
        } else {
            push_number(L, snapshot->items[i].number);
        }
        lua_rawset(L, -3);
    }
    return 1;
}

static int method_snapshot(lua_State *L)
{
    struct store *store = check_store(L);
    lock_acquire(&store->lock);
    struct snapshot *snapshot =
        calloc(1, sizeof *snapshot + store->items.count * sizeof *snapshot->items);
    for (struct hash_node *node = NULL;
         snapshot && (node = hash_table_next(&store->items, node));) {
        refcount_add(&item_of(node)->references);
        snapshot->items[snapshot->count].item = item_of(node);
        snapshot->items[snapshot->count++].number = item_of(node)->number;
    }
    lock_release(&store->lock);
    if (!snapshot) {
        error_raise_memory(L);
    }
    lua_pushcfunction(L, push_snapshot);
    lua_pushlightuserdata(L, snapshot);
    int status = lua_pcall(L, 1, 1, 0);
    for (size_t i = 0; i < snapshot->count; i++) {
        release_item(snapshot->items[i].item);
    }
    free(snapshot);
    return status == LUA_OK ? 1 : lua_error(L);
}

static int length(lua_State *L)
{
    struct store *store = check_store(L);
    lock_acquire(&store->lock);
    size_t count = store->items.count;
    lock_release(&store->lock);
    lua_pushinteger(L, (lua_Integer)count);
    return 1;
}

int store_new(lua_State *L)
{
    struct handle *handle = handle_new(L, &store_type);
    struct store *store = handle_hold(L, handle, malloc(sizeof *store));
    *store = (struct store){.references = 1, .generation = process_generation()};
    return 1;
}

static void retain(void *store)
{
    refcount_add(&((struct store *)store)->references);
}

static void release(void *object)
{
    struct store *store = object;
    if (!refcount_drop(&store->references) || process_inherited(store->generation)) {
        return;
    }
    struct list items;
    list_init(&items);
    for (struct hash_node *node = NULL; (node = hash_table_next(&store->items, node));) {
        list_append(&items, &item_of(node)->message.link);
    }
    hash_table_free(&store->items);
    free(store);
    messages_destroy(&items);
}

static const struct handle_type store_type = {
    .name = "tidepool.store",
    .methods = (const luaL_Reg[]){{"get", method_get},
                                  {"set", method_set},
                                  {"claim", method_claim},
                                  {"add", method_add},
                                  {"snapshot", method_snapshot},
                                  {NULL, NULL}},
    .metamethods = (const luaL_Reg[]){{"__len", length}, {NULL, NULL}},
    .retain = retain,
    .release = release,
    .enters_sandbox = true};
