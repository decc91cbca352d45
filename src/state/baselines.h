/* A task may have its own load of a module. It then needs to know how the script's began, to tell
 * what has been changed since: that is the module's *baseline*. Stack indices here are absolute. */
#pragma once

#include "transfer/homes.h"

/* As `require` finishes. */
void baseline_keep(lua_State *L, int name, int module, enum home_kind kind);
