/* The C API with Lua. */
#include "c/lua_api.h"

#include <signal.h>
#include <stdatomic.h>

/* ThreadSanitizer delivers only a few signals to a thread that is in a Lua loop. */
#define CHOSEN_SIGNAL SIGTRAP

static void expect_failure(tidepool_task *task, tidepool_status outcome, const char *part)
{
    CHECK(tidepool_wait(task, PATIENCE) == outcome && contains(tidepool_message(task), part));
    CHECK(!tidepool_results(task, NULL));
    tidepool_release(task);
}

static void passes_arguments_and_reads_results(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task;
    size_t count;
    const tidepool_value given[] = {{TIDEPOOL_NIL},
                                    {TIDEPOOL_BOOLEAN, .boolean = true},
                                    {TIDEPOOL_INTEGER, .integer = INT64_MIN},
                                    {TIDEPOOL_NUMBER, .number = 2.0},
                                    {TIDEPOOL_STRING, .string = "a\0b", .length = 3},
                                    {TIDEPOOL_C_STRING, .string = "text"},
                                    {TIDEPOOL_POINTER, .pointer = pool}};
    OK(tidepool_submit_source(pool, "\xEF\xBB\xBF#!lua\r\nreturn { 7 }, ...\r\n", given, 7, NULL,
                              &task));
    OK(tidepool_wait(task, PATIENCE));
    const tidepool_value *got = tidepool_results(task, &count);
    CHECK(count == 8 && got[0].type == TIDEPOOL_OTHER && !tidepool_message(task));
    for (size_t i = 0; i < 7; i++) {
        CHECK(got[i + 1].type ==
              (given[i].type == TIDEPOOL_C_STRING ? TIDEPOOL_STRING : given[i].type));
    }
    CHECK(got[2].boolean && got[3].integer == INT64_MIN && got[4].number == 2.0);
    CHECK(got[5].length == 3 && memcmp(got[5].string, "a\0b", 4) == 0);
    CHECK(got[6].length == 4 && got[7].pointer == pool);

    lua_State *L = luaL_newstate();
    luaL_openlibs(L);
    OK(tidepool_push_future(L, task));
    tidepool_release(task);
    lua_setglobal(L, "future");
    run(L, "assert(future:get()[1] == 7)");
    OK(tidepool_submit(pool, nothing, NULL, NULL, &task));
    INVALID(tidepool_push_future(L, task));
    OK(finish(task));
    lua_close(L);

    INVALID(tidepool_submit_source(pool, "", &(tidepool_value){TIDEPOOL_OTHER}, 1, NULL, NULL));
    INVALID(tidepool_submit_source(pool, "", &(tidepool_value){TIDEPOOL_STRING}, 1, NULL, NULL));
    INVALID(tidepool_submit_source(pool, "", given, 100001, NULL, NULL));
    OK(tidepool_destroy(pool));
}

static void calls_a_function_of_a_module(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task;
    tidepool_value text = {TIDEPOOL_C_STRING, .string = " tide "};
    OK(tidepool_submit_call(pool, "pl.stringx", "strip", &text, 1, NULL, &task));
    OK(tidepool_wait(task, PATIENCE));
    CHECK(strcmp(tidepool_results(task, NULL)->string, "tide") == 0);
    tidepool_release(task);
    text.type = TIDEPOOL_STRING; /* whose length of 0 is meant */
    OK(tidepool_submit_call(pool, "string", "len", &text, 1, NULL, &task));
    OK(tidepool_wait(task, PATIENCE));
    CHECK(tidepool_results(task, NULL)->integer == 0);
    tidepool_release(task);
    OK(tidepool_submit_call(pool, "string", "nope", NULL, 0, NULL, &task));
    expect_failure(task, TIDEPOOL_ERROR, "module 'string' has no function 'nope'");
    OK(tidepool_submit_call(pool, "nowhere", "f", NULL, 0, NULL, &task));
    expect_failure(task, TIDEPOOL_ERROR, "module 'nowhere' not found");
    OK(tidepool_destroy(pool));
}

