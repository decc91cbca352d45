/* Races submit, cancel, timeout, keys, inputs, a rate, resize, retirement and shutdown from several
 * threads. The linker puts the wrappers below around every lock, wait and wake-up of the real pool:
 * they delay at seeded points, and check the invariants each time that the pool is unlocked. */
#include "api/api.h"
#include "bind/bind.h"
#include "c/api.h"
#include "pool/dependencies.h"
#include "pool/pool_state.h"

#include <lualib.h>
#include <sched.h>

enum { DRIVERS = 3, STEPS = 60, MOST_WORKERS = 4, KEYS = 2 };

static struct pool *_Atomic watched;
static uint64_t spawned_before; /* under its lock */
static bool disturbs;
static bool has_uncounted_tasks; /* as the call that closes an actor is */
static _Atomic uint64_t thread_seeds;

static void disturb(void)
{
    static _Thread_local uint64_t seed;
    seed = seed ? seed : ++thread_seeds;
    size_t choice = disturbs ? draw(&seed, 24) : SIZE_MAX;
    if (choice == 0) {
        nanosleep(&(struct timespec){.tv_nsec = (long)draw(&seed, 100000)}, NULL);
    } else if (choice < 5) {
        sched_yield();
    }
}

static size_t length(const struct list *list)
{
    size_t count = 0;
    LIST_EACH(link, list) {
        count++;
    }
    return count;
}

/* Stated afresh, without policy.h. */
static void check_invariants(const struct pool *pool)
{
    const struct pool_counts *now = &pool->counts;
    const struct limits *limits = &pool->settings.limits;
    CHECK(now->idle == length(&pool->workers.idle) && now->idle + now->stuck <= now->workers);
    CHECK(now->queued == length(&pool->tasks.queue.plain) + length(&pool->tasks.queue.ranked));
    CHECK(pool->tasks.unfinished ==
          now->queued + now->held + length(&pool->tasks.running) + length(&pool->tasks.scheduled));
    CHECK(has_uncounted_tasks ||
          pool->counters.submitted == pool->tasks.unfinished + pool->counters.completed +
                                          pool->counters.failed + pool->counters.cancelled);
    CHECK(pool->workers.spawned == now->workers + pool->workers.retired);

    CHECK(now->held == length(&pool->tasks.held));
    LIST_EACH(link, &pool->tasks.held) {
        CHECK(CONTAINER_OF(link, struct task, link)->plan->turn.place == TURN_WAITING);
    }
    CHECK(pool->tasks.keys.count <= pool->tasks.unfinished + now->stuck);
    CHECK(!pool->rate.is_throttled || (limits->rate != HUGE_VAL && pool->timers.heap.count > 0));

    /* A task on the submit stack wakes nobody, so only busy workers may find it open. */
    struct list *newest = pool->submit_stack;
    CHECK(pool->submit_stack_is_open == (newest != &submit_stack_closed));
    bool strands_a_submit = pool->submit_stack_is_open &&
                            (now->idle > 0 || now->workers == 0 || pool->phase != POOL_OPEN ||
                             limits->queue_limit != UNLIMITED || limits->rate != HUGE_VAL);
    CHECK(!strands_a_submit);
    for (struct list *link = pool->submit_stack_is_open ? newest : NULL; link;
         link = link->previous) {
        const struct task *task = CONTAINER_OF(link, struct task, link);
        CHECK(task->pool == pool && task_status(task) == TASK_QUEUED &&
              task_settings(task).priority == 0);
    }

    bool waits_needlessly =
        now->queued > 0 && !pool->rate.is_throttled &&
        now->workers - now->idle < limits->max_workers &&
        (now->idle > 0 || now->workers == 0 || limits->growth != GROWTH_QUEUE_FIRST);
    CHECK(!waits_needlessly);

    bool grew = pool->workers.spawned > spawned_before;
    bool grew_needlessly = grew && limits->growth == GROWTH_IDLE_FIRST && now->idle > 0;
    CHECK(!grew_needlessly && !(grew && now->workers > limits->max_workers));
    spawned_before = pool->workers.spawned;

    LIST_EACH(link, &pool->tasks.running) {
        struct thread *runner = CONTAINER_OF(link, struct task, link)->runner;
        const struct worker *worker = worker_of(pool, runner);
        bool sleeps_on_a_task = worker && runner->park == THREAD_ASLEEP && worker->handed;
        CHECK(!sleeps_on_a_task);
    }
}

