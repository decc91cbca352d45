/* The one way to block: until woken, until a deadline, or until the current task is stopped. */
#pragma once

#include "os/thread.h"

enum wait_result {
    WAIT_DONE,
    WAIT_TIMED_OUT,
    WAIT_STOPPED,   /* the task that waits was cancelled or ran out of time */
    WAIT_SIGNALLED, /* a signal handler ran, outside any task: see to it, then call again */
    WAIT_INHERITED  /* the object is from before a fork */
};

/* Keeps a wait from counting as endless when something that tidepool cannot see may end it. */
static inline int64_t deadline_if_external(int64_t deadline, bool is_external)
{
    return deadline == FOREVER && is_external ? FOREVER - 1 : deadline;
}

/* WAIT_DONE means only that the caller should look at its condition again. `what` is shown to
 * users. */
enum wait_result wait_for_wake(int64_t deadline, const char *what);

/* The same, for a caller that has spun already. */
enum wait_result wait_asleep(int64_t deadline, const char *what);

/* WAIT_DONE once the deadline has passed. */
enum wait_result wait_until(int64_t deadline);
