/* An immutable copy of a graph of plain tables, which any thread reads in place. */
#pragma once

#include "os/buffer.h"
#include "os/hash.h"
#include "os/refcount.h"

#include <lua.h>
#include <stdbool.h>

enum cell_type {
    CELL_NIL,
    CELL_BOOLEAN,
    CELL_INTEGER,
    CELL_FLOAT,
    CELL_POINTER,
    CELL_BRIEF, /* a string that fits in the cell: no second cache miss */
    CELL_TEXT,
    CELL_TABLE
};

enum { BRIEF_LENGTH = 14 };

struct frozen_text {
    size_t size;
    char bytes[];
};

/* Unused bytes are zero, so that cells other than CELL_TEXT are equal when their words are. */
union cell {
    uint64_t words[2];
    struct {
        uint8_t type;
        uint8_t length;
        char bytes[BRIEF_LENGTH];
    } brief;
    struct {
        uint8_t type;
        uint32_t hash; /* of a CELL_TEXT */
        union {
            lua_Integer integer;
            lua_Number number;
            void *pointer;
            const struct frozen_text *text;
            const struct frozen_table *table;
        };
    };
};

/* Owns the memory of a whole graph. */
struct frozen {
    atomic_uint references;
    atomic_uint exports; /* of those, how many only stand for a copy in a worker process */
    size_t size;
    struct frozen_block *blocks;
    struct buffer tables; /* pointers to all of them, the root first */
};

struct frozen_table {
    struct frozen *owner;
    uint32_t length; /* items 1 to length, none of them nil */
    uint32_t slots;
    size_t number;      /* its place among its owner's tables */
    union cell cells[]; /* the items, then a key and a value for each slot, probed linearly */
};

/* Freezes the table at index 1, with one reference to its owner. Raises `transfer` or `memory`.
 * With `is_list_of_all`, that table only lists the graph's tables, in the order of their numbers.
 */
const struct frozen_table *frozen_create(lua_State *L, bool is_list_of_all);

/* NULL if there is none of that number. */
static inline const struct frozen_table *frozen_table_at(const struct frozen *frozen,
                                                         uint64_t number)
{
    const struct frozen_table *const *tables = (const void *)frozen->tables.data;
    return number < frozen->tables.size / sizeof(void *) ? tables[number] : NULL;
}

void frozen_release(struct frozen *frozen);

/* The cell for a number, boolean, light userdata or string; CELL_NIL for anything else. A long
 * string gets only its hash. */
static inline union cell cell_of(lua_State *L, int index, int type)
{
    union cell cell = {.words = {0, 0}};
    if (type == LUA_TSTRING) {
        size_t size;
        const char *text = lua_tolstring(L, index, &size);
        if (size <= BRIEF_LENGTH) {
            cell.brief.type = CELL_BRIEF;
            cell.brief.length = (uint8_t)size;
            memcpy(cell.brief.bytes, text, size);
        } else {
            cell.type = CELL_TEXT;
            cell.hash = (uint32_t)hash_bytes(text, size);
        }
    } else if (type == LUA_TNUMBER && lua_isinteger(L, index)) {
        cell.type = CELL_INTEGER;
        cell.integer = lua_tointeger(L, index);
    } else if (type == LUA_TNUMBER) {
        cell.type = CELL_FLOAT;
        cell.number = lua_tonumber(L, index);
    } else if (type == LUA_TBOOLEAN) {
        cell.type = CELL_BOOLEAN;
        cell.integer = lua_toboolean(L, index);
    } else if (type == LUA_TLIGHTUSERDATA) {
        cell.type = CELL_POINTER;
        cell.pointer = lua_touserdata(L, index);
    }
    return cell;
}

/* `key` is as cell_of gave it. */
static inline size_t frozen_first_slot(const struct frozen_table *table, const union cell *key)
{
    uint64_t hash = hash_mix(hash_mix(key->words[0]) ^ key->words[1]);
    return (size_t)((hash & UINT32_MAX) * table->slots >> 32);
}

/* proxy.c: shared tables: the userdata through which Lua reads a frozen graph. */
int shared_share(lua_State *L);
int shared_copy(lua_State *L);
int shared_copy_all(lua_State *L); /* (struct frozen) Gives a list of all its tables. */
bool shared_is(lua_State *L, int index);

/* Its objects are frozen tables. */
extern const struct handle_type shared_type;
