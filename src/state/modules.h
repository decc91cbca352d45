/* A task's `require`. It keeps C libraries loaded, and tells the pool what loading has cost. */
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

void modules_install(lua_State *L);

/* loaded.c: for a task's state or a script's. */
void modules_watch(lua_State *L);

/* Whether the function at that level of the stack is `require`, and whether one at any level is. */
bool modules_is_require_at(lua_State *L, int level);
bool modules_are_loading(lua_State *L);

/* Pushes the name that the nearest `require` from that level on is loading, and gives its level. If
 * there is none, it pushes nothing and gives 0. */
int modules_push_loading(lua_State *L, int level);

/* Whether the state has a C library that tidepool does not know. If so, it keeps them all loaded,
 * even through a whole lua_close. */
bool modules_pin_if_unknown(lua_State *L);

/* known_modules.c: all that tidepool knows of particular C modules, for the sake of images: that
 * loading them has no effect outside the state, and what their objects own. Any other is loaded for
 * each task. */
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

/* pure_functions.c: what the process knows of C functions that a module may call as it loads. */
/* Those after PURE are pure for some arguments, or once their input is noted: see load_watch.c.
 * lua/tidepool/pure.lua lists functions in this order. */
enum purity {
    IMPURE,
    PURE, /* it touches nothing outside its state */
    READS_VARIABLE,
    OPENS_FILE,
    READS_FILE,
    USES_FILE,
    READS_LINE,
    SEARCHES_PATH,
    SEARCHES_C,
    SEARCHES_C_ROOT,
    SETS_METATABLE,
    DRAWS_A_NUMBER /* never pure */
};

void purity_set(lua_CFunction function, enum purity purity); /* NULL is harmless */
void purity_set_all(lua_State *L, enum purity purity);       /* of the table on top of the stack */
enum purity purity_of(lua_CFunction function);

/* self_contained.c: walks over all that a state can reach. It may raise a memory error. */
/* True if nothing in the state may own something outside it: it has no coroutine, no external
 * string, no table with a finalizer, and no userdata but those that every state has, borrowed
 * handles, and the objects of known modules. Pushes a list of the last. */
bool inspect_is_self_contained(lua_State *L);
