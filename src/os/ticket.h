/* Stands for something that threads share, without keeping it alive. */
#pragma once

#include "os/refcount.h"

#include <stdlib.h>

struct ticket {
    atomic_uint references;
    atomic_bool is_spent; /* no new task will come with it */
    unsigned serial;      /* tells it from the last one at its address */
};

/* NULL when out of memory. The other two accept NULL. */
static inline struct ticket *ticket_create(void)
{
    static atomic_uint count;
    struct ticket *ticket = calloc(1, sizeof *ticket);
    if (ticket) {
        atomic_init(&ticket->references, 1);
        ticket->serial = ++count;
    }
    return ticket;
}

static inline struct ticket *ticket_retain(struct ticket *ticket)
{
    if (ticket) {
        refcount_add(&ticket->references);
    }
    return ticket;
}

static inline void ticket_release(struct ticket *ticket)
{
    if (ticket && refcount_drop(&ticket->references)) {
        free(ticket);
    }
}
