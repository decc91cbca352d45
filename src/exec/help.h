/* A task that waits for another runs it in place, and first what holds it back, so that even a pool
 * of one worker makes progress. */
#pragma once

#include "exec/task.h"

/* Lasts from the first try until the end of the sleep that follows. Zeroed, it is ready for use. */
struct helper {
    struct pool
        *pool; /* if set, it wakes the thread when a task there may have become free to run */
    struct thread *thread;
    struct list link;          /* among that pool's helpers */
    struct hash_table visited; /* the tasks that were found to be held back */
    bool has_missed_some;      /* for lack of memory, so it must look again */
    bool has_nothing_to_run;   /* so other tasks need not be tried */
};

enum help {
    HELP_GIVEN,      /* something has run: reset the helper, and look again */
    HELP_NOT_NEEDED, /* a watcher of the task is told if that changes */
    HELP_LATER       /* the helper wakes the thread */
};

/* Runs only tasks that are queued in the pool of the current task. */
enum help task_help(struct task *task, struct helper *helper);

void helper_reset(struct helper *helper);
