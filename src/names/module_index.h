/* Where `require` left each function and table of the loaded modules.
 *
 * A module is indexed once, as it enters package.loaded, so a hand-over never scans what is loaded,
 * and what a script does to a module afterwards changes no name. One that was there before tidepool
 * is indexed as it is found; names.c checks on arrival for what that can get wrong.
 *
 * A name is a byte that counts its parts, then a module and up to two keys, each ended by a NUL. */
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stddef.h>

enum { MAX_NAME_PARTS = 3 };

/* Starts to watch package.loaded, if it has not yet, and indexes what is new there. Pushes the weak
 * table from a value to its names, one after another in a string. */
void module_index_push(lua_State *L);

/* Starts to watch likewise, and lets `adapter` change each later module before it is indexed. That
 * runs in the watcher's frame, with the name at 2, and the module at 3 and on top of the stack. */
void module_index_adapt_with(lua_State *L, lua_CFunction adapter);

/* True if it has seen every module so far, and will see the next as that is stored. */
bool module_index_is_watching(lua_State *L);

/* Pushes what `require` left under the name, or nil. The module is on top of the stack. */
int module_index_original(lua_State *L, const char *name, size_t size);

/* Pushes the present names of a value that no index holds, as the functions of Lua's own libraries.
 * With `everywhere`, it looks in every module, and not only in those libraries. */
void module_index_search(lua_State *L, int target, bool everywhere);

/* True of the modules that every state has. */
bool module_is_standard(const char *name);

/* Whether the value at the absolute index is in no module. It allocates nothing, and so says false
 * if the index is out of date. */
bool module_index_surely_lacks(lua_State *L, int value);
