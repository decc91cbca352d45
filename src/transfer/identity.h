/* How an object is known in two states: by a number that no other object has, in any state of the
 * program. The state that made it has the *original*, and others may have *copies*.
 *
 * This is also where a state keeps the tables that go with that. Stack indices here are absolute.
 */
#pragma once

#include <lauxlib.h>
#include <stdbool.h>
#include <stdint.h>

/* Each is made when it is first needed. Up to LAST_WEAK_KEYS they have weak keys, and then up to
 * LAST_WEAK_VALUES weak values. */
enum state_table {
    NUMBERS = 1,   /* original -> its number; copy -> its record, as a light userdata */
    DIGESTS,       /* copy -> its digest while it was as its record says, or 0 */
    KEEPERS,       /* copy -> a handle that keeps its record, unless that outlives the state */
    NAMES,         /* a module's value -> its name; see module_index.h */
    SINKS,         /* file -> its sink; see transfer/output_file.h */
    OWN_OBJECTS,   /* the set of those of the modules that `init` has loaded anew */
    ONCE_IN_WORLD, /* the set of a kept state's copies that its globals or modules may hold */
    JOINED_LOADS,  /* the set of the modules that this state loaded before the script did */
    STORED_EARLY,  /* the set of the modules that stored themselves as they loaded */
    HOMES,         /* object -> its home; see homes.h */
    LAST_WEAK_KEYS = HOMES,
    OBJECTS,           /* number -> object; a cell's number -> a function that has it */
    CELLS,             /* a cell's address -> the function that gives it its number */
    STORED_BY_MODULES, /* a name -> what another module has stored under it as it loaded */
    INDEXED,           /* a module's name -> the module, as it was indexed */
    LAST_WEAK_VALUES = INDEXED,
    HOME_LIST,       /* a library's path or a module's name -> its home */
    CLASSIFIED,      /* the names of the modules that have been looked at for that */
    STAND_INS,       /* a C function -> what this state has in its place */
    ANCHORS,         /* copies, and their long strings, that the task may yet need */
    SERVED,          /* a module's name -> the number of the copy that package.loaded was given */
    MODULE_OBJECTS,  /* in a kept state: a module's name -> its copies, by number */
    CHANGED_CELLS,   /* in a kept state: a cell's number -> a digest of its last described value */
    GIVEN_FOR_TYPES, /* a key of the record of STD_TYPES -> a digest of its last value */
    DRAWS,           /* see state/random.c */
    REACHES,         /* see transfer/reach.h */

    /* These are single values. */
    STANDARD,
    DEVIATED,
    WATCHER,
    INDEX_IS_STALE,
    HOMES_ARE_STALE,
    HAS_SERVED_ALL,
    CURRENT_DESCRIPTION,
    CURRENT_KEEPER,
    MODULE_BEING_LOADED,
    HAS_HALF_LOADED, /* a module that each task loads has failed to, so the state is not kept */
    MODULE_ERROR,    /* of the module that a task names, which must not run twice */
    KEEPS_BASELINES, /* a pool of this script's may load modules that it has yet to */
    DEFAULT_OUTPUT,  /* what io.output() is, if that is no file of this state's */
    HAS_SETUP,
    IS_LASTING, /* it is a script's, or is kept between tasks */
    FAIL_TASK,  /* a C function that fails the task with a message, whatever pcall is active */
    STATE_SLOTS = FAIL_TASK
};

void state_table_push(lua_State *L, enum state_table which);
int state_slot_push(lua_State *L, enum state_table which); /* nil if it is not there */
void state_slot_set(lua_State *L, enum state_table which); /* pops */
void *state_slot_pointer(lua_State *L, enum state_table which);
bool state_slot_flag(lua_State *L, enum state_table which);
void state_slot_set_flag(lua_State *L, enum state_table which, bool flag);

/* Pushes what one of the tables has for the value at `key`, or nil. */
int state_table_get(lua_State *L, enum state_table which, int key);

/* For one of the tables that is a set. */
void state_table_add(lua_State *L, enum state_table which, int member);

/* A function's upvalues are numbered after it. Those below this are standard.h's. */
enum { NUMBER_STEP = 256, FIRST_NUMBER = 2 * NUMBER_STEP };

/* For a worker process, whose numbers must differ from those of every other. */
void identity_number_after(uint64_t number);
uint64_t identity_next_number(void);

/* Pushes table[key] without metamethods, for a key that is on the stack. */
static inline int raw_lookup(lua_State *L, int table, int key)
{
    lua_pushvalue(L, key);
    return lua_rawget(L, table);
}

/* Pops the value. */
static inline void raw_store(lua_State *L, int table, int key)
{
    lua_pushvalue(L, key);
    lua_insert(L, -2);
    lua_rawset(L, table);
}

static inline int raw_field(lua_State *L, int table, const char *name)
{
    lua_pushstring(L, name);
    return lua_rawget(L, table);
}

static inline void push_wide(lua_State *L, uint64_t wide)
{
    _Static_assert(sizeof(lua_Integer) == sizeof wide, "tidepool needs Lua's 64-bit integers");
    lua_pushinteger(L, (lua_Integer)wide);
}
