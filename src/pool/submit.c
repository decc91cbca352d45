/* Admission. Hand-off, spawn, enqueue and refusal are one decision under the pool's lock. */
#include "pool/locking.h"
#include "pool/scheduler.h"

#include <stdlib.h>

const char *admission_reason(enum admission admission)
{
    switch (admission) {
    case REFUSED_SHUT_DOWN:
        return "the pool is shut down";
    case REFUSED_FULL:
        return "every worker is busy and the queue is full (see queue_limit)";
    case REFUSED_NO_THREAD:
        return "no thread could be started";
    case REFUSED_INHERITED:
        return "the pool was created before this process forked; make a new one";
    default:
        return "not enough memory";
    }
}

static struct task_plan *plan_create(struct task *task, const struct task_request *request,
                                     struct failure_handler *retry_if)
{
    static const struct task_request plain;
    request = request ? request : &plain;
    size_t name_size = request->name ? strlen(request->name) + 1 : 0;
    struct task_plan *plan =
        malloc(sizeof *plan + name_size + (request->key ? request->key->size : 0));
    if (!plan) {
        return NULL;
    }
    *plan = (struct task_plan){.request = *request, .task = task};
    list_init(&plan->repeating);
    if (request->name) {
        plan->request.name = memcpy(plan->text, request->name, name_size);
    }
    if (request->key) {
        struct key *key = &plan->turn.node.key;
        *key = *request->key;
        key->bytes = memcpy(plan->text + name_size, key->bytes, key->size);
        plan->request.key = key;
    }
    plan->request.retry_if = request->retry_if ? request->retry_if : retry_if;
    if (plan->request.retry_if) {
        refcount_add(&plan->request.retry_if->references);
    }
    return plan;
}

