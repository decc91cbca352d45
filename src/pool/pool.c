/* A pool's life, its settings, and the work that follows each change. */
#include "pool/domain.h"
#include "pool/internal.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

struct pool_settings pool_default_settings(void)
{
    size_t cpus = platform_cpus();
    return (struct pool_settings){.limits = {.max_workers = cpus > 2 ? cpus : 2,
                                             .queue_limit = UNLIMITED,
                                             .keep_alive = 60 * SECOND},
                                  .defaults = PLAIN_SETTINGS};
}

static void apply_settings(struct pool *pool, const struct pool_settings *settings)
{
    const struct task_settings *defaults = &settings->defaults;
    pool->settings = *settings;
    pool->settings.version++;
    atomic_store(&pool->has_defaults, defaults->timeout != FOREVER ||
                                          defaults->memory_limit != UNLIMITED ||
                                          defaults->priority != 0 || defaults->retries != 0);
}

static void pool_free(struct pool *pool)
{
    heap_free(&pool->queue.ranks);
    heap_free(&pool->timer.tasks);
    free(pool->name);
    free(pool);
}

struct pool *pool_create(struct domain *domain, const char *name,
                         const struct pool_settings *settings, struct keeper *keeper)
{
    static atomic_uint_fast64_t created;
    struct pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
    if (!pool) {
        return NULL;
    }
    *pool = (struct pool){.number = ++created,
                          .generation = process_generation(),
                          .domain = domain,
                          .keeper = keeper,
                          .environment = *domain_environment(domain),
                          .references = 1,
                          .owners = 1,
                          .starves_at = FOREVER};
    struct list *lists[] = {&pool->running,   &pool->idle,      &pool->settled,
                            &pool->unstarted, &pool->observers, &pool->submitters,
                            &pool->scheduled, &pool->repeating};
    for (size_t i = 0; i < sizeof lists / sizeof(struct list *); i++) {
        list_init(lists[i]);
    }
    queue_init(&pool->queue);
    atomic_init(&pool->express, express_closed(pool));
    apply_settings(pool, settings);
    if (pool->environment.stack_size == 0) {
        pool->environment.stack_size = DEFAULT_STACK_SIZE;
    }
    pool->environment.interrupt_signal = interrupt_install(pool->environment.interrupt_signal);

    char numbered[32];
    snprintf(numbered, sizeof numbered, "pool-%" PRIu64, pool->number);
    pool->name = strdup(name ? name : numbered);
    if (!pool->name || !domain_add(domain, pool)) {
        pool_free(pool);
        return NULL;
    }
    domain_retain(domain);
    return pool;
}

struct pool *pool_retain(struct pool *pool)
{
    refcount_add(&pool->references);
    return pool;
}

