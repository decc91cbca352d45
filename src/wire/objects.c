#include "wire/objects.h"

#include "shared/frozen.h"

#include <stdlib.h>

void objects_init(struct known_objects *objects)
{
    *objects = (struct known_objects){0};
    list_init(&objects->shared);
    list_init(&objects->others);
}

void objects_free(struct known_objects *objects)
{
    list_splice(&objects->others, &objects->shared);
    for (struct list *link; (link = list_pop(&objects->others));) {
        objects_remove(objects, CONTAINER_OF(link, struct known_object, link));
    }
    hash_table_free(&objects->by_number);
    hash_table_free(&objects->by_address);
}

struct known_object *objects_by_number(struct known_objects *objects, uint64_t number)
{
    struct key key = key_of(0, &number, sizeof number);
    struct hash_node *node = hash_table_find(&objects->by_number, &key);
    return node ? CONTAINER_OF(node, struct known_object, by_number) : NULL;
}

struct known_object *objects_by_address(struct known_objects *objects, const void *object)
{
    struct key key = key_of(0, &object, sizeof object);
    struct hash_node *node = hash_table_find(&objects->by_address, &key);
    return node ? CONTAINER_OF(node, struct known_object, by_address) : NULL;
}

static struct frozen *frozen_of(const struct known_object *known)
{
    bool is_shared = known->it.type->crossing == CROSSES_AS_SHARED;
    return is_shared ? ((const struct frozen_table *)known->it.object)->owner : NULL;
}

struct known_object *objects_add(struct known_objects *objects, uint64_t number,
                                 struct attachment it)
{
    struct known_object *known = malloc(sizeof *known);
    if (!known) {
        return NULL;
    }
    *known = (struct known_object){.number = number, .it = it};
    known->by_number.key = key_of(0, &known->number, sizeof known->number);
    known->by_address.key = key_of(0, &known->it.object, sizeof known->it.object);
    hash_table_add(&objects->by_number, &known->by_number);
    hash_table_add(&objects->by_address, &known->by_address);
    list_append(frozen_of(known) ? &objects->shared : &objects->others, &known->link);
    it.type->retain(it.object);
    if (frozen_of(known)) {
        frozen_of(known)->exports++;
    }
    return known;
}

void objects_remove(struct known_objects *objects, struct known_object *known)
{
    hash_table_remove(&objects->by_number, &known->by_number);
    hash_table_remove(&objects->by_address, &known->by_address);
    list_remove(&known->link);
    if (frozen_of(known)) {
        frozen_of(known)->exports--;
    }
    known->it.type->release(known->it.object);
    free(known);
}

bool objects_is_shared_in_use(const struct known_object *known)
{
    return frozen_of(known)->references > frozen_of(known)->exports;
}