static void gives_typed_errors_under_limits_and_a_sandbox(void)
{
    tidepool_options options = defaults();
    options.sandbox = true;
    options.memory_limit = 1 << 20;
    tidepool_pool *pool = create(options);
    tidepool_task_options named = task_defaults(pool);
    tidepool_task *task;
    named.name = "handler";
    OK(tidepool_submit_source(pool, "\nerror 'boom'", NULL, 0, &named, &task));
    CHECK(tidepool_wait(task, PATIENCE) && contains(tidepool_traceback(task), "handler:2:"));
    expect_failure(task, TIDEPOOL_ERROR, "handler:2: boom");
    named.timeout = 0.02;
    OK(tidepool_submit_source(pool, "while true do end", NULL, 0, &named, &task));
    expect_failure(task, TIDEPOOL_TIMEOUT, "timeout");
    expect_failure(run_source(pool, "x ="), TIDEPOOL_ERROR, "source:1: unexpected symbol");
    expect_failure(run_source(pool, "local t while true do t = { t } end"), TIDEPOOL_MEMORY,
                   "memory");
    expect_failure(run_source(pool, "io.open 'x'"), TIDEPOOL_ERROR, "global 'io'");
    expect_failure(run_source(pool, "return print"), TIDEPOOL_TRANSFER, "plain data");
    expect_failure(run_source(pool, "local c = require('tidepool').channel() c:close() c:send(1)"),
                   TIDEPOOL_CLOSED, "closed");
    OK(tidepool_destroy(pool));
}

static void refuses_a_sandbox_that_would_not_hold(void)
{
    tidepool_pool *pool = create_single();
    tidepool_options options = defaults();
    options.sandbox = true;
    INVALID(tidepool_configure(pool, &options));
    OK(tidepool_destroy(pool));
    lua_State *L = luaL_newstate();
    INVALID(tidepool_configure_state(L, &options));
    lua_close(L);
}

static int host_work(lua_State *L)
{
    sem_post(lua_touserdata(L, lua_upvalueindex(1)));
    while (!tidepool_stopping()) {
    }
    return 0;
}

static int open_host(lua_State *L)
{
    lua_newtable(L);
    lua_pushinteger(L, 42);
    lua_setfield(L, -2, "answer");
    return 1;
}

static void give_host_functions(lua_State *L, void *arrived)
{
    INVALID(tidepool_configure_state(L, &(tidepool_options){0}));
    lua_pushlightuserdata(L, arrived);
    lua_pushcclosure(L, host_work, 1);
    lua_setglobal(L, "work");
    luaL_requiref(L, "host", open_host, false);
}

static void gives_tasks_its_own_functions_which_see_a_cancel(void)
{
    sem_t arrived;
    sem_init(&arrived, 0, 0);
    tidepool_options options = defaults();
    options.sandbox = true;
    options.setup = give_host_functions;
    options.setup_data = &arrived;
    tidepool_pool *pool = create(options);
    OK(finish(run_source(pool, "assert(require('host').answer == 42)")));
    tidepool_task *task = run_source(pool, "work()");
    await(&arrived);
    CHECK(tidepool_cancel(task) && finish(task) == TIDEPOOL_CANCELLED);
    OK(tidepool_destroy(pool));
}

static int height(lua_State *L)
{
    lua_pushinteger(L, 7);
    return 1;
}

static void give_height(lua_State *L, void *unused)
{
    (void)unused;
    lua_register(L, "height", height);
}

static void names_the_cure_for_its_functions_in_a_scripts_task(void)
{
    lua_State *L = open_state();
    give_height(L, NULL);
    run(L, "local held = height\n"
           "tasks = { function() return height() end, function() return held() end }\n"
           "for _, task in ipairs(tasks) do\n"
           "  local _, err = tidepool.new():submit(task):result()\n"
           "  assert(err.message:find '`setup`.*tidepool_configure_state', err.message)\n"
           "end");
    tidepool_options options = defaults();
    options.setup = give_height;
    OK(tidepool_configure_state(L, &options));
    run(L, "for _, task in ipairs(tasks) do assert(tidepool.new():submit(task):get() == 7) end");
    lua_close(L);
}

