/* Stops the Lua code of a task, and holds it to its memory limit.
 *
 * Tasks run with no hook. A stop signals the thread, and the handler sets a hook on the coroutine
 * that is running; the hook raises. pcall and its kin (control.c) raise again on the way out, so
 * only <close> handlers run, until the clean-up time is over and every instruction raises. */
#pragma once

#include "os/stop.h"
#include "state/arena.h"
#include "state/look.h"

#include <lua.h>

struct guard {
    /* Read by the signal handler. */
    lua_State *_Atomic running; /* NULL while no Lua code could be stopped */
    atomic_bool has_commands;
    void (*_Atomic wake)(void *data); /* ends a wait inside a C module; may be NULL */
    void *wake_data;
    struct stop_token *stop; /* NULL while a retiring worker closes its state */

    struct guard *outer; /* of the task that runs this one in place */
    struct meter *meter;
    size_t allowance;    /* most that `meter` may show of live data */
    unsigned generation; /* of the process in which it was made */
    int coroutine_depth;
    bool sandboxed;
    bool closing;    /* the state's last finalizers are running */
    bool memory_due; /* the hook is to weigh the live data */

    atomic_bool may_look;  /* the task's own code runs, and not a preparation that has a hook */
    struct look *look;     /* its stop token's, unless a worker process has its own */
    const char *pool_name; /* for a profile */
    struct borrowed_hook displaced;
};

extern THREAD_LOCAL struct guard *guard_current;

static inline bool in_sandbox(void)
{
    return guard_current && guard_current->sandboxed;
}

static inline bool guard_is_stopping(const struct guard *guard)
{
    return guard->stop && stop_reason(guard->stop) != OUTCOME_OK;
}

static inline bool guard_is_cleaning_up(const struct guard *guard)
{
    return guard->stop && stop_is_cleaning_up(guard->stop);
}

void guard_enter(struct guard *guard, struct stop_token *stop);
void guard_leave(struct guard *guard);

/* Says which coroutine runs from now on, and returns the one that did. */
lua_State *guard_switch(struct guard *guard, lua_State *L);

/* Has the hook called soon. False if no task's own code runs. Safe in a signal handler. */
bool guard_borrow_hook(void);

/* Sets the hook, and ends child processes, if the task is to stop. It also borrows the hook if a
 * look is wanted. Safe in a signal handler. */
void guard_interrupt(void);

static inline void guard_on_interrupt(struct guard *guard, void (*wake)(void *), void *data)
{
    guard->wake = NULL;
    guard->wake_data = data;
    guard->wake = wake;
}

/* Lets the live data grow by `limit` bytes from `baseline`. */
void guard_limit_memory(struct guard *guard, size_t baseline, size_t limit);

/* Stops the task if its live data is over the limit. */
void guard_settle_memory(lua_State *L);

/* Raises the error that the current task is stopped with. */
_Noreturn void guard_raise(lua_State *L);

/* Fails the task with a message and, above it on the stack, a value. No pcall keeps it. */
_Noreturn void guard_fail(lua_State *L, enum outcome kind);

/* A message handler for code that C calls and must return to. Unless the task is being stopped
 * already, it makes the error the one that a stop with OUTCOME_ERROR will raise. */
int guard_fail_later(lua_State *L);
