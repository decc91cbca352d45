#include "sync/stop.h"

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
