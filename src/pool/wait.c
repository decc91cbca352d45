#include "pool/wait.h"

#include "pool/internal.h"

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

enum wait_result wait_asleep(int64_t deadline)
{
    struct thread *self = thread_self();
    struct task *task = thread_task();
    if (task && task_must_stop(task)) {
        return WAIT_STOPPED;
    }
    int64_t limit = task ? time_min(deadline, task_cleanup_deadline(task)) : deadline;
    atomic_store_explicit(&self->waits_untimed, limit == FOREVER, memory_order_relaxed);
    enum park_result result = limit == FOREVER && task && self->worker ? park_worker_untimed(self)
                                                                       : thread_park(self, limit);
    if (task && task_must_stop(task)) {
        return WAIT_STOPPED;
    }
    if (result == PARK_SIGNALLED && !task) {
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
        result = wait_asleep(deadline);
    } while (result == WAIT_DONE);
    return result == WAIT_TIMED_OUT ? WAIT_DONE : result;
}
