#include "transfer/seen.h"

#include "os/platform.h"

#include <stdlib.h>

/* A large table is touched all over, and so gains from huge pages. */
static bool is_mapped(size_t capacity)
{
    return capacity * sizeof(struct seen_entry) >= 2 << 20;
}

static void free_slots(const struct seen *seen, struct seen_entry *slots, size_t capacity)
{
    if (is_mapped(capacity)) {
        platform_unmap(slots, capacity * sizeof *slots);
    } else if (slots != seen->inline_slots) {
        free(slots);
    }
}

bool seen_grow(struct seen *seen)
{
    if (!seen->slots) {
        seen->slots = memset(seen->inline_slots, 0, sizeof seen->inline_slots);
        seen->capacity = SEEN_INLINE;
        return true;
    }
    struct seen_entry *old = seen->slots;
    size_t old_capacity = seen->capacity;
    size_t capacity = old_capacity * 4;
    struct seen_entry *slots = is_mapped(capacity) ? platform_map(capacity * sizeof *slots)
                                                   : calloc(capacity, sizeof *slots);
    if (!slots) {
        return false;
    }
    seen->slots = slots;
    seen->capacity = capacity;
    for (size_t i = 0; i < old_capacity; i++) {
        if (old[i].address) {
            *seen_probe(seen, old[i].address) = old[i];
        }
    }
    free_slots(seen, old, old_capacity);
    return true;
}

void seen_free(struct seen *seen)
{
    free_slots(seen, seen->slots, seen->capacity);
}
