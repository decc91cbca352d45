#include "os/histogram.h"

static int64_t bucket_ceiling(int bucket)
{
    int shift = bucket < OCTAVE_STEPS ? 0 : bucket / OCTAVE_STEPS - 1;
    return (int64_t)(((uint64_t)(bucket - shift * OCTAVE_STEPS + 1) << shift) - 1);
}

static int64_t percentile(const struct histogram *histogram, uint64_t total, uint64_t percent)
{
    uint64_t rank = (total * percent + 99) / 100;
    int bucket = 0;
    for (uint64_t seen = histogram->counts[0]; seen < rank;) {
        seen += histogram->counts[++bucket];
    }
    return time_min(bucket_ceiling(bucket), histogram->max);
}

uint64_t histogram_count_below(const struct histogram *histogram, int power)
{
    uint64_t count = 0;
    for (int bucket = 0; bucket < (power - OCTAVE_BITS + 1) * OCTAVE_STEPS; bucket++) {
        count += histogram->counts[bucket];
    }
    return count;
}

struct latency histogram_summary(const struct histogram *histogram)
{
    uint64_t total = histogram_count_below(histogram, 63);
    return (struct latency){percentile(histogram, total, 50), percentile(histogram, total, 99),
                            histogram->max};
}
