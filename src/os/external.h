/* Memory that Lua values keep alive outside any Lua state, where no collector counts it. */
#pragma once

#include "os/platform.h"

extern _Atomic ptrdiff_t external_total;

/* `bytes` is negative when they are freed. */
void external_add(ptrdiff_t bytes);

/* Of the whole process, to within 512 KiB. */
static inline ptrdiff_t external_bytes(void)
{
    return atomic_load_explicit(&external_total, memory_order_relaxed);
}

/* Likewise for descriptors, which run out long before memory does. */
extern atomic_int external_descriptors;

static inline void external_add_descriptors(int count)
{
    external_descriptors += count;
}
