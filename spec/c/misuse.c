/* What the C API answers to wrong calls. */
#include "c/api.h"

#include <math.h>
#include <signal.h>

static void answers_every_call_after_shutdown(void)
{
    tidepool_pool *pool = create_single();
    tidepool_options options = defaults();
    tidepool_task_options later = task_defaults(pool);
    tidepool_task *task;
    later.delay = 1000;
    OK(tidepool_submit(pool, nothing, NULL, &later, &task));
    OK(tidepool_shutdown(pool, false));
    CHECK(tidepool_join(pool, 0.01) == TIDEPOOL_PENDING);
    OK(tidepool_shutdown(pool, true));
    OK(tidepool_join(pool, PATIENCE));
    CHECK(finish(task) == TIDEPOOL_CANCELLED);

    CHECK(tidepool_submit(pool, nothing, NULL, NULL, &task) == TIDEPOOL_REJECTED && !task);
    CHECK(tidepool_submit_source(pool, "", NULL, 0, NULL, NULL) == TIDEPOOL_REJECTED);
    CHECK(tidepool_submit_call(pool, "a", "b", NULL, 0, &later, NULL) == TIDEPOOL_REJECTED);
    CHECK(contains(tidepool_detail(), "shut down") && stats_of(pool).rejected == 3);
    OK(tidepool_configure(pool, &options));
    OK(tidepool_wait_idle(pool, 0));
    OK(tidepool_shutdown(pool, false));
    OK(tidepool_destroy(pool));
}

static void answers_null_everywhere(void)
{
    tidepool_pool *pool = create_single();
    tidepool_options options = defaults();
    tidepool_task_options task_options;
    tidepool_stats stats;
    size_t count = 1;
    INVALID(tidepool_options_init(NULL, sizeof options));
    INVALID(tidepool_create(NULL, NULL));
    INVALID(tidepool_get_options(NULL, &options, sizeof options));
    INVALID(tidepool_get_options(pool, NULL, sizeof options));
    INVALID(tidepool_configure(NULL, &options));
    INVALID(tidepool_configure(pool, NULL));
    INVALID(tidepool_get_stats(NULL, &stats, sizeof stats));
    INVALID(tidepool_get_stats(pool, NULL, sizeof stats));
    INVALID(tidepool_wait_idle(NULL, 0));
    INVALID(tidepool_shutdown(NULL, false));
    INVALID(tidepool_join(NULL, 0));
    INVALID(tidepool_task_options_init(NULL, &task_options, sizeof task_options));
    INVALID(tidepool_task_options_init(pool, NULL, sizeof task_options));
    INVALID(tidepool_submit(NULL, nothing, NULL, NULL, NULL));
    INVALID(tidepool_submit(pool, NULL, NULL, NULL, NULL));
    INVALID(tidepool_submit_source(NULL, "", NULL, 0, NULL, NULL));
    INVALID(tidepool_submit_source(pool, NULL, NULL, 0, NULL, NULL));
    INVALID(tidepool_submit_source(pool, "", NULL, 1, NULL, NULL));
    INVALID(tidepool_submit_call(pool, NULL, "f", NULL, 0, NULL, NULL));
    INVALID(tidepool_submit_call(pool, "m", NULL, NULL, 0, NULL, NULL));
    INVALID(tidepool_wait(NULL, 0));
    INVALID(tidepool_inbox_create(NULL));
    INVALID(tidepool_inbox_add(NULL, NULL));
    INVALID(tidepool_configure_state(NULL, &options));
    INVALID(tidepool_push_pool(NULL, pool));
    INVALID(tidepool_take_pool(NULL, 1, &pool));
    INVALID(tidepool_push_future(NULL, NULL));
    tidepool_value *value = &(tidepool_value){TIDEPOOL_BOOLEAN};
    INVALID(tidepool_take_future(NULL, 1, &(tidepool_task *){NULL}));
    INVALID(tidepool_push_channel(NULL, NULL));
    INVALID(tidepool_take_channel(NULL, 1, &(tidepool_channel *){NULL}));
    INVALID(tidepool_get_results(NULL, &(const tidepool_value *){NULL}, NULL));
    INVALID(tidepool_get_results(NULL, NULL, NULL));
    INVALID(tidepool_channel_create(NULL, 1));
    INVALID(tidepool_channel_send(NULL, value, 0));
    INVALID(tidepool_channel_receive(NULL, NULL, 0));
    INVALID(tidepool_channel_receive(NULL, &value, 0));
    INVALID(tidepool_channel_close(NULL, NULL));
    CHECK(!value && tidepool_channel_fd(NULL) == -1);
    CHECK(tidepool_get_field(NULL, NULL)->type == TIDEPOOL_NIL);
    tidepool_value_free(NULL);
    tidepool_channel_release(NULL);
    CHECK(!tidepool_cancel(NULL) && !tidepool_results(NULL, &count) && count == 0);
    CHECK(!tidepool_message(NULL) && !tidepool_traceback(NULL) && !tidepool_task_data(NULL));
    CHECK(tidepool_inbox_fd(NULL) == -1 && !tidepool_inbox_take(NULL));
    tidepool_release(NULL);
    tidepool_inbox_destroy(NULL);
    OK(tidepool_destroy(NULL));
    OK(tidepool_destroy(pool));
}

