/* SIGINT, SIGTERM and SIGHUP. The first cancels every task and raises an error in the script, so
 * that its <close> handlers run; if the script has not ended soon after, the process ends without
 * it. A second ends the process at once.
 *
 * With a grace, the first SIGINT or SIGTERM only stops new work, and the rest follows when accepted
 * work has finished or the grace is over. */
#pragma once

#include "monitor/group.h"

#include <lua.h>

/* `before_forced_exit` runs on another thread. False if that cannot start. */
bool signals_watch(lua_State *L, struct pool_group *group, int64_t grace,
                   void (*before_forced_exit)(struct pool_group *));

/* The state is about to close, and must not get a hook any more. */
void signals_forget_state(void);

bool signals_are_in_grace(void);

/* 128 + the signal, or 0 if none came. */
int signals_exit_status(void);
