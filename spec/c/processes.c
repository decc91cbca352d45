/* Worker processes, through the public interface. */
#include "c/lua_api.h"

#include <signal.h>

static tidepool_options with_processes(void)
{
    tidepool_options options = defaults();
    options.isolation = TIDEPOOL_PROCESS;
    return options;
}

static void run_lua_tasks_and_survive_their_crashes(void)
{
    tidepool_pool *pool = create(with_processes());
    tidepool_task *task = run_source(pool, "os.execute 'kill -KILL $PPID'");
    CHECK(tidepool_wait(task, PATIENCE) == TIDEPOOL_CRASHED);
    CHECK(contains(tidepool_message(task), "SIGKILL"));
    tidepool_release(task);

    size_t count;
    task = run_source(pool, "local s = ('x'):rep(99) return 1 << 40, s, { s }, s, 0.5, 'short'");
    OK(tidepool_wait(task, PATIENCE));
    const tidepool_value *results = tidepool_results(task, &count);
    CHECK(count == 6 && results[0].integer == INT64_C(1) << 40 &&
          results[2].type == TIDEPOOL_OTHER);
    CHECK(strlen(results[3].string) == 99 && results[4].number == 0.5);
    CHECK(strcmp(results[5].string, "short") == 0);
    tidepool_release(task);

    tidepool_value word = {TIDEPOOL_C_STRING, .string = "tide"};
    OK(tidepool_submit_call(pool, "string", "upper", &word, 1, NULL, &task));
    CHECK(tidepool_wait(task, PATIENCE) == TIDEPOOL_OK &&
          strcmp(tidepool_results(task, NULL)->string, "TIDE") == 0);
    tidepool_release(task);
    OK(tidepool_destroy(pool));
}

static void report_a_crash_although_sigchld_is_ignored(void)
{
    signal(SIGCHLD, SIG_IGN);
    tidepool_pool *pool = create(with_processes());
    CHECK(finish(run_source(pool, "os.execute 'kill -KILL $PPID'")) == TIDEPOOL_CRASHED);
    OK(finish(run_source(pool, "return")));
    OK(tidepool_destroy(pool));
}

static void set_up(struct lua_State *L, void *data)
{
    (void)L;
    (void)data;
}

static void refuse_what_cannot_cross(void)
{
    tidepool_options options = with_processes();
    tidepool_pool *pool = create(options);
    INVALID(tidepool_submit(pool, nothing, NULL, NULL, NULL));
    CHECK(contains(tidepool_detail(), "a C function cannot go to a worker process"));
    tidepool_task *task;
    tidepool_value pointer = {TIDEPOOL_POINTER, .pointer = &task};
    OK(tidepool_submit_source(pool, "return ...", &pointer, 1, NULL, &task));
    CHECK(finish(task) == TIDEPOOL_TRANSFER);
    OK(tidepool_destroy(pool));

    options.worker_program = "/no/such/program";
    CHECK(tidepool_create(&pool, &options) == TIDEPOOL_REJECTED && !pool);
    CHECK(contains(tidepool_detail(), "/no/such/program"));
    options.setup = set_up;
    INVALID(tidepool_create(&pool, &options));
    CHECK(contains(tidepool_detail(), "setup callback cannot cross"));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(run_lua_tasks_and_survive_their_crashes),
                                        TEST(report_a_crash_although_sigchld_is_ignored),
                                        TEST(refuse_what_cannot_cross)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
