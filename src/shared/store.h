/* A table of parcels and numbers that every thread may change. No Lua runs under its lock. */
#pragma once

#include "os/channel.h"
#include "os/hash_table.h"
#include "os/lock.h"
#include "transfer/parcel.h"

enum number_kind { NUMBER_ABSENT, NUMBER_INTEGER, NUMBER_REAL, NUMBER_NOT };

struct number {
    enum number_kind kind;
    union {
        lua_Integer integer;
        lua_Number real;
    };
};

/* A key and its value. A reader takes a reference, so only a number is ever changed in place. */
struct store_item {
    struct hash_node node;
    struct message message; /* for messages_destroy */
    atomic_uint references;
    uint64_t version; /* new at each change of the key, and never 0 */
    struct number number;
    struct parcel parcel; /* if it is NUMBER_NOT */
    char key[];
};

/* Takes the parcel over, even if it gives NULL for lack of memory. */
struct store_item *store_item_create(const struct key *key, struct number number,
                                     struct parcel *parcel);
void store_item_release(struct store_item *item); /* NULL is harmless */

/* A value at one moment. Its item is a reference, or NULL if the number says it all. */
struct store_value {
    struct number number;
    struct store_item *item;
    uint64_t version; /* from `get`; 0 for a key that has no value */
};

struct store_snapshot {
    size_t count;
    struct store_value values[]; /* each has its item */
};

void store_snapshot_free(struct store_snapshot *all);

struct store;

/* What can be done with a store. One that stands for a store of another process has its own. */
#define ANY_VERSION UINT64_MAX
struct store_ops {
    struct store_value (*get)(struct store *store, const struct key *key);
    /* Gives the key this item, or none for NULL, if it is still at that version. Otherwise false,
     * and the item is still the caller's. */
    bool (*set)(struct store *store, const struct key *key, uint64_t version,
                struct store_item *item);
    /* Gives the sum, or NUMBER_NOT, or NUMBER_ABSENT when out of memory. */
    struct number (*add)(struct store *store, const struct key *key, struct number amount);
    struct store_snapshot *(*snapshot)(struct store *store); /* NULL when out of memory */
    size_t (*length)(struct store *store);
};

extern const struct store_ops local_store;

struct store {
    atomic_uint references;
    unsigned generation;
    const struct store_ops *_Atomic ops;
    struct lock lock; /* guards the table, and its items' numbers */
    struct hash_table items;
    uint64_t changes;
};

struct store *store_create(void); /* NULL when out of memory */
void store_release(struct store *store);
