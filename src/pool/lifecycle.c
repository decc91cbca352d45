/* Making a pool, changing it, shutting it down, and waiting for it to go quiet. */
#include "os/external.h"
#include "os/forks.h"
#include "os/interrupt.h"
#include "os/thread_start.h"
#include "pool/locking.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct pool_settings pool_default_settings(void)
{
    struct pool_settings settings = {{LIMIT_OPTIONS(OPTION_DEFAULT)}, PLAIN_SETTINGS};
    size_t cpus = platform_cpus();
    if (cpus > settings.limits.max_workers) {
        settings.limits.max_workers = cpus;
    }
    return settings;
}

static void apply_settings(struct pool *pool, const struct pool_settings *settings)
{
    bool has_defaults = false;
#define NOTE_DEFAULT(name, rule, initial) has_defaults |= settings->defaults.name != (initial);
    TASK_OPTIONS(NOTE_DEFAULT)
    pool->settings = *settings;
    pool->settings.version++;
    pool->rate.interval = rate_interval(settings->limits.rate);
    atomic_store(&pool->has_defaults, has_defaults);
}

struct pool *pool_create(const struct pool_config *config, const struct pool_settings *settings)
{
    static atomic_uint_fast64_t created;
    uint64_t number = ++created;
    char numbered[32];
    snprintf(numbered, sizeof numbered, "pool-%" PRIu64, number);
    char *name = strdup(config->name ? config->name : numbered);
    struct pool *pool = name ? aligned_alloc(CACHE_LINE, sizeof *pool) : NULL;
    if (!pool) {
        free(name);
        return NULL;
    }
    external_add(sizeof *pool);
    *pool = (struct pool){.config = *config,
                          .number = number,
                          .generation = fork_generation(),

                          .label = label_of(name),
                          .references = 1,
                          .owners = 1,
                          .submit_stack = &submit_stack_closed,
                          .timers.starves_at = FOREVER};
    pool->config.name = name;
    struct list *lists[] = {&pool->tasks.running,    &pool->tasks.scheduled, &pool->tasks.repeating,
                            &pool->effects.finished, &pool->rare.unstarted,  &pool->workers.idle,
                            &pool->waiters,          &pool->submitters,      &pool->helpers,
                            &pool->tasks.held,       &pool->rare.gates,      &pool->rare.paused};
    for (size_t i = 0; i < sizeof lists / sizeof(struct list *); i++) {
        list_init(lists[i]);
    }
    queue_init(&pool->tasks.queue);
    apply_settings(pool, settings);
    struct pool_environment *environment = &pool->config.environment;
    environment->stack_size =
        environment->stack_size ? environment->stack_size : DEFAULT_STACK_SIZE;
    environment->interrupt_signal = interrupt_install(environment->interrupt_signal);
    return pool;
}

void pool_own(struct pool *pool)
{
    refcount_add(&pool_retain(pool)->owners);
}

void pool_disown(struct pool *pool)
{
    if (refcount_drop(&pool->owners) && !pool_inherited(pool)) {
        pool_shutdown(pool);
    }
    pool_release(pool);
}

struct pool_settings pool_settings(struct pool *pool)
{
    pool_lock(pool);
    struct pool_settings settings = pool->settings;
    pool_unlock(pool);
    return settings;
}

bool pool_configure(struct pool *pool, const struct pool_settings *settings,
                    enum admission *admission)
{
    pool_lock(pool);
    bool current = settings->version == pool->settings.version;
    bool needs_timer = settings->limits.rate != HUGE_VAL && pool->tasks.unfinished > 0;
    *admission = current && needs_timer ? rate_prepare(pool) : ADMITTED;
    if (current && *admission == ADMITTED) {
        apply_settings(pool, settings);
        if (pool->rate.has_timer_place) {
            rate_prepare(pool);
        }
        scheduler_dispatch_queue(pool, UNLIMITED);
        workers_wake_idle(pool);
        pool_wake_line(&pool->submitters); /* under another on_full they may not have to wait */
    }
    pool_unlock(pool);
    return current;
}

static void cancel_repeating(struct pool *pool)
{
    for (struct list *link; (link = list_pop(&pool->tasks.repeating));) {
        scheduler_stop(CONTAINER_OF(link, struct task_plan, repeating)->task, OUTCOME_CANCELLED);
    }
}

static struct task *any_waiting(const struct pool *pool)
{
    struct task *task = first_task(&pool->tasks.held);
    task = task ? task : queue_next(&pool->tasks.queue);
    return task ? task : first_task(&pool->tasks.scheduled);
}

/* Returns how many of them had never run. */
static size_t cancel_waiting(struct pool *pool)
{
    size_t never_started = 0;
    for (struct task *task; (task = any_waiting(pool));) {
        never_started += !task->runner;
        pool->counters.cut_short += scheduler_stop(task, OUTCOME_CANCELLED);
    }
    return never_started;
}

static void cancel_running(struct pool *pool)
{
    LIST_EACH(link, &pool->tasks.running) {
        pool->counters.cut_short +=
            scheduler_stop(CONTAINER_OF(link, struct task, link), OUTCOME_CANCELLED);
    }
}

static void advance(struct pool *pool, enum phase phase)
{
    if (pool->phase < phase) {
        pool->phase = phase;
    }
}

