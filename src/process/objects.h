/* The objects that both ends of a link know by number. Each entry holds a reference. */
#pragma once

#include "os/hash_table.h"
#include "transfer/format.h"

struct known_object {
    struct hash_node by_number, by_address;
    struct list link;
    uint64_t number;
    struct attachment it;
};

/* A worker numbers only the shared tables that it has made. */
#define FIRST_WORKER_NUMBER (UINT64_C(1) << 62)

struct known_objects {
    struct hash_table by_number, by_address;
    struct list shared, others; /* shared tables; channels and stores */
    uint64_t last_number;
};

void objects_init(struct known_objects *objects);
void objects_free(struct known_objects *objects);

/* NULL if there is none. */
struct known_object *objects_by_number(struct known_objects *objects, uint64_t number);
struct known_object *objects_by_address(struct known_objects *objects, const void *object);

/* Takes a new reference. NULL when out of memory. */
struct known_object *objects_add(struct known_objects *objects, uint64_t number,
                                 struct attachment it);
void objects_remove(struct known_objects *objects, struct known_object *known);

/* Whether anything holds a shared table but the tables of links. */
bool objects_is_shared_in_use(const struct known_object *known);
