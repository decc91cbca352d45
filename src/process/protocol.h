/* src/process: runs jobs in worker processes. Here a worker process is the *child*, and the process
 * with the pool is the *parent*. The child_*.c files run in the child, and are part of the command.
 * parent_side.h is the other side. Both use the frames of frame.h and the codec of codec.h.
 *
 * Who owns what: one of the pool's threads, or an actor, owns a child and its socket. The objects
 * that both sides know by number stay the parent's (objects.h).
 *
 * Invariants:
 * - The parent believes nothing that it reads, from the socket or from shared memory.
 * - No lock is shared with a child, which may die at any instant.
 * - A task is sent again only if the child has not begun it.
 *
 * The two take turns: the parent sends an order, and then answers the child's requests until that
 * is done. Each frame but an answer starts with its kind. In a request, the numbers of the objects
 * that the child has let go come next. */
#pragma once

#include "job/batch.h"
#include "state/look.h"
#include "tidepool.h"

#include <lua.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* What a task in a worker process writes, in memory that it shares with its pool, so that a crash
 * loses none. The pool reads it before each request, and ten times a second. */

struct text_record {
    uint64_t file; /* its number on the link, or 0 for stdout */
    int64_t item;
    uint64_t size, flushes;
};

/* The pool empties it only while the worker waits for it. */
struct text_log {
    _Atomic uint32_t used;
    char bytes[256 << 10]; /* each record is followed by its text */
};

static inline bool text_log_append(struct text_log *log, const struct text_record *record,
                                   const char *bytes)
{
    size_t used = atomic_load_explicit(&log->used, memory_order_relaxed);
    if (record->size > sizeof log->bytes ||
        used + sizeof *record + record->size > sizeof log->bytes) {
        return false;
    }
    memcpy(log->bytes + used, record, sizeof *record);
    memcpy(log->bytes + used + sizeof *record, bytes, (size_t)record->size);
    atomic_store_explicit(&log->used, (uint32_t)(used + sizeof *record + record->size),
                          memory_order_release);
    return true;
}

#define CHILD_FLAG "--worker"
#define REAPER_FLAG "--reaper"

/* A worker's first bytes, in a shape that no version may change. Raise the link's number with every
 * change to frames or parcels. */
#if SIZE_MAX > UINT32_MAX
#define WORD_SIZE ""
#else
#define WORD_SIZE ", 32-bit"
#endif
#define CHILD_GREETING "tidepool " TIDEPOOL_VERSION ", link 4, " LUA_VERSION WORD_SIZE
enum { GREETING_SIZE = 64 };

enum { MAP_SLOTS = 4 }; /* maps whose functions a worker keeps */
enum { EXIT_NO_MEMORY = 121 };

enum { ATTEMPT_NUMBERS = 1 << 22 };

enum order { ORDER_SETUP, ORDER_PROBE, ORDER_TASK, ORDER_REST, ORDER_QUIT };

/* How ORDER_TASK begins. Its name, its id, its surroundings, its description, its map's function,
 * its input and the results of its inputs follow. Every field is as wide as the others, so that no
 * padding crosses.
 */
struct task_order {
    uint64_t attempt;
    uint64_t body; /* an enum job_body */
    uint64_t memory_limit;
    int64_t timeout, submitted_at;
    uint64_t inputs; /* of `when` */
    int64_t index, earlier_attempts;
    uint64_t seed;
    uint64_t may_spin, repeats, is_warm_up, is_item, is_in_a_map;
    struct batch_terms batch; /* its items follow the input, if it has any */
};

/* Memory that a worker shares with its pool. At LOOK_SIGNAL it writes there where its task is. */
#define LOOK_SIGNAL SIGVTALRM
struct child_notes {
    atomic_uint stop; /* set before the stop's signal: the attempt's number, then a byte with why */
    atomic_uint is_listening, answers;
    atomic_uint items_done; /* of its present batch */
    atomic_uint unrecorded_samples;
    char waiting_for[256];
    char traceback[TRACEBACK_SIZE];
    struct text_log texts;
};

enum request {
    REQUEST_DONE,  /* not answered */
    REQUEST_BEGIN, /* the task's function is about to be called; answered only under a memory limit
                    */

    REQUEST_NEW_CHANNEL,
    REQUEST_SEND,
    REQUEST_RECEIVE, /* a worker that gets a message then sends an empty frame, as its receipt */
    REQUEST_CLOSE,
    REQUEST_ERROR,
    REQUEST_LENGTH,
    REQUEST_DESCRIPTOR,
    REQUEST_NEW_STORE,
    REQUEST_GET,
    REQUEST_SET,
    REQUEST_ADD,
    REQUEST_SNAPSHOT,
    REQUEST_SIZE,
    REQUEST_METRICS,
    REQUEST_BROKEN_PIPE,
    REQUEST_WRITE, /* a text_record and its bytes, after those in the log; gives an error, or 0 */
    REQUEST_STALL, /* the task is in a wait that only a stop can end; answered at that stop */
    REQUEST_ITEM,  /* the outcome of a batch's item, after those in the journal */
    REQUESTS
};
