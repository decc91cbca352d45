/* SIGQUIT and --profile, which show the script as well as its tasks. */
#include "cli/cli.h"

#include "job/listing.h"
#include "os/console.h"
#include "state/profile.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>

enum { HOOK_MILLISECONDS = 50, COSTLIEST = 10, MOST_TASKS = 1000 };

static lua_State *_Atomic script;
static struct thread *script_thread;
static struct borrowed_hook borrowed;
static struct look script_look;

static void hook(lua_State *L, lua_Debug *event)
{
    struct borrowed_hook was = borrowed;
    profile_record(L, "script");
    if (script_look.is_wanted) {
        look_answer(&script_look, sighting_of(L, ""));
    }
    hook_give_back(&borrowed, L);
    signals_interrupt_again(L); /* Ctrl-C may have set the hook that was just taken off */
    hook_pass_on(&was, L, event);
}

/* In a signal handler. */
static bool borrow_hook(void)
{
    lua_State *L = script;
    return L && thread_current == script_thread && hook_borrow_to_look(&borrowed, L, hook);
}

void inspect_watch(lua_State *L)
{
    script_thread = L ? thread_self() : script_thread;
    script = L;
}

/* ---- SIGQUIT ---- */

void inspect_ask_script(void)
{
    script_look.is_wanted = true;
    borrow_hook();
}

static void describe_script(struct buffer *text)
{
    struct sighting *sighting = NULL;
    for (int i = 0;
         i < HOOK_MILLISECONDS && !(sighting = atomic_exchange(&script_look.sighting, NULL)); i++) {
        poll(NULL, 0, 1);
    }
    script_look.is_wanted = false;
    struct subject subject = subject_of(script_thread, &script);
    sighting = sighting ? sighting : subject_read(&subject, true);
    buffer_format(text, "SIGQUIT: the script%s\n%s", script ? "" : " has ended",
                  sighting ? sighting->traceback : "");
    free(sighting);
}

static void describe_pool(struct pool *pool, struct buffer *text)
{
    struct buffer list = {0};
    struct pool_stats stats;
    pool_stats(pool, &stats);
    listing_make(pool, TASK_RUNNING, MOST_TASKS, &list);
    const struct listed_task *entries = (const struct listed_task *)list.data;
    size_t count = list.size / sizeof *entries;
    if (count + stats.queued + stats.scheduled + stats.stuck > 0) {
        buffer_format(text,
                      "\npool '%s': %zu running, %" PRIu64 " queued, %" PRIu64
                      " scheduled, %" PRIu64 " stuck",
                      pool_label(pool), count, stats.queued, stats.scheduled, stats.stuck);
    }
    for (const struct listed_task *entry = entries; entry < entries + count; entry++) {
        buffer_format(text, "\ntask '%s'", label_of(task_name(entry->task)).text);
        if (entry->index) {
            buffer_format(text, ", item %" PRId64, entry->index);
        }
        buffer_format(text, ", attempt %" PRId64 ", running for %" PRId64 " ms", entry->attempt,
                      (clock_now() - entry->since) / MILLISECOND);
        if (*listed_wait(entry)) {
            buffer_format(text, ", waiting for %s", listed_wait(entry));
        }
        buffer_format(text, "\n%s",
                      entry->sighting ? entry->sighting->traceback
                                      : "(its stack could not be read)");
    }
    listing_free(&list);
}

void inspect_report_stacks(void)
{
    struct buffer text = {0};
    struct buffer list = {0};
    describe_script(&text);
    pools_list_all(&list);
    struct pool **pools = (struct pool **)list.data;
    for (size_t i = 0; i < list.size / sizeof(struct pool *); i++) {
        describe_pool(pools[i], &text);
        pool_release(pools[i]);
    }
    console_warn(buffer_text(&text));
    buffer_free(&text);
    buffer_free(&list);
}

/* ---- --profile ---- */

static FILE *_Atomic profile_file;

bool inspect_start_profile(const char *path)
{
    profile_file = fopen(path, "we");
    if (profile_file != NULL) {
        profile_start(borrow_hook);
    }
    return profile_file != NULL;
}

struct cost {
    const char *function;
    uint64_t samples;
};

static int compare_functions(const void *one, const void *other)
{
    return strcmp(((const struct cost *)one)->function, ((const struct cost *)other)->function);
}

static int compare_samples(const void *one, const void *other)
{
    uint64_t first = ((const struct cost *)one)->samples;
    uint64_t second = ((const struct cost *)other)->samples;
    return first == second ? compare_functions(one, other) : first < second ? 1 : -1;
}

/* By the innermost frame of each stack. It cuts the lines up. */
static void print_costliest(char *lines)
{
    struct buffer list = {0};
    uint64_t total = 0;
    for (char *end; (end = strchr(lines, '\n')); lines = end + 1) {
        *end = '\0';
        char *count = strrchr(lines, ' ');
        *count = '\0';
        struct cost cost = {strrchr(lines, ';') ? strrchr(lines, ';') + 1 : lines,
                            strtoull(count + 1, NULL, 10)};
        buffer_append(&list, &cost, sizeof cost);
        total += cost.samples;
    }
    struct cost *costs = (struct cost *)list.data;
    size_t count = list.size / sizeof *costs;
    size_t distinct = 0;
    fprintf(stderr, "profile: %" PRIu64 " samples, %d for each second of processor time\n", total,
            SAMPLES_PER_SECOND);
    if (count > 0) {
        qsort(costs, count, sizeof *costs, compare_functions);
        for (size_t i = 0; i < count; i++) {
            if (distinct > 0 && compare_functions(&costs[distinct - 1], &costs[i]) == 0) {
                costs[distinct - 1].samples += costs[i].samples;
            } else {
                costs[distinct++] = costs[i];
            }
        }
        qsort(costs, distinct, sizeof *costs, compare_samples);
    }
    for (size_t i = 0; i < distinct && i < COSTLIEST; i++) {
        fprintf(stderr, "  %3.0f%%  %s\n", 100 * (double)costs[i].samples / (double)total,
                costs[i].function);
    }
    buffer_free(&list);
}

bool inspect_finish_profile(void)
{
    FILE *file = atomic_exchange(&profile_file, NULL);
    if (!file) {
        return true;
    }
    struct buffer lines = {0};
    profile_stop();
    profile_take_lines(&lines);
    bool is_written = fputs(buffer_text(&lines), file) >= 0;
    is_written &= fclose(file) == 0;
    if (!is_written) {
        fprintf(stderr, "tidepool: the profile is incomplete: %s\n", strerror(errno));
    }
    print_costliest(lines.size > 0 ? lines.data : (char[]){""});
    buffer_free(&lines);
    return is_written;
}
