/* Durations in buckets an eighth of an octave wide, for percentiles in constant memory. */
#pragma once

#include "os/clock.h"

struct latency {
    int64_t p50, p99, max;
};

enum { OCTAVE_BITS = 3, OCTAVE_STEPS = 1 << OCTAVE_BITS, BUCKETS = 61 * OCTAVE_STEPS };

struct histogram {
    int64_t max;
    uint64_t counts[BUCKETS];
};

static inline void histogram_add(struct histogram *histogram, int64_t span)
{
    uint64_t value = span > 0 ? (uint64_t)span : 0;
    int shift = 63 - OCTAVE_BITS - __builtin_clzll(value | OCTAVE_STEPS);
    histogram->counts[(uint64_t)shift * OCTAVE_STEPS + (value >> shift)]++;
    if (span > histogram->max) {
        histogram->max = span;
    }
}

struct latency histogram_summary(const struct histogram *histogram);

/* How many durations are below 2 to the `power`, which is from OCTAVE_BITS to 63. */
uint64_t histogram_count_below(const struct histogram *histogram, int power);
