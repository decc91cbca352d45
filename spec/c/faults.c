/* Makes the Nth allocation, mapping or thread creation fail, for every N. The linker sends those
 * calls through the wrappers below, which also count what is still held. */
#include "c/api.h"
#include "os/thread.h"
#include "transfer/lua_versions.h"

#include <errno.h>
#include <lauxlib.h>
#include <lualib.h>
#include <pthread.h>
#include <stdatomic.h>

static atomic_long countdown, failures_left, held;
static atomic_bool has_failed;
static atomic_long threads_allowed = -1;

static bool fails(void)
{
    bool now = failures_left > 0 && --countdown <= 0 && --failures_left >= 0;
    if (now) {
        has_failed = true;
    }
    return now;
}

static void *count(void *block)
{
    held += block != NULL;
    return block;
}

static atomic_bool starts_late;
static void *(*late_body)(void *);
static sem_t may_start;
static atomic_int waits_before_start;

static void *start_late(void *argument)
{
    await(&may_start);
    return late_body(argument);
}

// NOLINTBEGIN(bugprone-reserved-identifier)
#define WRAP(type, name, parameters)                                                               \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters

WRAP(void *, malloc, (size_t size))
{
    return fails() ? NULL : count(__real_malloc(size));
}

WRAP(void *, calloc, (size_t number, size_t size))
{
    return fails() ? NULL : count(__real_calloc(number, size));
}

WRAP(void *, aligned_alloc, (size_t alignment, size_t size))
{
    return fails() ? NULL : count(__real_aligned_alloc(alignment, size));
}

WRAP(char *, strdup, (const char *text))
{
    return fails() ? NULL : count(__real_strdup(text));
}

WRAP(void *, realloc, (void *block, size_t size))
{
    return fails() ? NULL : block ? __real_realloc(block, size) : count(__real_realloc(NULL, size));
}

WRAP(void, free, (void *block))
{
    held -= block != NULL;
    __real_free(block);
}

WRAP(void *, platform_map, (size_t size))
{
    return fails() ? NULL : count(__real_platform_map(size));
}

WRAP(void *, platform_remap, (void *pages, size_t old_size, size_t new_size))
{
    return fails() ? NULL : __real_platform_remap(pages, old_size, new_size);
}

WRAP(void, platform_unmap, (void *pages, size_t size))
{
    held--;
    __real_platform_unmap(pages, size);
}

WRAP(void *, arena_allocate, (void *arena, void *block, size_t old_size, size_t new_size))
{
    return new_size > 0 && fails() ? NULL : __real_arena_allocate(arena, block, old_size, new_size);
}

WRAP(int, pthread_create,
     (pthread_t * id, const pthread_attr_t *attributes, void *(*body)(void *), void *argument))
{
    if (fails() || threads_allowed == 0) {
        return EAGAIN;
    }
    threads_allowed -= threads_allowed > 0;
    if (starts_late) {
        late_body = body;
        body = start_late;
    }
    return __real_pthread_create(id, attributes, body, argument);
}

/* A late thread starts once the close has waited, and looked for a deadlock, a few times. */
WRAP(enum park_result, thread_park, (struct thread * self, int64_t deadline))
{
    if (starts_late && ++waits_before_start == 4) {
        starts_late = false;
        sem_post(&may_start);
    }
    return __real_thread_park(self, deadline);
}
// NOLINTEND(bugprone-reserved-identifier)

static void *allocate(void *unused, void *block, size_t old_size, size_t new_size)
{
    (void)unused;
    (void)old_size;
    if (new_size == 0) {
        free(block);
        return NULL;
    }
    return realloc(block, new_size);
}

static void call(lua_State *L, const char *name, int arguments)
{
    lua_getfield(L, 1, name);
    lua_insert(L, -arguments - 1);
    if (lua_pcall(L, arguments, 0, 0) != LUA_OK) {
        check_failed(luaL_tolstring(L, -1, NULL), name, 0);
    }
}

static char compiled[1 << 16];
static size_t compiled_size;

static int keep_compiled(lua_State *L, const void *piece, size_t size, void *unused)
{
    (void)L;
    (void)unused;
    CHECK(size <= sizeof compiled - compiled_size);
    memcpy(compiled + compiled_size, size ? piece : "", size);
    compiled_size += size;
    return 0;
}

