/* The option structs, which callers may have compiled shorter or longer than ours. */
#include "api/api.h"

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

static tidepool_options describe(const struct pool_settings *settings, size_t size)
{
    const struct limits *limits = &settings->limits;
    const struct task_settings *defaults = &settings->defaults;
    return (tidepool_options){.size = size,
                              .min_workers = limits->min_workers,
                              .max_workers = limits->max_workers,
                              .queue_limit = limits->queue_limit,
                              .keep_alive = span_to_seconds(limits->keep_alive),
                              .growth = (tidepool_growth)limits->growth,
                              .on_full = (tidepool_on_full)limits->on_full,
                              .timeout = span_to_seconds(defaults->timeout),
                              .memory_limit = defaults->memory_limit,
                              .priority = defaults->priority,
                              .retries = defaults->retries,
                              .retry_delay = span_to_seconds(defaults->retry_delay)};
}

tidepool_status tidepool_options_init(tidepool_options *options, size_t size)
{
    if (!options || size < FIRST_OPTIONS_SIZE) {
        return invalid("options is NULL, or size is not its sizeof");
    }
    struct pool_settings settings = pool_default_settings();
    tidepool_options defaults = describe(&settings, size);
    copy_out(options, size, &defaults, sizeof defaults);
    return TIDEPOOL_OK;
}

tidepool_status tidepool_get_options(tidepool_pool *pool, tidepool_options *options, size_t size)
{
    if (!pool || !options || size < FIRST_OPTIONS_SIZE) {
        return invalid("pool or options is NULL, or size is not its sizeof");
    }
    if (pool_inherited(pool->pool)) {
        return refused(REFUSED_INHERITED);
    }
    const struct recipe *recipe = recipe_of(pool->pool);
    const struct pool_environment *environment = pool_environment(pool->pool);
    struct pool_settings settings = pool_settings(pool->pool);
    tidepool_options current = describe(&settings, size);
    current.name = pool_name(pool->pool);
    current.sandbox = recipe->sandbox;
    current.reuse_state = recipe->reuse_state;
    current.interrupt_signal = environment->interrupt_signal;
    current.stack_size = environment->stack_size;
    current.setup = recipe->setup.function;
    current.setup_data = recipe->setup.data;
    current.warn = environment->warn;
    current.warn_data = environment->warn_data;
    copy_out(options, size, &current, sizeof current);
    return TIDEPOOL_OK;
}

static const char *read_task_settings(const tidepool_task_options *given,
                                      struct task_settings *settings)
{
    if (!(given->timeout > 0)) {
        return "timeout must be more than 0";
    }
    if (given->memory_limit == 0) {
        return "memory_limit must be more than 0";
    }
    if (given->retries < 0) {
        return "retries must be 0 or more";
    }
    if (!(given->retry_delay >= 0)) {
        return "retry_delay must be 0 or more";
    }
    *settings = (struct task_settings){.given = ~0U,
                                       .timeout = span_from_seconds(given->timeout),
                                       .memory_limit = given->memory_limit,
                                       .priority = given->priority,
                                       .retries = given->retries,
                                       .retry_delay = span_from_seconds(given->retry_delay)};
    return NULL;
}

static bool can_interrupt(int signal_number)
{
    static const int reserved[] = {SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE,
                                   SIGILL,  SIGABRT, SIGPIPE, SIGCHLD};
    for (size_t i = 0; i < sizeof reserved / sizeof *reserved; i++) {
        if (signal_number == reserved[i]) {
            return false;
        }
    }
    return sigaction(signal_number, NULL, &(struct sigaction){0}) == 0;
}

static const char *find_problem(const tidepool_options *given)
{
    if (given->max_workers == 0) {
        return "max_workers must be 1 or more";
    }
    if (given->min_workers > given->max_workers || given->min_workers == UNLIMITED) {
        return "min_workers must be finite, and not above max_workers";
    }
    if (!(given->keep_alive >= 0)) {
        return "keep_alive must be 0 or more";
    }
    if ((unsigned)given->growth > TIDEPOOL_QUEUE_FIRST) {
        return "growth is not a tidepool_growth";
    }
    if ((unsigned)given->on_full > TIDEPOOL_DROP_NEW) {
        return "on_full is not a tidepool_on_full";
    }
    if (given->interrupt_signal != 0 && !can_interrupt(given->interrupt_signal)) {
        return "interrupt_signal is not a signal that tidepool can use";
    }
    if (given->stack_size != 0 && given->stack_size < MIN_STACK_SIZE) {
        return "stack_size must be 0, or at least 1 MiB";
    }
    return NULL;
}

static tidepool_task_options task_defaults(const tidepool_options *options, size_t size)
{
    return (tidepool_task_options){.size = size,
                                   .timeout = options->timeout,
                                   .memory_limit = options->memory_limit,
                                   .priority = options->priority,
                                   .retries = options->retries,
                                   .retry_delay = options->retry_delay};
}

tidepool_status read_options(const tidepool_options *given, struct pool_options *options)
{
    tidepool_options own;
    tidepool_options_init(&own, sizeof own);
    if (given &&
        (given->size < FIRST_OPTIONS_SIZE || !copy_in(&own, sizeof own, given, given->size))) {
        return invalid("options is not from tidepool_options_init, or needs a later version");
    }
    tidepool_task_options defaults = task_defaults(&own, sizeof defaults);
    const char *problem = find_problem(&own);
    if (problem || (problem = read_task_settings(&defaults, &options->settings.defaults))) {
        return invalid(problem);
    }
    options->settings.limits = (struct limits){.min_workers = own.min_workers,
                                               .max_workers = own.max_workers,
                                               .queue_limit = own.queue_limit,
                                               .keep_alive = span_from_seconds(own.keep_alive),
                                               .growth = (enum growth)own.growth,
                                               .on_full = (enum on_full)own.on_full};
    options->settings.version = 0;
    options->environment =
        (struct pool_environment){own.interrupt_signal, own.stack_size, own.warn, own.warn_data};
    options->setup = (struct setup){own.setup, own.setup_data};
    options->name = own.name;
    options->sandbox = own.sandbox;
    options->reuse_state = own.reuse_state;
    return TIDEPOOL_OK;
}

tidepool_status tidepool_task_options_init(tidepool_pool *pool, tidepool_task_options *options,
                                           size_t size)
{
    if (!options || size < FIRST_TASK_OPTIONS_SIZE) {
        return invalid("options is NULL, or size is not its sizeof");
    }
    tidepool_options current;
    tidepool_status status = tidepool_get_options(pool, &current, sizeof current);
    if (status == TIDEPOOL_OK) {
        tidepool_task_options defaults = task_defaults(&current, size);
        copy_out(options, size, &defaults, sizeof defaults);
    }
    return status;
}

tidepool_status read_task_options(const tidepool_task_options *given, struct task_request *request,
                                  tidepool_task *task)
{
    tidepool_task_options own = {0};
    if (given->size < FIRST_TASK_OPTIONS_SIZE || !copy_in(&own, sizeof own, given, given->size)) {
        return invalid("options is not from tidepool_task_options_init, or needs a later version");
    }
    if (!(own.delay >= 0)) {
        return invalid("delay must be 0 or more");
    }
    *request = (struct task_request){.name = own.name,
                                     .calls_back = own.done != NULL,
                                     .delayed = own.delay > 0,
                                     .delay = span_from_seconds(own.delay)};
    const char *problem = read_task_settings(&own, &request->settings);
    task->done = own.done;
    task->data = own.data;
    return problem ? invalid(problem) : TIDEPOOL_OK;
}
