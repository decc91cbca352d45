#include "state/job.h"

#include "state/state.h"

#include <stdlib.h>

enum { LARGE_RESULT = 4 << 10 };

static const struct job *job_in(const struct task *task)
{
    return CONTAINER_OF(task, struct job, task);
}

void routine_release(struct routine *routine)
{
    if (routine && refcount_drop(&routine->references)) {
        parcel_clear(&routine->function);
        blob_release(routine->origin);
        blob_release(routine->paths);
        free(routine);
    }
}

/* Packs the whole stack. */
int job_keep_results(lua_State *L, struct job *job)
{
    guard_settle_memory(L);
    if (guard_is_stopping(guard_current)) {
        return 0;
    }
    struct sending sending = {"result", "returned from a task", true, .from_sandbox = in_sandbox()};
    parcel_pack(L, lua_gettop(L), &sending, &job->results);
    if (parcel_size(&job->results) >= LARGE_RESULT) {
        recipe_of(job->task.pool)->unweighed += parcel_size(&job->results);
    }
    return 0;
}

/* Replaces a body's arguments with the values of `parcel`, which start with the function. */
static int unpack_function(lua_State *L, const struct parcel *parcel)
{
    lua_settop(L, 2);
    lua_replace(L, 1);
    return parcel_unpack_onto(L, parcel, in_sandbox());
}

static int call_function(lua_State *L)
{
    struct job *job = job_of(lua_touserdata(L, 1));
    lua_call(L, unpack_function(L, &job->input) - 1, LUA_MULTRET);
    if (job->task.plan && job->task.plan->request.repeats) {
        lua_settop(L, 0); /* nobody could read them */
    }
    return job_keep_results(L, job);
}

static int call_routine(lua_State *L)
{
    struct job *job = job_of(lua_touserdata(L, 1));
    unpack_function(L, &job->routine->function);
    lua_call(L, parcel_unpack(L, &job->input, in_sandbox()), 2);
    if (lua_isnil(L, 1) && !lua_isnil(L, 2)) {
        return lua_error(L);
    }
    lua_pop(L, 1);
    return job_keep_results(L, job);
}

enum outcome job_run_body(struct job *job, void **local, lua_CFunction body)
{
    if (job->task.plan) { /* there may have been an attempt before */
        parcel_clear(&job->results);
        failure_free(job->failure);
        job->failure = NULL;
    }
    struct errand errand = {&job->task, job->paths, job->origin->size ? job->origin : NULL, body};
    return state_run(&errand, local, &job->failure);
}

static enum outcome run(struct task *task, void **local)
{
    struct job *job = job_of(task);
    return job_run_body(job, local, job->routine ? call_routine : call_function);
}

/* A small input waits for the job's own end, which usually comes on the submitter's thread. */
void job_settled(struct task *task)
{
    struct job *job = job_of(task);
    if (task->cause != CAUSE_STUCK && parcel_is_costly(&job->input)) {
        parcel_clear(&job->input);
    }
}

const char *job_label(const struct task *task)
{
    return job_in(task)->origin->label;
}

const struct failure *job_failure(const struct job *job)
{
    const struct task *task = &job->task;
    if (task->cause != CAUSE_NONE || !job->failure || job->failure->kind != task->outcome) {
        return NULL;
    }
    return job->failure;
}

void job_report(const struct task *task, struct buffer *text)
{
    const struct failure *failure = job_failure(job_in(task));
    if (!failure) {
        return;
    }
    if (task_stop_reason(task) == OUTCOME_OK || task->outcome == OUTCOME_ERROR) {
        buffer_format(text, ": %s", failure->message);
    }
    if (failure->names_a_global) {
        buffer_format(text, " (a script's globals do not travel to a task: make it local)");
    }
    if (strchr(failure->traceback, '\n')) {
        buffer_format(text, "\n%s", failure->traceback);
    }
}

void job_clear(struct job *job)
{
    if (job->routine) {
        routine_release(job->routine);
    } else {
        blob_release(job->origin);
        blob_release(job->paths);
    }
    parcel_clear(&job->input);
    parcel_clear(&job->results);
    failure_free(job->failure);
}

/* A job may hold the last reference to the future of another, and so on down a long chain. */
static void destroy(struct task *task)
{
    static THREAD_LOCAL struct list *gathering;
    if (gathering) {
        list_append(gathering, &task->link);
        return;
    }
    struct list dead;
    list_init(&dead);
    gathering = &dead;
    for (struct list *link = &task->link; link; link = list_pop(&dead)) {
        struct job *job = job_of(CONTAINER_OF(link, struct task, link));
        job_clear(job);
        free(job);
    }
    gathering = NULL;
}

struct job *job_create(void)
{
    static const struct task_kind kind = {run,       guard_interrupt, job_settled,
                                          job_label, job_report,      destroy};
    struct job *job = malloc(sizeof *job);
    if (job) {
        memset(&job->routine, 0, sizeof *job - offsetof(struct job, routine));
        task_init(&job->task, &kind);
    }
    return job;
}
