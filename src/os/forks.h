/* The few locks that the whole process shares, kept usable across fork. */
#pragma once

#include <stdbool.h>

enum { TREE_LOCKS = 32 };

/* Nothing else is locked while one of these is held, but for the first two. */
enum global_lock {
    LOCK_SUBSCRIPTIONS,
    LOCK_TREE, /* and those after it: a task and all its subtasks share one */
    LOCK_PENDING_CANCELS = LOCK_TREE + TREE_LOCKS,
    LOCK_UNREAD,
    LOCK_POOLS,
    LOCK_TRACE,
    LOCK_BYTECODE,
    LOCK_SIGNALS,
    LOCK_EXITED_THREAD,
    LOCK_CONSOLE,
    LOCK_COMMANDS,
    LOCK_VERDICTS,
    LOCK_SURROUNDINGS,
    LOCK_APPEND,
    LOCK_REGIONS,
    LOCK_ACTORS,
    LOCK_PROFILE,
    GLOBAL_LOCK_COUNT
};

void global_lock(enum global_lock lock);
void global_unlock(enum global_lock lock);

/* Changes in the child of a fork. An object that has threads or a lock notes it at creation. */
unsigned fork_generation(void);

extern unsigned forks_so_far;

/* True for an object from before a fork: its threads are gone and its lock may be held. */
static inline bool is_from_before_fork(unsigned generation)
{
    return generation != forks_so_far;
}
