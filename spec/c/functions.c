/* The C API without Lua. */
#include "c/api.h"

#include <dirent.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>

static int count_up(void *counter)
{
    ++*(atomic_int *)counter;
    return 0;
}

static int fail_twice(void *attempts)
{
    return ++*(atomic_int *)attempts <= 2;
}

static int run_until_stopped(void *arrived)
{
    sem_post(arrived);
    while (!tidepool_stopping()) {
    }
    return 0;
}

static void names_its_version_and_statuses(void)
{
    CHECK(strcmp(tidepool_version(), TIDEPOOL_VERSION) == 0);
    for (int status = 1; status <= TIDEPOOL_INVALID + 1; status++) {
        CHECK(strcmp(tidepool_strerror((tidepool_status)status),
                     tidepool_strerror((tidepool_status)(status - 1))) != 0);
    }
    CHECK(*tidepool_detail() == '\0');
}

static void runs_functions_and_finishes_them_at_destroy(void)
{
    tidepool_pool *pool;
    atomic_int counter = 0;
    OK(tidepool_create(&pool, NULL));
    for (int i = 0; i < 50001; i++) {
        OK(tidepool_submit(pool, count_up, &counter, NULL, NULL));
    }
    CHECK(stats_of(pool).submitted == 50001);
    OK(tidepool_destroy(pool));
    CHECK(counter == 50001);
}

static void waits_with_a_timeout_and_cancels(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *running;
    tidepool_task *queued;
    sem_t arrived;
    sem_init(&arrived, 0, 0);
    OK(tidepool_submit(pool, run_until_stopped, &arrived, NULL, &running));
    OK(tidepool_submit(pool, nothing, NULL, NULL, &queued));
    await(&arrived);
    CHECK(tidepool_wait(running, 0.01) == TIDEPOOL_PENDING && !tidepool_message(running));
    CHECK(tidepool_wait(running, -1) == TIDEPOOL_PENDING);
    CHECK(tidepool_wait_idle(pool, 0) == TIDEPOOL_PENDING && !tidepool_stopping());
    CHECK(tidepool_cancel(queued) && !tidepool_cancel(queued) && tidepool_cancel(running));
    CHECK(tidepool_wait(running, INFINITY) == TIDEPOOL_CANCELLED);
    OK(tidepool_wait_idle(pool, TIDEPOOL_FOREVER));
    OK(tidepool_destroy(pool));

    const char *message = tidepool_message(queued);
    CHECK(contains(message, "was cancelled") && tidepool_message(queued) == message);
    CHECK(!tidepool_traceback(queued) && !tidepool_results(queued, NULL));
    CHECK(finish(queued) == TIDEPOOL_CANCELLED && finish(running) == TIDEPOOL_CANCELLED);
}

static void never_resolves_a_function_that_still_runs(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task;
    struct gate gate;
    gate_init(&gate);
    OK(tidepool_submit(pool, gate_pass, &gate, NULL, &task));
    await(&gate.arrived);
    CHECK(tidepool_cancel(task) && tidepool_wait(task, 0.7) == TIDEPOOL_PENDING);
    sem_post(&gate.opened);
    CHECK(finish(task) == TIDEPOOL_CANCELLED);
    OK(tidepool_destroy(pool));
}

struct ending {
    tidepool_pool *pool;
    tidepool_status outcome;
    int calls;
};

static void note_ending(tidepool_task *task, tidepool_status outcome, void *data)
{
    struct ending *ending = data;
    CHECK(tidepool_task_data(task) == data && tidepool_wait(task, 0) == outcome);
    INVALID(tidepool_destroy(ending->pool));
    ending->outcome = outcome;
    ending->calls++;
}

static void applies_task_options_and_calls_back_once(void)
{
    tidepool_pool *pool = create_single();
    struct ending endings[3] = {{pool}, {pool}, {pool}};
    atomic_int attempts[2] = {0, 0};
    sem_t arrived;
    sem_init(&arrived, 0, 0);
    tidepool_task_options options = task_defaults(pool);
    options.done = note_ending;
    options.delay = options.retry_delay = 0.001;
    for (int i = 0; i < 2; i++) {
        options.retries = i + 1;
        options.data = &endings[i];
        OK(tidepool_submit(pool, fail_twice, &attempts[i], &options, NULL));
    }
    options.timeout = 0.01;
    options.data = &endings[2];
    OK(tidepool_submit(pool, run_until_stopped, &arrived, &options, NULL));
    OK(tidepool_destroy(pool));
    CHECK(endings[0].outcome == TIDEPOOL_ERROR && attempts[0] == 2);
    CHECK(endings[1].outcome == TIDEPOOL_OK && attempts[1] == 3);
    CHECK(endings[2].outcome == TIDEPOOL_TIMEOUT);
    CHECK(endings[0].calls == 1 && endings[1].calls == 1 && endings[2].calls == 1);
}

