/* Tasks of any kind, and those that are plain C functions. */
#include "api/api.h"

#include "job/job.h"
#include "os/platform.h"

#include <stdlib.h>

/* ---- Memory for tasks that nobody keeps ---- */

enum { PER_BLOCK = 32 };

struct task_block {
    atomic_size_t outstanding; /* places not yet given back, untaken ones too */
    char apart[CACHE_LINE - sizeof(size_t)];
    char places[];
};

static void give_back(struct task_block *block, size_t count)
{
    if (atomic_fetch_sub_explicit(&block->outstanding, count, memory_order_acq_rel) == count) {
        free(block);
    }
}

/* NULL when out of memory. Sets `owner`, which is to be given to task_block_give_back. */
static void *task_blocks_take(struct task_blocks *blocks, size_t size, struct task_block **owner)
{
    void *place = NULL;
    lock_acquire(&blocks->lock);
    if (!blocks->current &&
        (blocks->current = malloc(sizeof(struct task_block) + PER_BLOCK * size))) {
        atomic_init(&blocks->current->outstanding, PER_BLOCK);
        blocks->taken = 0;
    }
    *owner = blocks->current;
    if (*owner) {
        place = (*owner)->places + size * blocks->taken++;
        blocks->current = blocks->taken < PER_BLOCK ? *owner : NULL;
    }
    lock_release(&blocks->lock);
    return place;
}

static void task_block_give_back(struct task_block *block)
{
    give_back(block, 1);
}

void task_blocks_close(struct task_blocks *blocks)
{
    if (blocks->current) {
        give_back(blocks->current, PER_BLOCK - blocks->taken);
    }
}

/* ---- Tasks ---- */

struct c_task {
    tidepool_task handle;
    struct task task;
    int (*function)(void *);
    void *argument;
    int returned;
    struct task_block *block; /* NULL if it has an allocation of its own */
};

static THREAD_LOCAL int callback_depth;

bool is_in_callback(void)
{
    return callback_depth > 0;
}

void call_done(tidepool_task *task)
{
    if (task->done) {
        callback_depth++;
        task->done(task, (tidepool_status)task_of(task)->outcome, task->data);
        callback_depth--;
    }
}

tidepool_status submit_task(tidepool_pool *pool, tidepool_task *task,
                            const tidepool_task_options *options, tidepool_task **handle)
{
    struct task_request request;
    struct key key;
    tidepool_status status =
        options ? read_task_options(options, &request, &key, task) : TIDEPOOL_OK;
    if (task->done) {
        task_mark_read(task_of(task));
    }
    enum admission admission = ADMISSION_SIGNALLED;
    while (status == TIDEPOOL_OK && admission == ADMISSION_SIGNALLED) {
        admission = pool_submit(pool->pool, task_of(task), options ? &request : NULL, !handle);
    }
    if (admission != ADMITTED) {
        task_release(task_of(task));
        return status == TIDEPOOL_OK ? api_refused(admission) : status;
    }
    if (handle) {
        *handle = task;
    }
    return TIDEPOOL_OK;
}

static enum outcome run_function(struct task *task, void **local)
{
    (void)local;
    struct c_task *own = CONTAINER_OF(task, struct c_task, task);
    own->returned = own->function(own->argument);
    return own->returned == 0 ? OUTCOME_OK : OUTCOME_ERROR;
}

static void settled(struct task *task)
{
    call_done(&CONTAINER_OF(task, struct c_task, task)->handle);
}

static const char *name_of_function(const struct task *task)
{
    (void)task;
    return "C function";
}

static void report_function(const struct task *task, enum outcome outcome, struct buffer *text)
{
    if (outcome == OUTCOME_ERROR && task->cause == CAUSE_NONE) {
        buffer_format(text, ": it returned %d", CONTAINER_OF(task, struct c_task, task)->returned);
    }
}

static void destroy(struct task *task)
{
    struct c_task *own = CONTAINER_OF(task, struct c_task, task);
    if (own->block) {
        task_block_give_back(own->block);
        return;
    }
    free(atomic_load_explicit(&own->handle.message, memory_order_relaxed));
    free(own);
}

tidepool_status tidepool_submit(tidepool_pool *pool, int (*function)(void *), void *argument,
                                const tidepool_task_options *options, tidepool_task **task)
{
    static const struct task_kind kind = {.run = run_function,
                                          .settled = settled,
                                          .default_name = name_of_function,
                                          .report = report_function,
                                          .destroy = destroy};
    if (task) {
        *task = NULL;
    }
    if (!pool || !function) {
        return api_invalid("pool or function is NULL");
    }
    if (pool_inherited(pool->pool)) {
        return api_refused(REFUSED_INHERITED);
    }
    if (backend_of(pool->pool)->launch) {
        return api_invalid("a C function cannot go to a worker process; put it in a Lua C module");
    }
    struct task_block *block = NULL;
    struct c_task *own = task || options ? malloc(sizeof *own)
                                         : task_blocks_take(&pool->blocks, sizeof *own, &block);
    if (!own) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    own->handle = (tidepool_task){&own->task};
    own->block = block;
    own->function = function;
    own->argument = argument;
    task_init(&own->task, &kind);
    return submit_task(pool, &own->handle, options, task);
}

tidepool_status tidepool_wait(tidepool_task *task, double timeout)
{
    int64_t deadline;
    tidepool_status status = task ? read_deadline(timeout, &deadline) : api_invalid("task is NULL");
    if (!task || status != TIDEPOOL_OK) {
        return status;
    }
    enum wait_result result;
    while ((result = task_wait(task_of(task), deadline)) == WAIT_SIGNALLED) {
    }
    if (result != WAIT_DONE) {
        return status_of_wait(result);
    }
    task_mark_read(task_of(task));
    return (tidepool_status)task_of(task)->outcome;
}

bool tidepool_cancel(tidepool_task *task)
{
    return task && !pool_config(task_of(task)->pool)->is_remote && task_cancel(task_of(task));
}

bool tidepool_stopping(void)
{
    const struct task *task = current_task();
    return task && task_stop_reason(task) != OUTCOME_OK;
}

static bool has_failed(tidepool_task *task)
{
    return task && task_status(task_of(task)) > TASK_DONE;
}

const struct failure *failure_of(tidepool_task *task)
{
    const struct task *source = has_failed(task) ? task_failure_source(task_of(task)) : NULL;
    return source ? job_failure(source, source->outcome) : NULL;
}

const char *tidepool_message(tidepool_task *task)
{
    if (!has_failed(task)) {
        return NULL;
    }
    task_mark_read(task_of(task));
    if (failure_of(task)) {
        return failure_of(task)->message;
    }
    char storage[256];
    struct buffer text = BUFFER_OVER(storage);
    const struct task *source = task_failure_source(task_of(task));
    task_explain(source, source->outcome, &text);
    source->kind->report(source, source->outcome, &text);
    char *message = strdup(buffer_text(&text));
    char *earlier = NULL;
    buffer_free(&text);
    if (!atomic_compare_exchange_strong(&task->message, &earlier, message)) {
        free(message);
        return earlier;
    }
    return message ? message : tidepool_strerror((tidepool_status)task_of(task)->outcome);
}

const char *tidepool_traceback(tidepool_task *task)
{
    const struct failure *failure = failure_of(task);
    return failure && *failure->traceback ? failure->traceback : NULL;
}

void *tidepool_task_data(tidepool_task *task)
{
    return task ? task->data : NULL;
}

void tidepool_release(tidepool_task *task)
{
    if (task) {
        task_release(task_of(task));
    }
}
