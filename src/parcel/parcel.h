/* Lua values as bytes, outside any state. A parcel is immutable, and may be unpacked many times by
 * many threads. A zeroed one is empty. */
#pragma once

#include "base/buffer.h"
#include "names/paths.h"
#include "value/handle.h"

#include <stdint.h>

enum { PARCEL_INLINE = 32, PARCEL_ON_HEAP = 0xFF };

struct parcel {
    uint32_t count : 21; /* of values; Lua's stack holds a million at most */
    uint32_t scalar : 1; /* only running out of memory can keep it from unpacking */
    uint32_t has_modules : 1;
    uint32_t
        has_effects : 1; /* unpacking it calls a __transfer's function, or takes a moved file */
    uint32_t inline_size : 8;
    uint32_t attachments : 31;
    uint32_t has_pointer : 1; /* a light userdata other than NULL */
    union {
        char inline_bytes[PARCEL_INLINE];
        struct {
            char *bytes;
            size_t size;
        } heap;
    };
};

/* See classes.h. */
enum route { TO_ANYONE, TO_TASK, TO_ITSELF, AS_MAP_FUNCTION, AS_MAP_ITEM, AS_MAP_RESULT };

/* How values are being handed over, for the rules and for the wording of errors. */
struct sending {
    const char *role;        /* "argument" */
    const char *destination; /* "sent to a task" */
    bool numbered;           /* "argument 2" */
    bool leads_with_function;
    bool from_sandbox;
    bool to_sandbox;
    bool to_process;
    const char *module; /* may be NULL: one that the values' receiver is going to require */

    enum route route;
    /* For a map's function and items: the stack index of a list that the map keeps, of two tables.
     * Packing the function fills them as classes_push_arrivals describes. */
    int map_classes;
    const struct parcel *map_function; /* for its items */
};

/* Packs and pops the top `count` values, into an empty parcel. Raises `transfer` or `memory`, and
 * the parcel then stays empty. */
void parcel_pack(lua_State *L, int count, const struct sending *sending, struct parcel *parcel);

/* The same for the commonest values, which need no walk: scalars, after a function that has been
 * sent before if the state's cache is given. Otherwise false, and nothing is popped. */
bool parcel_pack_simple(lua_State *L, int count, struct parcel *parcel,
                        const struct transfer_cache *with_function);

enum {
    UNPACK_IN_SANDBOX = 1,
    UNPACK_BORROWING = 2 /* the parcel outlives every use of its handles */
};

/* Pushes the values and returns how many. May raise. */
int parcel_unpack(lua_State *L, const struct parcel *parcel, unsigned flags);

/* The same, after popping nil or a newly loaded function of parcel_leading_code to use for it. */
int parcel_unpack_onto(lua_State *L, const struct parcel *parcel, unsigned flags);

/* parcel_unpack in protected mode: returns a status, and pushes the values or an error. */
int parcel_try_unpack(lua_State *L, const struct parcel *parcel, unsigned flags);

void parcel_clear(struct parcel *parcel);

/* For a parcel that was refused, before it is cleared: what was moved into it may be sent again. */
void parcel_recall(struct parcel *parcel);

/* The modules that unpacking it needs, in the order in which its sender began to load them. The
 * list starts where the values end. */
struct module_list parcel_modules(const struct parcel *parcel);

/* The code of the first value, if that is a Lua function that was copied. */
struct blob *parcel_leading_code(const struct parcel *parcel);

/* True if it holds something that should not outlive its use: much memory, or a handle. */
bool parcel_is_costly(const struct parcel *parcel);

static inline size_t parcel_size(const struct parcel *parcel)
{
    return parcel->inline_size == PARCEL_ON_HEAP ? parcel->heap.size : parcel->inline_size;
}

static inline const char *parcel_bytes(const struct parcel *parcel)
{
    return parcel->inline_size == PARCEL_ON_HEAP ? parcel->heap.bytes : parcel->inline_bytes;
}

/* Makes a parcel of `count` values written to `bytes` (see format.h), and frees the buffer. False
 * when out of memory. */
bool parcel_seal(struct parcel *parcel, struct buffer *bytes, int count, size_t attachments);
