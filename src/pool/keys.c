#include "pool/keys.h"

struct turn *keys_first(struct hash_table *keys, const struct key *key)
{
    struct hash_node *node = hash_table_find(keys, key);
    return node ? CONTAINER_OF(node, struct turn, node) : NULL;
}

bool keys_join(struct hash_table *keys, struct turn *turn)
{
    struct turn *first = keys_first(keys, &turn->node.key);
    turn->place = first ? TURN_WAITING : TURN_FIRST;
    if (first) {
        list_append(&first->line, &turn->line);
    } else {
        list_init(&turn->line);
        hash_table_add(keys, &turn->node);
    }
    return !first;
}

struct turn *keys_leave(struct hash_table *keys, struct turn *turn)
{
    struct turn *next = NULL;
    if (turn->place == TURN_FIRST) {
        hash_table_remove(keys, &turn->node);
        if (!list_empty(&turn->line)) {
            next = CONTAINER_OF(turn->line.next, struct turn, line);
            next->place = TURN_FIRST;
            hash_table_add(keys, &next->node);
        }
    }
    list_remove(&turn->line);
    turn->place = TURN_NONE;
    return next;
}
