/* The few locks that the whole process shares, kept usable across fork. */
#pragma once

#include <stdbool.h>

enum { TREE_LOCKS = 32 };

/* Nothing else is locked while one of these is held, but for the first two. */
enum process_lock {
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
    PROCESS_LOCK_COUNT
};

void process_lock(enum process_lock lock);
void process_unlock(enum process_lock lock);

/* Changes in the child of a fork. An object that has threads or a lock notes it at creation. */
unsigned process_generation(void);

extern unsigned process_forks;

/* True for an object from before a fork: its threads are gone and its lock may be held. */
static inline bool process_inherited(unsigned generation)
{
    return generation != process_forks;
}