/* With spec/fixtures/scenarios.lua at index 1. It is compiled once, for its thousands of runs. */
static lua_State *open_scenarios(void)
{
    tidepool_options options = defaults();
    options.warn = ignore;
    lua_State *L = create_lua_state(allocate, NULL);
    luaL_openlibs(L);
    OK(tidepool_configure_state(L, &options));
    luaL_requiref(L, "tidepool", luaopen_tidepool, false);
    lua_settop(L, 0);
    if (compiled_size == 0) {
        CHECK(luaL_loadfile(L, "spec/fixtures/scenarios.lua") == LUA_OK);
        lua_dump(L, keep_compiled, NULL, false);
        lua_pop(L, 1);
    }
    CHECK(luaL_loadbuffer(L, compiled, compiled_size, "") == LUA_OK &&
          lua_pcall(L, 0, 1, 0) == LUA_OK);
    return L;
}

static const char *scenario;

static void run_scenario(long place, long failures)
{
    lua_State *L = open_scenarios();
    lua_pushstring(L, scenario);
    call(L, "load_built_ins", 1);
    CHECK(lua_getfield(L, 1, scenario) == LUA_TFUNCTION);
    countdown = place;
    failures_left = failures;
    int status = lua_pcall(L, 0, 0, 0);
    failures_left = 0;
    CHECK(status == LUA_OK || has_failed);
    call(L, "check_aftermath", status != LUA_OK);
    lua_close(L);
}

static int count_up(void *counter)
{
    ++*(atomic_int *)counter;
    return 0;
}

/* A message that was sent is received, however often memory runs out on the way. */
static void use_tables_and_channels(tidepool_pool *pool)
{
    tidepool_channel *channel;
    if (tidepool_channel_create(&channel, 2) != TIDEPOOL_OK) {
        return;
    }
    char text[400] = "";
    memset(text, 'x', sizeof text - 1);
    tidepool_value items[] = {{TIDEPOOL_C_STRING, .string = text},
                              {TIDEPOOL_CHANNEL, .channel = channel}};
    tidepool_value list = {TIDEPOOL_LIST, .items = items, .length = 2};
    tidepool_task *task;
    const tidepool_value *results;
    if (tidepool_submit_source(pool, "return { a = ..., b = ... }", &list, 1, NULL, &task) ==
            TIDEPOOL_OK &&
        tidepool_wait(task, PATIENCE) == TIDEPOOL_OK &&
        tidepool_get_results(task, &results, NULL) == TIDEPOOL_OK) {
        CHECK(tidepool_get_field(results, "b")->items[1].channel == channel);
    }
    tidepool_release(task);
    if (tidepool_channel_send(channel, &list, 0) == TIDEPOOL_OK) {
        tidepool_channel_close(channel, text);
        tidepool_value *received;
        while (tidepool_channel_receive(channel, &received, 0) == TIDEPOOL_MEMORY) {
        }
        CHECK(received && received->items[0].length == sizeof text - 1);
        tidepool_value_free(received);
    }
    tidepool_channel_release(channel);
}

static void count_destruction(void *memory)
{
    count_up(*(atomic_int **)memory);
}

static void use_actors_and_shared_memory(tidepool_pool *pool, atomic_int *destroyed, int *made)
{
    tidepool_value values[] = {{.type = TIDEPOOL_USERDATA}, {.type = TIDEPOOL_ARRAY}};
    tidepool_actor *actor;
    tidepool_task *task = NULL;
    if (tidepool_userdata_create(&values[0].userdata, "T", sizeof destroyed, count_destruction) ==
        TIDEPOOL_OK) {
        *(atomic_int **)tidepool_userdata_memory(values[0].userdata, "T") = destroyed;
        ++*made;
    }
    tidepool_array_create(&values[1].array, TIDEPOOL_U8, 1);
    if (tidepool_actor_create(pool, "table", "pack", values, 2, NULL, &actor) == TIDEPOOL_OK &&
        tidepool_actor_call(actor, "none", values, 2, NULL, &task) == TIDEPOOL_OK) {
        CHECK(tidepool_wait(task, PATIENCE) == TIDEPOOL_ERROR || has_failed);
        CHECK(tidepool_message(task));
    }
    tidepool_release(task);
    tidepool_actor_release(actor);
    tidepool_userdata_release(values[0].userdata);
    tidepool_array_release(values[1].array);
}

