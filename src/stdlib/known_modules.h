/* All that tidepool knows of particular C modules, for the sake of images: that loading them has no
 * effect outside the state, and what their objects own. Any other is loaded for each task. */
#pragma once

#include <lua.h>
#include <stdbool.h>

bool known_modules_include(const char *name);

/* For such a module, on top of the stack, just loaded. False if it is not a version that we know.
 */
bool known_modules_accept(lua_State *L, const char *name);

/* True for an object of theirs, which an image may hold. Its finalizer need not run. */
bool known_modules_own(lua_State *L, int object);

/* Readies a list of those, on top of the stack, for an image. Pushes the table for the next call.
 */
void known_modules_prepare(lua_State *L);

/* Gives the objects what they hold outside the state, for a task, or takes it away again. */
void known_modules_attach(lua_State *L, int prepared, bool attach);
