/* What tidepool knows of a thread, and the way one thread wakes another.
 *
 * A waiter lists itself under some lock, lets go, and parks. A wake-up that comes first is kept
 * for the next park, so none is lost; a stale one is harmless, since every waiter checks again. */
#pragma once

#include "base/clock.h"
#include "base/platform.h"

#include <pthread.h>

struct domain;
struct task;
struct worker;

enum { THREAD_AWAKE, THREAD_WOKEN, THREAD_ASLEEP };

struct thread {
    atomic_uint park;
    atomic_uint sleeps;          /* shows an observer that it has not stirred between two looks */
    atomic_bool waits_untimed;   /* only another thread can end its sleep */
    atomic_bool signal_expected; /* the next interrupt signal is ours, not the application's */
    pthread_t id;                /* set before it begins a task */

    /* Touched only by the thread itself and its signal handler. */
    struct task *_Atomic task; /* the innermost one that it runs */
    atomic_bool signalled;     /* see thread_note_signal */
    struct worker *worker;     /* NULL on an application's thread */
    uintptr_t stack_floor;     /* 0 until it is needed */
    struct domain *sole_waker; /* if set, only this domain's tasks can end its waits */
    int depth;                 /* tasks on its stack */
};

extern THREAD_LOCAL struct thread *thread_current;
struct thread *thread_adopt(void);

static inline struct thread *thread_self(void)
{
    return thread_current ? thread_current : thread_adopt();
}

static inline struct task *thread_task(void)
{
    return thread_current ? atomic_load_explicit(&thread_current->task, memory_order_relaxed)
                          : NULL;
}

/* True if the stack has room for all that one more Lua state may put on it. */
bool thread_has_stack_for_lua(void);

/* Call it under the lock that lists `thread`. The system call waits until lock_release. */
void thread_wake(struct thread *thread);

/* For a signal handler on that thread. A signal by itself ends only a sleep that has begun; this
 * makes a wait that is still on its way to sleep answer WAIT_SIGNALLED too. */
void thread_note_signal(struct thread *self);

enum park_result { PARK_WOKEN, PARK_TIMED_OUT, PARK_SIGNALLED };
enum park_result thread_park(struct thread *self, int64_t deadline);

/* A short busy wait, which spares two system calls when the answer is microseconds away:
 * `while (!ready && spin(&spinner))`. */
struct spinner {
    int64_t deadline;
    unsigned rounds;
};
bool spin(struct spinner *spinner);

/* After a slow yield this thread's spins stop short, unless it says that the time was well spent.
 */
void spin_resume_yielding(void);

/* Spins until woken, and leaves the wake-up for thread_park. False if none came. */
bool thread_spin(struct thread *self, int64_t deadline);

/* A mutex in one word, which shares a cache line with what it guards. Zeroed, it is free. */
struct lock {
    atomic_uint word;
};
void lock_acquire(struct lock *lock);
void lock_release(struct lock *lock);

/* For a lock taken inside another, whose release will send the wake-ups. */
void lock_release_inner(struct lock *lock);

/* Starts a joinable thread in which only faults and `interrupt_signal` are deliverable. */
bool thread_start(void *(*body)(void *), void *argument, size_t stack_size, int interrupt_signal);

/* An ending thread offers itself for joining, and must then join the one that it displaced. So at
 * most one ended thread is ever unjoined, and thread_reap joins that. */
struct remains {
    pthread_t id;
    unsigned generation;
    bool present;
};
struct remains thread_offer_remains(void);
void thread_bury(struct remains remains);
void thread_reap(void);