static void fill_in(struct task_settings *settings, const struct task_settings *defaults)
{
#define FILL_IN(name, rule, initial)                                                               \
    settings->name = (settings->given >> OPTION_##name & 1 ? settings : defaults)->name;
    TASK_OPTIONS(FILL_IN)
}

static bool needs_timer(const struct task_request *request)
{
    const struct task_settings *settings = &request->settings;
    return request->delayed || settings->timeout != FOREVER ||
           (settings->retries > 0 && settings->retry_delay > 0);
}

/* Takes now all that the task can need later. */
static enum admission provide_for(struct pool *pool, struct task *task)
{
    struct task_request *request = &task->plan->request;
    const struct task_settings *settings = &request->settings;
    fill_in(&request->settings, &pool->settings.defaults);
    if (settings->priority != 0 &&
        !heap_reserve(&pool->tasks.queue.ranks, pool->tasks.ranked + 1)) {
        return REFUSED_NO_MEMORY;
    }
    return needs_timer(request) ? scheduler_reserve_timer(pool, task) : ADMITTED;
}

static bool starts_scheduled(const struct task *task)
{
    const struct task_request *request = task->plan ? &task->plan->request : NULL;
    return request &&
           (request->delayed || request->gate || request->has_no_runner || request->failed_as);
}

static bool waits_for_key_or_rate(struct pool *pool, const struct task *task)
{
    return (pool->rate.interval > 0 && (pool->rate.is_throttled || pool->counts.queued > 0)) ||
           (task->plan && task->plan->request.key &&
            keys_first(&pool->tasks.keys, task->plan->request.key));
}

static bool is_full(struct pool *pool, const struct task *task)
{
    const struct limits *limits = &pool->settings.limits;
    return policy_place(&pool->counts, limits) == PLACE_NOWHERE ||
           (!policy_may_hold(&pool->counts, limits) && waits_for_key_or_rate(pool, task));
}

/* A caller that ran such a task itself would break the order or the rate. */
static bool must_block(struct pool *pool, const struct task *task)
{
    enum on_full on_full = pool->settings.limits.on_full;
    return pool->phase == POOL_OPEN && is_full(pool, task) &&
           (on_full == ON_FULL_BLOCK ||
            (on_full == ON_FULL_CALLER && waits_for_key_or_rate(pool, task)));
}

static bool need_not_block(struct pool *pool, const struct task *task)
{
    return !must_block(pool, task);
}

/* Sets `overflows` when the task is to be accepted although there is no room for it. */
static enum admission await_room(struct pool *pool, const struct task *task, bool *overflows)
{
    bool from_inside = pool_is_current(pool) || (task->plan && task->plan->request.is_from_inside);
    for (;;) {
        bool is_subtask_of_accepted_work =
            from_inside && pool->phase == POOL_DRAINING && !task_repeats(task);
        if (pool->phase != POOL_OPEN && !is_subtask_of_accepted_work) {
            return REFUSED_SHUT_DOWN;
        }
        if (pool->refuses_outsiders && (!(current_task() || from_inside) || task_repeats(task))) {
            return REFUSED_SHUT_DOWN;
        }
        enum admission admission = pool->rate.interval > 0 ? rate_prepare(pool) : ADMITTED;
        if (admission != ADMITTED || from_inside || starts_scheduled(task) ||
            !is_full(pool, task)) {
            return admission;
        }
        if (!must_block(pool, task)) {
            *overflows = true;
            return pool->settings.limits.on_full == ON_FULL_REJECT ? REFUSED_FULL : ADMITTED;
        }
        enum wait_result result =
            pool_wait_once(pool, &pool->submitters, need_not_block, task, FOREVER);
        if (result != WAIT_DONE) {
            return result == WAIT_STOPPED ? ADMISSION_STOPPED : ADMISSION_SIGNALLED;
        }
    }
}

/* The thread for a pool's first worker is started before its task is accepted, because a refusal
 * is only honest while nobody has been promised anything. */
static enum admission start_worker(struct pool *pool, struct worker **worker)
{
    *worker = workers_reserve(pool);
    if (!*worker) {
        return REFUSED_NO_MEMORY;
    }
    if (!worker_start(*worker)) {
        workers_withdraw(*worker);
        return REFUSED_NO_THREAD;
    }
    return ADMITTED;
}

static void overflow(struct pool *pool, struct task *task, int64_t now)
{
    enum on_full on_full = pool->settings.limits.on_full;
    struct task *oldest =
        older_task(queue_oldest_droppable(&pool->tasks.queue), first_droppable(&pool->tasks.held));
    if (on_full == ON_FULL_CALLER) {
        attempt_run_here(task);
    } else if (on_full == ON_FULL_DROP_OLDEST && oldest) {
        scheduler_detach(oldest);
        scheduler_finish(oldest, OUTCOME_REJECTED, CAUSE_DROPPED);
        scheduler_dispatch(task, now);
    } else {
        scheduler_finish(task, OUTCOME_REJECTED, CAUSE_DROPPED);
    }
}

static void schedule(struct task *task, int64_t now)
{
    struct task_plan *plan = task->plan;
    struct task_gate *gate = plan->request.gate;
    if (plan->request.failed_as) {
        scheduler_follow_attempt(task, plan->request.failed_as, now);
        return;
    }
    if (plan->request.delayed) {
        plan->due = time_add(now, plan->request.delay);
        scheduler_delay(task, plan->due);
        return;
    }
    scheduler_suspend(task);
    if (gate) {
        gate->task = task;
        if (atomic_fetch_add(&gate->steps, 1) == 1) {
            scheduler_open_gate(task);
        }
    }
}

/* An actor's close waits only for that actor's calls. With none left, it needs no worker: all of
 * them may be stuck, or one may be the closer. */
static void hasten_close(struct task *task)
{
    if (task_status(task) == TASK_QUEUED) {
        scheduler_detach(task);
        attempt_run_here(task);
    } else {
        scheduler_skip_closes_if_stuck(task);
    }
}

static enum admission admit(struct pool *pool, struct task *task, int64_t now)
{
    bool overflows = false;
    struct worker *first = NULL;
    enum admission admission = await_room(pool, task, &overflows);
    if (admission == ADMITTED && task->plan) {
        admission = provide_for(pool, task);
    }
    if (admission == ADMITTED && pool->counts.workers == 0 && !starts_scheduled(task) &&
        !waits_for_key_or_rate(pool, task)) {
        admission = start_worker(pool, &first);
    }
    if (admission != ADMITTED) {
        scheduler_release_timer(pool, task);
        pool->counters.rejected += admission < ADMISSION_STOPPED;
        return admission;
    }
    scheduler_accept(task);
    struct task *parent = task->plan && task->plan->request.is_independent ? NULL : current_task();
    bool orphaned = parent && !subtasks_add(parent, task);
    if (first) {
        scheduler_hand(first, task);
        if (orphaned) {
            scheduler_stop(task, OUTCOME_CANCELLED);
        }
    } else if (orphaned) {
        atomic_store(&task->stop, OUTCOME_CANCELLED);
        scheduler_finish(task, OUTCOME_CANCELLED, CAUSE_NONE);
    } else if (overflows) {
        overflow(pool, task, now);
    } else if (starts_scheduled(task)) {
        schedule(task, now);
    } else {
        scheduler_dispatch(task, now);
        if (task->is_warm_up && task_has_key(task)) {
            hasten_close(task);
        }
    }
    return ADMITTED;
}

/* Nobody else can see the task before it is accepted, or after it is refused. */
static void add_references(struct task *task, int count)
{
    unsigned references = atomic_load_explicit(&task->references, memory_order_relaxed);
    atomic_store_explicit(&task->references, references + (unsigned)count, memory_order_relaxed);
}

static void take_back(struct task *task, bool detach)
{
    add_references(task, -!detach);
    if (!task->borrows_pool) {
        pool_release(task->pool);
    }
    task->pool = NULL;
    if (task->plan) {
        failure_handler_release(task->plan->request.retry_if);
    }
    free(task->plan);
    task->plan = NULL;
}

/* For a task with a plan, in a pool that has no defaults. */
static bool needs_nothing(struct task *task)
{
    struct task_request *request = &task->plan->request;
    fill_in(&request->settings, &PLAIN_SETTINGS);
    return !starts_scheduled(task) && !needs_timer(request) && request->settings.priority == 0 &&
           !task->is_warm_up;
}

enum admission pool_submit(struct pool *pool, struct task *task, const struct task_request *request,
                           bool detach)
{
    if (pool_inherited(pool)) {
        return REFUSED_INHERITED;
    }
    bool has_defaults = atomic_load_explicit(&pool->has_defaults, memory_order_relaxed);
    if (request || has_defaults) {
        task->plan = plan_create(task, request, pool->config.retry_if);
        if (!task->plan) {
            return REFUSED_NO_MEMORY;
        }
    }
    bool is_plain = !task->plan && !current_task();
    bool borrows_pool = is_plain && detach;
    int64_t now = clock_now();
    task->waiting_since = now;
    task->borrows_pool = borrows_pool;
    task->pool = borrows_pool ? pool : pool_retain(pool);
    add_references(task, !detach);
    if ((is_plain || (!has_defaults && !current_task() && needs_nothing(task))) &&
        submit_stack_push(pool, task)) {
        return ADMITTED;
    }

    pool_lock(pool);
    enum admission admission = admit(pool, task, now);
    pool_unlock(pool);

    if (admission != ADMITTED) {
        take_back(task, detach);
    }
    return admission;
}

static bool admit_warm_up(struct pool *pool, struct task *task)
{
    struct worker *worker;
    if (pool->phase != POOL_OPEN || pool->counts.workers >= pool->settings.limits.min_workers ||
        provide_for(pool, task) != ADMITTED || start_worker(pool, &worker) != ADMITTED) {
        scheduler_release_timer(pool, task);
        return false;
    }
    scheduler_accept(task);
    scheduler_hand(worker, task);
    return true;
}

bool pool_prestart(struct pool *pool, struct task *warm_up)
{
    struct task_request once = {.settings.given = 1U << OPTION_retries, .name = "prestart"};
    if (!(warm_up->plan = plan_create(warm_up, &once, NULL))) {
        return false;
    }
    warm_up->is_warm_up = true;
    warm_up->pool = pool_retain(pool);
    add_references(warm_up, 1);
    pool_lock(pool);
    bool started = admit_warm_up(pool, warm_up);
    pool_unlock(pool);
    if (!started) {
        take_back(warm_up, false);
    }
    return started;
}
