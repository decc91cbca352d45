/* Admission. Hand-off, spawn, enqueue and refusal are one decision under the pool's lock. */
#include "pool/internal.h"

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

static struct plan *plan_create(struct task *task, const struct task_request *request)
{
    size_t name_size = request && request->name ? strlen(request->name) + 1 : 0;
    struct plan *plan = malloc(sizeof *plan + name_size);
    if (!plan) {
        return NULL;
    }
    *plan = (struct plan){.task = task};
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
    unsigned given = settings->given;
    *settings = (struct task_settings){
        .timeout = (given & SETTING_TIMEOUT ? settings : defaults)->timeout,
        .memory_limit = (given & SETTING_MEMORY_LIMIT ? settings : defaults)->memory_limit,
        .priority = (given & SETTING_PRIORITY ? settings : defaults)->priority,
        .retries = (given & SETTING_RETRIES ? settings : defaults)->retries,
        .retry_delay = (given & SETTING_RETRY_DELAY ? settings : defaults)->retry_delay};
}

/* Takes now all that the task can need later. */
static enum admission provide_for(struct pool *pool, struct task *task)
{
    struct task_request *request = &task->plan->request;
    const struct task_settings *settings = &request->settings;
    fill_in(&request->settings, &pool->settings.defaults);
    if (settings->priority != 0 && !heap_reserve(&pool->queue.ranks, pool->ranked + 1)) {
        return REFUSED_NO_MEMORY;
    }
    if (request->delayed || settings->timeout != FOREVER ||
        (settings->retries > 0 && settings->retry_delay > 0)) {
        return timer_reserve(pool, task);
    }
    return ADMITTED;
}

static bool is_full(const struct pool *pool)
{
    return policy_place(&pool->census, &pool->settings.limits) == PLACE_NOWHERE;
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
        enum wait_result result = pool_observe(pool, &pool->submitters, need_not_block, FOREVER);
        if (result != WAIT_DONE) {
            return result == WAIT_STOPPED ? ADMISSION_STOPPED : ADMISSION_SIGNALLED;
        }
    }
}

/* The thread for a pool's first worker is started before its task is accepted, because a refusal
 * is only honest while nobody has been promised anything. */
static enum admission ensure_worker(struct pool *pool, const struct task *task,
                                    struct worker **first)
{
    if (pool->census.workers > 0 || (task->plan && task->plan->request.delayed)) {
        return ADMITTED;
    }
    *first = worker_reserve(pool);
    if (!*first) {
        return REFUSED_NO_MEMORY;
    }
    list_remove(&(*first)->link);
    if (!worker_start(*first)) {
        worker_withdraw(*first);
        *first = NULL;
        return REFUSED_NO_THREAD;
    }
    return ADMITTED;
}

static void take_on(struct pool *pool, struct task *task)
{
    pool->submitted++;
    pool->unfinished++;
    if (task->plan) {
        pool->ranked += queue_priority(task) != 0;
        if (task->plan->request.repeats) {
            list_append(&pool->repeating, &task->plan->repeating);
        }
    }
}

static void overflow(struct pool *pool, struct task *task, int64_t now)
{
    enum on_full on_full = pool->settings.limits.on_full;
    if (on_full == ON_FULL_CALLER) {
        task_run_here(task);
    } else if (on_full == ON_FULL_DROP_OLDEST && pool->census.queued > 0) {
        struct task *oldest = queue_oldest(&pool->queue);
        dequeue(oldest);
        task_finish(oldest, OUTCOME_REJECTED, CAUSE_DROPPED);
        dispatch_task(task, now);
    } else {
        task_finish(task, OUTCOME_REJECTED, CAUSE_DROPPED);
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
    if (admission == ADMITTED) {
        admission = ensure_worker(pool, task, &first);
    }
    if (admission != ADMITTED) {
        timer_unreserve(pool, task);
        pool->rejected += admission < ADMISSION_STOPPED;
        return admission;
    }
    take_on(pool, task);
    struct task *parent = thread_task();
    bool orphaned = parent && !family_adopt(parent, task);
    if (first) {
        worker_hand(first, task);
        if (orphaned) {
            task_stop(task, OUTCOME_CANCELLED);
        }
    } else if (orphaned) {
        atomic_store(&task->stop, OUTCOME_CANCELLED);
        task_finish(task, OUTCOME_CANCELLED, CAUSE_NONE);
    } else if (overflows) {
        overflow(pool, task, now);
    } else if (task->plan && task->plan->request.delayed) {
        task->plan->due = time_add(now, task->plan->request.delay);
        task_schedule(task, task->plan->due);
    } else {
        dispatch_task(task, now);
    }
    return ADMITTED;
}

/* Nobody else can see the task before it is accepted, or after it is refused. */
static void add_references(struct task *task, int count)
{
    unsigned references = atomic_load_explicit(&task->references, memory_order_relaxed);
    atomic_store_explicit(&task->references, references + (unsigned)count, memory_order_relaxed);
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
    bool is_plain = !task->plan && !thread_task();
    bool borrows_pool = is_plain && detach;
    int64_t now = clock_now();
    task->since = now;
    task->borrows_pool = borrows_pool;
    task->pool = borrows_pool ? pool : pool_retain(pool);
    add_references(task, !detach);
    if (is_plain && express_push(pool, task)) {
        return ADMITTED;
    }

    pool_lock(pool);
    enum admission admission = admit(pool, task, now);
    pool_unlock(pool);

    if (admission != ADMITTED) {
        add_references(task, -!detach);
        task->pool = NULL;
        free(task->plan);
        task->plan = NULL;
    }
    if (admission != ADMITTED && !borrows_pool) {
        pool_release(pool);
    }
    return admission;
}
