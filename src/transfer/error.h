/* The error tables that scripts see: kind, message, traceback and value. */
#pragma once

#include "os/assertions.h"
#include "os/buffer.h"
#include "os/outcome.h"

#include <lua.h>

void error_push_metatable(lua_State *L);
bool error_is_metatable(lua_State *L, int index);

/* Replaces the message on top of the stack with an error that has the current traceback. */
void error_wrap(lua_State *L, enum outcome kind);

/* Formats as lua_pushfstring does. */
_Noreturn void error_raise(lua_State *L, enum outcome kind, const char *format, ...);
_Noreturn void error_raise_memory(lua_State *L);

/* lua_error, for compilers that must know it does not return. */
_Noreturn void error_throw(lua_State *L);

/* luaL_checkstack, which would call running out of memory a stack overflow. */
void error_need_stack(lua_State *L, int slots);

/* The error that this state's task is being stopped with: the first leaves it on the stack, and the
 * second pushes it, or nil if it has not been raised. */
void error_set_stop(lua_State *L);
int error_push_stop(lua_State *L);

/* Raises the error on top of the stack again if it is the stop. */
void error_pass_on_stop(lua_State *L);

/* lua_pcall for a user's code: false with an error pushed, but raises a stop or a memory error. */
bool error_try_call(lua_State *L, int arguments, int results);

/* OUTCOME_OK if the value is not one of these errors. */
enum outcome error_kind(lua_State *L, int index);

/* Whether the value reads as what lua5.4 or the command raises for Ctrl-C. */
bool error_is_interruption(lua_State *L, int index);

/* Pushes the text of anything that may have been raised. May call __tostring. */
const char *error_push_text(lua_State *L, int index);

/* A line of a traceback, from lua_getinfo's "Sln". Empty for a frame that is not shown. */
enum { MAX_FRAMES = 24, FRAME_SIZE = 2 * LUA_IDSIZE + 256 };
void error_describe_frame(lua_State *L, int level, const lua_Debug *frame, char line[FRAME_SIZE]);

/* Not if it is of tidepool's Lua code, or a C function that this has called. */
bool error_frame_is_shown(lua_State *L, int level, const lua_Debug *frame);
bool error_is_in_built_in(lua_State *L); /* for a message handler */

/* Pushes the frames from `level` up, without tidepool's own. */
void error_push_traceback(lua_State *L, int level);

/* Whether a function's source is that of the Lua built into the library. */
#define BUILT_IN_SOURCE "=tidepool:"
static inline bool is_built_in(const char *source)
{
    return strncmp(source, BUILT_IN_SOURCE, sizeof BUILT_IN_SOURCE - 1) == 0;
}
