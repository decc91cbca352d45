#include "sync/spawn.h"

#include "base/platform.h"
#include "base/process.h"

#include <signal.h>

enum { HEADROOM = 32 << 20 }; /* address space that new threads leave to those that exist */

static struct exited_thread unjoined; /* under LOCK_EXITED_THREAD */

bool thread_start(void *(*body)(void *), void *argument, size_t stack_size, int interrupt_signal)
{
    pthread_attr_t attributes;
    if (!platform_make_room(stack_size + HEADROOM) || pthread_attr_init(&attributes) != 0) {
        return false;
    }
    /* The application's signals stay with its own threads, and SIGPIPE becomes EPIPE. */
    const int deliverable[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF, interrupt_signal};
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof deliverable / sizeof *deliverable; i++) {
        sigdelset(&blocked, deliverable[i]);
    }
    pthread_t id;
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    bool started = pthread_attr_setstacksize(&attributes, stack_size) == 0 &&
                   pthread_create(&id, &attributes, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

static struct exited_thread exchange_exited(struct exited_thread next)
{
    process_lock(LOCK_EXITED_THREAD);
    struct exited_thread previous = unjoined;
    unjoined = next;
    process_unlock(LOCK_EXITED_THREAD);
    return previous;
}

struct exited_thread thread_announce_exit(void)
{
    return exchange_exited((struct exited_thread){pthread_self(), process_generation(), true});
}

void thread_join(struct exited_thread exited)
{
    if (exited.present && !process_inherited(exited.generation)) {
        pthread_join(exited.id, NULL);
    }
}

void thread_join_last(void)
{
    thread_join(exchange_exited((struct exited_thread){0}));
}
