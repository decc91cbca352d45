/* What a task reaches in its submitter, beside plain data: functions, classes, modules, globals,
 * and changes to the standard library. It has a *record* of each such object, under the object's
 * number (transfer/identity.h), and parcels refer to those numbers.
 *
 * A description is immutable, and any thread may read it. It may have a parent, and then has only
 * what is new or has changed since: the first record of a number, from the top, is the one that
 * counts. describe.c writes descriptions, reach.c keeps them while nothing changes, and overlay.c
 * lays them over another state. */
#pragma once

#include "os/hash.h"
#include "os/ticket.h"
#include "transfer/cursor.h"
#include "transfer/identity.h"

/* A record is some items and then some pairs, each a single token. */
enum record_kind {
    RECORD_TABLE,    /* its metatable is the value of the key nil */
    RECORD_STANDARD, /* only how a standard table differs from a new state's; a value may be nil */
    RECORD_ENVIRONMENT, /* a table that inherits the globals */
    RECORD_FUNCTION,    /* its code; for each upvalue, its cell's number or 0, and its value */
    RECORD_C_FUNCTION,  /* its distance from its home's opener, its fingerprint, and its upvalues */
    RECORD_HANDLE,
    RECORD_REBUILT,     /* the results of its __transfer */
    RECORD_PATTERN,     /* its bytes, and its user value */
    RECORD_SETTINGS,    /* cjson's */
    RECORD_PLACEHOLDER, /* its type, and why it stayed behind */
    RECORD_HOME, /* HOME_KIND, and from HOME_FILE on; each module's name, root and baseline, and the
                    name and baseline of its Lua half. The pairs are the registry's */
    RECORD_KINDS
};

enum record_flag {
    /* Whatever such an object reaches has these too. */
    IN_WORLD = 1, /* the globals or a module reach it, so it is no mere local */
    IN_MODULE = 2,

    HOLDS_A_LOCAL = 4, /* it is IN_WORLD, and has a part that a layer below took for a mere local */
    IS_CLASS = 8,      /* or a sentinel */
    IS_NAMED = 16,     /* its module had it as it loaded */
    IS_MODULE = 32,    /* itself */
    IS_WEAK = 64,
    IS_NEEDED = 128, /* by every task, so that an image should have it */

    /* Only of STD_LOADED: each module that `require` has loaded since a pool was made has a home.
     */
    LOADS_HAVE_HOMES = IS_NAMED
};

enum { DEFAULT_OUTPUT_KEY = LUA_NUMTYPES }; /* in the record of STD_TYPES */
enum { ALWAYS_CHANGED = 2 };                /* as a digest; real ones are odd */

struct record {
    uint64_t number, home;
    uint64_t digest; /* in the sender's state */
    uint64_t offset;
    uint32_t items, pairs;
    uint8_t kind, flags;
    const struct description *owner;
};

enum coverage {
    DESCRIBES_ALL,
    DESCRIBES_PACKAGE, /* only where modules come from: for a queue's job, and a sandbox's init */
    DESCRIBES_CLASSES, /* for a message; a module's values go by name */
    DESCRIBES_MODULE,  /* one, as it has just loaded */
    COVERAGES
};

struct description {
    atomic_uint references;
    char apart[60]; /* as in a blob */
    struct description *parent;
    struct ticket *ticket; /* only if several jobs may come with it */
    bool deserves_image;   /* and not only as a part of a map's function */
    enum coverage coverage;
    unsigned reach;       /* enum reach_flag */
    struct parcel values; /* the records' tokens and attachments */
    size_t count;
    struct record *records;

    /* Set by description_index. All but the last two count its ancestors too. */
    bool has_effects, has_homes, has_handles;
    size_t weight; /* about the bytes that it takes in a state */
    uint32_t *places;
    size_t mask;
};

extern const struct handle_type description_type;

/* Takes a reference to the parent. NULL when out of memory. The other two accept NULL. */
struct description *description_create(struct description *parent, enum coverage coverage);
struct description *description_retain(const struct description *description);
void description_release(struct description *description);

/* Once it has its records and values. False when out of memory. */
bool description_index(struct description *description);

/* In it or its ancestors. NULL if none has that number, or if it is NULL. */
const struct record *description_find(const struct description *description, uint64_t number);

/* The record that a copy was last made or brought up to date from, or NULL. */
const struct record *record_of_copy(lua_State *L, int object);

/* Whether a copy holds what its record says. Its parts may have changed even so. */
bool copy_is_unchanged(lua_State *L, int object);
uint64_t copy_digest(lua_State *L, int object);

/* For a handle that stays in the state, where finalizers may still need what it keeps. It is on top
 * of the stack. */
void description_note_keeper(lua_State *L);

static inline bool record_can_change(const struct record *record)
{
    return record->kind <= RECORD_FUNCTION || record->kind == RECORD_SETTINGS;
}

/* ---- Reading a record ---- */

struct slots {
    struct cursor cursor;
    uint32_t next_item, items, pairs;
    struct token key, value; /* an item's key is its place */
};

/* `for (struct slots slots = slots_of(record); slots_next(&slots);)`. NULL has none. */
static inline struct slots slots_of(const struct record *record)
{
    if (!record) {
        return (struct slots){.items = 0};
    }
    struct slots slots = {cursor_open(&record->owner->values), 0, record->items, record->pairs};
    slots.cursor.next += record->offset;
    return slots;
}

bool slots_next(struct slots *slots);

/* The next value, or nil after the last. */
static inline struct token slots_take(struct slots *slots)
{
    return slots_next(slots) ? slots->value : (struct token){TAG_NIL};
}

bool tokens_are_equal(const struct token *one, const struct token *other);

/* Tells one value from another, after their descriptions are gone. */
static inline uint64_t token_digest(const struct token *token)
{
    return token->number  ? token->number
           : token->bytes ? hash_bytes(token->bytes, token->size)
                          : hash_mix(hash_mix(token->target) + token->tag);
}

static inline bool token_is_text(const struct token *token)
{
    return token->tag == TAG_SHORT_STRING || token->tag == TAG_STRING;
}