// NOLINTBEGIN(bugprone-reserved-identifier)
#define DISTURB_AROUND(name, type)                                                                 \
    void __real_##name(type argument);                                                             \
    void __wrap_##name(type argument)                                                              \
    {                                                                                              \
        disturb();                                                                                 \
        __real_##name(argument);                                                                   \
        disturb();                                                                                 \
    }
DISTURB_AROUND(lock_acquire, struct lock *)
DISTURB_AROUND(thread_wake, struct thread *)
DISTURB_AROUND(platform_wake, atomic_uint *)

void __real_lock_release(struct lock *lock);
void __wrap_lock_release(struct lock *lock)
{
    struct pool *pool = watched;
    if (pool && lock == &pool->lock) {
        check_invariants(pool);
    }
    __real_lock_release(lock);
    disturb();
}

enum park_result __real_thread_park(struct thread *self, int64_t deadline);
enum park_result __wrap_thread_park(struct thread *self, int64_t deadline)
{
    disturb();
    enum park_result result = __real_thread_park(self, deadline);
    disturb();
    return result;
}
// NOLINTEND(bugprone-reserved-identifier)

struct tracked {
    tidepool_task *_Atomic task;
    _Atomic(struct tracked *) *latest_of_key; /* NULL without a key */
    struct tracked *inputs[2];
    atomic_int runs, running, endings, outcome;
    int retries;
    bool accepted, is_plain, is_lua, fails, has_timeout;
    atomic_bool cancelled, saw_a_stop;
};

static struct tracked records[DRIVERS * STEPS];
static _Atomic(struct tracked *) latest_of_key[DRIVERS * KEYS];
static tidepool_pool *shared_pool;
static atomic_bool aborted;

static int work(void *argument)
{
    struct tracked *record = argument;
    CHECK(++record->running == 1);
    record->runs++;
    struct tracked *before =
        record->latest_of_key ? atomic_exchange(record->latest_of_key, record) : NULL;
    CHECK(!before || before == record || (before < record && before->running == 0));
    for (int i = 0; i < 2 && record->inputs[i]; i++) {
        CHECK(task_status(task_of(record->inputs[i]->task)) == TASK_DONE);
    }
    disturb();
    record->saw_a_stop |= tidepool_stopping();
    record->running--;
    return record->fails;
}

static void note_ending(tidepool_task *task, tidepool_status outcome, void *record)
{
    (void)task;
    ((struct tracked *)record)->outcome = (int)outcome;
    ((struct tracked *)record)->endings++;
}

static tidepool_options draw_options(uint64_t *seed)
{
    static const double keep_alives[] = {0, 1e-4, TIDEPOOL_FOREVER};
    static const size_t queue_limits[] = {0, 2, UNLIMITED, UNLIMITED};
    tidepool_options options = defaults();
    options.max_workers = 1 + draw(seed, MOST_WORKERS);
    options.min_workers = draw(seed, 2);
    options.keep_alive = keep_alives[draw(seed, 3)];
    options.queue_limit = queue_limits[draw(seed, 4)];
    options.growth = (tidepool_growth)(draw(seed, 5) % 3);
    options.on_full = (tidepool_on_full)draw(seed, 5);
    options.rate = draw(seed, 4) == 0 ? 2e4 : TIDEPOOL_FOREVER;
    return options;
}

struct dependant {
    tidepool_task handle;
    struct task task;
};

static tidepool_task *handle_of(struct task *task)
{
    return &CONTAINER_OF(task, struct dependant, task)->handle;
}

static void settle_dependant(struct task *task)
{
    call_done(handle_of(task));
}

static enum outcome run_dependant(struct task *task, void **local)
{
    (void)local;
    return work(handle_of(task)->data) ? OUTCOME_ERROR : OUTCOME_OK;
}

static void destroy_dependant(struct task *task)
{
    free(handle_of(task));
}

/* The C API has no `when`, so this goes beneath it. */
static void submit_dependant(struct tracked *record)
{
    static const struct task_kind kind = {run_dependant, .settled = settle_dependant,
                                          .destroy = destroy_dependant};
    struct dependant *own = malloc(sizeof *own);
    struct dependencies *all = dependencies_create(2);
    struct task_request request = {.name = "dependant", .calls_back = true};
    CHECK(own && all);
    own->handle = (tidepool_task){&own->task, note_ending, record};
    task_init(&own->task, &kind);
    task_mark_read(&own->task);
    for (int i = 0; i < 2; i++) {
        all->inputs[i].input = task_of(record->inputs[i]->task);
    }
    dependencies_watch(all, shared_pool->pool, &request);
    record->accepted = pool_submit(shared_pool->pool, &own->task, &request, false) == ADMITTED;
    record->task = record->accepted ? &own->handle : NULL;
    if (!record->accepted) {
        request.gate->destroy(request.gate);
        task_release(&own->task);
    }
}

