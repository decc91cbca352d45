#include "os/external.h"

enum { SHARDS = 32, REPORT_FROM = 16 << 10 };

_Alignas(CACHE_LINE) _Atomic ptrdiff_t external_total;
atomic_int external_descriptors;

/* Threads count apart, so as not to contend for the total. The counts are not thread-local: those
 * of ended threads would be lost, and the total would drift without limit. */
static struct shard {
    _Alignas(CACHE_LINE) _Atomic ptrdiff_t unreported;
} shards[SHARDS];

void external_add(ptrdiff_t bytes)
{
    static atomic_uint threads_seen;
    static THREAD_LOCAL struct shard *shard;
    if (!shard) {
        shard = &shards[threads_seen++ % SHARDS];
    }
    bytes += atomic_fetch_add_explicit(&shard->unreported, bytes, memory_order_relaxed);
    if (bytes > REPORT_FROM || bytes < -REPORT_FROM) {
        bytes = atomic_exchange_explicit(&shard->unreported, 0, memory_order_relaxed);
        atomic_fetch_add_explicit(&external_total, bytes, memory_order_relaxed);
    }
}