void pool_refuse_outsiders(struct pool *pool)
{
    pool_lock(pool);
    pool->refuses_outsiders = true;
    cancel_repeating(pool);
    pool_wake_line(&pool->submitters);
    pool_unlock(pool);
}

void pool_shutdown(struct pool *pool)
{
    pool_lock(pool);
    advance(pool, POOL_DRAINING);
    cancel_repeating(pool);
    pool_unlock(pool);
}

size_t pool_shutdown_now(struct pool *pool)
{
    pool_lock(pool);
    advance(pool, POOL_ABORTING);
    size_t never_started = cancel_waiting(pool);
    cancel_running(pool);
    pool_unlock(pool);
    return never_started;
}

uint64_t pool_cut_short(struct pool *pool)
{
    pool_lock(pool);
    uint64_t count = pool->counters.cut_short;
    pool_unlock(pool);
    return count;
}

static const char *why_none_can_start(const struct pool *pool)
{
    if (pool->counts.queued > 0) {
        return pool->rate.is_throttled ? "its rate is too low" : "its workers are stuck";
    }
    if (pool->counts.held > 0 && pool->counts.stuck > 0) {
        return "a task that is stuck has their key";
    }
    return pool->timers.heap.count > 0 ? "their delay is endless"
                                       : "the tasks that they wait for cannot end";
}

void pool_cancel_repeating(struct pool *pool)
{
    pool_lock(pool);
    cancel_repeating(pool);
    pool_unlock(pool);
}

/* What was cancelled in another pool may have let one start. */
static bool has_begun_a_task_since(const struct pool *pool, int64_t time)
{
    LIST_EACH(link, &pool->tasks.running) {
        const struct attempt *attempt = CONTAINER_OF(link, struct task, link)->attempt;
        if (!attempt || attempt->began >= time) {
            return true;
        }
    }
    return false;
}

/* Running tasks go first: the queued ones behind them may then run after all. */
bool pool_break_deadlock(struct pool *pool, bool cancels_waiting, int64_t seen_at)
{
    char message[512] = "";
    pool_lock(pool);
    if (has_begun_a_task_since(pool, seen_at)) {
        pool_unlock(pool);
        return false;
    }
    const struct tasks *tasks = &pool->tasks;
    size_t running =
        tasks->unfinished - pool->counts.queued - pool->counts.held - tasks->scheduled_count;
    if (running > 0) {
        snprintf(message, sizeof message,
                 "cancelled %zu task(s) of pool '%s' left in a wait that nothing can end any "
                 "more, such as on a channel that nobody closes; the first is '%s'",
                 running, pool_label(pool), label_of(task_name(first_task(&tasks->running))).text);
        cancel_running(pool);
    } else if (tasks->unfinished > 0 && cancels_waiting) {
        snprintf(message, sizeof message,
                 "cancelled %zu task(s) of pool '%s' that could never start: %s", tasks->unfinished,
                 pool_label(pool), why_none_can_start(pool));
        cancel_waiting(pool);
    }
    pool_unlock(pool);
    if (*message) {
        pool_warn(pool, message);
    }
    return *message;
}

static enum wait_result wait_for(struct pool *pool, pool_condition *satisfied, int64_t deadline)
{
    if (pool_inherited(pool)) {
        return WAIT_INHERITED;
    }
    enum wait_result result = WAIT_DONE;
    pool_lock(pool);
    while (!satisfied(pool, NULL) && result == WAIT_DONE) {
        result = pool_wait_once(pool, &pool->waiters, satisfied, NULL, deadline);
    }
    if (result == WAIT_TIMED_OUT && satisfied(pool, NULL)) {
        result = WAIT_DONE;
    }
    pool_unlock(pool);
    return result;
}

static bool is_idle(struct pool *pool, const struct task *task)
{
    (void)task;
    return pool->tasks.unfinished == pool->tasks.scheduled_count && pool->in_transit == 0;
}

static bool is_finished(struct pool *pool, const struct task *task)
{
    (void)task;
    return pool->tasks.unfinished + pool->tasks.calling_back == 0;
}

static bool has_ended(struct pool *pool, const struct task *task)
{
    (void)task;
    return pool->phase == POOL_ENDED;
}

static bool has_only_stuck_threads(struct pool *pool, const struct task *task)
{
    (void)task;
    return pool_is_spent(pool) && pool->workers.threads == pool->counts.stuck &&
           pool->tasks.calling_back + pool->in_transit == 0;
}

static enum wait_result join_if_done(enum wait_result result)
{
    if (result == WAIT_DONE) {
        thread_join_last();
    }
    return result;
}

enum wait_result pool_wait_idle(struct pool *pool, int64_t deadline)
{
    return wait_for(pool, is_idle, deadline);
}

enum wait_result pool_wait_finished(struct pool *pool, int64_t deadline)
{
    return wait_for(pool, is_finished, deadline);
}

enum wait_result pool_join(struct pool *pool, int64_t deadline)
{
    return join_if_done(wait_for(pool, has_ended, deadline));
}

enum wait_result pool_wait_closed(struct pool *pool, int64_t deadline)
{
    return join_if_done(wait_for(pool, has_only_stuck_threads, deadline));
}
