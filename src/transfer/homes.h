/* Some objects are not simply copied, since the other side must load their module itself, and then
 * has counterparts of them. Such an object has a *home*: a C library, or one Lua module.
 *
 * A home is a table of the fields below. Stack indices here are absolute. */
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

enum home_field {
    HOME_KIND = 1,
    HOME_ROOTS,     /* a module's name -> the module */
    HOME_BASELINES, /* a module's name -> a description of it as it had just loaded; and a root ->
                       the name of its *Lua half*, a module that adds to it and returns it, as
                       `socket` does */
    HOME_REGISTRY,  /* the entries of the registry that are a library's, by their names */
    HOME_FILE,      /* of a library: its real path, */
    HOME_VERSION,   /* that file's size and time, */
    HOME_OPENER,    /* and the name of a function in it, from which the others are counted */
    HOME_FIELDS = HOME_OPENER,
    HOME_ADDRESS, /* of that function; this and the next stay in their state */
    HOME_PRIVATE  /* the set of the tables that only the library's C code uses */
};

enum home_kind {
    IN_LIBRARY,
    IN_HOST,      /* a module that the application gave its state, and `setup` may give to tasks */
    MAY_BE_OWN,   /* a Lua module that `init`, or a kept state, may have loaded before the script */
    DRAWS_NUMBERS /* a Lua module that each task loads */
};

/* Finds the C modules among those that have been loaded since the last call. */
void homes_refresh(lua_State *L);

/* Pushes a new home with no modules. */
void home_push_new(lua_State *L, enum home_kind kind);

/* Pushes the object's home, or nil. A C function has one even if it is in no module's table. */
int home_push(lua_State *L, int object);
bool home_is_private(lua_State *L, int home, int table);

/* Pushes HOME_VERSION for a file. */
void home_push_version(lua_State *L, const char *file);

/* ---- The userdata of cjson and LPeg, which can be made again ---- */

enum known_value { UNKNOWN_VALUE, JSON_SETTINGS, LPEG_PATTERN };

/* Pushes its library's home too, or nil. */
enum known_value known_value_push_home(lua_State *L, int userdata);

/* `opener` is luaopen_cjson, or its like. Settings are a table of plain values. */
void json_push_settings(lua_State *L, lua_CFunction opener, int userdata);
void json_push_new(lua_State *L, lua_CFunction opener);
void json_set(lua_State *L, lua_CFunction opener, int userdata); /* pops a key and a value */
bool json_may_be_settings(lua_State *L, int index);
uint64_t json_digest(lua_State *L, int userdata);

/* A pattern is some bytes and a user value. The second raises if LPeg is not loaded. */
const char *pattern_bytes(lua_State *L, int userdata, size_t *size);
void pattern_push_new(lua_State *L, const char *bytes, size_t size);