static void run_c_calls(long place, long failures)
{
    tidepool_options options = defaults();
    tidepool_pool *pool;
    tidepool_inbox *inbox = NULL;
    tidepool_task *task = NULL;
    atomic_int ran = 0;
    int accepted = 0;
    int made = 0;
    options.warn = ignore;
    countdown = place;
    failures_left = failures;
    if (tidepool_create(&pool, &options) == TIDEPOOL_OK) {
        tidepool_task_options later = task_defaults(pool);
        later.delay = 1e-4;
        later.priority = 1;
        accepted += tidepool_submit(pool, count_up, &ran, NULL, NULL) == TIDEPOOL_OK;
        accepted += tidepool_submit(pool, count_up, &ran, &later, NULL) == TIDEPOOL_OK;
        tidepool_inbox_create(&inbox);
        if (tidepool_submit_source(pool, "return ('x'):rep(99)", NULL, 0, NULL, &task) ==
            TIDEPOOL_OK) {
            tidepool_inbox_add(inbox, task);
            tidepool_status outcome = tidepool_wait(task, PATIENCE);
            CHECK(outcome == TIDEPOOL_OK ? tidepool_results(task, NULL)->length == 99
                                         : has_failed && tidepool_message(task));
        }
        tidepool_release(task);
        tidepool_inbox_destroy(inbox);
        use_tables_and_channels(pool);
        use_actors_and_shared_memory(pool, &ran, &made);
        OK(tidepool_destroy(pool));
    }
    failures_left = 0;
    CHECK(ran == accepted + made && (accepted == 2 || has_failed));
}

/* One failure is absorbed by Lua's emergency collection, so each place also fails twice. */
static void fail_everywhere(void (*run)(long place, long failures))
{
    const char *stride = getenv("STRIDE");
    run(0, 0); /* fills the process's cache of compiled modules */
    long held_before = held;
    long place = 1;
    for (has_failed = true; has_failed; place += stride ? strtol(stride, NULL, 10) : 1) {
        fprintf(stderr, "\rplace %ld ", place);
        for (long failures = 1; failures <= 2; failures++) {
            has_failed = false;
            run(place, failures);
            CHECK(held == held_before);
        }
    }
    CHECK(place > 100);
}

#define SCENARIO(name)                                                                             \
    static void survives_in_##name(void)                                                           \
    {                                                                                              \
        scenario = #name;                                                                          \
        fail_everywhere(run_scenario);                                                             \
    }
SCENARIO(submit)
SCENARIO(transfer)
SCENARIO(images)
SCENARIO(module_images)
SCENARIO(loaders)
SCENARIO(stores_and_moves)
SCENARIO(channels)
SCENARIO(timers)
SCENARIO(maps)
SCENARIO(batches)
SCENARIO(reduce)
SCENARIO(output)
SCENARIO(actors)
SCENARIO(workflows)
SCENARIO(callbacks)
SCENARIO(services)
SCENARIO(processes)
SCENARIO(shutdown)

static void survives_in_the_c_api(void)
{
    fail_everywhere(run_c_calls);
}

static void finishes_all_work_with_one_thread_and_refuses_with_none(void)
{
    lua_State *L = open_scenarios();
    threads_allowed = 0;
    call(L, "with_no_thread", 0);
    threads_allowed = 1;
    call(L, "with_one_thread", 0);
    lua_close(L);
}

static void waits_at_a_close_for_a_thread_that_starts_late(void)
{
    lua_State *L = open_scenarios();
    sem_init(&may_start, 0, 0);
    starts_late = true;
    call(L, "with_a_late_thread", 0);
    CHECK(waits_before_start == 4);
    lua_close(L);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        TEST(survives_in_submit),
        TEST(survives_in_transfer),
        TEST(survives_in_images),
        TEST(survives_in_module_images),
        TEST(survives_in_loaders),
        TEST(survives_in_stores_and_moves),
        TEST(survives_in_channels),
        TEST(survives_in_timers),
        TEST(survives_in_maps),
        TEST(survives_in_batches),
        TEST(survives_in_reduce),
        TEST(survives_in_output),
        TEST(survives_in_actors),
        TEST(survives_in_workflows),
        TEST(survives_in_callbacks),
        TEST(survives_in_services),
        TEST(survives_in_processes),
        TEST(survives_in_shutdown),
        TEST(survives_in_the_c_api),
        TEST(waits_at_a_close_for_a_thread_that_starts_late),
        TEST(finishes_all_work_with_one_thread_and_refuses_with_none)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
