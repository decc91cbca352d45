/* The one place that knows how Lua lays its objects out. It only ever reads them.
 *
 * Lua has no write barrier, so each hand-over must find out that nothing it reaches has changed,
 * which through the API costs twenty times as much. Nor does the API tell what a function's code
 * names. An object is given by its lua_topointer. */
#pragma once

#include <lua.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Compares what follows with the API. It may raise a memory error. */
bool layout_is_as_known(lua_State *L);

/* What all the closures of one function in the source have in common. */
static inline const void *prototype_of(const void *lua_closure)
{
    const struct {
        void *next;
        unsigned char type, marks, upvalues;
        void *gray_list;
        const void *prototype;
    } *closure = lua_closure;
    return closure->prototype;
}

/* Of what a table or a Lua function holds directly, in any order; never 0. Objects and
 * long strings count by their addresses, so the answer holds only while those live. */
uint64_t digest_of(const void *object);

/* Whether a table has a key or a value that is a table. */
bool table_holds_tables(const void *table);

bool table_has_metatable(const void *table);
bool table_has_key(const void *table, const void *other_table);

enum { SLOT_INTEGER = LUA_NUMTYPES };
struct slot {
    int type; /* LUA_TNUMBER is only for floats */
    union {
        lua_Integer integer; /* or a boolean */
        lua_Number real;
        const void *address;
    };
    const char *text;
    size_t size;
};

/* As lua_next. `place` starts at 0. */
bool table_next(const void *table, size_t *place, struct slot *key, struct slot *value);

/* Lua lists its objects from the newest to the oldest. */
size_t count_older_objects(const void *object);

/* A copy of a large table's memory, which is compared far sooner than a digest is taken. It holds
 * only while the table's strings live. The first gives 0 for a table that is too small to need one.
 */
size_t snapshot_size(const void *object);
uint64_t snapshot_take(const void *object, uint64_t digest,
                       void *memory); /* stands for the digest */

/* These two take a table that was made with room for `count` items. The first gives the place of
 * the first item from `start` on that is gone, or whose digest is not the one in `digests`, unless
 * that is 0 or NULL; a userdata has none. Both give `count` if there is none. */
size_t list_find_change(const void *list, const uint64_t *digests, size_t start, size_t count);
size_t list_find_address(const void *list, const void *address, size_t count);

/* ---- What a Lua function's code says ---- */

enum mention { READS_GLOBAL, SETS_GLOBAL, REQUIRES_MODULE, OTHER_CONSTANT };
enum {
    CODE_PASSES_GLOBALS = 1, /* as a value, so that any of its constants may be a global's name */
    CODE_REQUIRES_ANY = 2,
    CODE_MAKES_STRINGS = 4
};

/* It may raise. Names of more than 40 bytes are not told. */
typedef void mention_visitor(void *data, enum mention mention, const char *name);

/* Reads the code of a closure and of the functions inside it, and gives those flags. `has_globals`
 * says for each upvalue whether that is a table of globals. */
unsigned code_scan(const void *lua_closure, const bool *has_globals, mention_visitor *visit,
                   void *data);

enum silence { ALWAYS_RETURNS, RETURNS_A_CALL, MAY_RETURN_NOTHING };
enum silence code_silence(const void *lua_closure);
bool code_returns_no_value(const void *lua_closure); /* on any path */

/* Whether the code has this number as it is written. */
bool code_has_literal(const void *lua_closure, lua_Integer number);
