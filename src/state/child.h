/* os.execute and io.popen for tasks. Each command gets a process group, which a stop kills, and
 * ordinary signal settings; the process's own are left alone. */
#pragma once

#include <lua.h>

struct guard;

void child_install(lua_State *L);

/* Safe in a signal handler. */
void children_kill(struct guard *guard);
