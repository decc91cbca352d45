/* Linked into a copy of the command. At exit it prints how often a lock of the whole process was
 * taken. Those of the trees of subtasks are not: each worker has its own. */
#include "os/forks.h"

#include <stdatomic.h>
#include <stdio.h>

static atomic_long taken;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void __real_global_lock(enum global_lock lock);

void __wrap_global_lock(enum global_lock lock)
{
    taken += lock < LOCK_TREE || lock >= LOCK_TREE + TREE_LOCKS;
    __real_global_lock(lock);
}
// NOLINTEND(bugprone-reserved-identifier)

__attribute__((destructor)) static void report(void)
{
    printf("%ld\n", (long)taken);
}
