/* What the code assumes. Only test builds check it, since the library itself must never abort. */
#pragma once

#ifdef TIDEPOOL_ASSERTIONS
#include <assert.h>
#define ASSERT(condition) assert(condition)
#define FOR_ASSERTIONS(code) code
#else
#define ASSERT(condition) ((void)0)
#define FOR_ASSERTIONS(code)
#endif

/* For a function that promises how it changes the height of a Lua stack. */
#define NOTE_STACK(L) FOR_ASSERTIONS(const int noted_height = lua_gettop(L))
#define ASSERT_STACK(L, change) ASSERT(lua_gettop(L) == noted_height + (change))
