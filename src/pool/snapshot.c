/* What a pool looks like at one moment. */
#include "os/interrupt.h"
#include "pool/locking.h"

void pool_stats(struct pool *pool, struct pool_stats *stats)
{
    pool_lock(pool);
    const struct pool_counts *now = &pool->counts;
    const struct counters *counters = &pool->counters;
    *stats = (struct pool_stats){.workers = now->workers,
                                 .idle = now->idle,
                                 .active = now->workers - now->idle - now->stuck,
                                 .stuck = now->stuck,
                                 .queued = now->queued + now->held,
                                 .scheduled = pool->tasks.scheduled_count,
                                 .peak_workers = pool->workers.peak,
                                 .spawned = pool->workers.spawned,
                                 .retired = pool->workers.retired,
                                 .submitted = counters->submitted,
                                 .completed = counters->completed,
                                 .failed = counters->failed,
                                 .cancelled = counters->cancelled,
                                 .rejected = counters->rejected,
                                 .wait_sum = counters->wait_sum,
                                 .run_sum = counters->run_sum,
                                 .wait = histogram_summary(&counters->waits),
                                 .run = histogram_summary(&counters->runs)};
    pool_unlock(pool);
}

void pool_histograms(struct pool *pool, struct histogram *waits, struct histogram *runs)
{
    pool_lock(pool);
    *waits = pool->counters.waits;
    *runs = pool->counters.runs;
    pool_unlock(pool);
}

static bool has_timer_that_matters(const struct pool *pool)
{
    bool is_only_an_idle_rate = pool->timers.heap.count == 1 && pool->rate.is_throttled &&
                                pool->counts.queued == 0 && list_empty(&pool->submitters);
    return timers_next_due(&pool->timers) != FOREVER && !is_only_an_idle_rate;
}

static bool is_stalled(const struct task *task)
{
    struct thread *runner = task->runner;
    const struct worker *worker = worker_of(task->pool, runner);
    const struct attempt *attempt = atomic_load(&task->attempt);
    if (task_stop_reason(task) != OUTCOME_OK || !attempt) {
        return false;
    }
    if (worker && worker->abandoned > 0 && atomic_load(&runner->stop) != &attempt->stop) {
        return true; /* beneath a stuck task, or one that is judged by itself */
    }
    return atomic_load(&runner->park) == THREAD_ASLEEP && atomic_load(&runner->waits_untimed);
}

struct progress pool_progress(struct pool *pool)
{
    pool_lock(pool);
    const struct counters *counters = &pool->counters;
    struct progress progress = {.is_possible = has_timer_that_matters(pool) ||
                                               pool->workers.returning + pool->tasks.external +
                                                       pool->in_transit + pool->tasks.calling_back >
                                                   0,
                                .has_stuck = pool->counts.stuck > 0,
                                .activity = counters->submitted + counters->completed +
                                            counters->failed + counters->cancelled,
                                .unfinished = pool->tasks.unfinished,
                                .callbacks = pool->tasks.calling_back,
                                .submitted = counters->submitted};
    LIST_EACH(link, &pool->tasks.running) {
        const struct task *task = CONTAINER_OF(link, struct task, link);
        progress.is_possible |= !is_stalled(task);
        progress.activity += atomic_load(&task->runner->sleeps);
    }
    pool_unlock(pool);
    return progress;
}

bool pool_is_open(struct pool *pool)
{
    pool_lock(pool);
    bool is_open = pool->phase == POOL_OPEN && !pool->refuses_outsiders;
    pool_unlock(pool);
    return is_open;
}

bool pool_has_repeating(struct pool *pool)
{
    pool_lock(pool);
    bool has_any = !list_empty(&pool->tasks.repeating);
    pool_unlock(pool);
    return has_any;
}

bool pool_has_ended(struct pool *pool)
{
    pool_lock(pool);
    bool ended = pool->phase == POOL_ENDED;
    pool_unlock(pool);
    return ended;
}

size_t pool_unfinished(struct pool *pool, struct label *first)
{
    pool_lock(pool);
    size_t unfinished = pool->tasks.unfinished;
    const struct task *task = first_task(&pool->tasks.running);
    if (task || (task = queue_next(&pool->tasks.queue)) ||
        (task = first_task(&pool->tasks.scheduled))) {
        *first = label_of(task_name(task));
    }
    pool_unlock(pool);
    return unfinished;
}

void pool_visit_tasks(struct pool *pool, enum task_status status, size_t limit,
                      void (*visit)(struct task *task, void *data), void *data)
{
    struct tasks *tasks = &pool->tasks;
    const struct list *queued[] = {&tasks->queue.plain, &tasks->queue.ranked, &tasks->held, NULL};
    const struct list *others[] = {status == TASK_RUNNING ? &tasks->running : &tasks->scheduled,
                                   NULL};
    pool_lock(pool);
    for (const struct list **list = status == TASK_QUEUED ? queued : others; *list; list++) {
        size_t left = limit;
        for (struct list *link = (*list)->next; link != *list && left > 0;
             link = link->next, left--) {
            visit(CONTAINER_OF(link, struct task, link), data);
        }
    }
    pool_unlock(pool);
}

/* A task that has been handed to a worker has no attempt for a moment, and is looked at again. */
bool task_visit_attempt(struct task *task, void (*visit)(struct attempt *attempt, void *data),
                        void *data)
{
    pool_lock(task->pool);
    bool is_running = task_status(task) == TASK_RUNNING;
    struct attempt *attempt = is_running ? atomic_load(&task->attempt) : NULL;
    if (attempt) {
        visit(attempt, data);
    }
    pool_unlock(task->pool);
    return is_running;
}

void attempt_signal(const struct attempt *attempt)
{
    thread_wake(attempt->task->runner);
    interrupt_send(attempt->task->runner, attempt->task->pool->config.environment.interrupt_signal);
}
