/* What tidepool knows of a thread, and the way one thread wakes another.
 *
 * A waiter lists itself under some lock, lets go, and parks. A wake-up that comes first is kept
 * for the next park, so none is lost; a stale one is harmless, since every waiter checks again. */
#pragma once

#include "os/clock.h"
#include "os/platform.h"

#include <pthread.h>

struct stop_token;
struct task;

enum park_result { PARK_WOKEN, PARK_TIMED_OUT, PARK_SIGNALLED };
enum { THREAD_AWAKE, THREAD_WOKEN, THREAD_ASLEEP };

struct thread {
    atomic_uint park;
    atomic_uint sleeps;          /* shows an observer that it has not stirred between two looks */
    atomic_bool waits_untimed;   /* only another thread can end its sleep */
    atomic_bool signal_expected; /* the next interrupt signal is ours, not the application's */
    atomic_uint samples_due;     /* of a profile, until a hook records them */

    /* Set before it begins a task. */
    pthread_t id;
    long number;
    bool is_worker;

    /* Written only by the thread itself and its signal handler. */
    struct stop_token *_Atomic stop; /* of the innermost task that it runs */
    atomic_bool signalled;           /* see thread_note_signal */
    uintptr_t stack_limit;           /* no Lua state starts below it; 0 until it is needed */
    const char *waiting_for;         /* while it is in a wait: in a few words */
    const char *awaited_name;        /* and the name, if that is a task */
    const struct task *awaited;      /* while it sleeps for one task; for a warning */
    int depth;                       /* tasks on its stack */

    /* If set, it parks for the rest of a wait that has no deadline and has lasted LONG_WAIT. */
    enum park_result (*wait_long)(struct thread *self);

    /* If set, it is asked ten times a second during a sleep. False ends the sleep as a wake-up. */
    bool (*may_sleep_on)(void);
};

#define LONG_WAIT SECOND

extern THREAD_LOCAL struct thread *thread_current;
void thread_attach(struct thread *self); /* makes it the calling thread's */
struct thread *thread_adopt(void);       /* the same, for an application's thread */

static inline struct thread *thread_self(void)
{
    return thread_current ? thread_current : thread_adopt();
}

/* What it waits for, or "". For the thread itself, or for platform_call_apart. */
void thread_describe_wait(const struct thread *thread, char *text, size_t size);

/* Call it before an application's thread runs a task, when it is in none yet. */
void thread_borrow_stack(struct thread *self);

/* True if the stack has room for all that one more Lua state may put on it. */
bool thread_has_stack_for_lua(void);

/* At the start of a thread of ours, for a system that does not tell where a stack is. */
void thread_note_stack(size_t size);

/* Call it under the lock that lists `thread`. The system call waits until lock_release. */
void thread_wake(struct thread *thread);
void thread_send_wakes(void);

/* For a signal handler on that thread. A signal by itself ends only a sleep that has begun; this
 * makes a wait that is still on its way to sleep answer WAIT_SIGNALLED too. */
void thread_note_signal(struct thread *self);

enum park_result thread_park(struct thread *self, int64_t deadline);

/* Spins until woken, and leaves the wake-up for thread_park. False if none came. */
bool thread_spin(struct thread *self, int64_t deadline);
