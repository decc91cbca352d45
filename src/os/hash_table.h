/* An intrusive table of nodes by key, whose memory follows its size both ways. Zeroed, it is empty.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Keys of different kinds are different, whatever their bytes. */
struct key {
    const char *bytes;
    size_t size;
    uint64_t hash;
    int kind;
};

struct key key_of(int kind, const void *bytes, size_t size);

struct hash_node {
    struct hash_node *next;
    struct key key;
};

struct hash_table {
    struct hash_node **buckets; /* NULL while `only_bucket` is enough, or all there is */
    struct hash_node *only_bucket;
    size_t mask;
    size_t count;
};

struct hash_node *hash_table_find(struct hash_table *table, const struct key *key);

/* These cannot fail: without memory for more buckets, the table is only slower. */
void hash_table_add(struct hash_table *table, struct hash_node *node);
void hash_table_remove(struct hash_table *table, struct hash_node *node);

/* The node after `node`, or the first for NULL, in no order. */
struct hash_node *hash_table_next(struct hash_table *table, const struct hash_node *node);

/* Leaves the nodes alone. */
void hash_table_free(struct hash_table *table);