#define REFUSES(field, value)                                                                      \
    options = defaults();                                                                          \
    options.field = value;                                                                         \
    INVALID(tidepool_create(&unmade, &options));                                                   \
    INVALID(tidepool_configure(pool, &options));                                                   \
    CHECK(!unmade && contains(tidepool_detail(), #field))

static void names_each_bad_option(void)
{
    tidepool_pool *pool = create_single();
    tidepool_pool *unmade;
    tidepool_options options;
    REFUSES(max_workers, 0);
    REFUSES(min_workers, TIDEPOOL_UNLIMITED);
    REFUSES(keep_alive, NAN);
    REFUSES(growth, (tidepool_growth)3);
    REFUSES(on_full, (tidepool_on_full)5);
    REFUSES(timeout, 0);
    REFUSES(memory_limit, 0);
    REFUSES(retries, -1);
    REFUSES(retry_delay, -1);
    REFUSES(rate, 0);
    REFUSES(max_retry_delay, -1);
    REFUSES(retry_jitter, 2);
    REFUSES(max_tasks, 0);
    REFUSES(isolation, (tidepool_isolation)2);
    REFUSES(interrupt_signal, SIGKILL);
    REFUSES(interrupt_signal, 1000);
    REFUSES(stack_size, 4096);
    INVALID(tidepool_create(&unmade, &(tidepool_options){.max_workers = 1}));

    tidepool_task_options task_options = task_defaults(pool);
    task_options.delay = -1;
    INVALID(tidepool_submit(pool, nothing, NULL, &task_options, NULL));
    CHECK(contains(tidepool_detail(), "delay"));
    task_options.delay = task_options.period = 1;
    INVALID(tidepool_submit(pool, nothing, NULL, &task_options, NULL));
    CHECK(contains(tidepool_detail(), "period"));
    task_options.delay = 0;
    task_options.period = NAN;
    INVALID(tidepool_submit(pool, nothing, NULL, &task_options, NULL));
    CHECK(contains(tidepool_detail(), "period"));
    INVALID(tidepool_submit(pool, nothing, NULL, &(tidepool_task_options){0}, NULL));
    INVALID(tidepool_wait_idle(pool, NAN));
    CHECK(stats_of(pool).submitted == 0);
    OK(tidepool_destroy(pool));
}

static void serves_a_caller_built_against_a_later_header(void)
{
    struct {
        tidepool_options known;
        int later;
    } options = {.later = 1};
    tidepool_pool *pool;
    OK(tidepool_options_init(&options.known, sizeof options));
    OK(tidepool_create(&pool, &options.known));
    options.later = 1;
    INVALID(tidepool_configure(pool, &options.known));

    tidepool_stats stats = {.spawned = 77};
    OK(tidepool_get_stats(pool, &stats, offsetof(tidepool_stats, spawned)));
    CHECK(stats.spawned == 77);
    OK(tidepool_destroy(pool));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(answers_every_call_after_shutdown),
                                        TEST(answers_null_everywhere), TEST(names_each_bad_option),
                                        TEST(serves_a_caller_built_against_a_later_header)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
