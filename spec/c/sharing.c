/* Arrays, shared userdata, raised values and actors, from C. */
#include "c/lua_api.h"

#include <stdatomic.h>

static tidepool_pool *create_with(tidepool_isolation isolation)
{
    tidepool_options options = defaults();
    options.isolation = isolation;
    options.warn = ignore;
    return create(options);
}

static tidepool_task *run_on(tidepool_pool *pool, const char *source, tidepool_value argument)
{
    tidepool_task *task;
    OK(tidepool_submit_source(pool, source, &argument, 1, NULL, &task));
    return task;
}

static const tidepool_value *await_results(tidepool_task *task)
{
    const tidepool_value *results;
    OK(tidepool_wait(task, PATIENCE));
    OK(tidepool_get_results(task, &results, NULL));
    return results;
}

static void share_array_on(tidepool_isolation isolation)
{
    tidepool_pool *pool = create_with(isolation);
    tidepool_array *ours;
    OK(tidepool_array_create(&ours, TIDEPOOL_F32, 1000));
    float *numbers = tidepool_array_data(ours);
    numbers[0] = 1.5F;
    tidepool_task *task = run_on(pool,
                                 "local ours, theirs = ..., require('tidepool').array('u16', 3) "
                                 "ours[#ours], theirs[2] = 2 * ours[1], 7 return ours, { theirs }",
                                 (tidepool_value){TIDEPOOL_ARRAY, .array = ours});
    const tidepool_value *results = await_results(task);
    CHECK(numbers[999] == 3 && results[0].type == TIDEPOOL_ARRAY && results[0].array == ours);
    CHECK(tidepool_results(task, NULL)->type == TIDEPOOL_OTHER);
    tidepool_array *theirs = tidepool_array_retain(results[1].items->array);
    tidepool_release(task);
    OK(tidepool_destroy(pool));
    CHECK(tidepool_array_type(theirs) == TIDEPOOL_U16 && tidepool_array_length(theirs) == 3);
    CHECK(((uint16_t *)tidepool_array_data(theirs))[1] == 7);
    tidepool_array_release(theirs);
    tidepool_array_release(ours);
}

static void shares_arrays_with_tasks(void)
{
    share_array_on(TIDEPOOL_STATE);
    share_array_on(TIDEPOOL_PROCESS);
}

static void shares_arrays_of_each_type_with_a_script(void)
{
    static const char *const names[] = {"f64", "f32", "i64", "i32", "u16", "u8"};
    lua_State *L = open_state();
    tidepool_array *array;
    for (tidepool_element type = TIDEPOOL_F64; type <= TIDEPOOL_U8; type++) {
        OK(tidepool_array_create(&array, type, 5));
        OK(tidepool_push_array(L, array));
        tidepool_array_release(array);
        const char *shown = luaL_tolstring(L, -1, NULL);
        CHECK(strcmp(shown, lua_pushfstring(L, "tidepool.array: 5 of %s", names[type])) == 0);
    }
    INVALID(tidepool_take_array(L, -1, &array));
    run(L, "local array = tidepool.array('i64', 2) array[2] = -9 return array");
    OK(tidepool_take_array(L, -1, &array));
    lua_close(L);
    CHECK(((int64_t *)tidepool_array_data(array))[1] == -9);
    tidepool_array_release(array);
    INVALID(tidepool_array_create(&array, (tidepool_element)6, 1));
    CHECK(tidepool_array_create(&array, TIDEPOOL_F64, SIZE_MAX / 4) == TIDEPOOL_MEMORY && !array);
    CHECK(!tidepool_array_data(NULL) && tidepool_array_length(NULL) == 0);
}

static atomic_int destroyed, last_count;

static void destroy_counter(void *memory)
{
    last_count = *(atomic_int *)memory;
    destroyed++;
}

static tidepool_userdata *create_counter(void)
{
    tidepool_userdata *counter;
    OK(tidepool_userdata_create(&counter, "Counter", sizeof(atomic_int), destroy_counter));
    return counter;
}

