/* Lets a script's own classes and sentinels keep their identity when they come back from a task.
 *
 * The sender numbers each one that it copies. The receiver notes the number, and a digest of the
 * copy. If it sends that on unchanged, the number goes along, and a reader that has the original
 * takes that. A copy goes along too, for any other reader, except between a map and its items: the
 * map keeps its function's classes alive, so there the number is enough. */
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

/* Stack indices here are absolute. 0 is no class's number. */

enum { CLASS_OF_MAP = 1, CLASS_IF_METATABLE = 2 };

bool class_has_number(lua_State *L, int table);

/* For a worker process, whose numbers must differ from those of every other. */
void classes_number_after(uint64_t number);

/* Gives the table a number, if it has none. */
uint64_t class_number(lua_State *L, int table);

/* Pushes the table of what this state has received, or nil. */
void classes_push_received(lua_State *L);

/* The number under which the table was received, if it is unchanged. */
uint64_t class_received_as(lua_State *L, int received, int table, bool is_metatable,
                           bool *is_of_the_map);

/* Notes a copy, once it is complete. `allowance` limits the work for one parcel. */
void class_note_arrival(lua_State *L, int table, uint64_t number, unsigned flags,
                        size_t *allowance);

/* Pushes the original, or else a copy that came earlier, or nil. */
int class_find(lua_State *L, uint64_t number);

/* For a state that is about to get another map's function. */
void classes_forget_map(lua_State *L);
