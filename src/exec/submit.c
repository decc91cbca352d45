/* Admission. Hand-off, spawn, enqueue and refusal are one decision under the pool's lock. */
#include "exec/locking.h"
#include "exec/subtasks.h"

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

static struct task_plan *plan_create(struct task *task, const struct task_request *request)
{
    size_t name_size = request && request->name ? strlen(request->name) + 1 : 0;
    struct task_plan *plan = malloc(sizeof *plan + name_size);
    if (!plan) {
        return NULL;
    }
    *plan = (struct task_plan){.task = task};
    if (request) {
        plan->request = *request;
    }
    list_init(&plan->repeating);
    if (name_size > 0) {
        plan->request.name = memcpy(plan->name, request->name, name_size);
    }
    return plan;
}

static void fill_in(struct task_settings *settings, const struct task_settings *defaults)
{
#define FILL_IN(name, rule, initial)                                                               \
    settings->name = (settings->given >> OPTION_##name & 1 ? settings : defaults)->name;
    TASK_OPTIONS(FILL_IN)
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
    if (request->delayed || settings->timeout != FOREVER ||
        (settings->retries > 0 && settings->retry_delay > 0)) {
        return scheduler_reserve_timer(pool, task);
    }
    return ADMITTED;
}

static bool is_full(const struct pool *pool)
{
    return policy_place(&pool->counts, &pool->settings.limits) == PLACE_NOWHERE;
}

static bool need_not_block(const struct pool *pool)
{
    return pool->phase != POOL_OPEN || !is_full(pool);
}

/* Sets `overflows` when the task is to be accepted although there is no room for it. */
static enum admission await_room(struct pool *pool, const struct task *task, bool *overflows)
{
    const struct task_request *request = task->plan ? &task->plan->request : NULL;
    bool from_inside = pool_is_current(pool);
    for (;;) {
        bool is_subtask_of_accepted_work =
            from_inside && pool->phase == POOL_DRAINING && !(request && request->repeats);
        if (pool->phase != POOL_OPEN && !is_subtask_of_accepted_work) {
            return REFUSED_SHUT_DOWN;
        }
        if (from_inside || (request && request->delayed) || !is_full(pool)) {
            return ADMITTED;
        }
        if (pool->settings.limits.on_full == ON_FULL_REJECT) {
            return REFUSED_FULL;
        }
        if (pool->settings.limits.on_full != ON_FULL_BLOCK) {
            *overflows = true;
            return ADMITTED;
        }
        enum wait_result result = pool_wait_once(pool, &pool->submitters, need_not_block, FOREVER);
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
    if (on_full == ON_FULL_CALLER) {
        attempt_run_here(task);
    } else if (on_full == ON_FULL_DROP_OLDEST && pool->counts.queued > 0) {
        struct task *oldest = queue_oldest(&pool->tasks.queue);
        scheduler_detach(oldest);
        scheduler_finish(oldest, OUTCOME_REJECTED, CAUSE_DROPPED);
        scheduler_dispatch(task, now);
    } else {
        scheduler_finish(task, OUTCOME_REJECTED, CAUSE_DROPPED);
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
    if (admission == ADMITTED && pool->counts.workers == 0 &&
        !(task->plan && task->plan->request.delayed)) {
        admission = start_worker(pool, &first);
    }
    if (admission != ADMITTED) {
        scheduler_release_timer(pool, task);
        pool->counters.rejected += admission < ADMISSION_STOPPED;
        return admission;
    }
    scheduler_accept(task);
    struct task *parent = current_task();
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
    } else if (task->plan && task->plan->request.delayed) {
        task->plan->due = time_add(now, task->plan->request.delay);
        scheduler_delay(task, task->plan->due);
    } else {
        scheduler_dispatch(task, now);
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
    free(task->plan);
    task->plan = NULL;
}

enum admission pool_submit(struct pool *pool, struct task *task, const struct task_request *request,
                           bool detach)
{
    if (pool_inherited(pool)) {
        return REFUSED_INHERITED;
    }
    if (request || atomic_load_explicit(&pool->has_defaults, memory_order_relaxed)) {
        task->plan = plan_create(task, request);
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
    if (is_plain && submit_stack_push(pool, task)) {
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
    if (!(warm_up->plan = plan_create(warm_up, &once))) {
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