static lua_State *open_state_with(tidepool_pool *pool)
{
    lua_State *L = open_state();
    OK(tidepool_push_pool(L, pool));
    lua_setglobal(L, "pool");
    return L;
}

static void hands_a_pool_to_a_script_and_keeps_it(void)
{
    tidepool_pool *pool = create_single();
    lua_State *L = open_state_with(pool);
    /* The close must see that a task of the guest pool can still end this wait. */
    run(L, "local tidepool, channel = tidepool, tidepool.channel()\n"
           "assert(pool:submit(math.abs, -2):get() == 2)\n"
           "local pool = pool\n"
           "pool:after(0.1, function() channel:send(1) end)\n"
           "tidepool.new():submit(function() pool:submit(type, channel:receive()):get() end)");
    lua_close(L);
    OK(finish(run_source(pool, "")));
    CHECK(stats_of(pool).completed == 4);
    OK(tidepool_destroy(pool));
}

static void lets_a_script_close_a_pushed_pool_that_its_own_pool_feeds(void)
{
    tidepool_pool *pool = create_single();
    lua_State *L = open_state_with(pool);
    run(L, "local channel = tidepool.channel()\n"
           "local consumer = pool:submit(function() return channel:receive() end)\n"
           "tidepool.new():after(0.1, function() channel:send(1) end)\n"
           "pool:close() assert(consumer:get() == 1)");
    lua_close(L);
    OK(tidepool_destroy(pool));
}

static void takes_a_pool_that_a_script_configured(void)
{
    lua_State *L = open_state();
    tidepool_pool *pool;
    run(L, "return 1, tidepool.new { max_workers = 3, init = function() greeting = 'hi' end }");
    INVALID(tidepool_take_pool(L, 1, &pool));
    OK(tidepool_take_pool(L, -1, &pool));
    CHECK(lua_gettop(L) == 2);
    lua_close(L);
    tidepool_options options;
    OK(tidepool_get_options(pool, &options, sizeof options));
    CHECK(options.max_workers == 3);
    OK(finish(run_source(pool, "assert(greeting == 'hi')")));
    OK(tidepool_destroy(pool));
}

static void keeps_two_host_states_independent(void)
{
    lua_State *one = open_state();
    lua_State *other = open_state();
    run(one, "tidepool.new():submit(tidepool.sleep, 0.02)");
    run(other, "local channel = tidepool.channel() gate, pool = channel, tidepool.new()\n"
               "future = pool:submit(function() return channel:receive() end)");
    lua_close(one);
    run(other, "gate:send(5) assert(future:get() == 5 and pool:submit(math.abs, 1):get() == 1)");
    lua_close(other);
}

static char warnings[4096];

static void keep_warning(void *count, const char *message)
{
    ++*(atomic_int *)count;
    snprintf(warnings, sizeof warnings, "%s", message);
}

static void receives_warnings_from_its_pools_and_a_scripts(void)
{
    atomic_int count = 0;
    sem_t arrived;
    tidepool_options options = defaults();
    options.warn = keep_warning;
    options.warn_data = &count;
    options.setup = give_host_functions;
    options.setup_data = &arrived;
    tidepool_pool *pool = create(options);
    tidepool_release(run_source(pool, "error 'from C'"));
    tidepool_task *kept = run_source(pool, "error 'read later'");
    OK(tidepool_destroy(pool));
    CHECK(finish(kept) == TIDEPOOL_ERROR);
    CHECK(count == 1 && contains(warnings, "unread failure") && contains(warnings, "from C"));

    lua_State *L = open_state();
    OK(tidepool_configure_state(L, &options));
    run(L, "tidepool.new():submit(function() error(require('host').answer) end)");
    lua_close(L);
    CHECK(count == 2 && contains(warnings, "42"));
}

