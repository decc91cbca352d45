#include "backend/job.h"

#include "backend/backend.h"
#include "backend/batch.h"
#include "backend/listing.h"
#include "base/external.h"
#include "guard/guard.h"

#include <stdlib.h>

static const struct job *job_in(const struct task *task)
{
    return CONTAINER_OF(task, struct job, task);
}

struct map_function *map_function_create(void)
{
    struct map_function *map_function = calloc(1, sizeof *map_function);
    struct map_ticket *ticket = map_function ? calloc(1, sizeof *ticket) : NULL;
    if (!ticket) {
        free(map_function);
        return NULL;
    }
    atomic_init(&ticket->references, 1);
    atomic_init(&map_function->references, 1);
    map_function->ticket = ticket;
    return map_function;
}

void map_function_release(struct map_function *map_function)
{
    if (map_function && refcount_drop(&map_function->references)) {
        parcel_clear(&map_function->function);
        blob_release(map_function->origin);
        blob_release(map_function->paths);
        map_ticket_release(map_function->ticket);
        free(map_function);
    }
}

void job_use_function(struct job *job, struct map_function *function)
{
    refcount_add(&function->references);
    job->map_function = function;
    job->origin = function->origin;
    job->paths = function->paths;
}

/* An item that needs modules lists those of its map's function too. */
static struct image_key needs_of(const struct job *job)
{
    const struct map_function *map = job->map_function;
    const struct parcel *input = job->batch && map ? &job->batch->slots[0].value : &job->input;
    return (struct image_key){parcel_modules(map && !input->has_modules ? &map->function : input),
                              job->paths, true, !map && job->origin->size ? job->origin : NULL,
                              map ? map->ticket : NULL};
}

enum outcome job_run_here(struct job *job, void **local, lua_CFunction body)
{
    job->has_lost_state = true; /* unless it gets as far as to know better */
    struct run_request request = {
        .config = state_config_of(job->task.pool),
        .stop = stop_current(),
        .memory_limit = task_settings(&job->task).memory_limit,
        .submitted_at = job_submitted_at(job),
        .needs = needs_of(job),
        .map_function = job->map_function ? &job->map_function->function : NULL,
        .body = body,
        .argument = &job->task,
        .pool_name = pool_label(job->task.pool),
        .has_lost_state = job->body >= BODY_MAKE ? &job->has_lost_state : NULL,
        .only_prepares = job->task.is_warm_up};
    if (!job->batch) {
        return state_run(&request, local, &job->failure);
    }
    /* The first item's result takes its place, while the state still needs the list. */
    struct buffer names = {0};
    buffer_append(&names, request.needs.modules.names, request.needs.modules.size);
    request.needs.modules.names = names.data ? names.data : "";
    job->batch->began = clock_now();
    enum outcome outcome =
        names.failed ? OUTCOME_MEMORY : state_run(&request, local, &job->failure);
    buffer_free(&names);
    return outcome;
}

static void note_size(const struct job *job)
{
    struct load_report *report = &state_config_of(job->task.pool)->loads;
    const struct map_function *map = job->map_function;
    report->copied_bytes += (int64_t)(map ? parcel_size(&map->function) : parcel_size(&job->input));
    report->single_items += map && !map->is_step && !job->batch;
}

enum outcome job_run(struct job *job, void **local, enum job_body body)
{
    const struct backend *backend = backend_of(job->task.pool);
    if (backend->config.host.measures) {
        note_size(job);
    }
    if (job->task.plan || job->failure) { /* there may have been an attempt before */
        parcel_clear(&job->results);
        failure_release(job->failure);
        job->failure = NULL;
        job->position = 0;
    }
    return backend->run ? backend->run(job, local, body)
                        : job_run_here(job, local, job_body_of(job, body));
}

static enum outcome run(struct task *task, void **local)
{
    return job_run(job_of(task), local, job_of(task)->body);
}

/* A small input waits for the job's own end, which usually comes on the submitter's thread. */
void job_settled(struct task *task)
{
    struct job *job = job_of(task);
    if (task->cause != CAUSE_STUCK && parcel_is_costly(&job->input) &&
        !pool_config(task->pool)->is_remote) {
        parcel_clear(&job->input);
    }
}

const char *job_label(const struct task *task)
{
    return job_in(task)->origin->label;
}

struct failure *job_failure(const struct task *task, enum outcome outcome)
{
    if (!task->kind->runs_lua || (task_finished(task) && task->cause != CAUSE_NONE)) {
        return NULL;
    }
    struct failure *failure = job_in(task)->failure;
    return failure && failure->kind == outcome ? failure : NULL;
}

void job_report(const struct task *task, enum outcome outcome, struct buffer *text)
{
    const struct failure *failure = job_failure(task, outcome);
    if (!failure) {
        return;
    }
    if (!failure->is_stop) {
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
    if (job->map_function) {
        map_function_release(job->map_function);
    } else {
        blob_release(job->origin);
        blob_release(job->paths);
    }
    parcel_clear(&job->input);
    parcel_clear(&job->results);
    if (job->batch || job->id || job->last_seen) {
        batch_free(job->batch);
        blob_release(job->id);
        free(job->last_seen);
    }
    failure_release(job->failure);
    struct job_handle *handle = atomic_load_explicit(&job->handle, memory_order_relaxed);
    if (handle) {
        handle->destroy(handle);
    }
}

/* Only from now on could collecting its future free it. */
static void settled(struct task *task)
{
    external_add(sizeof(struct job));
    job_settled(task);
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
        external_add(task_finished(&job->task) ? -(ptrdiff_t)sizeof *job : 0);
        free(job);
    }
    gathering = NULL;
}

struct job *job_create(void)
{
    static const struct task_kind kind = {run,        guard_interrupt, settled, job_label,
                                          job_report, destroy,         true,    job_note_stuck};
    struct job *job = malloc(sizeof *job);
    if (job) {
        memset(&job->map_function, 0,
               offsetof(struct job, claim) - offsetof(struct job, map_function));
        task_init(&job->task, &kind);
    }
    return job;
}