static void submit(struct tracked *record, struct tracked *other, uint64_t *seed)
{
    size_t step = (size_t)(record - records) % STEPS;
    if (step > 0 && record[-1].task && other->task && draw(seed, 4) == 0) {
        record->inputs[0] = &record[-1];
        record->inputs[1] = other;
        submit_dependant(record);
        return;
    }
    char key[2] = "";
    tidepool_task_options options = task_defaults(shared_pool);
    tidepool_task *task;
    record->is_plain = draw(seed, 2) == 0;
    if (!record->is_plain) {
        record->is_lua = draw(seed, 3) == 0;
        record->fails = draw(seed, 4) == 0;
        record->has_timeout = draw(seed, 3) == 0 || (record->is_lua && record->fails);
        record->retries = (int)draw(seed, 2);
        options.timeout = record->has_timeout ? 1e-4 : options.timeout;
        options.retries = record->retries;
        options.retry_delay = (double)draw(seed, 2) * 1e-4;
        options.delay = draw(seed, 4) == 0 ? 2e-4 : 0;
        options.priority = (int64_t)draw(seed, 3) - 1;
        if (draw(seed, 2) == 0) {
            size_t number = (size_t)(record - records) / STEPS * KEYS + draw(seed, KEYS);
            key[0] = (char)('a' + number);
            options.key = key;
            record->latest_of_key = &latest_of_key[number];
        }
        options.done = note_ending;
        options.data = record;
    }
    const char *source = record->fails ? "while true do end" : "for _ = 1, 5000 do end";
    tidepool_status status =
        record->is_lua
            ? tidepool_submit_source(shared_pool, source, NULL, 0, &options, &task)
            : tidepool_submit(shared_pool, work, record, record->is_plain ? NULL : &options, &task);
    CHECK(status == TIDEPOOL_OK || status == TIDEPOOL_REJECTED);
    record->accepted = status == TIDEPOOL_OK;
    record->task = task;
}

static void *drive(void *first_record)
{
    uint64_t seed = ++thread_seeds;
    for (int step = 0; step < STEPS; step++) {
        struct tracked *own = (struct tracked *)first_record + step;
        struct tracked *other =
            &records[draw(&seed, DRIVERS) * STEPS + (size_t)step - draw(&seed, step ? 2 : 1)];
        submit(own, other, &seed);
        size_t choice = draw(&seed, 12);
        if (choice < 3 && tidepool_cancel(other->task)) {
            CHECK(!atomic_exchange(&other->cancelled, true));
        } else if (choice == 3) {
            tidepool_options options = draw_options(&seed);
            OK(tidepool_configure(shared_pool, &options));
        } else if (choice < 7 && own->task) {
            CHECK(tidepool_wait(own->task, PATIENCE) != TIDEPOOL_PENDING);
        } else if (choice == 7 && step > STEPS - 6) {
            bool cancels = draw(&seed, 2) == 0;
            aborted |= cancels;
            OK(tidepool_shutdown(shared_pool, cancels));
        }
    }
    return NULL;
}

static void check_record(struct tracked *record, tidepool_status outcome)
{
    CHECK(record->is_plain || (record->endings == 1 && record->outcome == (int)outcome));
    CHECK(record->runs <= 1 + record->retries);
    if (record->inputs[0] && outcome != TIDEPOOL_OK && !record->cancelled) {
        bool is_passed_on = record->inputs[0]->outcome == (int)outcome ||
                            record->inputs[1]->outcome == (int)outcome;
        CHECK(is_passed_on ? record->runs == 0 || aborted || outcome == TIDEPOOL_REJECTED
                           : outcome == TIDEPOOL_REJECTED || aborted);
        return;
    }
    CHECK(record->cancelled ? outcome == TIDEPOOL_CANCELLED
                            : outcome != TIDEPOOL_CANCELLED || aborted);
    CHECK(!record->saw_a_stop || record->has_timeout || outcome == TIDEPOOL_CANCELLED);
    CHECK(outcome != TIDEPOOL_TIMEOUT || record->has_timeout);
    CHECK(outcome != TIDEPOOL_ERROR || record->fails);
    CHECK(outcome != TIDEPOOL_OK || (!record->fails && (record->is_lua || record->runs > 0)));
}

