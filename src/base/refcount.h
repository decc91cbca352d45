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
