#include "pool/locking.h"

#include "os/thread_start.h"
#include "pool/scheduler.h"

#include <stdio.h>

enum { BURST = 64 };

struct waiter {
    struct list link;
    struct thread *thread;
    pool_condition *satisfied;
    const struct task *task;
};

enum wait_result pool_wait_once(struct pool *pool, struct list *line, pool_condition *satisfied,
                                const struct task *task, int64_t deadline)
{
    struct waiter waiter = {.thread = thread_self(), .satisfied = satisfied, .task = task};
    list_append(line, &waiter.link);
    pool_unlock(pool);
    enum wait_result result = wait_for_wake(deadline_if_external(deadline, pool_is_foreign(pool)),
                                            task ? "room in a pool's queue" : "a pool");
    pool_lock(pool);
    list_remove(&waiter.link);
    return result;
}

void pool_wake_line(struct list *line)
{
    LIST_EACH(link, line) {
        thread_wake(CONTAINER_OF(link, struct waiter, link)->thread);
    }
}

static bool wake_if_satisfied(struct pool *pool, struct list *link)
{
    const struct waiter *waiter = CONTAINER_OF(link, struct waiter, link);
    bool is_satisfied = waiter->satisfied(pool, waiter->task);
    if (is_satisfied) {
        thread_wake(waiter->thread);
    }
    return is_satisfied;
}

/* The one place that draws conclusions from the counts, so that no change can forget to. True
 * when the pool has just ended. */
static bool pool_update(struct pool *pool)
{
    ASSERT_HELD(&pool->lock);
    bool ended = false;
    while (pool->effects.dispatches > 0) {
        size_t count = pool->effects.dispatches;
        pool->effects.dispatches = 0;
        scheduler_dispatch_queue(pool, count);
    }
    if (pool->rate.has_timer_place) {
        rate_rest(pool);
    }
    if (pool_is_spent(pool) && pool->phase != POOL_ENDED) {
        if (pool->phase != POOL_SPENT) {
            workers_wake_idle(pool);
            thread_wake(&pool->timers.thread);
        }
        ended = pool->workers.threads + pool->tasks.calling_back + pool->in_transit == 0;
        pool->phase = ended ? POOL_ENDED : POOL_SPENT;
    }
    LIST_EACH(link, &pool->waiters) {
        wake_if_satisfied(pool, link);
    }
    LIST_EACH(link, &pool->submitters) { /* only a key makes one differ from the next */
        if (wake_if_satisfied(pool, link) || pool->tasks.keys.count == 0) {
            break;
        }
    }
    if (pool->workers.blocked + pool->counts.stuck > 0 || pool->timers.starves_at != FOREVER) {
        timers_watch_starvation(pool);
    }
    submit_stack_reopen(pool);
    return ended;
}

static void release_and_report_counts(struct pool *pool)
{
    struct pool_counts before = pool->observed;
    struct pool_counts now = pool->observed = pool->counts;
    unsigned epoch = *pool->config.observer->epoch;
    bool is_first = epoch != pool->observed_epoch;
    int64_t time = clock_now();
    pool->observed_epoch = epoch;
    lock_release(&pool->lock);
    pool->config.observer->counts_changed(pool, is_first ? NULL : &before, &now, time);
}

/* The tasks of those that cannot start go back to the front of the queue. */
static void start_workers(struct pool *pool, struct list *workers)
{
    for (struct list *link; (link = list_pop(workers));) {
        if (!worker_start(CONTAINER_OF(link, struct worker, link))) {
            list_prepend(workers, link);
            break;
        }
    }
    if (list_empty(workers)) {
        return;
    }
    pool_lock(pool);
    while (!list_empty(workers)) {
        struct list *last = workers->previous;
        list_remove(last);
        scheduler_put_back(workers_withdraw(CONTAINER_OF(last, struct worker, link)));
    }
    scheduler_dispatch_queue(pool, 0);
    /* At once, since there may be no thread for a timer either. Other pools are meant to queue. */
    bool warns = pool->counts.queued > pool->settings.limits.queue_limit &&
                 !pool->workers.has_warned_of_no_thread;
    size_t count = pool->counts.workers;
    pool->workers.has_warned_of_no_thread |= warns;
    pool_unlock(pool);
    if (warns) {
        char message[EXPLANATION_SIZE];
        snprintf(message, sizeof message,
                 "pool '%s' is starved: the system's limit on threads or memory allows it no more "
                 "than %zu workers, so tasks wait for one of those",
                 pool_label(pool), count);
        pool_warn(pool, message);
    }
}

void pool_end_callback(struct pool *pool)
{
    pool_lock(pool);
    pool->tasks.calling_back--;
    pool_unlock(pool);
}

static void settle(struct task *task)
{
    ASSERT_NO_LOCK();
    ASSERT(task_finished(task));
    const struct pool_config *config = &task->pool->config;
    const struct task_request *request = task->plan ? &task->plan->request : NULL;
    if (task_status(task) == TASK_FAILED) {
        config->observer->task_failed(task);
        if (task_calls_on_error(task)) {
            config->on_error->call(config->on_error, task, task->outcome);
        }
    }
    if (request && request->gate) {
        request->gate->settled(request->gate);
    }
    task->kind->settled(task);
    if (request && request->calls_back) {
        pool_end_callback(task->pool);
    }
    task_release(task);
}

