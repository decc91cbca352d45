/* What every state has: Lua's libraries, their fields, and the registry. Each has a fixed number,
 * so an original `print` arrives as the other side's own, whatever either has stored under that
 * name.
 */
#pragma once

#include <lua.h>
#include <stdbool.h>

/* The tables come first. Those up to STD_LIBRARIES have standard fields. */
enum {
    STD_STRING_METATABLE = 1,
    STD_STRING,
    STD_GLOBALS,
    STD_TABLE,
    STD_MATH,
    STD_OS,
    STD_COROUTINE,
    STD_UTF8,
    STD_IO, /* a sandbox has none of the others */
    STD_DEBUG,
    STD_FILE_METATABLE,
    STD_FILE_METHODS,
    STD_PACKAGE,
    STD_SEARCHERS,
    STD_LIBRARIES = STD_SEARCHERS,
    STD_LOADED,
    STD_PRELOAD,
    STD_TYPES, /* no table: it stands for the metatables of whole types, and io.output() */
    STD_REGISTRY,
    STD_MAIN_THREAD,
    STD_FIRST_FIELD
};

/* Notes the state's own. Those of a task are as it has them now. Of a script's, only those count
 * that are still Lua's. */
void standard_capture(lua_State *L, bool is_for_a_task);

/* Pushes nil if the state lacks it. */
int standard_push(lua_State *L, int number);

/* These give 0 if the value at the absolute index has none. The second is for a C function that a
 * host has put in the place of a standard one. */
int standard_number_of(lua_State *L, int index);
int standard_place_of(lua_State *L, int index);

/* The number of a library's field, or 0. The keys of package.searchers are named "1" to "4". */
int standard_field(int library, const char *name);
int standard_field_at(lua_State *L, int library, int key);

/* `for (int field = 0; standard_next_field(L, library, &field);)` pushes each key. */
bool standard_next_field(lua_State *L, int library, int *field);
const char *standard_name(int number);

/* Whether Lua itself gives that field this function. Only a script knows. */
bool standard_is_stock(int field, lua_CFunction function);
void standard_set(lua_State *L, int field); /* pops our own replacement */

/* The library's digest as it was captured, or 0. */
uint64_t standard_first_digest(lua_State *L, int library);

/* True only if the library, on top of the stack, is as it was captured. */
bool standard_is_untouched(lua_State *L, int library);

/* Pushes some value of a type whose values share one metatable. False for the other types. */
bool push_value_of_type(lua_State *L, int type);

/* True of the modules that every state has, and of tidepool's own. */
bool module_is_standard(const char *name);
bool module_is_ours(const char *name);
