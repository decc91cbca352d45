/* What follows an attempt: the task's end, a retry, or its next period. */
#include "os/hash.h"
#include "pool/pool_state.h"

static int64_t retry_delay(const struct task_plan *plan, int64_t now)
{
    const struct task_settings *settings = &plan->request.settings;
    int64_t delay = settings->retry_delay;
    for (int64_t i = 0; i < plan->retries_used && delay > 0 && delay < FOREVER; i++) {
        delay = time_add(delay, delay);
    }
    delay = time_min(delay, settings->max_retry_delay);
    double chance = (double)(hash_mix(hash_mix((uint64_t)now) ^ (uintptr_t)plan) >> 11) * 0x1p-53;
    return delay == FOREVER ? delay
                            : delay - (int64_t)((double)delay * settings->retry_jitter * chance);
}

static void retry(struct task *task, int64_t now)
{
    int64_t delay = retry_delay(task->plan, now);
    task->plan->retries_used++;
    task->waiting_since = now;
    if (delay > 0) {
        scheduler_delay(task, time_add(now, delay));
    } else {
        scheduler_requeue(task, now);
    }
}

static void await_next_period(struct task *task, int64_t now)
{
    struct task_plan *plan = task->plan;
    int64_t period = plan->request.delay;
    int64_t last = plan->request.fixed_delay ? now : now - (now - plan->due) % period;
    plan->retries_used = 0;
    task->waiting_since = now;
    plan->due = time_add(last, period);
    scheduler_pass_key(task);
    scheduler_delay(task, plan->due);
}

/* The next attempt would overwrite the failure, so none begins until that has been looked at. */
static void pause_after_failure(struct task *task, enum outcome outcome, bool asks_to_retry)
{
    struct pool *pool = task->pool;
    task->plan->run_outcome = (uint8_t)outcome;
    task->plan->asks_to_retry = asks_to_retry;
    pool->in_transit++;
    list_append(&pool->rare.paused, &task_retain(task)->plan->paused);
    scheduler_suspend(task);
}

static void end_run(struct task *task, enum outcome outcome, int64_t now)
{
    if (task_repeats(task) && outcome == OUTCOME_OK) {
        await_next_period(task, now);
    } else if (task_repeats(task) && task->plan->request.keep_going) {
        pause_after_failure(task, outcome, false);
    } else {
        scheduler_finish(task, outcome, CAUSE_NONE);
    }
}

void scheduler_resume(struct task *task, bool retries)
{
    ASSERT_HELD(&task->pool->lock);
    ASSERT(task_status(task) == TASK_SCHEDULED);
    int64_t now = clock_now();
    scheduler_detach(task);
    if (!task->plan->asks_to_retry) {
        await_next_period(task, now);
    } else if (retries) {
        retry(task, now);
    } else {
        end_run(task, task->plan->run_outcome, now);
    }
}

void scheduler_follow_attempt(struct task *task, enum outcome outcome, int64_t now)
{
    const struct task_plan *plan = task->plan;
    bool may_retry = task_may_retry(task, outcome);
    if (may_retry || plan->request.repeats) {
        atomic_store(&task->stop, OUTCOME_OK);
    }
    if (!may_retry) {
        end_run(task, outcome, now);
    } else if (plan->request.retry_if) {
        pause_after_failure(task, outcome, true);
    } else {
        retry(task, now);
    }
}

void scheduler_end_attempt(struct attempt *attempt)
{
    ASSERT(task_status(attempt->task) == TASK_RUNNING);
    struct task *task = attempt->task;
    enum outcome stop = task_stop_reason(task);
    enum outcome outcome = stop != OUTCOME_OK ? stop : attempt->outcome;
    if (task->has_timer_place) {
        timer_clear(task->pool, &attempt->timer);
    }
    atomic_store_explicit(&task->attempt, NULL, memory_order_relaxed);
    if (attempt->lacks_worker) {
        scheduler_put_back(task);
        return;
    }
    scheduler_detach(task);
    if (!task->plan || stop == OUTCOME_CANCELLED) {
        scheduler_finish(task, outcome, CAUSE_NONE);
        return;
    }
    scheduler_follow_attempt(task, outcome, attempt->ended);
}
