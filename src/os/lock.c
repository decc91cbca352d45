#include "os/lock.h"

#include "os/spin.h"
#include "os/thread.h"

enum { LOCK_ROUNDS = 5, FIRST_BACKOFF = 24 };
enum { LOCK_FREE, LOCK_HELD, LOCK_CONTENDED };

FOR_ASSERTIONS(_Thread_local int locks_held;)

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
    for (int round = 0; round < LOCK_ROUNDS && has_cores_for(2); round++) {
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
    ASSERT(lock->holder != &locks_held);
    if (!try_lock(lock)) {
        contend(lock);
    }
    FOR_ASSERTIONS(lock->holder = &locks_held; locks_held++);
}

void lock_release_inner(struct lock *lock)
{
    ASSERT_HELD(lock);
    FOR_ASSERTIONS(lock->holder = NULL; locks_held--);
    if (atomic_exchange_explicit(&lock->word, LOCK_FREE, memory_order_release) == LOCK_CONTENDED) {
        platform_wake(&lock->word);
    }
}

void lock_release(struct lock *lock)
{
    lock_release_inner(lock);
    thread_send_wakes();
}
