#include "cli/report.h"

#include "backend/backend.h"

#include <inttypes.h>
#include <stdio.h>

static void print_latency(const char *name, struct latency latency)
{
    const double millisecond = MILLISECOND;
    fprintf(stderr, "  %-13s p50 %.3f ms   p99 %.3f ms   max %.3f ms\n", name,
            (double)latency.p50 / millisecond, (double)latency.p99 / millisecond,
            (double)latency.max / millisecond);
}

void report_pools(struct pool_group *group)
{
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        if (pool_config(iter.pool)->serves) {
            continue;
        }
        struct pool_stats stats;
        pool_stats(iter.pool, &stats);
        fprintf(stderr, "pool '%s'\n", pool_label(iter.pool));
#define PRINT_COUNT(name) fprintf(stderr, "  %-13s %" PRIu64 "\n", #name, stats.name);
        PRINT_COUNT(submitted)
        PRINT_COUNT(completed)
        PRINT_COUNT(failed)
        PRINT_COUNT(cancelled)
        PRINT_COUNT(rejected)
        PRINT_COUNT(peak_workers)
        PRINT_COUNT(spawned)
        PRINT_COUNT(stuck)
        print_latency("wait", stats.wait);
        print_latency("run", stats.run);
        fprintf(stderr, "  %-13s %s\n", "state_source",
                state_config_source(state_config_of(iter.pool)));
        struct verdict verdict;
        for (size_t i = 0; state_config_verdict(state_config_of(iter.pool), i, &verdict); i++) {
            fprintf(stderr, "  %-13s %s: %s\n", "reloaded", label_of(verdict.module).text,
                    verdict.reason);
        }
    }
}
