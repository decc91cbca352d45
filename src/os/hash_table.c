#include "os/hash_table.h"

#include "os/hash.h"

#include <stdlib.h>

enum { FEW = 4, KEPT_BUCKETS = 64 };

struct key key_of(int kind, const void *bytes, size_t size)
{
    /* Keys may come from outside, so the hash depends on where the program was loaded. */
    static const char seed;
    return (struct key){bytes, size, hash_seeded((uintptr_t)&seed + (uint64_t)kind, bytes, size),
                        kind};
}

static struct hash_node **bucket_of(struct hash_table *table, uint64_t hash)
{
    return table->buckets ? &table->buckets[hash & table->mask] : &table->only_bucket;
}

struct hash_node *hash_table_find(struct hash_table *table, const struct key *key)
{
    struct hash_node *node = *bucket_of(table, key->hash);
    while (node &&
           (node->key.hash != key->hash || node->key.kind != key->kind ||
            node->key.size != key->size || memcmp(node->key.bytes, key->bytes, key->size) != 0)) {
        node = node->next;
    }
    return node;
}

static void link_node(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **bucket = bucket_of(table, node->key.hash);
    node->next = *bucket;
    *bucket = node;
}

static void resize(struct hash_table *table, size_t size)
{
    struct hash_table resized = {calloc(size, sizeof(struct hash_node *)), NULL, size - 1,
                                 table->count};
    if (!resized.buckets) {
        return;
    }
    for (size_t i = 0; i <= table->mask; i++) {
        for (struct hash_node *node = *bucket_of(table, i), *next; node; node = next) {
            next = node->next;
            link_node(&resized, node);
        }
    }
    free(table->buckets);
    *table = resized;
}

void hash_table_add(struct hash_table *table, struct hash_node *node)
{
    if (++table->count > table->mask + FEW) {
        resize(table, 4 * (table->mask + 1));
    }
    link_node(table, node);
}

void hash_table_remove(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **link = bucket_of(table, node->key.hash);
    while (*link != node) {
        link = &(*link)->next;
    }
    *link = node->next;
    if (--table->count < table->mask / 16 && table->mask >= KEPT_BUCKETS) {
        resize(table, (table->mask + 1) / 4);
    }
}

struct hash_node *hash_table_next(struct hash_table *table, const struct hash_node *node)
{
    struct hash_node *next = node ? node->next : NULL;
    for (size_t i = node ? (size_t)(node->key.hash & table->mask) + 1 : 0;
         !next && i <= table->mask; i++) {
        next = *bucket_of(table, i);
    }
    return next;
}

void hash_table_free(struct hash_table *table)
{
    free(table->buckets);
    *table = (struct hash_table){0};
}
