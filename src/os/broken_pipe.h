/* Turns SIGPIPE into EPIPE for a while, on a thread that is the application's. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

static inline sigset_t only_signal(int signal_number)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, signal_number);
    return only;
}

/* Gives the mask that the thread had. */
static inline sigset_t broken_pipe_hold(void)
{
    sigset_t only = only_signal(SIGPIPE);
    sigset_t previous;
    pthread_sigmask(SIG_BLOCK, &only, &previous);
    return previous;
}

/* Drops the signal if one `may_have_come`, and restores the mask. */
static inline void broken_pipe_release(const sigset_t *previous, bool may_have_come)
{
    sigset_t only = only_signal(SIGPIPE);
    sigset_t pending;
    /* FreeBSD keeps one for each write. */
    while (may_have_come && !sigismember(previous, SIGPIPE) && sigpending(&pending) == 0 &&
           sigismember(&pending, SIGPIPE)) {
        sigwait(&only, &(int){0});
    }
    pthread_sigmask(SIG_SETMASK, previous, NULL);
}