static void resizes_and_applies_the_policies(void)
{
    tidepool_options options = defaults();
    options.name = "sized";
    options.max_workers = 1;
    options.queue_limit = 1;
    options.on_full = TIDEPOOL_REJECT;
    tidepool_pool *pool = create(options);
    struct gate gate;
    gate_init(&gate);
    OK(tidepool_submit(pool, gate_pass, &gate, NULL, NULL));
    OK(tidepool_submit(pool, gate_pass, &gate, NULL, NULL));
    CHECK(tidepool_submit(pool, nothing, NULL, NULL, NULL) == TIDEPOOL_REJECTED);
    CHECK(contains(tidepool_detail(), "queue_limit"));

    OK(tidepool_get_options(pool, &options, sizeof options));
#ifdef TIDEPOOL_ASSERTIONS
    CHECK(strcmp(options.name, "sized") == 0 && options.stack_size == 4 << 20);
#else
    CHECK(strcmp(options.name, "sized") == 0 && options.stack_size == 2 << 20);
#endif
    options.max_workers = 2;
    options.priority = 7;
    OK(tidepool_configure(pool, &options));
    tidepool_stats stats = stats_of(pool);
    CHECK(stats.active == 2 && stats.queued == 0 && stats.rejected == 1);
    CHECK(task_defaults(pool).priority == 7);
    sem_post(&gate.opened);
    sem_post(&gate.opened);
    OK(tidepool_wait_idle(pool, PATIENCE));
    CHECK(stats_of(pool).completed == 2 && stats_of(pool).run.max > 0);
    OK(tidepool_destroy(pool));
}

static int wait_for_own_pool(void *pool)
{
    tidepool_task *subtask;
    INVALID(tidepool_join(pool, 0));
    INVALID(tidepool_destroy(pool));
    OK(tidepool_submit(pool, nothing, NULL, NULL, &subtask));
    OK(tidepool_wait(subtask, TIDEPOOL_FOREVER));
    tidepool_release(subtask);
    return 0;
}

static void runs_subtasks_but_lets_no_task_wait_for_its_pool(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task;
    OK(tidepool_submit(pool, wait_for_own_pool, pool, NULL, &task));
    OK(finish(task));
    OK(tidepool_destroy(pool));
}

static int nap(void *unused)
{
    return poll(NULL, 0, 200) + nothing(unused);
}

static int wait_for_task(void *task)
{
    return (int)tidepool_wait(task, TIDEPOOL_FOREVER);
}

static void destroys_a_pool_whose_task_waits_on_another(void)
{
    tidepool_pool *pool = create_single();
    tidepool_pool *other = create_single();
    tidepool_task *awaited;
    tidepool_task *waiter;
    OK(tidepool_submit(other, nap, NULL, NULL, &awaited));
    OK(tidepool_submit(pool, wait_for_task, awaited, NULL, &waiter));
    OK(tidepool_destroy(pool));
    OK(finish(waiter));
    OK(finish(awaited));
    OK(tidepool_destroy(other));
}

struct relay {
    tidepool_pool *pool;
    tidepool_task_options options;
    sem_t entered;
    atomic_bool ended;
};

static void resubmit(tidepool_task *task, tidepool_status outcome, void *data)
{
    struct relay *relay = data;
    CHECK(task && outcome == TIDEPOOL_OK);
    relay->ended =
        tidepool_submit(relay->pool, nothing, NULL, &relay->options, NULL) != TIDEPOOL_OK;
}

static void linger(tidepool_task *task, tidepool_status outcome, void *data)
{
    struct relay *relay = data;
    CHECK(task && outcome == TIDEPOOL_CANCELLED);
    sem_post(&relay->entered);
    relay->ended = nap(NULL) == 0;
}

static int cancel(void *task)
{
    return !tidepool_cancel(task);
}

