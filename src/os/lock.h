/* A mutex in one word, which shares a cache line with what it guards. Zeroed, it is free. */
#pragma once

#include "os/assertions.h"

#include <stdatomic.h>

struct lock {
    atomic_uint word;
    FOR_ASSERTIONS(const void *_Atomic holder;)
};

#ifdef TIDEPOOL_ASSERTIONS
extern _Thread_local int locks_held;
#endif
#define ASSERT_HELD(lock) ASSERT((lock)->holder == &locks_held)
#define ASSERT_NO_LOCK() ASSERT(locks_held == 0)

void lock_acquire(struct lock *lock);

/* Also makes the system calls for the wake-ups that were given under it. */
void lock_release(struct lock *lock);

/* For a lock taken inside another, whose release will send the wake-ups. */
void lock_release_inner(struct lock *lock);
