/* Values that travel by name. What is sent is a fingerprint and a few of the value's names (see
 * module_index.h), the likeliest first, since some may be aliases that only this side has. */
#pragma once

#include "base/blob.h"
#include "names/paths.h"

#include <lua.h>

/* Whether one of the names on top of the stack, which come from the index, is a whole module's. */
bool names_include_a_module(lua_State *L);

/* Replaces those names, or nil, with what is sent for the value at the absolute `index`. False, and
 * pops them, if it has no name. */
bool names_prepare(lua_State *L, int index);

/* The module of the likeliest name. */
const char *names_module(const char *sent);

/* False if their modules are in every state. */
bool names_need_paths(const char *sent, size_t size);

/* Pushes the value, or raises `transfer`. If its module is not loaded yet, all of `modules` are,
 * so that they come in the sender's order. */
void names_resolve(lua_State *L, const char *sent, size_t size, const struct blob *paths,
                   struct module_list modules);

/* Replaces the C function on top of the stack with `stand_in`, which has it as its first upvalue,
 * and which the other side takes for the same. */
void names_wrap_as_stand_in(lua_State *L, lua_CFunction stand_in);

bool names_are_well_formed(const char *sent, size_t size);

/* Pushes a module's name and a field's, over some other values, if the value at `index` is there.
 */
bool names_push_field(lua_State *L, int index);
