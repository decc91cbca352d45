/* src/job: joins pools and states. A *job* is a task that runs Lua: one call, a map's item, a batch
 * of items (batch.h), or a call of an actor (actor.h). job_run runs it on this thread, unless its
 * pool's backend has a `run` of src/process. For that, a job carries its submitter's directory
 * (launch.h).
 *
 * Who owns what: a job owns its input until it ends, and its results or its failure until it is
 * freed. A pool owns its backend.
 *
 * Invariants:
 * - The submitter fills a job in before it submits it. From then on only the runner writes to it.
 * - Others read its results only after it has finished, and never those of a job that was given up
 * as stuck, whose runner may still be writing (job_failure). */
#pragma once

#include "job/backend.h"
#include "os/blob.h"
#include "os/output.h"
#include "pool/task.h"
#include "state/guard.h"
#include "state/run.h"

/* The function of a map, or a callback, copied once for all its calls. */
struct map_function {
    atomic_uint references;
    char apart[60]; /* as in a blob */
    struct parcel function;
    struct blob *origin;
    struct ticket *ticket;
    bool is_step; /* of a reduce: each item is a part to run it over */
};

/* What the C API keeps with a job, for as long as the job lasts. */
struct job_handle {
    void (*destroy)(struct job_handle *handle);
    void (*settled)(struct job_handle *handle); /* for an actor's call */
};

struct job {
    struct task task;
    struct map_function
        *map_function;   /* if set, `input` is one item, and `origin` is the map_function's */
    struct blob *origin; /* its code, or no bytes; labelled with its file:line */
    struct description *description;   /* a reference, or NULL; its input may have one on top */
    struct surroundings *surroundings; /* likewise; only for a worker process */
    uint64_t seed;                     /* 0 for one that nobody can repeat */
    struct output *output;             /* a reference, or NULL; a subtask has that of its item */
    struct parcel input;
    struct batch *batch;        /* if set, it has the items and their results */
    uint8_t body;               /* an enum job_body */
    bool has_lost_state;        /* of its actor */
    bool could_not_begin;       /* its worker lacks the function or the method, or has no process */
    int64_t index;              /* in its map, of its item or its batch's first */
    int64_t outer_item;         /* of a subtask: the item whose output it has */
    struct blob *id;            /* of a queue's job */
    struct sighting *last_seen; /* if it did not stop */
    int64_t position;           /* of a reduce's failure in its part */

    /* Written by the runner; see job_failure. */
    struct parcel results;
    struct failure *failure;

    struct job_handle *_Atomic handle; /* set once, or NULL */
    struct claim claim;                /* of the future that `submit` gave */
};

/* NULL when out of memory. Fill in `input`, the function and its arguments, before submitting. */
struct job *job_create(void);

/* Gives a job for a worker process the present directory and environment. False if it cannot. */
static inline bool job_note_surroundings(struct job *job, const struct pool *pool)
{
    const struct backend *backend = backend_of(pool);
    return !backend->launch || backend->config.sandbox || job->surroundings ||
           (job->surroundings = launch_surroundings(backend->launch));
}

struct map_function *map_function_create(void); /* likewise */
void map_function_release(struct map_function *map_function);
void job_use_function(struct job *job, struct map_function *function);

static inline struct job *job_of(struct task *task)
{
    return CONTAINER_OF(task, struct job, task);
}

/* Files as they were at this time or later will do for the job. One with a key must also see what
 * the task before it has done. */
static inline int64_t job_submitted_at(const struct job *job)
{
    return task_has_key(&job->task) ? clock_now() : job->task.waiting_since;
}

/* For any task that has finished, or is paused, with `outcome`. NULL if it recorded nothing. */
struct failure *job_failure(const struct task *task, enum outcome outcome);

/* bodies.c */
static inline unsigned input_flags(void)
{
    return UNPACK_AS_INPUT | in_sandbox();
}

void check_actor_object(lua_State *L, int index);
size_t most_arguments_of(lua_State *L, int function); /* SIZE_MAX if it takes any number */
void keep_item_result(lua_State *L); /* of the top two values; raises for `nil, reason` */
lua_CFunction job_body_of(const struct job *job, enum job_body body);
struct sending job_sending_results(const struct job *job);
void job_begin_call(const struct job *job); /* the timeout counts from here */
void job_call(lua_State *L, const struct job *job, int arguments, int results,
              const char *role); /* see lost_writes.h */
void job_warn_of_write(const char *text);

/* The parts of a job's kind, for other kinds. */
enum outcome job_run(struct job *job, void **local,
                     enum job_body body); /* wherever its pool says */
enum outcome job_run_here(struct job *job, void **local, lua_CFunction body); /* on this thread */
void job_settled(struct task *task);
const char *job_label(const struct task *task);
void job_report(const struct task *task, enum outcome outcome, struct buffer *text);
void job_clear(struct job *job);

/* A task's failure as the error table that scripts see.
 * `failure` is what job_failure gave for the failure's source, and may be NULL. */
void job_push_error(lua_State *L, struct task *task, enum outcome outcome,
                    const struct failure *failure);
