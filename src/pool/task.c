/* A task's memory, and its description. */
#include "os/text.h"
#include "pool/pool.h"

#include <stdlib.h>

void task_init(struct task *task, const struct task_kind *kind)
{
    *task = (struct task){.kind = kind, .references = 1};
    list_init(&task->link);
    list_init(&task->watchers);
    list_init(&task->sibling);
    list_init(&task->subtasks);
}

struct task *task_retain(struct task *task)
{
    refcount_add(&task->references);
    return task;
}

void failure_handler_release(struct failure_handler *handler)
{
    if (handler && refcount_drop(&handler->references)) {
        handler->destroy(handler);
    }
}

void task_release(struct task *task)
{
    if (!refcount_drop(&task->references)) {
        return;
    }
    if (task_status(task) == TASK_FAILED) {
        pool_config(task->pool)->observer->failed_task_freed(task);
    }
    struct pool *pool = task->borrows_pool ? NULL : task->pool;
    if (task->plan) {
        struct task_gate *gate = task->plan->request.gate;
        if (gate) {
            gate->destroy(gate);
        }
        failure_handler_release(task->plan->request.retry_if);
        free(task->plan);
    }
    task->kind->destroy(task);
    if (pool) {
        pool_release(pool);
    }
}

const char *task_name(const struct task *task)
{
    if (task->plan && task->plan->request.name) {
        return task->plan->request.name;
    }
    return task->kind->default_name(task);
}

void task_explain(const struct task *task, enum outcome outcome, struct buffer *text)
{
    enum cause cause = task_finished(task) ? task->cause : CAUSE_NONE;
    struct task_settings settings = task_settings(task);
    buffer_format(text, "task '%s' of pool '%s' ", label_of(task_name(task)).text,
                  pool_label(task->pool));
    if (cause == CAUSE_DROPPED) {
        buffer_format(text, "was dropped from a full queue by on_full");
    } else if (cause == CAUSE_NO_THREAD) {
        buffer_format(text, "could not run: no thread could be started");
    } else if (cause == CAUSE_TOO_DEEP) {
        buffer_format(text, "is nested too deep: a thread runs at most %d subtasks in place",
                      MAX_NESTING);
    } else if (cause == CAUSE_NO_STACK) {
        buffer_format(
            text, "is nested too deep: its thread has too little stack left to run it in place");
    } else if (outcome == OUTCOME_TIMEOUT && task->plan && task->plan->timed_out_preparing) {
        buffer_format(text, "never began: init and loading its modules took more than %g s",
                      span_to_seconds(time_add(settings.timeout, PREPARATION_LIMIT)));
    } else if (outcome == OUTCOME_TIMEOUT) {
        buffer_format(text, "ran past its timeout of %g s", span_to_seconds(settings.timeout));
    } else if (outcome == OUTCOME_CANCELLED && task_status(task) == TASK_FAILED) {
        buffer_format(text, "failed, since a task that it waited for was cancelled");
    } else if (outcome == OUTCOME_CANCELLED) {
        buffer_format(text, "was cancelled");
    } else if (outcome == OUTCOME_CRASHED) {
        buffer_format(text, "crashed");
    } else if (outcome == OUTCOME_MEMORY && settings.memory_limit != UNLIMITED) {
        buffer_format(text, "ran out of memory (memory_limit is %zu bytes)", settings.memory_limit);
    } else {
        buffer_format(text, outcome == OUTCOME_MEMORY ? "ran out of memory" : "failed");
    }
    if (cause == CAUSE_STUCK && task->has_lost_signal) {
        int number = pool_config(task->pool)->environment.interrupt_signal;
        buffer_format(text,
                      "; its worker is stuck, since the program has taken over %s (signal %d), "
                      "which stops tasks. Name another in TIDEPOOL_SIGNAL",
                      signal_name(number) ? signal_name(number) : "the signal", number);
    } else if (cause == CAUSE_STUCK) {
        buffer_format(text, "; its worker is stuck in C code or a finalizer");
    }
}
