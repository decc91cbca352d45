/* Waits for accepted work at a close or an exit, without hanging on waits that nothing can end.
 *
 * The thread that drains will wake nobody. So if every running task is asleep without a deadline
 * and no timer is set, nothing will ever happen. Pools are looked at one by one; two rounds in
 * which no counter moved show that there was an instant at which it was true of all. */
#include "pool/domain.h"
#include "pool/internal.h"
#include "pool/trace.h"

#define LOOK_EVERY (10 * MILLISECOND)

struct survey {
    size_t unfinished;  /* in the domain's own pools */
    uint64_t submitted; /* likewise */
    bool may_progress;
    bool has_stuck;
    uint64_t activity; /* a sum of counters that only grow */
};

static bool is_stalled(const struct pool *pool, const struct task *task)
{
    struct thread *runner = task->runner;
    if (task_stop_reason(task) != OUTCOME_OK) {
        return false;
    }
    if (runner->worker && runner->worker->pool == pool && runner->worker->abandoned > 0 &&
        atomic_load(&runner->task) != task) {
        return true; /* beneath a stuck task, or one that is judged by itself */
    }
    return atomic_load(&runner->park) == THREAD_ASLEEP && atomic_load(&runner->waits_untimed);
}

static void survey_pool(const struct pool *pool, struct survey *survey)
{
    const struct timer *timer = &pool->timer;
    survey->may_progress |= timer->tasks.count > 0 && timer->tasks.entries[0].key != FOREVER;
    survey->may_progress |= pool->in_transit > 0;
    survey->has_stuck |= pool->census.stuck > 0;
    survey->activity += pool->submitted + pool->completed + pool->failed + pool->cancelled;
    LIST_EACH(link, &pool->running) {
        const struct task *task = CONTAINER_OF(link, struct task, link);
        survey->may_progress |= !is_stalled(pool, task);
        survey->activity += atomic_load(&task->runner->sleeps);
    }
}

static struct survey survey_domain(struct domain *domain)
{
    struct survey survey = {0};
    for (struct tour tour = {0}; domain_tour(domain, &tour);) {
        pool_lock(tour.pool);
        survey_pool(tour.pool, &survey);
        if (!tour.guest) {
            survey.unfinished += tour.pool->unfinished;
            survey.submitted += tour.pool->submitted;
        }
        pool_unlock(tour.pool);
    }
    return survey;
}

static bool is_deadlocked(struct domain *domain)
{
    struct survey first = survey_domain(domain);
    if (first.may_progress) {
        return false;
    }
    struct survey second = survey_domain(domain);
    return !second.may_progress && second.activity == first.activity;
}

/* A stuck worker may yet return. */
bool domain_is_still(struct domain *domain)
{
    return !domain_inherited(domain) && is_deadlocked(domain) && !survey_domain(domain).has_stuck;
}

/* Running tasks go first: the queued ones behind them may then run after all. */
static void break_deadlock(struct pool *pool)
{
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    pool_lock(pool);
    size_t running = pool->unfinished - pool->census.queued - pool->scheduled_count;
    if (running > 0) {
        buffer_format(&text,
                      "cancelled %zu task(s) of pool '%s' left in a wait that nothing can end any "
                      "more, such as on a channel that nobody closes; the first is '%s'",
                      running, pool->name, task_name(first_task(&pool->running)));
        pool_cancel_running(pool);
    } else if (pool->unfinished > 0) {
        buffer_format(&text, "cancelled %zu task(s) of pool '%s' that could never start: %s",
                      pool->unfinished, pool->name,
                      pool->census.queued > 0 ? "its workers are stuck" : "their delay is endless");
        pool_cancel_waiting(pool);
    }
    pool_unlock(pool);
    if (text.size > 0) {
        pool_warn(pool, buffer_text(&text));
    }
    buffer_free(&text);
}

enum wait_result pool_close(struct pool *pool, struct domain *closer)
{
    if (pool_inherited(pool)) {
        return WAIT_INHERITED;
    }
    pool_shutdown(pool);
    if (thread_task()) {
        return pool_wait_closed(pool, FOREVER);
    }
    enum wait_result result;
    while ((result = pool_wait_closed(pool, deadline_after(LOOK_EVERY))) == WAIT_TIMED_OUT) {
        if (is_deadlocked(pool->domain) && (!closer || is_deadlocked(closer))) {
            break_deadlock(pool);
        }
    }
    return result;
}

void pool_close_fully(struct pool *pool)
{
    struct task *caller = thread_switch_task(NULL);
    while (pool_close(pool, NULL) == WAIT_SIGNALLED) {
    }
    thread_switch_task(caller);
}

/* Pools stay open meanwhile, since a task of one may still submit to another. */
static bool drain_a_while(struct domain *domain)
{
    bool drained = true;
    for (struct tour tour = {0}; domain_tour(domain, &tour);) {
        if (!tour.guest) {
            pool_lock(tour.pool);
            pool_cancel_repeating(tour.pool);
            pool_unlock(tour.pool);
            drained =
                drained && pool_wait_finished(tour.pool, deadline_after(LOOK_EVERY)) == WAIT_DONE;
        }
    }
    if (!drained) {
        return false;
    }
    struct survey first = survey_domain(domain);
    return first.unfinished == 0 && survey_domain(domain).submitted == first.submitted;
}

void domain_finish(struct domain *domain)
{
    if (domain_inherited(domain)) {
        return;
    }
    struct task *caller = thread_switch_task(NULL);
    while (!drain_a_while(domain)) {
        if (!is_deadlocked(domain)) {
            continue;
        }
        for (struct tour tour = {0}; domain_tour(domain, &tour);) {
            if (!tour.guest) {
                break_deadlock(tour.pool);
            }
        }
    }
    for (struct tour tour = {0}; domain_tour(domain, &tour);) {
        if (!tour.guest) {
            pool_close_fully(tour.pool);
        }
    }
    thread_reap();
    trace_finish_for(domain);
    thread_switch_task(caller);
}
