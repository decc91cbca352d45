/* A count of references that any thread may hold. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

static inline void refcount_add(atomic_uint *count)
{
    atomic_fetch_add_explicit(count, 1, memory_order_relaxed);
}

/* True for the caller that dropped the last one. */
static inline bool refcount_drop(atomic_uint *count)
{
    return atomic_fetch_sub_explicit(count, 1, memory_order_acq_rel) == 1;
}

/* For an object that is found through a list which holds no reference. */
static inline bool refcount_add_if_alive(atomic_uint *count)
{
    unsigned seen = atomic_load(count);
    while (seen > 0 && !atomic_compare_exchange_weak(count, &seen, seen + 1)) {
    }
    return seen > 0;
}
