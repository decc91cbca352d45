/* The option structs, which callers may have compiled shorter or longer than ours. */
#include "api/api.h"

#include "os/interrupt.h"
#include "transfer/key.h"

#include <signal.h>

/* Their sizes in the first release, which no later one may change. */
#define FIRST_OPTIONS_SIZE (offsetof(tidepool_options, warn_data) + sizeof(void *))
#define FIRST_TASK_OPTIONS_SIZE (offsetof(tidepool_task_options, data) + sizeof(void *))

void copy_out(void *to, size_t to_size, const void *from, size_t from_size)
{
    memset(to, 0, to_size);
    memcpy(to, from, to_size < from_size ? to_size : from_size);
}

/* False if the caller set a field that this version does not know. */
static bool copy_in(void *to, size_t to_size, const void *from, size_t from_size)
{
    memcpy(to, from, to_size < from_size ? to_size : from_size);
    for (size_t i = to_size; i < from_size; i++) {
        if (((const char *)from)[i]) {
            return false;
        }
    }
    return true;
}

/* For each rule of pool/options.h: what a value in a public struct must be, and its conversions. */
// clang-format off
#define CHECK_COUNT(name, value) REQUIRE((value) != UNLIMITED, #name " must be finite")
#define CHECK_LIMIT(name, value)
#define CHECK_POSITIVE_LIMIT(name, value) REQUIRE((value) > 0, #name " must be 1 or more")
#define CHECK_SPAN(name, value) REQUIRE((value) >= 0, #name " must be 0 or more")
#define CHECK_POSITIVE_SPAN(name, value) REQUIRE((value) > 0, #name " must be more than 0")
#define CHECK_INTEGER(name, value)
#define CHECK_REPEATS CHECK_SPAN
#define CHECK_RATE CHECK_POSITIVE_SPAN
#define CHECK_FRACTION(name, value) REQUIRE((value) >= 0 && (value) <= 1, #name " must be from 0 to 1")
#define CHECK_GROWTH(name, value) REQUIRE((unsigned)(value) <= TIDEPOOL_QUEUE_FIRST, #name " is not a tidepool_growth")
#define CHECK_ON_FULL(name, value) REQUIRE((unsigned)(value) <= TIDEPOOL_DROP_NEW, #name " is not a tidepool_on_full")
#define REQUIRE(condition, problem) if (!(condition)) { return problem; }

/* A time is a double in the public structs, and an integer in ours. */
#define IF_TIME(ours, theirs, then, otherwise) _Generic(theirs, \
    double: _Generic(ours, double: (otherwise), default: (then)), default: (otherwise))
#define CHECK(name, rule, initial) CHECK_##rule(name, from->name)
#define READ(name, rule, initial) to->name = (TYPE_OF_##rule)IF_TIME(to->name, from->name, \
    span_from_seconds((double)from->name), from->name);
#define WRITE(name, rule, initial) to->name = (__typeof__(to->name))IF_TIME(from->name, to->name, \
    span_to_seconds((int64_t)from->name), from->name);
#define NOTE_IF_GIVEN(name, rule, initial) \
    to->given |= (unsigned)(offsetof(tidepool_task_options, name) < from->size) << OPTION_##name;
#define COPY(name, rule, initial) to->name = from->name;
// clang-format on

static void write_limits(tidepool_options *to, const struct limits *from)
{
    LIMIT_OPTIONS(WRITE)
}

static void write_defaults(tidepool_options *to, const struct task_settings *from)
{
    TASK_OPTIONS(WRITE)
}

static tidepool_options describe(const struct pool_settings *settings, size_t size)
{
    tidepool_options options;
    memset(&options, 0, sizeof options);
    options.size = size;
    write_limits(&options, &settings->limits);
    write_defaults(&options, &settings->defaults);
    return options;
}

tidepool_status tidepool_options_init(tidepool_options *options, size_t size)
{
    if (!options || size < FIRST_OPTIONS_SIZE) {
        return api_invalid("options is NULL, or size is not its sizeof");
    }
    struct pool_settings settings = pool_default_settings();
    tidepool_options defaults = describe(&settings, size);
    copy_out(options, size, &defaults, sizeof defaults);
    return TIDEPOOL_OK;
}

tidepool_status tidepool_get_options(tidepool_pool *pool, tidepool_options *options, size_t size)
{
    if (!pool || !options || size < FIRST_OPTIONS_SIZE) {
        return api_invalid("pool or options is NULL, or size is not its sizeof");
    }
    if (pool_inherited(pool->pool)) {
        return api_refused(REFUSED_INHERITED);
    }
    const struct state_config *config = state_config_of(pool->pool);
    const struct pool_environment *environment = &pool_config(pool->pool)->environment;
    struct pool_settings settings = pool_settings(pool->pool);
    tidepool_options current = describe(&settings, size);
    current.name = pool_config(pool->pool)->name;
    const struct launch *launch = backend_of(pool->pool)->launch;
    current.isolation = launch ? TIDEPOOL_PROCESS : TIDEPOOL_STATE;
    current.worker_program = launch ? launch->program : NULL;
    current.sandbox = config->sandbox;
    current.reuse_state = config->reuse_state;
    current.interrupt_signal = environment->interrupt_signal;
    current.stack_size = environment->stack_size;
    current.setup = config->host.setup.function;
    current.setup_data = config->host.setup.data;
    current.warn = environment->warn;
    current.warn_data = environment->warn_data;
    copy_out(options, size, &current, sizeof current);
    return TIDEPOOL_OK;
}

