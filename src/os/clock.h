/* Time as nanoseconds on the monotonic clock. Sums saturate at FOREVER. */
#pragma once

#include <stdint.h>
#include <time.h>

#define FOREVER INT64_MAX
#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)

static inline int64_t clock_read(clockid_t clock)
{
    struct timespec now = {0};
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

static inline int64_t clock_now(void)
{
    return clock_read(CLOCK_MONOTONIC);
}

/* Right to a few milliseconds, and several times cheaper. */
static inline int64_t clock_coarse(void)
{
#ifdef CLOCK_MONOTONIC_COARSE
    return clock_read(CLOCK_MONOTONIC_COARSE);
#else
    return clock_now();
#endif
}

static inline int64_t time_add(int64_t time, int64_t span)
{
    return span >= FOREVER - time ? FOREVER : time + span;
}

static inline int64_t time_min(int64_t one, int64_t other)
{
    return one < other ? one : other;
}

static inline int64_t time_max(int64_t one, int64_t other)
{
    return one > other ? one : other;
}

static inline int64_t deadline_after(int64_t span)
{
    return span == FOREVER ? FOREVER : time_add(clock_now(), span);
}

/* Rounds up, so that no wait ends early. `seconds` is neither negative nor NaN. */
static inline int64_t span_from_seconds(double seconds)
{
    double exact = seconds * (double)SECOND;
    if (exact >= (double)FOREVER) {
        return FOREVER;
    }
    int64_t span = (int64_t)exact;
    return (double)span / (double)SECOND < seconds ? span + 1 : span;
}

static inline double span_to_seconds(int64_t span)
{
    return span == FOREVER ? __builtin_inf() : (double)span / (double)SECOND;
}
