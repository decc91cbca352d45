/* The lines of tasks that share a key, under their pool's lock. The first of each line is in the
 * table, so a key that is not in use takes no memory, and joining a line cannot fail. */
#pragma once

#include "os/hash_table.h"
#include "os/list.h"

struct turn {
    struct hash_node node;
    struct list line; /* a ring with no head */
    enum { TURN_NONE, TURN_WAITING, TURN_FIRST } place;
};

/* The first in the line for `key`, or NULL. */
struct turn *keys_first(struct hash_table *keys, const struct key *key);

/* For a turn whose node has its key. True if it is the first. */
bool keys_join(struct hash_table *keys, struct turn *turn);

/* Returns the turn that has now become the first, or NULL. */
struct turn *keys_leave(struct hash_table *keys, struct turn *turn);
