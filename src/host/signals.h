/* SIGINT and SIGTERM. The first cancels every task and raises an error in the script, so that its
 * <close> handlers run; if the script has not ended soon after, the process ends without it. A
 * second ends the process at once. */
#pragma once

#include "pool/domain.h"

#include <lua.h>

/* `before_forced_exit` runs on another thread. */
void signals_watch(lua_State *L, struct domain *domain,
                   void (*before_forced_exit)(struct domain *));

/* The state is about to close, and must not get a hook any more. */
void signals_forget_state(void);

/* 128 + the signal, or 0 if none came. */
int signals_exit_status(void);
