/* A task may have its own load of a module. It then needs to know how the script's began, to tell
 * what has been changed since: that is the module's *baseline*. Stack indices here are absolute. */
#pragma once

#include "transfer/homes.h"

/* As `require` stores the module. */
void baseline_keep(lua_State *L, int name, int module, enum home_kind kind);

/* For one that stores itself as it loads, and so has none. Its home tells it from a stub. */
void baseline_note_missing(lua_State *L, int module);

bool module_is_being_required(lua_State *L, int name);
