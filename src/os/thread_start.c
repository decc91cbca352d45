#include "os/thread_start.h"

#include "os/forks.h"
#include "os/platform.h"

#include <signal.h>

enum { HEADROOM = 32 << 20 }; /* address space that new threads leave to those that exist */

static struct exited_thread unjoined; /* under LOCK_EXITED_THREAD */

static THREAD_LOCAL void *own_stack; /* if it is from the heap, for whoever joins this thread */
static THREAD_LOCAL bool has_announced_exit;

/* At the far end of such a stack. */
struct start {
    void *(*body)(void *);
    void *argument;
};

static void *start_on_own_stack(void *stack)
{
    struct start start = *(struct start *)stack;
    own_stack = stack;
    return start.body(start.argument);
}

static bool create(pthread_attr_t *attributes, struct start start, size_t stack_size)
{
    pthread_t id;
    if (platform_make_room(stack_size + HEADROOM)) {
        return pthread_attr_setstacksize(attributes, stack_size) == 0 &&
               pthread_create(&id, attributes, start.body, start.argument) == 0;
    }
    struct start *stack = platform_stack_from_heap(stack_size, HEADROOM);
    if (stack) {
        *stack = start;
    }
    if (!stack || pthread_attr_setstack(attributes, stack, stack_size) != 0 ||
        pthread_create(&id, attributes, start_on_own_stack, stack) != 0) {
        platform_free_stack(stack);
        return false;
    }
    return true;
}

bool thread_start(void *(*body)(void *), void *argument, size_t stack_size, int interrupt_signal)
{
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes) != 0) {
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
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    bool started = create(&attributes, (struct start){body, argument}, stack_size);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

static struct exited_thread exchange_exited(struct exited_thread next)
{
    global_lock(LOCK_EXITED_THREAD);
    struct exited_thread previous = unjoined;
    unjoined = next;
    global_unlock(LOCK_EXITED_THREAD);
    return previous;
}

struct exited_thread thread_take_self(void)
{
    return (struct exited_thread){pthread_self(), fork_generation(), true, own_stack};
}

struct exited_thread thread_announce_exit(void)
{
    has_announced_exit = true;
    return exchange_exited(thread_take_self());
}

void thread_join(struct exited_thread exited)
{
    if (exited.present && !is_from_before_fork(exited.generation)) {
        pthread_join(exited.id, NULL);
        platform_free_stack(exited.stack);
    }
}

/* A pool's last thread may close another pool, which an actor's state owns. The last thread is then
 * that thread itself, or one that is waiting to join it. */
void thread_join_last(void)
{
    if (!has_announced_exit) {
        thread_join(exchange_exited((struct exited_thread){0}));
    }
}
