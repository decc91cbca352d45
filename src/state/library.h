/* A task's standard library: Lua's own, with the parts replaced that could escape a stop, mix
 * output, or reach the whole process. */
#pragma once

#include <lauxlib.h>
#include <stdbool.h>

void library_open(lua_State *L);

/* Sets each function in the library's table, with what it replaces as its upvalue if `wraps`. */
void library_replace(lua_State *L, const char *library, const luaL_Reg *functions, int wraps);

/* Calls the replaced function with the same arguments, in this frame, so that errors name ours. */
static inline int library_call_replaced(lua_State *L)
{
    return lua_tocfunction(L, lua_upvalueindex(1))(L);
}

/* The generator behind math.random, to be given to library_reseed. */
struct generator {
    void *bytes;
    size_t size;
};
struct generator library_generator(lua_State *L);
void library_reseed(struct generator generator);

void control_install(lua_State *L);
void output_install(lua_State *L);
void modules_install(lua_State *L);
void sandbox_prepare(lua_State *L);
void sandbox_seal(lua_State *L);
void sandbox_restrict_load(lua_State *L); /* changes the arguments of `load` */
bool sandbox_removes(const char *global);