/* These two return what is wrong, or NULL. */
static const char *read_task_settings(const tidepool_task_options *from, struct task_settings *to)
{
    TASK_OPTIONS(CHECK)
    TASK_OPTIONS(READ)
    to->given = 0;
    TASK_OPTIONS(NOTE_IF_GIVEN)
    return NULL;
}

static const char *read_limits(const tidepool_options *from, struct limits *to)
{
    LIMIT_OPTIONS(CHECK)
    LIMIT_OPTIONS(READ)
    to->rate = to->rate >= TIDEPOOL_FOREVER ? HUGE_VAL : to->rate;
    return to->min_workers > to->max_workers ? "min_workers must not be above max_workers" : NULL;
}

static const char *find_problem(const tidepool_options *given)
{
    if (given->interrupt_signal == 0 && !interrupt_named_signal()) {
        return BAD_NAMED_SIGNAL;
    }
    if (given->interrupt_signal != 0 && !interrupt_can_use(given->interrupt_signal)) {
        return "interrupt_signal is not a signal that tidepool can use";
    }
    if ((unsigned)given->isolation > TIDEPOOL_PROCESS) {
        return "isolation is not a tidepool_isolation";
    }
    if (given->stack_size != 0 && given->stack_size < MIN_STACK_SIZE) {
        return "stack_size must be 0, or at least 1 MiB";
    }
    return NULL;
}

static void copy_defaults(tidepool_task_options *to, const tidepool_options *from)
{
    TASK_OPTIONS(COPY)
}

tidepool_status read_options(const tidepool_options *given, struct pool_options *options,
                             tidepool_pool *existing)
{
    tidepool_options own = {0}; /* what an older caller's struct lacks stays as it is */
    bool is_new = !existing || tidepool_get_options(existing, &own, sizeof own) != TIDEPOOL_OK;
    if (is_new) {
        tidepool_options_init(&own, sizeof own);
    }
    size_t default_cap = own.max_workers;
    if (given &&
        (given->size < FIRST_OPTIONS_SIZE || !copy_in(&own, sizeof own, given, given->size))) {
        return api_invalid("options is not from tidepool_options_init, or needs a later version");
    }
    /* A program must not work or fail by the number of processors. */
    if (is_new && own.max_workers == default_cap && own.min_workers > default_cap) {
        own.max_workers = own.min_workers;
    }
    tidepool_task_options defaults = {0};
    copy_defaults(&defaults, &own);
    const char *problem = find_problem(&own);
    if (problem || (problem = read_limits(&own, &options->settings.limits)) ||
        (problem = read_task_settings(&defaults, &options->settings.defaults))) {
        return api_invalid(problem);
    }
    options->settings.version = 0;
    options->environment =
        (struct pool_environment){own.interrupt_signal, own.stack_size, own.warn, own.warn_data};
    options->setup = (struct setup){own.setup, own.setup_data};
    options->name = own.name;
    options->has_processes = own.isolation == TIDEPOOL_PROCESS;
    options->worker_program = own.worker_program;
    options->sandbox = own.sandbox;
    options->reuse_state = own.reuse_state;
    return TIDEPOOL_OK;
}

tidepool_status tidepool_task_options_init(tidepool_pool *pool, tidepool_task_options *options,
                                           size_t size)
{
    if (!options || size < FIRST_TASK_OPTIONS_SIZE) {
        return api_invalid("options is NULL, or size is not its sizeof");
    }
    tidepool_options current = {0};
    tidepool_status status = tidepool_get_options(pool, &current, sizeof current);
    if (status == TIDEPOOL_OK) {
        tidepool_task_options defaults = {.size = size};
        copy_defaults(&defaults, &current);
        copy_out(options, size, &defaults, sizeof defaults);
    }
    return status;
}

tidepool_status read_task_options(const tidepool_task_options *given, struct task_request *request,
                                  struct key *key, tidepool_task *task)
{
    tidepool_task_options own = {0};
    if (given->size < FIRST_TASK_OPTIONS_SIZE || !copy_in(&own, sizeof own, given, given->size)) {
        return api_invalid(
            "options is not from tidepool_task_options_init, or needs a later version");
    }
    if (!(own.delay >= 0)) {
        return api_invalid("delay must be 0 or more");
    }
    if (!(own.period >= 0) || (own.period > 0 && own.delay > 0)) {
        return api_invalid("period must be 0 or more, and a task that has one takes no delay");
    }
    *request = (struct task_request){.name = own.name,
                                     .calls_back = own.done != NULL,
                                     .delayed = own.delay + own.period > 0,
                                     .delay = span_from_seconds(own.delay + own.period),
                                     .repeats = own.period > 0,
                                     .fixed_delay = own.fixed_delay,
                                     .keep_going = own.keep_going};
    if (own.key) {
        *key = key_of(KEY_STRING, own.key, strlen(own.key));
        request->key = key;
    }
    const char *problem = read_task_settings(&own, &request->settings);
    task->done = own.done;
    task->data = own.data;
    return problem ? api_invalid(problem) : TIDEPOOL_OK;
}
