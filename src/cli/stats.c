#include "cli/cli.h"

#include "job/backend.h"

#include <inttypes.h>
#include <stdio.h>

static void print_latency(const char *name, struct latency latency)
{
    const double millisecond = MILLISECOND;
    fprintf(stderr, "  %-13s p50 %.3f ms   p99 %.3f ms   max %.3f ms\n", name,
            (double)latency.p50 / millisecond, (double)latency.p99 / millisecond,
            (double)latency.max / millisecond);
}

/* As a string of Lua, whatever bytes the name has. */
static void put_quoted(struct buffer *out, const char *name)
{
    buffer_append(out, "\"", 1);
    for (size_t length; *name; name += length ? length : 1) {
        length = text_character_length(name);
        if (length == 0 || (unsigned char)*name < ' ' || *name == '"' || *name == '\\') {
            buffer_format(out, "\\%03d", (unsigned char)*name);
        } else {
            buffer_append(out, name, length);
        }
    }
    buffer_append(out, "\"", 1);
}

static void print_loading(struct state_config *config, double run_time)
{
    double share = (double)config->loads.time / run_time;
    if (share >= 0.005) {
        fprintf(stderr, "  %-13s %.0f%% of the tasks' time went to loading modules\n", "loading",
                share < 1 ? 100 * share : 100);
    }
    struct buffer requires[CURE_BY_INIT + 1] = {0};
    bool needs_reuse = config->init_per_task;
    bool needs_batch = false;
    struct verdict verdict;
    for (size_t i = 0; load_report_get(&config->loads, i, &verdict); i++) {
        bool is_shared = verdict.cure == CURE_NOT_NEEDED;
        if (verdict.cure != CURE_BY_RETURNING) {
            fprintf(stderr, "  %-13s %s: %s%s\n",
                    verdict.cure == CURE_BY_BATCH ? "memo table"
                    : is_shared                   ? "loaded once"
                                                  : "reloaded",
                    label_of(verdict.module).text, verdict.reason,
                    is_shared ? ", so all the tasks of a worker share what came of that" : "");
        }
        needs_reuse |= verdict.cure == CURE_BY_REUSE;
        needs_batch |= verdict.cure == CURE_BY_BATCH;
        if (verdict.cure <= CURE_BY_INIT) {
            buffer_format(&requires[verdict.cure], " require ");
            put_quoted(&requires[verdict.cure], verdict.module);
        }
    }
    if (requires[CURE_BY_SCRIPT].size > 0) {
        fprintf(stderr, "  %-13s at the top of the script:%s\n", "cure",
                buffer_text(&requires[CURE_BY_SCRIPT]));
    }
    if (needs_reuse) {
        fprintf(stderr, "  %-13s reuse_state = true, if tasks may share a state\n", "cure");
    } else if (requires[CURE_BY_INIT].size > 0) {
        fprintf(stderr, "  %-13s init = function()%s end\n", "cure",
                buffer_text(&requires[CURE_BY_INIT]));
    }
    if (needs_batch) {
        fprintf(
            stderr,
            "  %-13s pool:with { batch = true }, whose items share it; or fill it before the map\n",
            "cure");
    }
    buffer_free(&requires[CURE_BY_SCRIPT]);
    buffer_free(&requires[CURE_BY_INIT]);
}

/* What a task costs beside its function: making its state, and moving its values. */
static void print_hand_over(const struct load_report *report, const struct pool_stats *stats)
{
    enum { LARGE = 64 << 10, MANY = 100 };
    double all = stats->run_sum + (double)report->submit_time;
    double share = 1 - (double)(report->own_time + report->time) / all;
    uint64_t kibibytes =
        stats->submitted ? (uint64_t)report->copied_bytes / stats->submitted >> 10 : 0;
    bool is_large = kibibytes >= LARGE >> 10;
    if (!(share > 0.5) || stats->completed < (is_large ? 10 : MANY) ||
        stats->failed > stats->completed || (!is_large && report->single_items < MANY)) {
        return;
    }
    fprintf(stderr, "  %-13s %.0f%% of the time went to handing tasks over, not to running them\n",
            "hand-over", 100 * share);
    if (is_large) {
        fprintf(stderr,
                "  %-13s each task gets a copy of %" PRIu64 " KiB of upvalues or arguments\n",
                "copies", kibibytes);
        fprintf(stderr, "  %-13s tidepool.share or tidepool.array, which are not copied\n", "cure");
    }
    if (report->single_items >= (is_large ? 10 : MANY)) {
        fprintf(stderr,
                "  %-13s pool:with { batch = true } for the map, or pool:reduce for a total\n",
                "cure");
    }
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
        print_loading(state_config_of(iter.pool), stats.run_sum);
        if (backend_of(iter.pool)->isolation != ISOLATION_NONE) {
            print_hand_over(&state_config_of(iter.pool)->loads, &stats);
        }
    }
}
