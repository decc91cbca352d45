/* SIGINT, SIGTERM and SIGHUP. The first cancels every task and raises an error in the script, so
 * that its <close> handlers run; if the script has not ended soon after, the process ends without
 * it. A second ends the process at once. */
#pragma once

#include "monitor/group.h"

#include <lua.h>

/* `before_forced_exit` runs on another thread. False if that cannot start. */
bool signals_watch(lua_State *L, struct pool_group *group,
                   void (*before_forced_exit)(struct pool_group *));

/* The state is about to close, and must not get a hook any more. */
void signals_forget_state(void);

/* 128 + the signal, or 0 if none came. */
int signals_exit_status(void);