static void refuses_and_awaits_callbacks_at_destroy(void)
{
    tidepool_pool *other = create_single();
    for (int lingers = 0; lingers < 2; lingers++) {
        struct relay relay = {create_single()};
        tidepool_task *task;
        sem_init(&relay.entered, 0, 0);
        relay.options = task_defaults(relay.pool);
        relay.options.done = lingers ? linger : resubmit;
        relay.options.delay = lingers ? 1000 : 0;
        relay.options.data = &relay;
        OK(tidepool_submit(relay.pool, nothing, NULL, &relay.options, &task));
        if (lingers) {
            OK(tidepool_submit(other, cancel, task, NULL, NULL));
            await(&relay.entered);
        }
        OK(tidepool_destroy(relay.pool));
        CHECK(relay.ended);
        OK(tidepool_wait_idle(other, PATIENCE));
        tidepool_release(task);
    }
    OK(tidepool_destroy(other));
}

static void pass_gate_when_done(tidepool_task *task, tidepool_status outcome, void *gate)
{
    CHECK(task && outcome == TIDEPOOL_CANCELLED);
    gate_pass(gate);
}

static void ends_only_after_a_callback_on_another_thread(void)
{
    tidepool_pool *pool = create_single();
    tidepool_pool *other = create_single();
    tidepool_task *task;
    struct gate gate;
    gate_init(&gate);
    tidepool_task_options options = task_defaults(pool);
    options.done = pass_gate_when_done;
    options.delay = 1000;
    options.data = &gate;
    OK(tidepool_submit(pool, nothing, NULL, &options, &task));
    OK(tidepool_submit(other, cancel, task, NULL, NULL));
    await(&gate.arrived);
    OK(tidepool_shutdown(pool, false));
    CHECK(tidepool_join(pool, 0.1) == TIDEPOOL_PENDING);
    sem_post(&gate.opened);
    OK(tidepool_join(pool, PATIENCE));
    OK(tidepool_destroy(pool));
    OK(tidepool_destroy(other));
    tidepool_release(task);
}

static int destroy_once_stopped(void *data)
{
    struct relay *relay = data;
    tidepool_task *task;
    OK(tidepool_submit(relay->pool, nap, NULL, NULL, &task));
    run_until_stopped(&relay->entered);
    OK(tidepool_destroy(relay->pool));
    relay->ended = tidepool_wait(task, 0) != TIDEPOOL_PENDING;
    tidepool_release(task);
    return 0;
}

static void destroys_a_pool_fully_from_a_stopped_task(void)
{
    tidepool_pool *pool = create_single();
    struct relay relay = {create_single()};
    tidepool_task *task;
    sem_init(&relay.entered, 0, 0);
    OK(tidepool_submit(pool, destroy_once_stopped, &relay, NULL, &task));
    await(&relay.entered);
    CHECK(tidepool_cancel(task) && finish(task) == TIDEPOOL_CANCELLED && relay.ended);
    OK(tidepool_destroy(pool));
}

static void tells_an_event_loop_through_a_descriptor(void)
{
    tidepool_pool *pool = create_single();
    tidepool_inbox *inbox;
    tidepool_task *tasks[3];
    struct gate gate;
    gate_init(&gate);
    OK(tidepool_inbox_create(&inbox));
    for (int i = 0; i < 3; i++) {
        OK(tidepool_submit(pool, i == 1 ? nothing : gate_pass, &gate, NULL, &tasks[i]));
        OK(tidepool_inbox_add(inbox, tasks[i]));
        tidepool_release(tasks[i]);
    }
    await(&gate.arrived);
    CHECK(!is_readable(tidepool_inbox_fd(inbox), 0) && !tidepool_inbox_take(inbox));
    sem_post(&gate.opened);
    await(&gate.arrived);
    for (int i = 0; i < 2; i++) {
        CHECK(is_readable(tidepool_inbox_fd(inbox), PATIENCE) &&
              tidepool_inbox_take(inbox) == tasks[i]);
        OK(finish(tasks[i]));
    }
    CHECK(!is_readable(tidepool_inbox_fd(inbox), 0));
    tidepool_inbox_destroy(inbox);
    sem_post(&gate.opened);
    OK(tidepool_destroy(pool));
}

struct ticks {
    atomic_int count;
    sem_t happened;
};

static int tick_and_fail_the_second_time(void *data)
{
    struct ticks *ticks = data;
    int count = ++ticks->count;
    sem_post(&ticks->happened);
    return count == 2;
}

