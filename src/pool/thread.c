#include "pool/thread.h"

#include "base/process.h"

#include <sched.h>
#include <signal.h>

enum {
    LUA_STACK_NEED = 640 << 10, /* Lua's own limit on C calls takes up to 453 KiB */
    HEADROOM = 32 << 20,        /* address space that new threads leave to those that exist */
    PAUSE_ROUNDS = 48,
    YIELD_ROUNDS = 48,
    LOCK_ROUNDS = 5,
    FIRST_BACKOFF = 24,
    DEFERRED_WAKES = 8,
    SLOW_YIELD = 500 * MICROSECOND,
    LONGEST_REST = 250 * MILLISECOND
};

THREAD_LOCAL struct thread *thread_current;

static THREAD_LOCAL struct thread adopted;
static THREAD_LOCAL atomic_uint *deferred[DEFERRED_WAKES];
static THREAD_LOCAL int deferred_count;
static THREAD_LOCAL int64_t rest, rests_until; /* from yielding */

static struct remains unjoined; /* under LOCK_REAPER */

struct thread *thread_adopt(void)
{
    thread_current = &adopted;
    return &adopted;
}

bool thread_has_stack_for_lua(void)
{
    struct thread *self = thread_self();
    if (!self->stack_floor) {
        self->stack_floor = platform_stack_floor(); /* few workers ever ask */
    }
    return self->stack_floor &&
           (uintptr_t)__builtin_frame_address(0) > self->stack_floor + LUA_STACK_NEED;
}

static void send_deferred_wakes(void)
{
    while (deferred_count > 0) {
        platform_wake(deferred[--deferred_count]);
    }
}

void thread_wake(struct thread *thread)
{
    if (atomic_exchange(&thread->park, THREAD_WOKEN) != THREAD_ASLEEP) {
        return;
    }
    if (deferred_count == DEFERRED_WAKES) {
        send_deferred_wakes();
    }
    deferred[deferred_count++] = &thread->park;
}

void thread_note_signal(struct thread *self)
{
    atomic_store(&self->signalled, true);
    atomic_store(&self->park, THREAD_WOKEN);
}

enum park_result thread_park(struct thread *self, int64_t deadline)
{
    enum park_result result = PARK_TIMED_OUT;
    unsigned awake = THREAD_AWAKE;
    atomic_fetch_add_explicit(&self->sleeps, 1, memory_order_relaxed);
    if (atomic_compare_exchange_strong(&self->park, &awake, THREAD_ASLEEP)) {
        while (atomic_load(&self->park) == THREAD_ASLEEP && clock_now() < deadline) {
            if (!platform_sleep(&self->park, THREAD_ASLEEP, deadline)) {
                result = PARK_SIGNALLED;
                break;
            }
        }
    }
    bool woken = atomic_exchange(&self->park, THREAD_AWAKE) == THREAD_WOKEN;
    return woken && result != PARK_SIGNALLED ? PARK_WOKEN : result;
}

/* With one core, whoever we wait for cannot run while we spin. */
static bool has_other_cores(void)
{
    static atomic_size_t cores;
    size_t known = atomic_load_explicit(&cores, memory_order_relaxed);
    if (known == 0) {
        known = platform_cores();
        atomic_store_explicit(&cores, known, memory_order_relaxed);
    }
    return known > 1;
}

/* A yield to another program's busy thread lasts its whole time slice, whereas a sleeper gets the
 * core back when it is woken. So slow yields earn a rest from yielding, longer each time. */
static bool yield(int64_t now)
{
    if (now < rests_until || sched_yield() != 0) {
        return false;
    }
    int64_t after = clock_now();
    if (after - now > SLOW_YIELD) {
        bool is_repeat = now - rests_until < 4 * (after - now);
        rest = is_repeat ? time_min(4 * rest, LONGEST_REST) : SLOW_YIELD;
        rests_until = after + rest;
    }
    return true;
}

void spin_resume_yielding(void)
{
    rests_until = 0;
}

bool spin(struct spinner *spinner)
{
    unsigned round = spinner->rounds++;
    if (round == 0 && spinner->deadline != FOREVER && clock_now() >= spinner->deadline) {
        return false;
    }
    if (round < PAUSE_ROUNDS) {
        if (has_other_cores()) {
            platform_pause();
        }
        return true;
    }
    if (round >= PAUSE_ROUNDS + YIELD_ROUNDS) {
        return false;
    }
    int64_t now = clock_now();
    if (round == PAUSE_ROUNDS) {
        spinner->deadline = time_min(spinner->deadline, now + 50 * MICROSECOND);
    }
    return now < spinner->deadline && yield(now);
}

bool thread_spin(struct thread *self, int64_t deadline)
{
    struct spinner spinner = {.deadline = deadline};
    while (atomic_load_explicit(&self->park, memory_order_relaxed) != THREAD_WOKEN) {
        if (!spin(&spinner)) {
            return false;
        }
    }
    return true;
}

enum { LOCK_FREE, LOCK_HELD, LOCK_CONTENDED };

static bool try_lock(struct lock *lock)
{
    unsigned expected = LOCK_FREE;
    return atomic_compare_exchange_strong_explicit(&lock->word, &expected, LOCK_HELD,
                                                   memory_order_acquire, memory_order_relaxed);
}

/* Locks are held for well under the price of sleeping. Backing off further each time lets the
 * holder keep what the lock guards in its own cache. */
static void contend(struct lock *lock)
{
    for (int round = 0; round < LOCK_ROUNDS && has_other_cores(); round++) {
        for (int i = 0; i < FIRST_BACKOFF << round; i++) {
            platform_pause();
        }
        if (atomic_load_explicit(&lock->word, memory_order_relaxed) == LOCK_FREE &&
            try_lock(lock)) {
            return;
        }
    }
    while (atomic_exchange_explicit(&lock->word, LOCK_CONTENDED, memory_order_acquire)) {
        platform_sleep(&lock->word, LOCK_CONTENDED, FOREVER);
    }
}

void lock_acquire(struct lock *lock)
{
    if (!try_lock(lock)) {
        contend(lock);
    }
}

void lock_release_inner(struct lock *lock)
{
    if (atomic_exchange_explicit(&lock->word, LOCK_FREE, memory_order_release) == LOCK_CONTENDED) {
        platform_wake(&lock->word);
    }
}

void lock_release(struct lock *lock)
{
    lock_release_inner(lock);
    send_deferred_wakes();
}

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

static struct remains exchange_remains(struct remains next)
{
    process_lock(LOCK_REAPER);
    struct remains previous = unjoined;
    unjoined = next;
    process_unlock(LOCK_REAPER);
    return previous;
}

struct remains thread_offer_remains(void)
{
    return exchange_remains((struct remains){pthread_self(), process_generation(), true});
}

void thread_bury(struct remains remains)
{
    if (remains.present && !process_inherited(remains.generation)) {
        pthread_join(remains.id, NULL);
    }
}

void thread_reap(void)
{
    thread_bury(exchange_remains((struct remains){0}));
}
