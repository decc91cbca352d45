/* A thread that tells the pool where this process's task is, whatever that is doing. */
#include "process/child_side.h"

#include "os/interrupt.h"
#include "os/thread_start.h"
#include "state/guard.h"
#include "state/look.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>

enum { HOOK_MILLISECONDS = 50 };

static struct child_notes *notes;
static struct thread *main_thread;
static lua_State *_Atomic const *_Atomic running; /* NULL between tasks */
static struct look look;
static bool is_confined;

/* The kernel tells a sandboxed process nothing of its threads, but its task sleeps only in our own
 * waits, which a signal does not harm. */
static struct sighting *look_at_task(void)
{
    struct subject subject = subject_of(main_thread, running);
    struct sighting *sighting = NULL;
    free(atomic_exchange(&look.sighting, NULL));
    for (int i = 0; i < HOOK_MILLISECONDS && !sighting && running; i++) {
        if (is_confined || subject_is_running(&subject)) {
            look.is_wanted = true;
            pthread_kill(main_thread->id, interrupt_default_signal);
        } else if ((sighting = subject_read(&subject, false))) {
            break;
        }
        poll(NULL, 0, 1);
        sighting = atomic_exchange(&look.sighting, NULL);
    }
    look.is_wanted = false;
    return sighting || !running ? sighting : subject_read(&subject, true);
}

static void *keep_lookout(void *unused)
{
    sigset_t request;
    sigemptyset(&request);
    sigaddset(&request, LOOK_SIGNAL);
    platform_name_thread("tidepool-look");
    for (int signal_number; sigwait(&request, &signal_number) == 0; notes->answers++) {
        struct sighting *sighting = look_at_task();
        snprintf(notes->traceback, sizeof notes->traceback, "%s",
                 sighting ? sighting->traceback : "");
        snprintf(notes->waiting_for, sizeof notes->waiting_for, "%s",
                 sighting ? sighting->waiting_for : "");
        free(sighting);
    }
    return unused;
}

void lookout_start(struct child_notes *shared, bool is_sandboxed)
{
    sigset_t request;
    sigemptyset(&request);
    sigaddset(&request, LOOK_SIGNAL);
    pthread_sigmask(SIG_BLOCK, &request, NULL);
    notes = shared;
    main_thread = thread_self();
    is_confined = is_sandboxed;
    notes->is_listening = thread_start(keep_lookout, NULL, 256 << 10, SIGSEGV);
}

void lookout_follow(struct guard *guard)
{
    running = guard ? &guard->running : NULL;
    if (guard) {
        guard->look = &look;
    }
}
