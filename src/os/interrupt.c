#include "os/interrupt.h"

#include "os/forks.h"
#include "os/stop.h"
#include "os/text.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>

#ifdef TIDEPOOL_THREAD_SANITIZER
#include <sanitizer/tsan_interface.h>
#define DEFAULT_SIGNAL SIGSYS /* others are held back until a call that a Lua loop never makes */
/* So this one can arrive while the sanitizer changes the thread's clock. An atomic operation that
 * it saw in the handler would corrupt that clock. It sees none between these two calls. */
#define HANDLER __attribute__((no_sanitize_thread))
#define UNOBSERVED(call)                                                                           \
    (__tsan_mutex_pre_signal(NULL, 0), (call), __tsan_mutex_post_signal(NULL, 0))
#else
#define DEFAULT_SIGNAL SIGURG /* ignored by default, and hardly used */
#define HANDLER
#define UNOBSERVED(call) (call)
#endif

const int interrupt_default_signal = DEFAULT_SIGNAL;

enum { SIGNAL_COUNT = 65 };

static struct sigaction displaced[SIGNAL_COUNT]; /* written under LOCK_SIGNALS, before use */

static void pass_on(int signal_number, siginfo_t *info, void *context)
{
    const struct sigaction *action = &displaced[signal_number];
    if (action->sa_handler == SIG_DFL || action->sa_handler == SIG_IGN) {
        return;
    }
    if (action->sa_flags & SA_SIGINFO) {
        action->sa_sigaction(signal_number, info, context);
    } else {
        action->sa_handler(signal_number);
    }
}

HANDLER static void handle(int signal_number, siginfo_t *info, void *context)
{
    struct thread *self = thread_current;
    if (!self || !atomic_exchange(&self->signal_expected, false)) {
        pass_on(signal_number, info, context);
        return;
    }
    int saved_errno = errno;
    const struct stop_token *stop = stop_current();
    if (stop && stop->interrupt) { /* it may also be asked for a look */
        UNOBSERVED(stop->interrupt());
    }
    errno = saved_errno;
}

bool interrupt_can_use(int signal_number)
{
    static const int reserved[] = {SIGKILL, SIGSTOP, SIGSEGV, SIGBUS, SIGFPE,
                                   SIGILL,  SIGABRT, SIGPIPE, SIGCHLD};
    for (size_t i = 0; i < sizeof reserved / sizeof *reserved; i++) {
        if (signal_number == reserved[i]) {
            return false;
        }
    }
    return signal_number < SIGNAL_COUNT &&
           sigaction(signal_number, NULL, &(struct sigaction){0}) == 0;
}

int interrupt_named_signal(void)
{
    const char *name = getenv("TIDEPOOL_SIGNAL");
    if (!name || !*name) {
        return DEFAULT_SIGNAL;
    }
    int number = signal_named(name);
    return interrupt_can_use(number) ? number : 0;
}

int interrupt_install(int signal_number)
{
    static bool installed[SIGNAL_COUNT];
    signal_number = signal_number ? signal_number : interrupt_named_signal();
    signal_number = signal_number ? signal_number : DEFAULT_SIGNAL;
    struct sigaction current;
    global_lock(LOCK_SIGNALS);
    sigaction(signal_number, NULL, &current);
    /* A handler set since ours may pass signals on to ours, and must not be called back. */
    if (!installed[signal_number] || current.sa_handler == SIG_DFL ||
        current.sa_handler == SIG_IGN) {
        /* Go, for one, runs on small stacks, and insists on SA_ONSTACK. */
        struct sigaction ours = {.sa_sigaction = handle,
                                 .sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK};
        sigemptyset(&ours.sa_mask);
        displaced[signal_number] = current;
        installed[signal_number] = sigaction(signal_number, &ours, NULL) == 0;
    }
    global_unlock(LOCK_SIGNALS);
    return signal_number;
}

void interrupt_send(struct thread *thread, int signal_number)
{
    if (!atomic_exchange(&thread->signal_expected, true)) {
        pthread_kill(thread->id, signal_number);
    }
}

bool interrupt_send_again(struct thread *thread, int signal_number)
{
    struct sigaction current;
    interrupt_install(signal_number);
    pthread_kill(thread->id, signal_number);
    return sigaction(signal_number, NULL, &current) == 0 && current.sa_sigaction == handle;
}

void interrupt_flush(struct thread *self)
{
    if (atomic_load(&self->signal_expected)) {
        sigset_t mask;
        pthread_sigmask(SIG_BLOCK, NULL, &mask);
    }
}
