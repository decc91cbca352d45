/* Channels and futures, held by C and by Lua at once. */
#include "c/lua_api.h"

static tidepool_channel *create_channel(size_t capacity)
{
    tidepool_channel *channel;
    OK(tidepool_channel_create(&channel, capacity));
    return channel;
}

static tidepool_status send_integer(tidepool_channel *channel, int64_t integer, double timeout)
{
    return tidepool_channel_send(channel, &(tidepool_value){TIDEPOOL_INTEGER, .integer = integer},
                                 timeout);
}

static int64_t receive_integer(tidepool_channel *channel)
{
    tidepool_value *value;
    OK(tidepool_channel_receive(channel, &value, PATIENCE));
    CHECK(value->type == TIDEPOOL_INTEGER);
    int64_t integer = value->integer;
    tidepool_value_free(value);
    return integer;
}

static void talk_on(tidepool_isolation isolation)
{
    tidepool_options options = defaults();
    options.isolation = isolation;
    tidepool_pool *pool = create(options);
    tidepool_channel *requests = create_channel(0);
    tidepool_task *task;
    OK(tidepool_submit_source(pool,
                              "local requests, answers = ..., require('tidepool').channel() "
                              "requests:send { answers = answers } "
                              "for n in function() return requests:receive() end do "
                              "  answers:send(n * n) end",
                              &(tidepool_value){TIDEPOOL_CHANNEL, .channel = requests}, 1, NULL,
                              &task));
    tidepool_value *greeting;
    CHECK(is_readable(tidepool_channel_fd(requests), PATIENCE));
    OK(tidepool_channel_receive(requests, &greeting, 0));
    tidepool_channel *answers = tidepool_get_field(greeting, "answers")->channel;
    for (int64_t n = 1; n <= 100; n++) {
        CHECK(!is_readable(tidepool_channel_fd(answers), 0));
        OK(send_integer(requests, n, PATIENCE));
        CHECK(is_readable(tidepool_channel_fd(answers), PATIENCE));
        CHECK(receive_integer(answers) == n * n);
    }
    tidepool_value_free(greeting);
    OK(tidepool_channel_close(requests, NULL));
    OK(finish(task));
    tidepool_channel_release(requests);
    OK(tidepool_destroy(pool));
}

static void talks_to_a_task_through_channels(void)
{
    talk_on(TIDEPOOL_STATE);
    talk_on(TIDEPOOL_PROCESS);
}

static void waits_for_room_and_reports_a_close(void)
{
    tidepool_channel *channel = create_channel(1);
    tidepool_value *value;
    CHECK(tidepool_channel_receive(channel, &value, 0.001) == TIDEPOOL_PENDING && !value);
    INVALID(tidepool_channel_send(channel, &(tidepool_value){TIDEPOOL_NIL}, 0));
    OK(send_integer(channel, 1, 0));
    CHECK(send_integer(channel, 2, 0.001) == TIDEPOOL_PENDING);
    OK(tidepool_channel_close(channel, "the disk is 100% full"));
    CHECK(send_integer(channel, 3, 0) == TIDEPOOL_CLOSED && receive_integer(channel) == 1);
    CHECK(is_readable(tidepool_channel_fd(channel), 0));
    CHECK(tidepool_channel_receive(channel, &value, 0) == TIDEPOOL_ERROR);
    CHECK(contains(value->string, "the disk is 100% full"));
    tidepool_value_free(value);
    tidepool_channel_release(channel);

    channel = create_channel(TIDEPOOL_UNLIMITED);
    OK(tidepool_channel_close(channel, NULL));
    CHECK(tidepool_channel_receive(channel, &value, PATIENCE) == TIDEPOOL_CLOSED && !value);
    tidepool_channel_release(channel);
}

