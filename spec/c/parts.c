/* Parts that have a contract of their own. */
#include "c/arena_model.h"
#include "c/wire_model.h"
#include "os/external.h"
#include "os/histogram.h"
#include "os/platform.h"
#include "state/images.h"

#include <sys/stat.h>

static void the_arena_agrees_with_a_model(void)
{
    const char *seeds = getenv("ARENA_SEEDS");
    for (uint64_t seed = 1; seed <= (seeds ? strtoull(seeds, NULL, 10) : 20); seed++) {
        uint8_t steps[6000];
        uint64_t state = seed;
        for (size_t i = 0; i < sizeof steps; i++) {
            steps[i] = (uint8_t)draw(&state, 256);
        }
        model_run(steps, sizeof steps);
    }
}

static void what_a_worker_sends_is_accepted_whole_and_survived_damaged(void)
{
    for (uint8_t choice = 0; choice < 8; choice++) {
        wire_model_run(&choice, 1);
    }
    CHECK(accepted_count == 8);
    enum { RUNS = 8000 };
    uint64_t seed = 1;
    for (int run = 0; run < RUNS; run++) {
        uint8_t input[10];
        for (size_t i = 0; i < sizeof input; i++) {
            input[i] = (uint8_t)draw(&seed, i % 3 == 0 && draw(&seed, 2) ? TAG_END + 1 : 256);
        }
        wire_model_run(input, 4 + 3 * draw(&seed, 3));
    }
    CHECK(accepted_count > RUNS / 10 && accepted_count < RUNS * 9 / 10);
}

static void the_arena_reuses_memory_freed_in_another_size(void)
{
    enum { SMALL = 32, LARGE = 512, TOTAL = 8 << 20 };
    static char *blocks[TOTAL / SMALL];
    struct arena *arena = arena_create();
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        blocks[i] = arena_allocate(arena, NULL, 0, SMALL);
    }
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        arena_allocate(arena, blocks[i], SMALL, 0);
    }
    const char *first = blocks[0];
    bool reused = false;
    for (size_t i = 0; i < TOTAL / LARGE * 2; i++) {
        blocks[i] = arena_allocate(arena, NULL, 0, LARGE);
        reused |= blocks[i] == first;
    }
    CHECK(reused || !arena_frees_in_bulk);
    for (size_t i = 0; i < TOTAL / LARGE * 2; i++) {
        arena_allocate(arena, blocks[i], LARGE, 0);
    }
    arena_destroy(arena);
}

static void percentiles_are_at_most_an_eighth_too_high(void)
{
    static struct histogram histogram;
    CHECK(histogram_summary(&histogram).p99 == 0);
    for (int64_t unit = 1; unit < FOREVER / 1000; unit *= 7) {
        histogram = (struct histogram){0};
        for (int64_t step = 1; step <= 100; step++) {
            histogram_add(&histogram, step * unit);
        }
        struct latency summary = histogram_summary(&histogram);
        CHECK(summary.p50 >= 50 * unit && summary.p50 <= 50 * unit + 50 * unit / 8);
        CHECK(summary.p99 >= 99 * unit && summary.p99 <= summary.max && summary.max == 100 * unit);
    }
    histogram_add(&histogram, FOREVER);
    CHECK(histogram_summary(&histogram).max == FOREVER);
}

#ifndef TIDEPOOL_POSIX
static void write_file(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void the_cpu_quota_is_the_lowest_up_the_cgroup_tree(void)
{
    const char *scratch = getenv("SCRATCH");
    CHECK(scratch && chdir(scratch) == 0 && platform_cpu_quota("none", ".") == SIZE_MAX);
    CHECK(!mkdir("a", 0700) && !mkdir("a/b", 0700) && !mkdir("cpu,cpuacct", 0700));
    write_file("groups", "0::/a/b\n");
    write_file("a/b/cpu.max", "max 100000\n");
    CHECK(platform_cpu_quota("groups", ".") == SIZE_MAX);
    write_file("a/cpu.max", "250000 100000\n");
    CHECK(platform_cpu_quota("groups", ".") == 3);

    /* Version 1, in a container that sees its own group as the root. */
    write_file("groups", "4:memory:/a\n2:cpu,cpuacct:/docker/id\n");
    write_file("cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    write_file("cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
    CHECK(platform_cpu_quota("groups", ".") == SIZE_MAX);
    write_file("cpu,cpuacct/cpu.cfs_quota_us", "50000\n");
    CHECK(platform_cpu_quota("groups", ".") == 1);
}
#endif

static void any_two_keys_that_take_turns_both_get_an_image(void)
{
    for (int other = 1; other <= 500; other++) {
        char name[16];
        snprintf(name, sizeof name, "%d", other);
        struct images images = {0};
        struct image_key keys[] = {{"first"}, {name}};
        for (int turn = 0; turn < 4; turn++) {
            CHECK((images_add_if_frequent(&images, &keys[turn % 2], 2) != NULL) == (turn >= 2));
        }
        images_drop_all(&images);
    }
}

static void *add_external_bytes(void *bytes)
{
    external_add(*(ptrdiff_t *)bytes);
    return NULL;
}

/* A count that drifted below zero would make every new handle run a full collection. */
static void the_count_of_external_memory_does_not_drift_as_threads_end(void)
{
    ptrdiff_t before = external_bytes();
    for (ptrdiff_t bytes = -10000; bytes <= 10000; bytes += 20000) {
        for (int i = 0; i < 300; i++) {
            pthread_t thread;
            CHECK(pthread_create(&thread, NULL, add_external_bytes, &bytes) == 0);
            pthread_join(thread, NULL);
            external_add(-bytes);
            CHECK(labs(external_bytes() - before) < 1 << 20);
        }
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(the_arena_agrees_with_a_model),
        TEST(what_a_worker_sends_is_accepted_whole_and_survived_damaged),
        TEST(any_two_keys_that_take_turns_both_get_an_image),
        TEST(the_arena_reuses_memory_freed_in_another_size),
        TEST(the_count_of_external_memory_does_not_drift_as_threads_end),
#ifndef TIDEPOOL_POSIX
        TEST(the_cpu_quota_is_the_lowest_up_the_cgroup_tree),
#endif
        TEST(percentiles_are_at_most_an_eighth_too_high)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
