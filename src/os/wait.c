#include "os/wait.h"

#include "os/stop.h"

/* ---- Stop tokens ---- */

void stop_begin_cleanup(struct stop_token *token)
{
    token->processor_time = clock_read(CLOCK_THREAD_CPUTIME_ID);
    token->sleeps = platform_thread_sleeps();
    atomic_signal_fence(memory_order_seq_cst);
    token->cleanup_deadline = deadline_after(CLEANUP_TIME);
}

/* A thread that has only waited for a processor has not had its time. */
bool stop_cleanup_is_over(const struct stop_token *token)
{
    return clock_now() >= token->cleanup_deadline &&
           (platform_thread_sleeps() != token->sleeps ||
            clock_read(CLOCK_THREAD_CPUTIME_ID) - token->processor_time >= CLEANUP_TIME);
}

struct stop_token *stop_switch(struct stop_token *token)
{
    struct stop_token *previous = stop_current();
    atomic_store_explicit(&thread_self()->stop, token, memory_order_relaxed);
    stop_deliver(token); /* its signal may have come while it was not the innermost */
    return previous;
}

/* ---- Waits ---- */

/* Short waits, which are nearly all, are nobody else's business. */
static enum park_result park(struct thread *self, int64_t limit)
{
    if (limit != FOREVER || !self->wait_long) {
        return thread_park(self, limit);
    }
    enum park_result result = thread_park(self, deadline_after(LONG_WAIT));
    return result == PARK_TIMED_OUT ? self->wait_long(self) : result;
}

enum wait_result wait_asleep(int64_t deadline, const char *what)
{
    struct thread *self = thread_self();
    const struct stop_token *stop = stop_current();
    if (stop && stop_is_due(stop)) {
        return WAIT_STOPPED;
    }
    int64_t limit = stop ? time_min(deadline, stop->cleanup_deadline) : deadline;
    atomic_store_explicit(&self->waits_untimed, limit == FOREVER, memory_order_relaxed);
    self->waiting_for = what;
    enum park_result result = park(self, limit);
    if (stop && stop->on_wake) {
        stop->on_wake();
    }
    self->waiting_for = NULL;
    if (stop && (stop_is_due(stop) || (result == PARK_TIMED_OUT && limit < deadline))) {
        return WAIT_STOPPED;
    }
    if (!stop && (atomic_exchange(&self->signalled, false) || result == PARK_SIGNALLED)) {
        return WAIT_SIGNALLED;
    }
    return result == PARK_TIMED_OUT ? WAIT_TIMED_OUT : WAIT_DONE;
}

enum wait_result wait_for_wake(int64_t deadline, const char *what)
{
    thread_spin(thread_self(), deadline);
    return wait_asleep(deadline, what);
}

enum wait_result wait_until(int64_t deadline)
{
    enum wait_result result;
    do {
        /* A script may well sleep until a signal comes. */
        result = wait_asleep(deadline_if_external(deadline, !stop_current()), "the end of a sleep");
    } while (result == WAIT_DONE);
    return result == WAIT_TIMED_OUT ? WAIT_DONE : result;
}
