/* src/api: adapts the folders below to tidepool.h. This header is its inside.
 *
 * Who owns what: each handle that the application has is one reference, which it releases. What it
 * passes in is copied before the call returns.
 *
 * Invariants:
 * - No call raises a Lua error, aborts or exits. A failure is a status, with a detail for this
 * thread.
 * - An option struct is read only as far as the size that the caller was compiled with.
 * - Callbacks run with no lock held. */
#pragma once

#include "job/backend.h"
#include "os/channel.h"
#include "os/lock.h"
#include "pool/drain.h"
#include "tidepool.h"
#include "transfer/parcel.h"

#include <stddef.h>

/* Memory for tasks that nobody keeps a handle to, many to one allocation. One thread makes such
 * tasks and another frees them, which has them queue for malloc's lock more than for the pool's.
 * They end roughly in order, so a block does not outlive most of its tasks by long. */

struct task_block;

/* Zeroed, it is ready. Any thread may take from it, always the same size. */
struct task_blocks {
    struct lock lock;
    struct task_block *current;
    size_t taken;
};

void task_blocks_close(struct task_blocks *blocks);

struct tidepool_pool {
    struct pool *pool; /* owned */
    bool owns_group;   /* false for one taken from a script */
    struct task_blocks blocks;
};

/* What the API adds to a task. Each of the application's handles is a reference to that task. */
struct tidepool_task {
    struct task *task;
    void (*done)(tidepool_task *task, tidepool_status outcome, void *data);
    void *data;
    char *_Atomic message; /* made when first asked for */
};

static inline struct task *task_of(tidepool_task *task)
{
    return task->task;
}

/* status.c: these record `detail`, which is static, and return the status. */
tidepool_status api_fail(tidepool_status status, const char *detail);
tidepool_status api_invalid(const char *detail);
tidepool_status api_refused(enum admission admission);
tidepool_status status_of_wait(enum wait_result result);
tidepool_status read_deadline(double timeout, int64_t *deadline);

/* option_structs.c: `given` may be NULL, or from a caller compiled against another version. */
struct pool_options {
    struct pool_settings settings;
    struct pool_environment environment;
    struct setup setup;
    const char *name;
    const char *worker_program;
    bool sandbox, reuse_state, has_processes;
};
tidepool_status read_options(const tidepool_options *given, struct pool_options *options,
                             tidepool_pool *existing); /* or NULL */
tidepool_status read_task_options(const tidepool_task_options *given, struct task_request *request,
                                  struct key *key, tidepool_task *task);
void copy_out(void *to, size_t to_size, const void *from, size_t from_size);

/* tasks.c: takes over `task`, whatever the result. */
tidepool_status submit_task(tidepool_pool *pool, tidepool_task *task,
                            const tidepool_task_options *options, tidepool_task **handle);
void call_done(tidepool_task *task);
bool is_in_callback(void);
const struct failure *failure_of(tidepool_task *task); /* NULL if it has recorded none */

/* lua_task.c */
struct job *job_of_handle(tidepool_task *task); /* NULL for a C task */

/* Made when first asked for. NULL when out of memory. */
tidepool_task *handle_of_job(struct job *job);

/* Gives a new job its handle and its input. `first` is source text, a method, or the module of
 * `function`, which is otherwise NULL. */
tidepool_status fill_in_job(struct job *job, const char *first, const char *function,
                            const tidepool_value *arguments, size_t count);

/* ---- Between tidepool_value and parcels, with no Lua state ---- */

enum { DEEPEST_TABLE = 200 };

/* A channel's handle is the channel itself, with a count of those that C holds. */
static inline struct channel *channel_of(tidepool_channel *channel)
{
    return (struct channel *)channel;
}

/* value_writer.c: the type of the handle that such a value is, or NULL. */
const struct handle_type *handle_type_of(tidepool_type type);

/* A parcel that is being written. Start it with VALUE_WRITER. */
struct value_writer {
    struct buffer out, attachments;
    int count;
    bool has_pointer;
    const char *problem; /* with the first value that could not be written */
};
#define VALUE_WRITER(storage) ((struct value_writer){.out = BUFFER_OVER(storage)})

void write_value(struct value_writer *writer, const tidepool_value *value);
void write_text(struct value_writer *writer, const char *text);

/* Frees the writer. `module` may be NULL: one that the receiver is going to require. */
tidepool_status write_parcel(struct value_writer *writer, const char *module,
                             struct parcel *parcel);

/* value_reader.c: a copy of a parcel's values, which does not need the parcel any more. */
struct values {
    struct chunk *memory;
    struct buffer handles; /* attachments that it holds */
    size_t count;
    tidepool_value list[];
};

/* NULL when out of memory. Unless it `is_whole`, tables and handles are TIDEPOOL_OTHER. */
struct values *values_read(const struct parcel *parcel, bool is_whole);
void values_free(struct values *values); /* NULL is harmless */
