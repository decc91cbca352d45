#include "shared/store.h"

#include "os/external.h"
#include "os/forks.h"
#include "os/refcount.h"

#include <stdlib.h>

static struct store_item *item_of(struct hash_node *node)
{
    return node ? CONTAINER_OF(node, struct store_item, node) : NULL;
}

void store_item_release(struct store_item *item)
{
    if (item && refcount_drop(&item->references)) {
        parcel_clear(&item->parcel);
        external_add(-(ptrdiff_t)(sizeof *item + item->node.key.size));
        free(item);
    }
}

static void release_message(struct message *message)
{
    store_item_release(CONTAINER_OF(message, struct store_item, message));
}

struct store_item *store_item_create(const struct key *key, struct number number,
                                     struct parcel *parcel)
{
    struct store_item *item = malloc(sizeof *item + key->size);
    if (!item) {
        parcel_recall(parcel);
        parcel_clear(parcel);
        return NULL;
    }
    external_add((ptrdiff_t)(sizeof *item + key->size));
    *item = (struct store_item){.node.key = *key,
                                .message.destroy = release_message,
                                .references = 1,
                                .number = number,
                                .parcel = *parcel};
    item->node.key.bytes = memcpy(item->key, key->bytes, key->size);
    return item;
}

static struct store_value value_of(struct store_item *item)
{
    refcount_add(&item->references);
    return (struct store_value){item->number, item};
}

static struct store_value get(struct store *store, const struct key *key)
{
    struct store_value value = {{NUMBER_ABSENT}};
    lock_acquire(&store->lock);
    struct store_item *item = item_of(hash_table_find(&store->items, key));
    if (item) {
        value =
            item->number.kind == NUMBER_NOT ? value_of(item) : (struct store_value){item->number};
        value.version = item->version;
    }
    lock_release(&store->lock);
    return value;
}

static bool set(struct store *store, const struct key *key, uint64_t version,
                struct store_item *item)
{
    lock_acquire(&store->lock);
    struct store_item *old = item_of(hash_table_find(&store->items, key));
    bool is_current = version == ANY_VERSION || version == (old ? old->version : 0);
    if (is_current && old) {
        hash_table_remove(&store->items, &old->node);
    }
    if (is_current && item) {
        item->version = ++store->changes;
        hash_table_add(&store->items, &item->node);
    }
    lock_release(&store->lock);
    store_item_release(is_current ? old : NULL);
    return is_current;
}

static lua_Number as_real(struct number number)
{
    return number.kind == NUMBER_INTEGER ? (lua_Number)number.integer : number.real;
}

/* As Lua adds. */
static struct number sum_of(struct number one, struct number other)
{
    if (one.kind == NUMBER_INTEGER && other.kind == NUMBER_INTEGER) {
        return (struct number){NUMBER_INTEGER,
                               .integer = luaL_intop(+, one.integer, other.integer)};
    }
    return (struct number){NUMBER_REAL, .real = as_real(one) + as_real(other)};
}

static struct number add(struct store *store, const struct key *key, struct number amount)
{
    for (;;) {
        lock_acquire(&store->lock);
        struct store_item *item = item_of(hash_table_find(&store->items, key));
        if (item && item->number.kind != NUMBER_NOT) {
            item->number = sum_of(item->number, amount);
            item->version = ++store->changes;
        }
        struct number sum = item ? item->number : (struct number){NUMBER_ABSENT};
        lock_release(&store->lock);
        if (item || !(item = store_item_create(key, amount, &(struct parcel){0}))) {
            return sum;
        }
        if (set(store, key, 0, item)) {
            return amount;
        }
        store_item_release(item);
    }
}

static struct store_snapshot *snapshot(struct store *store)
{
    lock_acquire(&store->lock);
    struct store_snapshot *all = calloc(1, sizeof *all + store->items.count * sizeof *all->values);
    for (struct hash_node *node = NULL; all && (node = hash_table_next(&store->items, node));) {
        all->values[all->count++] = value_of(item_of(node));
    }
    lock_release(&store->lock);
    return all;
}

void store_snapshot_free(struct store_snapshot *all)
{
    for (size_t i = 0; all && i < all->count; i++) {
        store_item_release(all->values[i].item);
    }
    free(all);
}

static size_t length(struct store *store)
{
    lock_acquire(&store->lock);
    size_t count = store->items.count;
    lock_release(&store->lock);
    return count;
}

const struct store_ops local_store = {get, set, add, snapshot, length};

struct store *store_create(void)
{
    struct store *store = malloc(sizeof *store);
    if (store) {
        *store = (struct store){1, fork_generation(), &local_store};
    }
    return store;
}

void store_release(struct store *store)
{
    if (!refcount_drop(&store->references) || is_from_before_fork(store->generation)) {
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
