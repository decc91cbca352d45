/* Samples Lua stacks by processor time, for the whole process. The signal goes to the thread that
 * used the time, so no sleeper is woken. */
#pragma once

#include "os/buffer.h"
#include "os/thread.h"

#include <lua.h>
#include <stdint.h>

enum { SAMPLES_PER_SECOND = 250 };

/* `outside_tasks` is called in the signal handler, on a thread that runs no task. It returns false
 * if no Lua code runs there either. */
void profile_start(bool (*outside_tasks)(void));
void profile_stop(void);

/* For a hook: counts this thread's samples since the last call for L's stack, beneath `root`. */
void profile_record(lua_State *L, const char *root);

/* No hook runs inside a C call. If that is given up, its samples are taken from outside: from its
 * thread, or from the count that a worker process keeps up to date. */
unsigned profile_take_due(struct thread *thread);
void profile_show_unrecorded(atomic_uint *count);
void profile_record_unreturned(const char *root, const char *traceback, unsigned count);

/* A line for each stack: its frames from the outermost, with `;` between them, a space, and its
 * count. Taking them empties the profile, and adding counts those of a worker process. */
void profile_take_lines(struct buffer *text);
void profile_add_lines(const char *text);
