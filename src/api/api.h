/* The inside of the C API, which adapts the layers below to tidepool.h. */
#pragma once

#include "api/task_block.h"
#include "backend/backend.h"
#include "monitor/drain.h"
#include "tidepool.h"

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

/* options.c: `given` may be NULL, or from a caller compiled against another version. */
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

/* task.c: takes over `task`, whatever the result. */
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
