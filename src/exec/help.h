/* A task that waits for another runs it in place, and first what holds it back, so that even a pool
 * of one worker makes progress. */
#pragma once

#include "exec/task.h"

/* Wakes its thread when helping may work again. Zeroed, it is ready for use. */
struct helper {
    struct thread *thread;
    struct watcher watcher;
    struct task *watched;   /* what was in the way, and could not be run */
    struct pool *throttled; /* the pool whose rate was in the way */
    struct list link;       /* among that pool's helpers */
    bool has_run_a_task;
};

enum help {
    HELP_GIVEN,
    HELP_NOT_NEEDED, /* a watcher of the task is told if that changes */
    HELP_LATER       /* the helper wakes the thread */
};

/* Runs only tasks that are queued in the pool of the current task. */
enum help task_help(struct task *task, struct helper *helper);

/* Call it after the wait. */
void helper_reset(struct helper *helper);