/* Tasks that wait for each other must all run, whatever the workers were doing. */
static void check_burst(void)
{
    tidepool_options options = defaults();
    struct gate gate;
    options.max_workers = MOST_WORKERS;
    OK(tidepool_configure(shared_pool, &options));
    gate_init(&gate);
    int accepted = 0;
    for (int i = 0; i < MOST_WORKERS; i++) {
        accepted += tidepool_submit(shared_pool, gate_pass, &gate, NULL, NULL) == TIDEPOOL_OK;
    }
    for (int i = 0; i < accepted; i++) {
        await(&gate.arrived);
    }
    for (int i = 0; i < accepted; i++) {
        sem_post(&gate.opened);
    }
    OK(tidepool_shutdown(shared_pool, false));
    OK(tidepool_join(shared_pool, PATIENCE));
    CHECK(accepted == 0 || accepted == MOST_WORKERS);
}

static void race(uint64_t seed)
{
    fprintf(stderr, "\rseed %d ", (int)seed);
    thread_seeds = seed << 16;
    memset(records, 0, sizeof records);
    memset(latest_of_key, 0, sizeof latest_of_key);
    aborted = false;
    spawned_before = 0;
    shared_pool = create(draw_options(&seed));
    watched = shared_pool->pool;
    pthread_t drivers[DRIVERS];
    for (size_t i = 0; i < DRIVERS; i++) {
        CHECK(pthread_create(&drivers[i], NULL, drive, &records[i * STEPS]) == 0);
    }
    for (size_t i = 0; i < DRIVERS; i++) {
        pthread_join(drivers[i], NULL);
    }
    uint64_t counts[TIDEPOOL_INVALID] = {0};
    for (size_t i = 0; i < COUNT_OF(records); i++) {
        struct tracked *record = &records[i];
        tidepool_status outcome =
            record->accepted ? tidepool_wait(record->task, PATIENCE) : TIDEPOOL_CLOSED;
        bool was_dropped_itself =
            outcome != TIDEPOOL_REJECTED || task_of(record->task)->cause != CAUSE_INPUT;
        counts[was_dropped_itself ? outcome : TIDEPOOL_ERROR]++;
        if (record->is_plain) {
            record->outcome = (int)outcome;
        }
    }
    tidepool_stats stats = stats_of(shared_pool);
    CHECK(counts[TIDEPOOL_PENDING] == 0 && stats.completed == counts[TIDEPOOL_OK]);
    CHECK(stats.cancelled == counts[TIDEPOOL_CANCELLED]);
    CHECK(stats.submitted == COUNT_OF(records) - counts[TIDEPOOL_CLOSED]);
    CHECK(stats.rejected == counts[TIDEPOOL_CLOSED] + counts[TIDEPOOL_REJECTED]);
    check_burst();
    watched = NULL;
    OK(tidepool_destroy(shared_pool));
    for (size_t i = 0; i < COUNT_OF(records); i++) {
        if (records[i].accepted) {
            check_record(&records[i], finish(records[i].task));
        } else {
            CHECK(records[i].runs == 0 && records[i].endings == 0);
        }
    }
}

static void race_all_seeds(void)
{
    const char *asked = getenv("SEEDS");
    for (uint64_t seed = 1; seed <= (asked ? strtoul(asked, NULL, 10) : 100); seed++) {
        race(seed);
    }
}

static void ends_every_task_once_at_full_speed(void)
{
    race_all_seeds();
}

static void keeps_its_invariants_under_seeded_delays(void)
{
    disturbs = true;
    race_all_seeds();
}

static int watch_pool(lua_State *L)
{
    spawned_before = lua_isnone(L, 1) ? spawned_before : 0;
    watched = handle_test(L, 1, pool_type_name);
    return 0;
}

static void keeps_each_actor_whole_under_seeded_delays(void)
{
    const char *asked = getenv("SEEDS");
    disturbs = has_uncounted_tasks = true;
    for (long seed = 1; seed <= (asked ? strtol(asked, NULL, 10) : 100); seed++) {
        lua_State *L = luaL_newstate();
        luaL_openlibs(L);
        luaL_requiref(L, "tidepool", luaopen_tidepool, false);
        CHECK(luaL_loadfile(L, "spec/fixtures/actor_race.lua") == LUA_OK);
        lua_pushinteger(L, seed);
        lua_pushcfunction(L, watch_pool);
        if (lua_pcall(L, 2, 0, 0) != LUA_OK) {
            check_failed(luaL_tolstring(L, -1, NULL), "seed", (int)seed);
        }
        lua_close(L);
    }
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {TEST(ends_every_task_once_at_full_speed),
                                        TEST(keeps_each_actor_whole_under_seeded_delays),
                                        TEST(keeps_its_invariants_under_seeded_delays)};
    return run_tests(tests, COUNT_OF(tests), argv[argc > 0]);
}
