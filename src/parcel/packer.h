/* What the files that write a parcel share. */
#pragma once

#include "names/classes.h"
#include "parcel/format.h"
#include "parcel/locate.h"
#include "value/error.h"

enum { STACK_PER_LEVEL = 24 };

/* What the place of a value says about it. */
enum position { AS_VALUE, AS_UPVALUE, AS_METATABLE, AS_ENVIRONMENT };

struct packer {
    lua_State *L;
    struct buffer out;
    struct buffer attachments;
    struct buffer modules, ranks; /* see load_order_rank */
    struct walk walk;
    int depth;
    int rebuilding; /* __transfer calls whose results are being written */
    int backlog;    /* stack index of the list of deferred objects; nil until needed */
    lua_Integer backlog_length;
    bool met_transfer, met_moved, met_pointer;
    int pins; /* stack index of a list of every object met, in the walk that calls __transfer */
    lua_Integer pin_count;
    int names; /* stack index of the modules' index */

    /* For classes. These are stack indices too. */
    int identities, digests; /* of what has arrived, or of a map's function; 0 if there is none */
    int classes, surveyed;   /* nil until needed; see pack_class.c */
    lua_Integer class_count, surveyed_count, claimed_count, wasted_surveys;
    bool has_copied_upvalues;
    bool must_walk_again; /* something was copied before it turned out to be part of an original */

    const void *globals;
    const void *plain_metatable; /* the last one seen to have no __gc or __transfer */
    uint32_t paths;
    bool has_keys;
    struct seen seen;
    struct seen originals;       /* the objects and upvalues that go as what they arrived as */
    const void *keys[KEY_SLOTS]; /* the string in each of the reader's slots, once `has_keys` */
};

/* pack.c */
void pack_object(struct packer *packer, int index, int type, enum position position);
void pack_need_module(struct packer *packer, const char *module); /* may be NULL */
void pack_add_flags(struct packer *packer, size_t offset, unsigned flags);
void pack_backlog(struct packer *packer, lua_Integer down_to);
_Noreturn void pack_refuse(struct packer *packer, int index, const char *what, const char *hint);

/* pack_class.c */

/* Notes a table that has been copied, if it is to keep its identity. pack_marks, at the end of the
 * walk, then numbers those and their parts. */
void pack_note_class(struct packer *packer, int table, enum position position, bool has_metamethod);
void pack_marks(struct packer *packer);

/* The identity by which the reader may know a table or function, or 0. */
identity pack_known_as(struct packer *packer, int object, enum position position, bool *is_sure);

/* If an original has this upvalue, pushes that function and gives the upvalue's number there. */
int pack_push_owner_of_upvalue(struct packer *packer, const void *cell);

/* Of the string key and the value on top of the stack. Data may have keys such as __type too. */
static inline bool is_metamethod(lua_State *L)
{
    const char *key = lua_tostring(L, -2);
    return key[0] == '_' && key[1] == '_' && (lua_isfunction(L, -1) || strcmp(key, "__index") == 0);
}

/* pack_rebuilt.c: pops the object's __transfer. */
void pack_rebuilt(struct packer *packer, int index);

/* False for a value that has an identity, or means nothing to another process. */
static inline bool put_scalar(lua_State *L, struct buffer *out, int index, int type)
{
    switch (type) {
    case LUA_TNUMBER:
        if (lua_isinteger(L, index)) {
            put_integer(out, lua_tointeger(L, index));
        } else {
            put_float(out, lua_tonumber(L, index));
        }
        return true;
    case LUA_TSTRING: {
        size_t size;
        const char *text = lua_tolstring(L, index, &size);
        if (size <= SHORT_STRING) {
            put_string(out, text, size);
        }
        return size <= SHORT_STRING;
    }
    case LUA_TNIL:
        put_tag(out, TAG_NIL);
        return true;
    case LUA_TBOOLEAN:
        put_tag(out, lua_toboolean(L, index) ? TAG_TRUE : TAG_FALSE);
        return true;
    case LUA_TLIGHTUSERDATA:
        if (!lua_touserdata(L, index)) {
            put_pointer(out, NULL);
        }
        return !lua_touserdata(L, index);
    default:
        return false;
    }
}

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
