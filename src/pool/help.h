/* A task that waits for another runs it in place, and first what holds it back, so that even a pool
 * of one worker makes progress. */
#pragma once

#include "pool/task.h"

/* Lasts for one wait. It searches once for all that holds a task back, and then watches those, so
 * that a long line costs no more than its length, however often the waiter is woken. Zeroed, it is
 * ready for use. */
struct helper {
    struct pool
        *pool; /* if set, it wakes the thread when a task there may have become free to run */
    struct thread *thread;
    struct list link;           /* among that pool's helpers */
    struct list queued;         /* blockers that have entered its queue; under its lock */
    struct hash_table blockers; /* all that were found */
    bool has_missed_some;       /* a search was cut short, so the next starts afresh */
    bool has_nothing_to_run;    /* so other tasks need not be tried before the next wake-up */
};

enum help {
    HELP_GIVEN,      /* something has run: look again */
    HELP_NOT_NEEDED, /* a watcher of the task is told if that changes */
    HELP_LATER       /* the helper wakes the thread */
};

/* Runs only tasks that are queued in the pool of the current task. */
enum help task_help(struct task *task, struct helper *helper);

/* At the end of the wait. */
void helper_reset(struct helper *helper);
