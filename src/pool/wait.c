#include "pool/wait.h"

#include "pool/internal.h"

#include <stdio.h>

/* Short waits, which are nearly all, never touch the pool's lock. */
static enum park_result park_worker_untimed(struct thread *self)
{
    enum park_result result = thread_park(self, deadline_after(BLOCKED_AFTER));
    if (result == PARK_TIMED_OUT) {
        worker_set_blocked(self->worker, true);
        result = thread_park(self, FOREVER);
        worker_set_blocked(self->worker, false);
    }
    return result;
}

/* Two looks, since one could fall between a task's end and the wake-up that follows from it. */
static enum park_result park_script_untimed(struct thread *self)
{
    for (int still = 0; still < 2; still = domain_is_still(self->sole_waker) ? still + 1 : 0) {
        enum park_result result = thread_park(self, deadline_after(STARVED_AFTER));
        if (result != PARK_TIMED_OUT) {
            return result;
        }
    }
    fputs("tidepool: the script is in a wait that no task can end any more, such as on a channel "
          "that nobody closes, or in join before shutdown\n",
          stderr);
    return thread_park(self, FOREVER);
}

static enum park_result park(struct thread *self, const struct task *task, int64_t limit)
{
    if (limit == FOREVER && task && self->worker) {
        return park_worker_untimed(self);
    }
    if (limit == FOREVER && !task && self->sole_waker) {
        return park_script_untimed(self);
    }
    return thread_park(self, limit);
}

enum wait_result wait_asleep(int64_t deadline)
{
    struct thread *self = thread_self();
    struct task *task = thread_task();
    if (task && task_must_stop(task)) {
        return WAIT_STOPPED;
    }
    int64_t limit = task ? time_min(deadline, task_cleanup_deadline(task)) : deadline;
    atomic_store_explicit(&self->waits_untimed, limit == FOREVER, memory_order_relaxed);
    enum park_result result = park(self, task, limit);
    if (task && task_must_stop(task)) {
        return WAIT_STOPPED;
    }
    if (!task && (atomic_exchange(&self->signalled, false) || result == PARK_SIGNALLED)) {
        return WAIT_SIGNALLED;
    }
    return result == PARK_TIMED_OUT ? WAIT_TIMED_OUT : WAIT_DONE;
}

enum wait_result wait_for_wake(int64_t deadline)
{
    thread_spin(thread_self(), deadline);
    return wait_asleep(deadline);
}

enum wait_result wait_until(int64_t deadline)
{
    enum wait_result result;
    do {
        /* A script may well sleep until a signal comes. */
        result = wait_asleep(hopeful(deadline, !thread_task()));
    } while (result == WAIT_DONE);
    return result == WAIT_TIMED_OUT ? WAIT_DONE : result;
}