static int counter_add(lua_State *L)
{
    atomic_int *count = tidepool_test_userdata(L, 1, "Counter");
    luaL_argexpected(L, count, 1, "Counter");
    lua_pushinteger(L, ++*count);
    return 1;
}

static int counter_new(lua_State *L)
{
    tidepool_userdata *counter = create_counter();
    OK(tidepool_push_userdata(L, counter));
    tidepool_userdata_release(counter);
    return 1;
}

static void define_counter(lua_State *L, void *unused)
{
    (void)unused;
    luaL_newmetatable(L, "Counter");
    lua_pushcfunction(L, counter_add);
    lua_setfield(L, -2, "add");
    lua_pushvalue(L, -1);
    lua_setfield(L, -2, "__index");
    lua_register(L, "new_counter", counter_new);
}

static void destroys_a_shared_userdata_once_whatever_its_tasks_do(void)
{
    tidepool_options options = defaults();
    options.setup = define_counter;
    options.warn = ignore;
    tidepool_pool *pool = create(options);
    tidepool_userdata *counter = create_counter();
    tidepool_value value = {TIDEPOOL_USERDATA, .userdata = counter};
    tidepool_task_options how = task_defaults(pool);
    how.retries = 2;
    tidepool_task *task;
    OK(tidepool_submit_source(pool, "(...):add() error 'again'", &value, 1, &how, &task));
    CHECK(finish(task) == TIDEPOOL_ERROR);
    how.delay = 1000;
    OK(tidepool_submit_source(pool, "(...):add()", &value, 1, &how, &task));
    CHECK(tidepool_cancel(task) && finish(task) == TIDEPOOL_CANCELLED);
    task = run_on(pool, "(...):add() return new_counter(), ...", value);
    const tidepool_value *results = await_results(task);
    CHECK(results[1].type == TIDEPOOL_USERDATA && results[1].userdata == counter);
    CHECK(tidepool_userdata_memory(results[0].userdata, "Counter") &&
          !tidepool_userdata_memory(counter, "Image"));
    OK(tidepool_destroy(pool));
    CHECK(destroyed == 0);
    tidepool_release(task);
    CHECK(destroyed == 1);
    tidepool_userdata_release(counter);
    CHECK(destroyed == 2 && last_count == 4);
}

static void gives_a_shared_userdata_the_metatable_of_each_state(void)
{
    lua_State *L = open_state();
    tidepool_options options = defaults();
    options.setup = define_counter;
    OK(tidepool_configure_state(L, &options));
    counter_new(L);
    lua_setglobal(L, "mine");
    run(L, "local counter, pool = mine, tidepool.new() "
           "assert(getmetatable(counter) == nil) "
           "local same = pool:map(function() counter:add() return counter end, tidepool.range(1, "
           "200)) "
           "assert(rawequal(same[1], counter) and rawequal(same[200], counter)) "
           "assert(tidepool.new { sandbox = true, isolation = 'state' }:submit(function() return "
           "counter:add() "
           "end):get() == 201) "
           "local _, err = pool:submit(function() return counter.add(io.stdout) end):result() "
           "assert(err.message:find 'Counter expected', err) "
           "return counter");
    tidepool_userdata *counter;
    OK(tidepool_take_userdata(L, -1, &counter));
    lua_close(L);
    CHECK(destroyed == 0);
    tidepool_userdata_release(counter);
    CHECK(destroyed == 1 && last_count == 201);
}

static void refuses_a_shared_userdata_in_a_worker_process(void)
{
    tidepool_pool *pool = create_with(TIDEPOOL_PROCESS);
    tidepool_userdata *counter = create_counter();
    tidepool_task *task =
        run_on(pool, "return 1", (tidepool_value){TIDEPOOL_USERDATA, .userdata = counter});
    CHECK(tidepool_wait(task, PATIENCE) == TIDEPOOL_TRANSFER);
    CHECK(contains(tidepool_message(task), "shared userdata cannot cross"));
    tidepool_release(task);
    OK(tidepool_destroy(pool));
    tidepool_userdata_release(counter);
    CHECK(destroyed == 1);
}

