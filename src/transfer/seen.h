/* What a walk over Lua values has met, by address. */
#pragma once

#include "os/hash.h"

#include <stdbool.h>

enum mark {
    MARK_NEW,
    MARK_OPAQUE,     /* written, and not by looking inside */
    MARK_COPIED,     /* written, or being written */
    MARK_DEFERRED,   /* its contents are still to be written */
    MARK_REBUILDING, /* its __transfer's results are being written */
};

struct seen_entry {
    const void *address;
    uint64_t mark : 3;
    uint64_t place : 61; /* the walk's own: where it put the value */
};

enum { SEEN_INLINE = 64 };

struct seen {
    struct seen_entry *slots; /* NULL until first used */
    size_t capacity;
    size_t count;
    struct seen_entry inline_slots[SEEN_INLINE];
};

static inline void seen_init(struct seen *seen)
{
    seen->slots = NULL;
    seen->capacity = 0;
    seen->count = 0;
}

bool seen_grow(struct seen *seen);
void seen_free(struct seen *seen);

/* Objects made together lie together, and are met together. Those of one page therefore share a
 * stretch of slots, which keeps a large walk in the cache. */
static inline struct seen_entry *seen_probe(const struct seen *seen, const void *address)
{
    uintptr_t number = (uintptr_t)address;
    size_t index = (size_t)hash_mix(number >> 12) + ((number & 0xFFF) >> 6);
    for (size_t step = 1;; index += step++) {
        struct seen_entry *slot = &seen->slots[index & (seen->capacity - 1)];
        if (slot->address == address || !slot->address) {
            return slot;
        }
    }
}

static inline enum mark seen_mark(const struct seen *seen, const void *address)
{
    return seen->slots && address ? seen_probe(seen, address)->mark : MARK_NEW;
}

/* Adds the address if it is new. Valid until the next call; NULL when out of memory. */
static inline struct seen_entry *seen_at(struct seen *seen, const void *address)
{
    if (seen->count * 2 >= seen->capacity && !seen_grow(seen)) {
        return NULL;
    }
    struct seen_entry *slot = seen_probe(seen, address);
    seen->count += !slot->address;
    slot->address = address;
    return slot;
}
