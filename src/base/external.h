/* Memory that Lua values keep alive outside any Lua state, where no collector counts it. */
#pragma once

#include "base/platform.h"

extern THREAD_LOCAL ptrdiff_t external_unreported;
extern _Atomic ptrdiff_t external_total; /* of the process; each thread may owe it a little */

/* `bytes` is negative when they are freed. */
static inline void external_add(ptrdiff_t bytes)
{
    enum { REPORT_FROM = 16 << 10 };
    external_unreported += bytes;
    if (external_unreported > REPORT_FROM || external_unreported < -REPORT_FROM) {
        atomic_fetch_add_explicit(&external_total, external_unreported, memory_order_relaxed);
        external_unreported = 0;
    }
}

static inline ptrdiff_t external_bytes(void)
{
    return atomic_load_explicit(&external_total, memory_order_relaxed);
}
