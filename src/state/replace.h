/* Putting our functions in the place of Lua's. */
#pragma once

#include <lauxlib.h>
#include <lua.h>
#include <stdbool.h>

/* Sets each function in the library's table, with what it replaces as its upvalue if `wraps`.
 * LUA_FILEHANDLE stands for the methods of files. A script keeps whatever it has removed or
 * replaced itself. */
void library_replace(lua_State *L, const char *library, const luaL_Reg *functions, bool wraps);

/* Calls the replaced function with the same arguments, in this frame, so that errors name ours. */
static inline int library_call_replaced(lua_State *L)
{
    return lua_tocfunction(L, lua_upvalueindex(1))(L);
}

/* os.execute and io.popen, for tasks and for the script, by way of state/commands.h. */
void shell_install(lua_State *L);
const struct command *shell_command_of(const luaL_Stream *stream); /* or NULL */

/* print and write whose text other threads cannot cut into, and that stay above a
 * progress bar. */
void output_install(lua_State *L);

/* io.open, as a function that wraps it. A file that is appended to is written in whole lines, since
 * other tasks may have it open too. */
int output_open(lua_State *L);

/* known_modules.c: takes the place of those functions of known modules that cannot run on two
 * threads at once, or that start something which a stop must end. */
/* The module's name is at 2, and the module at 3 and on top of the stack. */
int thread_safety_adapt(lua_State *L);

/* luv.c: keeps luv from ending the process. By itself it calls `exit` when a callback raises, which
 * a stop does too. In a task, such an error fails that task and ends its loop. */
/* The module and the path of its library are on top of the stack, and stay there. */
void luv_adopt(lua_State *L);

/* Before an adopted state closes. luv would free a handle that is still closing, and then use it.
 */
int luv_finish_closing(lua_State *L);

/* Stands in for uv.spawn, so that a stop ends the command. */
int luv_spawn(lua_State *L);

/* Stands in for uv.run, which would keep a stop to itself. */
int luv_run(lua_State *L);

/* late_files.c: lua does not finalize what a finalizer makes while the state closes. A process
 * flushes such a file when it exits, but a task would lose its text and keep its descriptor. */
void late_files_install(lua_State *L);
void late_files_close(lua_State *L);
