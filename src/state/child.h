/* os.execute and io.popen for tasks. Each command gets a process group, which a stop kills, and
 * ordinary signal settings; the process's own are left alone. */
#pragma once

#include <lua.h>

struct guard;

void child_install(lua_State *L);

/* Frees what is left of the commands whose files Lua never finalized. */
void children_forget(struct guard *guard);

/* Safe in a signal handler. */
void children_kill(struct guard *guard);
