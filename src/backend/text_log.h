/* What a task in a worker process writes, in memory that it shares with its pool, so that a crash
 * loses none. The pool reads it before each request, and ten times a second. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

struct text_record {
    uint64_t file; /* its number on the link, or 0 for stdout */
    int64_t item;
    uint64_t size, flushes;
};

/* The pool empties it only while the worker waits for it. */
struct text_log {
    _Atomic uint32_t used;
    char bytes[256 << 10]; /* each record is followed by its text */
};

static inline bool text_log_append(struct text_log *log, const struct text_record *record,
                                   const char *bytes)
{
    size_t used = atomic_load_explicit(&log->used, memory_order_relaxed);
    if (record->size > sizeof log->bytes ||
        used + sizeof *record + record->size > sizeof log->bytes) {
        return false;
    }
    memcpy(log->bytes + used, record, sizeof *record);
    memcpy(log->bytes + used + sizeof *record, bytes, (size_t)record->size);
    atomic_store_explicit(&log->used, (uint32_t)(used + sizeof *record + record->size),
                          memory_order_release);
    return true;
}
