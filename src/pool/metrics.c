#include "pool/reports.h"

#include "pool/group.h"

#include <inttypes.h>
#include <stdlib.h>

/* The buckets end at every second power of two of nanoseconds, where the histograms' own do. */
enum { FIRST_POWER = 12, LAST_POWER = 42, BOUNDS = (LAST_POWER - FIRST_POWER) / 2 + 1 };

struct durations {
    uint64_t below[BOUNDS];
    uint64_t count;
    double sum;
};

/* One value of the label `pool`. */
struct series {
    char *label;
    uint64_t number;
    bool has_ended;
    struct pool_stats stats;
    struct durations waits, runs;
};

static const struct family {
    const char *name, *type;
    size_t offset;
    const char *help;
} families[] = {
#define GAUGE(name, field, help)                                                                   \
    {                                                                                              \
        name, "gauge", offsetof(struct series, stats.field), help                                  \
    }
#define COUNTER(name, field, help)                                                                 \
    {                                                                                              \
        name "_total", "counter", offsetof(struct series, stats.field), help                       \
    }
    GAUGE("workers", workers, "Workers, whether idle, active or stuck."),
    GAUGE("idle", idle, "Workers that have no task."),
    GAUGE("active", active, "Workers that run a task."),
    GAUGE("stuck", stuck, "Workers in a task that could not be stopped."),
    GAUGE("queued", queued, "Tasks that wait for a worker, their key or the rate."),
    GAUGE("scheduled", scheduled, "Tasks that wait for their time or for other tasks."),
    GAUGE("peak_workers", peak_workers, "The most workers that there have been at once."),
    COUNTER("spawned", spawned, "Workers that were started."),
    COUNTER("retired", retired, "Workers that have retired."),
    COUNTER("submitted", submitted, "Tasks that were accepted."),
    COUNTER("completed", completed, "Tasks that succeeded."),
    COUNTER("failed", failed, "Tasks that failed."),
    COUNTER("cancelled", cancelled, "Tasks that were cancelled."),
    COUNTER("rejected", rejected, "Submits that were refused, and tasks that were dropped."),
    {"wait_seconds", "histogram", offsetof(struct series, waits),
     "An attempt's time in the queue."},
    {"run_seconds", "histogram", offsetof(struct series, runs), "An attempt's time running."}};

/* A byte that is not UTF-8 is written as the Latin-1 character of that number. */
static char *escape(const char *next)
{
    struct buffer out = {0};
    for (size_t length; *next; next += length ? length : 1) {
        unsigned char byte = (unsigned char)*next;
        length = text_character_length(next);
        if (length == 0) {
            buffer_format(&out, "%c%c", 0xC0 | byte >> 6, 0x80 | (byte & 0x3F));
        } else if (byte == '\n' || byte == '"' || byte == '\\') {
            buffer_format(&out, "\\%c", byte == '\n' ? 'n' : byte);
        } else {
            buffer_append(&out, next, length);
        }
    }
    buffer_append(&out, "", 1);
    char *label = out.failed ? NULL : strdup(out.data);
    buffer_free(&out);
    return label;
}

static struct durations summarize(const struct histogram *histogram, double sum)
{
    struct durations durations = {.count = histogram_count_below(histogram, 63), .sum = sum};
    for (int i = 0; i < BOUNDS; i++) {
        durations.below[i] = histogram_count_below(histogram, FIRST_POWER + 2 * i);
    }
    return durations;
}

static void read_pool(struct series *series, struct pool *pool)
{
    struct histogram waits;
    struct histogram runs;
    *series =
        (struct series){escape(pool_config(pool)->name), pool_number(pool), pool_has_ended(pool)};
    pool_stats(pool, &series->stats);
    pool_histograms(pool, &waits, &runs);
    series->waits = summarize(&waits, series->stats.wait_sum);
    series->runs = summarize(&runs, series->stats.run_sum);
}

/* By label; then living pools first, and the newest first. */
static int compare(const void *first, const void *second)
{
    const struct series *one = first;
    const struct series *other = second;
    int order = strcmp(one->label, other->label);
    order = order ? order : one->has_ended - other->has_ended;
    return order ? order : (one->number < other->number) - (one->number > other->number);
}