static volatile sig_atomic_t own_signals;

static void count_signal(int signal_number)
{
    (void)signal_number;
    own_signals++;
}

static int use_stack(void *unused)
{
    volatile char large[6 << 20];
    for (size_t i = sizeof large; i > 0; i -= 4096) {
        large[i - 1] = 0;
    }
    return large[4095] + nothing(unused);
}

static void chooses_the_signal_and_the_stack_size(void)
{
    sigaction(CHOSEN_SIGNAL, &(struct sigaction){.sa_handler = count_signal}, NULL);
    tidepool_options options = defaults();
    options.interrupt_signal = CHOSEN_SIGNAL;
    options.stack_size = 8 << 20;
    options.timeout = 0.5;
    tidepool_pool *pool = create(options);
    CHECK(finish(run_source(pool, "while true do end")) == TIDEPOOL_TIMEOUT);
    CHECK(own_signals == 0 && stats_of(pool).stuck == 0);
    raise(CHOSEN_SIGNAL);
    CHECK(own_signals == 1);
    struct sigaction usual;
    sigaction(SIGURG, NULL, &usual);
    CHECK(usual.sa_handler == SIG_DFL);

    tidepool_task_options untimed = task_defaults(pool);
    tidepool_task *task;
    untimed.timeout = TIDEPOOL_FOREVER;
    OK(tidepool_submit(pool, use_stack, NULL, &untimed, &task));
    OK(finish(task));
    OK(tidepool_destroy(pool));
}

static int return_seven(void *unused)
{
    (void)unused;
    return 7;
}

static void says_what_a_c_function_returned(void)
{
    tidepool_pool *pool = create_single();
    tidepool_task *task;
    OK(tidepool_submit(pool, return_seven, NULL, NULL, &task));
    expect_failure(task, TIDEPOOL_ERROR, "failed: it returned 7");
    OK(tidepool_destroy(pool));
}

static void raises_the_default_cap_to_the_minimum(void)
{
    tidepool_options options = defaults();
    size_t wanted = options.min_workers = options.max_workers + 2;
    tidepool_pool *pool = create(options);
    INVALID(tidepool_configure(pool, &options));
    OK(tidepool_get_options(pool, &options, sizeof options));
    CHECK(options.max_workers == wanted);
    OK(tidepool_destroy(pool));
    options.max_workers--;
    INVALID(tidepool_create(&pool, &options));
}

/* Go's runtime ends a process that has a handler without the flag. */
static void handles_its_signal_on_the_alternate_stack(void)
{
    tidepool_options options = defaults();
    struct sigaction action;
    options.interrupt_signal = SIGURG;
    OK(tidepool_destroy(create(options)));
    CHECK(sigaction(SIGURG, NULL, &action) == 0 && action.sa_flags & SA_ONSTACK);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(passes_arguments_and_reads_results),
        TEST(calls_a_function_of_a_module),
        TEST(gives_typed_errors_under_limits_and_a_sandbox),
        TEST(refuses_a_sandbox_that_would_not_hold),
        TEST(gives_tasks_its_own_functions_which_see_a_cancel),
        TEST(names_the_cure_for_its_functions_in_a_scripts_task),
        TEST(hands_a_pool_to_a_script_and_keeps_it),
        TEST(lets_a_script_close_a_pushed_pool_that_its_own_pool_feeds),
        TEST(takes_a_pool_that_a_script_configured),
        TEST(keeps_two_host_states_independent),
        TEST(receives_warnings_from_its_pools_and_a_scripts),
        TEST(says_what_a_c_function_returned),
        TEST(raises_the_default_cap_to_the_minimum),
        TEST(handles_its_signal_on_the_alternate_stack),
        TEST(chooses_the_signal_and_the_stack_size)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
