/* Several items of a map, which one job runs in order, in one state. Each has its own outcome. */
#pragma once

#include "job/job.h"
#include "transfer/format.h"

struct batch_slot {
    struct parcel value;     /* the item; once it has succeeded, its result */
    struct failure *failure; /* once it has failed */
};

/* How a batch is to be run. It crosses to a worker process as it is. */
struct batch_terms {
    uint64_t count;
    int64_t time_limit; /* after which it leaves its other items to other batches */
    uint64_t ends_at_failure;
};

struct batch {
    struct batch_terms terms;
    size_t capacity;

    /* Written by the runner. The slots below `finished` are final, even while it is stuck. */
    atomic_size_t finished;
    int64_t began;           /* its attempt */
    int64_t preparing, busy; /* time before its first item, and from then on */

    struct batch_slot slots[];
};

/* NULL when out of memory, and a batch that was to grow is then unchanged. */
struct batch *batch_reserve(struct batch *batch, size_t capacity);
void batch_free(struct batch *batch); /* NULL is harmless */

/* The body of a job that has a batch. The map's function is at index 1. */
int batch_run(lua_State *L, struct job *job);

/* ---- Numbers, which most large maps deal in, without the general packer ---- */

/* Of the value on top of the stack, which it leaves there. */
static inline bool batch_put_number(lua_State *L, struct parcel *empty)
{
    if (lua_type(L, -1) != LUA_TNUMBER) {
        return false;
    }
    bool is_integer = lua_isinteger(L, -1);
    *empty = (struct parcel){.count = 1, .scalar = true, .inline_size = 1 + sizeof(int64_t)};
    empty->inline_bytes[0] = is_integer ? TAG_INT64 : TAG_FLOAT;
    if (is_integer) {
        memcpy(empty->inline_bytes + 1, &(int64_t){lua_tointeger(L, -1)}, sizeof(int64_t));
    } else {
        memcpy(empty->inline_bytes + 1, &(double){lua_tonumber(L, -1)}, sizeof(double));
    }
    return true;
}

static inline bool batch_is_number(const struct parcel *parcel)
{
    char tag = parcel->inline_bytes[0];
    return parcel->inline_size == 1 + sizeof(int64_t) && (tag == TAG_INT64 || tag == TAG_FLOAT);
}

static inline bool batch_push_number(lua_State *L, const struct parcel *parcel)
{
    if (!batch_is_number(parcel)) {
        return false;
    }
    const char *bytes = parcel->inline_bytes + 1;
    if (parcel->inline_bytes[0] == TAG_INT64) {
        lua_pushinteger(L, *(int64_t *)memcpy(&(int64_t){0}, bytes, sizeof(int64_t)));
    } else {
        lua_pushnumber(L, *(double *)memcpy(&(double){0}, bytes, sizeof(double)));
    }
    return true;
}

/* ---- batch_wire.c: to a worker process and back ---- */

struct codec;
struct frame;

void batch_put_items(struct codec *codec, struct frame *frame, const struct batch *batch);
struct batch *batch_take_items(struct codec *codec, struct frame *frame, struct batch_terms terms);

/* Memory that a worker shares with its pool, and writes each result to at once, so that a crash
 * loses none. What does not fit, or is more than bytes, is sent by REQUEST_ITEM instead. */
struct journal {
    _Atomic uint32_t used;
    char records[(256 << 10) - sizeof(uint32_t)];
};

bool journal_append(struct journal *journal, const struct parcel *result);

/* Moves its results into the batch, while the worker waits or is dead. NULL, or what is wrong. */
const char *journal_drain(struct journal *journal, struct batch *batch, bool is_sandboxed);
