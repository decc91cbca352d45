/* Lua tasks as C sees them. The input of one that C submits starts with the source, or with the
 * module and the function. */
#include "api/api.h"

#include "job/actor.h"
#include "job/listing.h"
#include "state/guard.h"
#include "transfer/standard.h"

#include <stdlib.h>

enum { MAX_ARGUMENTS = 100000 };

struct lua_handle {
    tidepool_task handle;
    struct job_handle of_job;
    bool is_source;
    struct values *_Atomic results[2]; /* by whether they are whole */
    struct values *_Atomic raised;
};

static struct lua_handle *lua_handle_of(struct task *task)
{
    return CONTAINER_OF(atomic_load(&job_of(task)->handle), struct lua_handle, of_job);
}

static void destroy_handle(struct job_handle *handle)
{
    struct lua_handle *own = CONTAINER_OF(handle, struct lua_handle, of_job);
    values_free(own->results[false]);
    values_free(own->results[true]);
    values_free(own->raised);
    free(own->handle.message);
    free(own);
}

static void call_back(struct job_handle *handle)
{
    call_done(&CONTAINER_OF(handle, struct lua_handle, of_job)->handle);
}

tidepool_task *handle_of_job(struct job *job)
{
    struct lua_handle *made = job->handle ? NULL : calloc(1, sizeof *made);
    if (made) {
        made->handle.task = &job->task;
        made->of_job = (struct job_handle){destroy_handle, call_back};
        if (!atomic_compare_exchange_strong(&job->handle, &(struct job_handle *){NULL},
                                            &made->of_job)) {
            free(made);
        }
    }
    return job->handle ? &lua_handle_of(&job->task)->handle : NULL;
}

struct job *job_of_handle(tidepool_task *task)
{
    return task_of(task)->kind->runs_lua ? job_of(task_of(task)) : NULL;
}

/* NULL when out of memory. */
static const struct values *read_once(struct values *_Atomic *place, const struct parcel *parcel,
                                      bool is_whole)
{
    struct values *read = *place ? NULL : values_read(parcel, is_whole);
    if (read && !atomic_compare_exchange_strong(place, &(struct values *){NULL}, read)) {
        values_free(read);
    }
    return *place;
}

static const struct values *results_of(struct task *task, bool is_whole)
{
    return read_once(&lua_handle_of(task)->results[is_whole], &job_of(task)->results, is_whole);
}

/* The results are read now, so that tidepool_results cannot fail after a success. */
static enum outcome run(struct task *task, void **local)
{
    struct lua_handle *own = lua_handle_of(task);
    values_free(atomic_exchange(&own->results[false], NULL));
    enum outcome outcome =
        job_run(job_of(task), local, own->is_source ? BODY_SOURCE : BODY_MODULE_AND_NAME);
    return outcome != OUTCOME_OK || results_of(task, false) ? outcome : OUTCOME_MEMORY;
}

static void settled(struct task *task)
{
    job_settled(task);
    call_done(&lua_handle_of(task)->handle);
}

static void destroy(struct task *task)
{
    job_clear(job_of(task));
    free(job_of(task));
}

tidepool_status fill_in_job(struct job *job, const char *first, const char *function,
                            const tidepool_value *arguments, size_t count)
{
    if (!first || (!arguments && count > 0)) {
        return api_invalid("the source, a name or the arguments are NULL");
    }
    if (count > MAX_ARGUMENTS) {
        return api_invalid("more than 100,000 arguments");
    }
    if (!handle_of_job(job) || !(job->origin = blob_create(function               ? function
                                                           : actor_of(&job->task) ? first
                                                                                  : "source",
                                                           "", 0))) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    lua_handle_of(&job->task)->is_source = !function;
    char storage[256];
    struct value_writer writer = VALUE_WRITER(storage);
    write_text(&writer, first);
    if (function) {
        write_text(&writer, function);
    }
    for (size_t i = 0; i < count; i++) {
        write_value(&writer, &arguments[i]);
    }
    return write_parcel(&writer, function && !module_is_standard(first) ? first : NULL,
                        &job->input);
}

static tidepool_status submit_lua(tidepool_pool *pool, const char *first, const char *function,
                                  const tidepool_value *arguments, size_t count,
                                  const tidepool_task_options *options, tidepool_task **task)
{
    static const struct task_kind kind = {run,        guard_interrupt, settled, job_label,
                                          job_report, destroy,         true,    job_note_stuck};
    if (task) {
        *task = NULL;
    }
    if (!pool) {
        return api_invalid("pool is NULL");
    }
    struct job *job = calloc(1, sizeof *job);
    if (!job) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    task_init(&job->task, &kind);
    tidepool_status status = fill_in_job(job, first, function, arguments, count);
    if (status == TIDEPOOL_OK && !job_note_surroundings(job, pool->pool)) {
        status = api_refused(REFUSED_NO_MEMORY);
    }
    if (status != TIDEPOOL_OK) {
        task_release(&job->task);
        return status;
    }
    return submit_task(pool, &lua_handle_of(&job->task)->handle, options, task);
}

tidepool_status tidepool_submit_source(tidepool_pool *pool, const char *source,
                                       const tidepool_value *arguments, size_t count,
                                       const tidepool_task_options *options, tidepool_task **task)
{
    return submit_lua(pool, source, NULL, arguments, count, options, task);
}

tidepool_status tidepool_submit_call(tidepool_pool *pool, const char *module, const char *function,
                                     const tidepool_value *arguments, size_t count,
                                     const tidepool_task_options *options, tidepool_task **task)
{
    return submit_lua(pool, function ? module : NULL, function, arguments, count, options, task);
}

static tidepool_status lend_results(tidepool_task *task, bool is_whole,
                                    const tidepool_value **results, size_t *count)
{
    const char *misuse = !task                  ? "task is NULL"
                         : !job_of_handle(task) ? "a C function has no results"
                                                : NULL;
    tidepool_status status = misuse ? api_invalid(misuse)
                             : !task_finished(task_of(task))
                                 ? TIDEPOOL_PENDING
                                 : (tidepool_status)task_of(task)->outcome;
    const struct values *values =
        !misuse && status == TIDEPOOL_OK ? results_of(task_of(task), is_whole) : NULL;
    *results = values ? values->list : NULL;
    if (count) {
        *count = values ? values->count : 0;
    }
    return values || status != TIDEPOOL_OK ? status : api_refused(REFUSED_NO_MEMORY);
}

tidepool_status tidepool_get_results(tidepool_task *task, const tidepool_value **results,
                                     size_t *count)
{
    if (!results) {
        return api_invalid("results is NULL");
    }
    if (task && job_of_handle(task) && task_finished(task_of(task))) {
        task_mark_read(task_of(task));
    }
    return lend_results(task, true, results, count);
}

const tidepool_value *tidepool_results(tidepool_task *task, size_t *count)
{
    const tidepool_value *results;
    lend_results(task, false, &results, count);
    return results;
}

const tidepool_value *tidepool_raised(tidepool_task *task)
{
    const struct failure *failure = task && job_of_handle(task) ? failure_of(task) : NULL;
    if (!failure || failure->value.count == 0) {
        return NULL;
    }
    task_mark_read(task_of(task));
    const struct values *values =
        read_once(&lua_handle_of(task_of(task))->raised, &failure->value, true);
    return values && values->list->type != TIDEPOOL_NIL ? values->list : NULL;
}