void pool_release(struct pool *pool)
{
    if (refcount_drop(&pool->references) && !pool_inherited(pool)) {
        pool->keeper->destroy(pool->keeper);
        domain_release(pool->domain);
        pool_free(pool);
    }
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

const char *pool_name(const struct pool *pool)
{
    return pool->name;
}

const struct pool_environment *pool_environment(const struct pool *pool)
{
    return &pool->environment;
}

struct keeper *pool_keeper(const struct pool *pool)
{
    return pool->keeper;
}

struct domain *pool_domain(const struct pool *pool)
{
    return pool->domain;
}

bool pool_inherited(const struct pool *pool)
{
    return process_inherited(pool->generation);
}

bool pool_is_current(const struct pool *pool)
{
    const struct task *task = thread_task();
    return task && task->pool == pool;
}

void pool_warn(const struct pool *pool, const char *message)
{
    if (pool->environment.warn) {
        pool->environment.warn(pool->environment.warn_data, message);
    } else {
        fprintf(stderr, "tidepool: %s\n", message);
    }
}

struct pool_settings pool_settings(struct pool *pool)
{
    pool_lock(pool);
    struct pool_settings settings = pool->settings;
    pool_unlock(pool);
    return settings;
}

bool pool_configure(struct pool *pool, const struct pool_settings *settings)
{
    pool_lock(pool);
    bool current = settings->version == pool->settings.version;
    if (current) {
        apply_settings(pool, settings);
        dispatch_queue(pool, UNLIMITED);
        workers_rouse(pool);
        /* Under another on_full they may have no reason to wait. */
        LIST_EACH(link, &pool->submitters) {
            thread_wake(CONTAINER_OF(link, struct observer, link)->thread);
        }
    }
    pool_unlock(pool);
    return current;
}

void pool_stats(struct pool *pool, struct pool_stats *stats)
{
    pool_lock(pool);
    const struct census *now = &pool->census;
    *stats = (struct pool_stats){.workers = now->workers,
                                 .idle = now->idle,
                                 .active = now->workers - now->idle - now->stuck,
                                 .stuck = now->stuck,
                                 .queued = now->queued,
                                 .scheduled = pool->scheduled_count,
                                 .peak_workers = pool->peak_workers,
                                 .spawned = pool->spawned,
                                 .retired = pool->retired,
                                 .submitted = pool->submitted,
                                 .completed = pool->completed,
                                 .failed = pool->failed,
                                 .cancelled = pool->cancelled,
                                 .rejected = pool->rejected,
                                 .wait = histogram_summary(&pool->waits),
                                 .run = histogram_summary(&pool->runs)};
    pool_unlock(pool);
}

/* Waits once, in `line`, and returns with the lock held again. */
enum wait_result pool_observe(struct pool *pool, struct list *line,
                              bool (*satisfied)(const struct pool *), int64_t deadline)
{
    struct observer observer = {.thread = thread_self(), .satisfied = satisfied};
    list_append(line, &observer.link);
    pool_unlock(pool);
    enum wait_result result = wait_for_wake(hopeful(deadline, pool_is_foreign(pool)));
    pool_lock(pool);
    list_remove(&observer.link);
    return result;
}

static void wake_if_satisfied(const struct pool *pool, struct list *link)
{
    const struct observer *observer = CONTAINER_OF(link, struct observer, link);
    if (observer->satisfied(pool)) {
        thread_wake(observer->thread);
    }
}

/* The one place that draws conclusions from the counts, so that no change can forget to. True
 * when the pool has just ended. */
static bool review(struct pool *pool)
{
    bool ended = false;
    if (pool_is_spent(pool) && pool->phase != POOL_ENDED) {
        if (pool->phase != POOL_SPENT) {
            workers_rouse(pool);
            thread_wake(&pool->timer.thread);
        }
        ended = pool->threads == 0 && pool->calling_back == 0;
        pool->phase = ended ? POOL_ENDED : POOL_SPENT;
    }
    LIST_EACH(link, &pool->observers) {
        wake_if_satisfied(pool, link);
    }
    if (!list_empty(&pool->submitters)) {
        wake_if_satisfied(pool, pool->submitters.next);
    }
    if (pool->blocked + pool->census.stuck > 0 || pool->starves_at != FOREVER) {
        timer_watch_starvation(pool);
    }
    if (tracing()) {
        trace_census(pool);
    }
    express_reopen(pool);
    return ended;
}

static void settle(struct task *task)
{
    if (task_status(task) == TASK_FAILED) {
        unread_add(task);
    }
    task->kind->settled(task);
    if (task->plan && task->plan->request.calls_back) {
        pool_lock(task->pool);
        task->pool->calling_back--;
        pool_unlock(task->pool);
    }
    task_release(task);
}

void pool_unlock(struct pool *pool)
{
    bool ended = review(pool);
    bool has_doomed = pool->has_doomed;
    if (has_doomed) {
        pool->has_doomed = false;
    }
    struct list settled;
    struct list unstarted;
    list_init(&settled);
    list_init(&unstarted);
    list_splice(&settled, &pool->settled);
    list_splice(&unstarted, &pool->unstarted);
    lock_release(&pool->lock);

    if (!list_empty(&unstarted)) {
        workers_start(pool, &unstarted);
    }
    if (has_doomed) {
        family_cancel_doomed();
    }
    for (struct list *link; (link = list_pop(&settled));) {
        settle(CONTAINER_OF(link, struct task, link));
    }
    if (ended) {
        domain_remove(pool->domain, pool);
    }
}
