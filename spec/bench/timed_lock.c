/* Linked into a copy of the command. At exit it prints the seconds for which locks were held, and
 * the processor time of the process, both without the cost of reading the clock. */
#include "os/lock.h"
#include "os/thread.h"

#include <stdio.h>

static atomic_llong held, holds;
static THREAD_LOCAL int64_t acquired_at;
static THREAD_LOCAL int depth;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void __real_lock_acquire(struct lock *lock);
void __real_lock_release(struct lock *lock);
void __real_lock_release_inner(struct lock *lock);

void __wrap_lock_acquire(struct lock *lock)
{
    __real_lock_acquire(lock);
    if (depth++ == 0) {
        acquired_at = clock_now();
    }
}

void __wrap_lock_release_inner(struct lock *lock)
{
    depth--;
    __real_lock_release_inner(lock);
}

void __wrap_lock_release(struct lock *lock)
{
    int64_t span = clock_now() - acquired_at;
    __real_lock_release(lock);
    if (--depth == 0) {
        held += span;
        holds++;
    }
}
// NOLINTEND(bugprone-reserved-identifier)

__attribute__((destructor)) static void report(void)
{
    enum { READINGS = 1000000 };
    double processor = (double)clock() / CLOCKS_PER_SEC;
    int64_t began = clock_now();
    for (int i = 0; i < READINGS; i++) {
        clock_now();
    }
    double readings = (double)holds * span_to_seconds(clock_now() - began) / READINGS;
    printf("%g %g\n", span_to_seconds(held) - readings, processor - 2 * readings);
}
