#include "value/seen.h"

#include <stdlib.h>

bool seen_grow(struct seen *seen)
{
    if (!seen->slots) {
        seen->slots = memset(seen->inline_slots, 0, sizeof seen->inline_slots);
        seen->capacity = SEEN_INLINE;
        return true;
    }
    struct sighting *old = seen->slots;
    size_t old_capacity = seen->capacity;
    struct sighting *slots = calloc(old_capacity * 4, sizeof *slots);
    if (!slots) {
        return false;
    }
    seen->slots = slots;
    seen->capacity = old_capacity * 4;
    for (size_t i = 0; i < old_capacity; i++) {
        if (old[i].address) {
            *seen_probe(seen, old[i].address) = old[i];
        }
    }
    if (old != seen->inline_slots) {
        free(old);
    }
    return true;
}

void seen_free(struct seen *seen)
{
    if (seen->slots != seen->inline_slots) {
        free(seen->slots);
    }
}