static void repeats_a_task_until_it_fails_or_is_cancelled(void)
{
    tidepool_options options = defaults();
    options.warn = ignore;
    tidepool_pool *pool = create(options);
    tidepool_task_options how = task_defaults(pool);
    tidepool_task *task;
    struct ticks ticks = {0};
    sem_init(&ticks.happened, 0, 0);
    how.period = 0.001;
    OK(tidepool_submit(pool, tick_and_fail_the_second_time, &ticks, &how, &task));
    CHECK(finish(task) == TIDEPOOL_ERROR && ticks.count == 2);

    ticks.count = 0;
    how.keep_going = how.fixed_delay = true;
    OK(tidepool_submit(pool, tick_and_fail_the_second_time, &ticks, &how, &task));
    for (int i = 0; i < 2 + 4; i++) {
        await(&ticks.happened);
    }
    CHECK(tidepool_cancel(task) && finish(task) == TIDEPOOL_CANCELLED && ticks.count >= 4);

    OK(tidepool_submit(pool, nothing, NULL, &how, &task));
    OK(tidepool_destroy(pool));
    CHECK(finish(task) == TIDEPOOL_CANCELLED);
}

static void runs_tasks_of_one_key_in_order(void)
{
    tidepool_options options = defaults();
    options.max_workers = 4;
    tidepool_pool *pool = create(options);
    tidepool_task_options how = task_defaults(pool);
    tidepool_task *second;
    tidepool_task *other;
    struct gate gate;
    gate_init(&gate);
    how.key = "account";
    OK(tidepool_submit(pool, gate_pass, &gate, &how, NULL));
    OK(tidepool_submit(pool, nothing, NULL, &how, &second));
    how.key = "another";
    OK(tidepool_submit(pool, nothing, NULL, &how, &other));
    OK(finish(other));
    CHECK(tidepool_wait(second, 0) == TIDEPOOL_PENDING);
    sem_post(&gate.opened);
    OK(finish(second));
    OK(tidepool_destroy(pool));
}

static int count_entries(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    for (; readdir(folder); count++) {
    }
    closedir(folder);
    return count;
}

static void use_a_pool(void)
{
    tidepool_options options = defaults();
    options.timeout = 100;
    tidepool_pool *pool = create(options);
    tidepool_inbox *inbox;
    OK(tidepool_inbox_create(&inbox));
    for (int i = 0; i < 20; i++) {
        OK(tidepool_submit_source(pool, "io.tmpfile() require('tidepool').new():submit(type, 1)",
                                  NULL, 0, NULL, NULL));
    }
    tidepool_inbox_destroy(inbox);
    OK(tidepool_destroy(pool));
}

static void leaves_no_thread_or_descriptor(void)
{
    use_a_pool(); /* a sanitizer starts a thread of its own */
    int threads = count_entries("/proc/self/task");
    int descriptors = count_entries("/proc/self/fd");
    use_a_pool();
    CHECK(count_entries("/proc/self/fd") == descriptors);
    /* The system lists a thread for a moment after it has been joined. */
    for (int tries = 0; count_entries("/proc/self/task") > threads; tries++) {
        CHECK(tries < 1000);
        poll(NULL, 0, 1);
    }
}

static void refuses_the_child_of_a_fork(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task;
    struct gate gate;
    gate_init(&gate);
    OK(tidepool_submit(pool, gate_pass, &gate, NULL, &task));
    await(&gate.arrived);
    pid_t child = fork();
    if (child == 0) {
        CHECK(tidepool_submit(pool, nothing, NULL, NULL, NULL) == TIDEPOOL_REJECTED);
        CHECK(contains(tidepool_detail(), "fork") && finish(task) == TIDEPOOL_REJECTED);
        CHECK(tidepool_join(pool, 1) == TIDEPOOL_REJECTED);
        _exit((int)tidepool_destroy(pool));
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    sem_post(&gate.opened);
    OK(finish(task));
    OK(tidepool_destroy(pool));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(names_its_version_and_statuses),
                                        TEST(runs_functions_and_finishes_them_at_destroy),
                                        TEST(waits_with_a_timeout_and_cancels),
                                        TEST(never_resolves_a_function_that_still_runs),
                                        TEST(applies_task_options_and_calls_back_once),
                                        TEST(resizes_and_applies_the_policies),
                                        TEST(runs_subtasks_but_lets_no_task_wait_for_its_pool),
                                        TEST(destroys_a_pool_whose_task_waits_on_another),
                                        TEST(refuses_and_awaits_callbacks_at_destroy),
                                        TEST(ends_only_after_a_callback_on_another_thread),
                                        TEST(destroys_a_pool_fully_from_a_stopped_task),
                                        TEST(tells_an_event_loop_through_a_descriptor),
                                        TEST(repeats_a_task_until_it_fails_or_is_cancelled),
                                        TEST(runs_tasks_of_one_key_in_order),
                                        TEST(leaves_no_thread_or_descriptor),
                                        TEST(refuses_the_child_of_a_fork)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
