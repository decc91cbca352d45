/* What the files that write a parcel share. */
#pragma once

#include "transfer/error.h"
#include "transfer/locate.h"
#include "transfer/reach.h"

enum { STACK_PER_LEVEL = 24, MAX_RECURSION = 32 };

/* The string in each of the reader's slots. Records repeat their keys, and it need not hash each
 * again. */
struct key_slots {
    bool are_in_use;
    const void *strings[KEY_SLOTS];
};

/* False if the key itself must follow. */
static inline bool put_key_slot(struct key_slots *keys, struct buffer *out, const void *key)
{
    enum { PAY_FROM = 512 };
    if (out->size < PAY_FROM) {
        return false;
    }
    if (!keys->are_in_use) {
        *keys = (struct key_slots){.are_in_use = true};
    }
    uint8_t slot = (uint8_t)(hash_mix((uintptr_t)key) % KEY_SLOTS);
    bool is_old = keys->strings[slot] == key;
    put_tagged(out, is_old ? TAG_OLD_KEY : TAG_NEW_KEY, &slot, 1);
    keys->strings[slot] = key;
    return is_old;
}

/* What the place of a value says about it. */
enum position { AS_VALUE, AS_UPVALUE, AS_METATABLE, AS_INDEX, AS_ENVIRONMENT };

struct packer {
    lua_State *L;
    struct buffer out;
    struct buffer attachments;
    struct walk walk;
    int depth;
    int rebuilding; /* __transfer calls whose results are being written */
    int backlog;    /* stack index of the list of deferred objects; nil until needed */
    lua_Integer backlog_length;
    bool met_transfer, met_moved, met_pointer;
    int pins; /* stack index of a list of every object met, in the walk that calls __transfer */
    lua_Integer pin_count;

    /* These are stack indices too, of tables or of nil. */
    int numbers, names;
    int survey_list, cells_of_copies;
    struct reach_slots reach;

    const void *standard;                     /* the state's list, if it has one */
    struct description *made;                 /* by the describer */
    bool has_description;                     /* as the parcel's own */
    const struct description *last_described; /* and its attachment: */
    uint32_t last_attachment;
    bool has_copied_a_cell; /* of a function that had arrived */
    bool describes_classes; /* though the values go to no task */
    const void *globals;
    const void *plain_metatable; /* the last one seen to have no __gc or __transfer */
    uint32_t paths;
    struct seen seen;
    struct seen surveyed; /* see originals.c */
    struct describer describer;
    struct key_slots keys;
};

/* pack.c */
void pack_object(struct packer *packer, int index, int type, enum position position);
void pack_backlog(struct packer *packer, lua_Integer down_to);
bool pack_described(struct packer *packer, int index, enum position position); /* gives true */
_Noreturn void pack_refuse(struct packer *packer, int index, const char *what, const char *hint);

/* originals.c */

/* With `is_of_base`, of an object in the describer's base. Otherwise of a copy that has arrived. */
bool pack_is_unchanged(struct packer *packer, int object, bool is_of_base);

/* Writes a copy that has arrived as its number, if it keeps its identity and is unchanged. */
bool pack_as_original(struct packer *packer, int object, enum position position);

/* If such a function has this cell, pushes it and gives the upvalue's number there. */
int pack_push_original_with_cell(struct packer *packer, const void *cell);

/* Pops the object's __transfer. */
void pack_rebuilt(struct packer *packer, int index);

static inline void pack_value(struct packer *packer, int index, enum position position)
{
    int type = lua_type(packer->L, index);
    if (!put_scalar(packer->L, &packer->out, index, type)) {
        pack_object(packer, index, type, position);
    }
}

static inline struct seen_entry *entry_for(struct packer *packer, const void *address)
{
    struct seen_entry *entry = seen_at(&packer->seen, address);
    if (!entry || packer->out.failed) {
        error_raise_memory(packer->L);
    }
    return entry;
}

/* Notes that what is written next stands for `entry`. */
static inline size_t place(struct packer *packer, struct seen_entry *entry, enum mark mark)
{
    entry->mark = mark & 7U;
    entry->place = packer->out.size & (UINT64_MAX >> 3);
    return packer->out.size;
}

static inline void ensure_table(lua_State *L, int index, int items, int pairs)
{
    if (lua_isnil(L, index)) {
        lua_createtable(L, items, pairs);
        lua_replace(L, index);
    }
}

static inline void descend(struct packer *packer)
{
    /* A level keeps three slots, and its calls need some more for a moment. */
    if (++packer->depth > 2) {
        error_need_stack(packer->L, STACK_PER_LEVEL);
    }
}
