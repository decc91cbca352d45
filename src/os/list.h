/* An intrusive ring. The same type serves as a list's head and as a member's link. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct list {
    struct list *next;
    struct list *previous;
};

#define CONTAINER_OF(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define LIST_EACH(link, head)                                                                      \
    for (struct list * (link) = (head)->next; (link) != (head); (link) = (link)->next)

static inline void list_init(struct list *list)
{
    list->next = list;
    list->previous = list;
}

/* For a link: true when it is in no list. */
static inline bool list_empty(const struct list *list)
{
    return list->next == list;
}

static inline void list_append(struct list *list, struct list *link)
{
    link->next = list;
    link->previous = list->previous;
    list->previous->next = link;
    list->previous = link;
}

static inline void list_prepend(struct list *list, struct list *link)
{
    list_append(list->next, link);
}

/* Harmless on a link that is in no list. */
static inline void list_remove(struct list *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    list_init(link);
}

/* The first member, or NULL. */
static inline struct list *list_pop(struct list *list)
{
    struct list *first = list->next;
    if (first == list) {
        return NULL;
    }
    list->next = first->next;
    first->next->previous = list;
    list_init(first);
    return first;
}

/* Moves every member of `from` to just before `place`: to the end, if `place` is a head. */
static inline void list_splice(struct list *place, struct list *from)
{
    if (list_empty(from)) {
        return;
    }
    from->next->previous = place->previous;
    place->previous->next = from->next;
    from->previous->next = place;
    place->previous = from->previous;
    list_init(from);
}