static void read_raised_on(tidepool_isolation isolation)
{
    tidepool_pool *pool = create_with(isolation);
    tidepool_task *tasks[] = {run_source(pool, "error { code = 404, path = { 'a' } }"),
                              run_source(pool, "error('text', 0)"), run_source(pool, "return 1"),
                              run_source(pool, "error(io.tmpfile())")};
    OK(tidepool_destroy(pool));
    const tidepool_value *raised = tidepool_raised(tasks[0]);
    CHECK(tidepool_get_field(raised, "code")->integer == 404 &&
          raised == tidepool_raised(tasks[0]));
    CHECK(strcmp(tidepool_get_field(raised, "path")->items->string, "a") == 0);
    CHECK(strcmp(tidepool_raised(tasks[1])->string, "text") == 0);
    CHECK(!tidepool_raised(tasks[2]) && !tidepool_raised(tasks[3]) && !tidepool_raised(NULL));
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        tidepool_release(tasks[i]);
    }
}

static void lends_the_value_that_a_task_raised(void)
{
    read_raised_on(TIDEPOOL_STATE);
    read_raised_on(TIDEPOOL_PROCESS);
}

static void count_call(tidepool_task *task, tidepool_status outcome, void *count)
{
    *(atomic_int *)count += outcome == TIDEPOOL_OK && tidepool_results(task, NULL)->integer > 100;
}

static tidepool_task *call(tidepool_actor *actor, const char *method, int64_t argument)
{
    tidepool_task *task;
    OK(tidepool_actor_call(actor, method, &(tidepool_value){TIDEPOOL_INTEGER, .integer = argument},
                           1, NULL, &task));
    return task;
}

static void check_failure(tidepool_task *task, tidepool_status outcome, const char *text)
{
    CHECK(tidepool_wait(task, PATIENCE) == outcome && contains(tidepool_message(task), text));
    tidepool_release(task);
}

static void call_actors_on(tidepool_isolation isolation)
{
    setenv("LUA_PATH", "spec/fixtures/?.lua", true);
    tidepool_pool *pool = create_with(isolation);
    tidepool_actor *account;
    tidepool_value amount = {TIDEPOOL_INTEGER, .integer = 100};
    OK(tidepool_actor_create(pool, "account", "new", &amount, 1, NULL, &account));
    atomic_int called_back = 0;
    tidepool_task_options how = task_defaults(pool);
    how.done = count_call;
    how.data = &called_back;
    for (int i = 0; i < 50; i++) {
        OK(tidepool_actor_call(account, "deposit", &amount, 1, &how, NULL));
    }
    check_failure(call(account, "deposit", -1), TIDEPOOL_ERROR, "not an amount");
    check_failure(call(account, "rob", 1), TIDEPOOL_ERROR, "actor 'account' has no method 'rob'");
    how.key = "mine";
    INVALID(tidepool_actor_call(account, "deposit", &amount, 1, &how, NULL));
    INVALID(tidepool_actor_call(account, NULL, NULL, 0, NULL, NULL));
    tidepool_task *last = call(account, "deposit", 5);
    tidepool_actor_release(account);
    CHECK(await_results(last)->integer == 5105);
    tidepool_release(last);

    OK(tidepool_actor_create(pool, "account", "old", NULL, 0, NULL, &account));
    check_failure(call(account, "deposit", 1), TIDEPOOL_CLOSED, "has no function 'old'");
    OK(tidepool_destroy(pool));
    CHECK(called_back == 50);
    CHECK(tidepool_actor_call(account, "deposit", NULL, 0, NULL, &last) == TIDEPOOL_CLOSED &&
          !last);
    tidepool_actor_release(account);
}

static void calls_actors(void)
{
    call_actors_on(TIDEPOOL_STATE);
    call_actors_on(TIDEPOOL_PROCESS);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(shares_arrays_with_tasks),
                                        TEST(shares_arrays_of_each_type_with_a_script),
                                        TEST(destroys_a_shared_userdata_once_whatever_its_tasks_do),
                                        TEST(gives_a_shared_userdata_the_metatable_of_each_state),
                                        TEST(refuses_a_shared_userdata_in_a_worker_process),
                                        TEST(lends_the_value_that_a_task_raised),
                                        TEST(calls_actors)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