void task_resume(struct task *task, bool retries)
{
    pool_lock(task->pool);
    task->pool->in_transit--;
    if (!task_finished(task)) {
        scheduler_resume(task, retries);
    }
    pool_unlock(task->pool);
}

static void follow_up_failed_run(struct task_plan *plan)
{
    ASSERT_NO_LOCK();
    struct task *task = plan->task;
    const struct pool_config *config = &task->pool->config;
    if (plan->asks_to_retry) {
        plan->request.retry_if->call(plan->request.retry_if, task, plan->run_outcome);
    } else if (config->on_error) {
        config->on_error->call(config->on_error, task, plan->run_outcome);
    } else {
        config->observer->run_failed(task, plan->run_outcome);
        task_resume(task, false);
    }
    task_release(task);
}

/* A failure passes down a chain one gate at a time, and must not take stack for each. */
static void open_gates(struct list *gates)
{
    static THREAD_LOCAL struct list *gathering;
    if (gathering) {
        list_splice(gathering, gates);
        return;
    }
    gathering = gates;
    for (struct list *link; (link = list_pop(gates));) {
        struct task *task = CONTAINER_OF(link, struct task_gate, link)->task;
        pool_lock(task->pool);
        task->pool->in_transit--;
        if (!task_finished(task)) {
            scheduler_open_gate(task);
        }
        pool_unlock(task->pool);
        task_release(task);
    }
    gathering = NULL;
}

static void move_list(struct list *to, struct list *from)
{
    list_init(to);
    list_splice(to, from);
}

/* False, and `taken` is left alone, if there are none. */
static bool take_rare_effects(struct rare_effects *taken, struct rare_effects *noted)
{
    if (list_empty(&noted->unstarted) && list_empty(&noted->gates) && list_empty(&noted->paused) &&
        !noted->cancels_subtasks) {
        return false;
    }
    move_list(&taken->unstarted, &noted->unstarted);
    move_list(&taken->gates, &noted->gates);
    move_list(&taken->paused, &noted->paused);
    taken->cancels_subtasks = noted->cancels_subtasks;
    noted->cancels_subtasks = false;
    return true;
}

static void apply_rare_effects(struct pool *pool, struct rare_effects *effects)
{
    start_workers(pool, &effects->unstarted);
    if (effects->cancels_subtasks) {
        pool_cancel_pending_subtasks();
    }
    for (struct list *link; (link = list_pop(&effects->paused));) {
        follow_up_failed_run(CONTAINER_OF(link, struct task_plan, paused));
    }
}

void pool_unlock(struct pool *pool)
{
    bool ended = pool_update(pool);
    struct list finished;
    struct rare_effects rare;
    move_list(&finished, &pool->effects.finished);
    bool has_rare = take_rare_effects(&rare, &pool->rare);
    if (pool_is_observed(pool)) {
        release_and_report_counts(pool);
    } else {
        lock_release(&pool->lock);
    }

    if (has_rare) {
        apply_rare_effects(pool, &rare);
    }
    for (struct list *link; (link = list_pop(&finished));) {
        settle(CONTAINER_OF(link, struct task, link));
    }
    if (has_rare) { /* only now, so that a failure is reported before those that follow from it */
        open_gates(&rare.gates);
    }
    if (ended) {
        pool->config.hooks->ended(pool->config.hooks);
        pool->config.observer->pool_ended(pool);
    }
}

void pool_unlock_and_exit(struct pool *pool)
{
    struct workers *workers = &pool->workers;
    /* Announced first, so that whoever sees the pool ended finds this thread to join. */
    struct exited_thread previous = thread_announce_exit();
    workers->threads--;
    /* malloc keeps what a burst of threads has freed, unless it is asked. */
    bool trims =
        ++workers->exits_since_trim >= BURST && workers->exits_since_trim >= workers->threads;
    if (trims) {
        workers->exits_since_trim = 0;
    }
    pool_unlock(pool_retain(pool));
    if (trims) {
        platform_trim_heap();
    }
    pool_release(pool);
    thread_join(previous);
}

bool pool_stop_task(struct task *task, enum outcome outcome)
{
    if (task_finished(task) || pool_inherited(task->pool)) {
        return false;
    }
    pool_lock(task->pool);
    bool stopped = scheduler_stop(task, outcome);
    pool_unlock(task->pool);
    return stopped;
}

void pool_cancel_pending_subtasks(void)
{
    static THREAD_LOCAL bool under_way; /* each cancel adds more, and would call us again */
    if (under_way) {
        return;
    }
    under_way = true;
    for (struct task *task; (task = subtasks_take_pending_cancel());) {
        pool_stop_task(task, OUTCOME_CANCELLED);
        task_release(task);
    }
    under_way = false;
}
