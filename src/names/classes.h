/* Lets a script's own classes and sentinels keep their identity when they come back from a task.
 *
 * The sender numbers each class that it copies, and each *part* of it: every table and function
 * that the class reaches, through upvalues too. The receiver notes the numbers, and a digest of
 * each of those objects. If it sends a class on, and every digest is still the same, the numbers go
 * along, and a reader that has the originals takes those. A copy goes along too, for any other
 * reader, except between a map and its items: the map keeps its function's classes alive. */
#pragma once

#include <lauxlib.h>
#include <stdbool.h>
#include <stdint.h>

/* Stack indices here are absolute. */

/* An object's number, which is never 0, above these flags. */
typedef uint64_t identity;
enum {
    IS_CLASS = 1,  /* it keeps its identity by itself, and not only as a part */
    IS_TAG = 2,    /* likewise, but only where it is used as a metatable */
    IS_OF_MAP = 4, /* it came with a map's function */
    IDENTITY_FLAG_BITS = 3,
    IDENTITY_FLAGS = (1 << IDENTITY_FLAG_BITS) - 1
};

/* For a worker process, whose numbers must differ from those of every other. */
void classes_number_after(uint64_t number);

/* Of an object as this state's own, with no flags. It gets a number if it has none. */
identity class_identity(lua_State *L, int object);

/* Notes a copy that has arrived, once all of its parcel has. */
void class_note_arrival(lua_State *L, int object, identity arrived);

/* Pushes two tables, or two nils: from each copy that arrived to its identity, and to its digest.
 */
void classes_push_arrivals(lua_State *L);

/* Pushes the original, or else a copy that came earlier, or nil. */
int class_find(lua_State *L, identity wanted);

/* Whether the object came with the function of the present map. */
bool class_is_of_the_map(lua_State *L, int object, identity arrived);

/* For a state that is about to get another map's function. */
void classes_forget_map(lua_State *L);

/* Pops an object that another holds directly: a key, a value, a metatable or an upvalue. */
typedef void part_visitor(lua_State *L, void *data);

/* Visits those of a table or a Lua function. Gives a digest of its contents, in which they count by
 * their addresses. It is never 0. */
uint64_t parts_visit(lua_State *L, int object, part_visitor *visit, void *data);

/* False for an object that does not travel as a copy: it is neither a table nor a Lua function, or
 * `names`, the modules' index, has it, as it has the globals. */
bool parts_are_its_own(lua_State *L, int object, int names);

/* Puts in the table `digests` the digest of all that `object` reaches and the table lacks. */
void parts_take_digests(lua_State *L, int object, int digests);