static void add_durations(struct durations *into, const struct durations *from)
{
    for (int i = 0; i < BOUNDS; i++) {
        into->below[i] += from->below[i];
    }
    into->count += from->count;
    into->sum += from->sum;
}

/* A series may appear only once. So living pools of one name are summed, and a pool that has ended
 * is shown only until another takes its name. Returns how many are left. */
static size_t merge_namesakes(struct series *all, size_t count)
{
    size_t kept = 0;
    qsort(all, count, sizeof *all, compare);
    for (struct series *next = all; next < all + count; next++) {
        struct series *last = kept > 0 ? &all[kept - 1] : NULL;
        if (!last || strcmp(last->label, next->label) != 0) {
            all[kept++] = *next;
            continue;
        }
        if (!next->has_ended) {
#define ADD_COUNT(name) last->stats.name += next->stats.name;
            POOL_COUNTS(ADD_COUNT)
            add_durations(&last->waits, &next->waits);
            add_durations(&last->runs, &next->runs);
        }
        free(next->label);
    }
    return kept;
}

/* Not by %f, whose decimal mark follows the locale. */
static void put_seconds(struct buffer *out, double nanoseconds)
{
    uint64_t whole = (uint64_t)(nanoseconds / SECOND);
    int64_t rest = (int64_t)(nanoseconds - (double)whole * SECOND);
    buffer_format(out, "%" PRIu64 ".%09d", whole, (int)time_min(time_max(rest, 0), SECOND - 1));
}

static void put_histogram(struct buffer *out, const char *name, const char *label,
                          const struct durations *durations)
{
    for (int i = 0; i <= BOUNDS; i++) {
        buffer_format(out, "tidepool_%s_bucket{pool=\"%s\",le=\"", name, label);
        if (i < BOUNDS) {
            put_seconds(out, (double)(UINT64_C(1) << (FIRST_POWER + 2 * i)));
        }
        buffer_format(out, "%s\"} %" PRIu64 "\n", i < BOUNDS ? "" : "+Inf",
                      i < BOUNDS ? durations->below[i] : durations->count);
    }
    buffer_format(out, "tidepool_%s_sum{pool=\"%s\"} ", name, label);
    put_seconds(out, durations->sum);
    buffer_format(out, "\ntidepool_%s_count{pool=\"%s\"} %" PRIu64 "\n", name, label,
                  durations->count);
}

static void put_family(struct buffer *out, const struct family *family, const struct series *all,
                       size_t count)
{
    buffer_format(out, "# HELP tidepool_%s %s\n# TYPE tidepool_%s %s\n", family->name, family->help,
                  family->name, family->type);
    for (const struct series *series = all; series < all + count; series++) {
        const void *value = (const char *)series + family->offset;
        if (strcmp(family->type, "histogram") == 0) {
            put_histogram(out, family->name, series->label, value);
        } else {
            buffer_format(out, "tidepool_%s{pool=\"%s\"} %" PRIu64 "\n", family->name,
                          series->label, *(const uint64_t *)value);
        }
    }
}

void metrics_write(struct buffer *out)
{
    struct buffer pools = {0};
    pools_list_all(&pools);
    size_t listed = pools.size / sizeof(struct pool *);
    struct series *all = malloc((listed + 1) * sizeof *all);
    size_t count = 0;
    for (size_t i = 0; i < listed; i++) {
        struct pool *pool = ((struct pool **)pools.data)[i];
        if (all) {
            read_pool(&all[count], pool);
            count += all[count].label != NULL;
        }
        pool_release(pool);
    }
    out->failed |= pools.failed || count < listed;
    buffer_free(&pools);
    count = count > 0 ? merge_namesakes(all, count) : 0;
    for (size_t i = 0; count > 0 && i < sizeof families / sizeof *families; i++) {
        put_family(out, &families[i], all, count);
    }
    for (size_t i = 0; i < count; i++) {
        free(all[i].label);
    }
    free(all);
}
