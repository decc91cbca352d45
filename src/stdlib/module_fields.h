/* A module's settings as text, so that two states can compare them: for each field, and for each
 * field of a small table in it, a key and a value, both ended by a NUL. */
#pragma once

#include "base/buffer.h"

#include <lua.h>

/* Of the table on top of the stack. Never raises. False if it has too many fields to compare. */
bool module_fields_describe(lua_State *L, struct buffer *fields);

/* The value of `key`, or "nil". */
const char *module_fields_find(const char *fields, size_t size, const char *key);
