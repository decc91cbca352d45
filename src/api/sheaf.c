#include "api/sheaf.h"

#include <stdlib.h>

enum { PER_SHEAF = 32 };

struct sheaf {
    atomic_size_t outstanding; /* places not yet given back, untaken ones too */
    char apart[CACHE_LINE - sizeof(size_t)];
    char places[];
};

static void give_back(struct sheaf *sheaf, size_t count)
{
    if (atomic_fetch_sub_explicit(&sheaf->outstanding, count, memory_order_acq_rel) == count) {
        free(sheaf);
    }
}

void *sheaves_take(struct sheaves *sheaves, size_t size, struct sheaf **owner)
{
    void *place = NULL;
    lock_acquire(&sheaves->lock);
    if (!sheaves->current && (sheaves->current = malloc(sizeof(struct sheaf) + PER_SHEAF * size))) {
        atomic_init(&sheaves->current->outstanding, PER_SHEAF);
        sheaves->taken = 0;
    }
    *owner = sheaves->current;
    if (*owner) {
        place = (*owner)->places + size * sheaves->taken++;
        sheaves->current = sheaves->taken < PER_SHEAF ? *owner : NULL;
    }
    lock_release(&sheaves->lock);
    return place;
}

void sheaf_give_back(struct sheaf *sheaf)
{
    give_back(sheaf, 1);
}

void sheaves_close(struct sheaves *sheaves)
{
    if (sheaves->current) {
        give_back(sheaves->current, PER_SHEAF - sheaves->taken);
    }
}
