/* A mutex in one word, which shares a cache line with what it guards. Zeroed, it is free. */
#pragma once

#include <stdatomic.h>

struct lock {
    atomic_uint word;
};

void lock_acquire(struct lock *lock);

/* Also makes the system calls for the wake-ups that were given under it. */
void lock_release(struct lock *lock);

/* For a lock taken inside another, whose release will send the wake-ups. */
void lock_release_inner(struct lock *lock);
