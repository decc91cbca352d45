/* src/transfer: moves Lua values between states. Plain data goes as a *parcel*. Functions, classes,
 * modules and globals go as a *description* (description.h), which is laid over the receiver's
 * state (overlay.h). It knows no pool.
 *
 * Who owns what: a parcel holds the code, the handles and the description that are in it, and a
 * description holds its parent. Neither points into any state.
 *
 * Invariants:
 * - Parcels and descriptions are immutable, so many threads may unpack one at once.
 * - A value arrives as it was, or the sender gets a `transfer` error that names it and the cure.
 * - Lua's memory is read in place only through layout.h, and never written.
 * - Unpacking trusts the bytes. Those from another process have passed process/check.h first.
 *
 * A zeroed parcel is empty. */
#pragma once

#include "os/buffer.h"
#include "os/channel.h"
#include "transfer/handle.h"

#include <stdint.h>

enum { PARCEL_INLINE = 32, PARCEL_ON_HEAP = 0xFF };

struct parcel {
    uint32_t count : 21; /* of values; Lua's stack holds a million at most */
    uint32_t scalar : 1; /* only running out of memory can keep it from unpacking */
    uint32_t has_module : 1;
    uint32_t
        has_effects : 1; /* unpacking it calls a __transfer's function, or takes a moved file */
    uint32_t inline_size : 8;
    uint32_t attachments : 30;
    uint32_t has_description : 1; /* of its own, as its last attachment */
    uint32_t has_pointer : 1;     /* a light userdata other than NULL */
    union {
        char inline_bytes[PARCEL_INLINE];
        struct {
            char *bytes;
            size_t size;
        } heap;
    };
};

/* Where values go, which decides what is copied and what keeps its identity. From TO_TASK on, all
 * that they reach in modules and globals goes too. */
enum route {
    TO_ANYONE, /* a message, or a stored value */
    AS_RESULT,
    AS_MAP_RESULT, /* its reader has every original that came with the map's function */
    TO_ACTOR,
    AS_COPY, /* nothing is described: for a sandbox, and for a queue's job */
    TO_TASK,
    AS_MAP_FUNCTION, /* or an actor's `make`: later values may refer to what it holds */
    AS_INIT,
    AS_MAP_ITEM
};

/* How values are being handed over, for the rules and for the wording of errors. */
struct sending {
    const char *role;        /* "argument" */
    const char *destination; /* "sent to a task" */
    bool numbered;           /* "argument 2" */
    bool leads_with_function;
    bool from_sandbox;
    bool to_sandbox;
    bool to_process;
    const char *module; /* may be NULL: one that the receiver is going to require */

    enum route route;
    const struct description *of_map; /* for AS_MAP_RESULT */
    struct hand_over *hand_over;      /* see reach.h; for TO_ACTOR, and from TO_TASK on */
};

/* Packs and pops the top `count` values, into an empty parcel. Raises `transfer` or `memory`, and
 * the parcel then stays empty. */
void parcel_pack(lua_State *L, int count, const struct sending *sending, struct parcel *parcel);

/* The same for trees of plain data, which are the same on any route. Otherwise false, and nothing
 * is popped. */
bool parcel_pack_plain(lua_State *L, int count, struct parcel *parcel);

/* Likewise for scalars after a function that holds only those and the globals, and whose `reach` is
 * known, or NULL for a sandbox. It also gives false if something has changed there. */
struct reach;
bool parcel_pack_simple_call(lua_State *L, int count, struct parcel *parcel, struct blob *code,
                             const struct reach *reach);

enum {
    UNPACK_IN_SANDBOX = 1,
    UNPACK_BORROWING = 2 /* the parcel outlives every use of its handles */,
    UNPACK_AS_INPUT = 4 /* of a task, which may need any of its copies until it ends */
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

const char *parcel_module(const struct parcel *parcel); /* see `sending`; NULL if there is none */
const char *parcel_values_end(const struct parcel *parcel);
struct description *parcel_description(const struct parcel *parcel); /* NULL if it has none */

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

/* ---- A parcel as a channel's message ---- */

#define CLOSED_BY_ERROR "the channel was closed by an error: %s"

struct parcel_message {
    struct message message;
    struct parcel parcel; /* one value; for a channel's error, its text and perhaps its value */
};

/* Takes the parcel over. NULL, and it is left alone, when out of memory. */
struct message *message_create(const struct parcel *parcel);

static inline struct parcel *message_parcel(const struct message *message)
{
    return &CONTAINER_OF(message, struct parcel_message, message)->parcel;
}