static void shares_channels_with_a_script(void)
{
    lua_State *L = open_state();
    tidepool_channel *ours = create_channel(TIDEPOOL_UNLIMITED);
    tidepool_channel *theirs;
    OK(tidepool_push_channel(L, ours));
    lua_setglobal(L, "ours");
    OK(send_integer(ours, 20, 0));
    OK(tidepool_channel_close(ours, "enough"));
    run(L, "local theirs = tidepool.channel() theirs:send(ours:receive() + 1) "
           "local _, err = pcall(ours.receive, ours) assert(tostring(err):find 'enough') "
           "theirs:close { code = 404 } return theirs, 'text'");
    INVALID(tidepool_take_channel(L, -1, &theirs));
    OK(tidepool_take_channel(L, -2, &theirs));
    lua_close(L);
    tidepool_value *value;
    CHECK(receive_integer(theirs) == 21);
    CHECK(tidepool_channel_receive(theirs, &value, 0) == TIDEPOOL_ERROR);
    CHECK(contains(value->string, "404"));
    tidepool_value_free(value);
    tidepool_channel_release(theirs);
    tidepool_channel_release(ours);
}

static void takes_the_futures_of_a_script(void)
{
    lua_State *L = open_state();
    tidepool_inbox *inbox;
    tidepool_task *tasks[4];
    OK(tidepool_inbox_create(&inbox));
    run(L, "pool, gate = tidepool.new { max_workers = 4 }, tidepool.channel() "
           "local failing = pool:submit(error, 'broken') "
           "return pool:submit(function(gate) return { gate:receive() } end, gate), failing, "
           "  pool:when({ failing }, print), pool:after(1000, print)");
    for (int i = 0; i < 4; i++) {
        OK(tidepool_take_future(L, i + 1, &tasks[i]));
    }
    CHECK(tidepool_wait(tasks[1], PATIENCE) == TIDEPOOL_ERROR);
    CHECK(contains(tidepool_message(tasks[1]), "broken") && !tidepool_task_data(tasks[1]));
    CHECK(tidepool_wait(tasks[2], PATIENCE) == TIDEPOOL_ERROR);
    CHECK(contains(tidepool_message(tasks[2]), "broken"));
    CHECK(tidepool_cancel(tasks[3]));
    lua_setglobal(L, "delayed");
    run(L, "assert(select(2, delayed:result()).kind == 'cancelled')");

    const tidepool_value *results;
    tidepool_task *again;
    CHECK(tidepool_get_results(tasks[0], &results, NULL) == TIDEPOOL_PENDING);
    OK(tidepool_take_future(L, 1, &again));
    OK(tidepool_inbox_add(inbox, again));
    tidepool_release(again);
    lua_newtable(L);
    INVALID(tidepool_take_future(L, -1, &again));
    run(L, "gate:send 'opened'");
    lua_close(L);
    CHECK(is_readable(tidepool_inbox_fd(inbox), 0) && tidepool_inbox_take(inbox) == tasks[0]);
    tidepool_release(tasks[0]);
    OK(tidepool_get_results(tasks[0], &results, NULL));
    CHECK(strcmp(results->items->string, "opened") == 0);
    for (int i = 0; i < 4; i++) {
        tidepool_release(tasks[i]);
    }
    tidepool_inbox_destroy(inbox);
}

static void repeats_a_lua_task(void)
{
    tidepool_pool *pool = create_single();
    tidepool_channel *beats = create_channel(0);
    tidepool_task_options how = task_defaults(pool);
    tidepool_task *task;
    how.period = 0.001;
    OK(tidepool_submit_source(pool, "runs = (runs or 0) + 1; (...):send(runs) return {}",
                              &(tidepool_value){TIDEPOOL_CHANNEL, .channel = beats}, 1, &how,
                              &task));
    for (int i = 0; i < 5; i++) {
        CHECK(receive_integer(beats) == 1);
    }
    CHECK(tidepool_cancel(task) && finish(task) == TIDEPOOL_CANCELLED);
    tidepool_channel_release(beats);
    OK(tidepool_destroy(pool));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(talks_to_a_task_through_channels), TEST(waits_for_room_and_reports_a_close),
        TEST(shares_channels_with_a_script), TEST(takes_the_futures_of_a_script),
        TEST(repeats_a_lua_task)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
