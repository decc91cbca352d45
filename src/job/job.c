#include "job/job.h"

#include "job/backend.h"
#include "job/batch.h"
#include "job/listing.h"
#include "os/external.h"
#include "state/guard.h"
#include "state/random.h"
#include "transfer/description.h"
#include "transfer/error.h"

#include <stdlib.h>

enum { SMALL_DESCRIPTION = 4 << 10, BYTES_OF_A_VALUE = 16 };

static const struct job *job_in(const struct task *task)
{
    return CONTAINER_OF(task, struct job, task);
}

struct map_function *map_function_create(void)
{
    struct map_function *map_function = calloc(1, sizeof *map_function);
    struct ticket *ticket = map_function ? ticket_create() : NULL;
    if (!ticket) {
        free(map_function);
        return NULL;
    }
    atomic_init(&map_function->references, 1);
    map_function->ticket = ticket;
    return map_function;
}

void map_function_release(struct map_function *map_function)
{
    if (map_function && refcount_drop(&map_function->references)) {
        parcel_clear(&map_function->function);
        blob_release(map_function->origin);
        ticket_release(map_function->ticket);
        free(map_function);
    }
}

void job_use_function(struct job *job, struct map_function *function)
{
    refcount_add(&function->references);
    job->map_function = function;
    job->origin = function->origin;
}

static const struct description *latest_description(const struct job *job)
{
    const struct parcel *parcel = job->map_function && !job->input.has_description
                                      ? &job->map_function->function
                                      : &job->input;
    const struct description *own = parcel->has_description ? parcel_description(parcel) : NULL;
    return own && own->coverage == DESCRIBES_ALL ? own : job->description;
}

enum outcome job_run_here(struct job *job, void **local, lua_CFunction body)
{
    job->has_lost_state = true; /* unless it gets as far as to know better */
    const struct map_function *map = job->map_function;
    const struct description *description = job->description;
    struct run_request request = {
        .config = state_config_of(job->task.pool),
        .stop = stop_current(),
        .memory_limit = task_settings(&job->task).memory_limit,
        .submitted_at = job_submitted_at(job),
        .needs = {parcel_module(&job->input), description ? description->ticket : NULL, true,
                  !map && job->origin->size ? job->origin : NULL, map ? map->ticket : NULL},
        .description = description,
        .latest = latest_description(job),
        .seed = job->seed ? job->seed : seed_from_entropy(),
        .index = job->index,
        .attempt = task_attempt(&job->task),
        .continues = job->body == BODY_METHOD,
        .map_function = map ? &map->function : NULL,
        .body = body,
        .argument = &job->task,
        .pool_name = pool_label(job->task.pool),
        .has_lost_state = job->body >= BODY_MAKE ? &job->has_lost_state : NULL,
        .only_prepares = job->task.is_warm_up};
    if (job->batch) {
        job->batch->began = clock_now();
    }
    return state_run(&request, local, &job->failure);
}

/* Of the functions' own tables, which the user could share instead. */
static size_t local_bytes(const struct description *description)
{
    size_t bytes = 0;
    for (; description; description = description->parent) {
        for (size_t i = 0; i < description->count; i++) {
            const struct record *record = &description->records[i];
            bytes += record->flags & IN_MODULE
                         ? 0
                         : (record->items + 2 * (size_t)record->pairs) * BYTES_OF_A_VALUE;
        }
    }
    return bytes;
}

static void note_size(const struct job *job)
{
    struct load_report *report = &state_config_of(job->task.pool)->loads;
    const struct map_function *map = job->map_function;
    report->copied_bytes += (int64_t)(parcel_size(map ? &map->function : &job->input) +
                                      local_bytes(latest_description(job)));
    report->single_items += map && !map->is_step && !job->batch;
}

/* With ordered output, only a batch's last item can have failed. */
static bool has_only_successes(const struct batch *batch)
{
    return !batch ||
           (batch->finished == batch->terms.count && !batch->slots[batch->finished - 1].failure);
}

static enum outcome fail_to_write(struct job *job, int error)
{
    char text[256];
    snprintf(text, sizeof text, "cannot write to a file: %s", write_problem(error));
    parcel_clear(&job->results);
    job->failure = failure_create(OUTCOME_ERROR, text, strlen(text), "");
    return job->failure ? OUTCOME_ERROR : OUTCOME_MEMORY;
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
        job->could_not_begin = false;
        job->seed = job->seed && task_repeats(&job->task) ? hash_mix(job->seed) | 1 : job->seed;
    }
    struct writer writer;
    writer_enter(&writer, job->output, job->index ? job->index : job->outer_item);
    enum outcome outcome = backend->run ? backend->run(job, local, body)
                                        : job_run_here(job, local, job_body_of(job, body));
    int error = writer_leave(&writer);
    /* Passing on others' text may block, which must not count against a timeout. */
    if (outcome == OUTCOME_OK && job->output && job->map_function &&
        task_settings(&job->task).timeout == FOREVER && has_only_successes(job->batch)) {
        output_finish(job->output);
    }
    return error && outcome == OUTCOME_OK ? fail_to_write(job, error) : outcome;
}

static enum outcome run(struct task *task, void **local)
{
    return job_run(job_of(task), local, job_of(task)->body);
}

static void let_go_of_context(struct job *job)
{
    if (job->description || job->surroundings) {
        description_release(job->description);
        surroundings_release(job->surroundings);
        job->description = NULL;
        job->surroundings = NULL;
    }
}

/* A small input waits for the job's own end, which usually comes on the submitter's thread. */
void job_settled(struct task *task)
{
    struct job *job = job_of(task);
    if (task->cause != CAUSE_STUCK && parcel_is_costly(&job->input) &&
        !pool_config(task->pool)->is_remote) {
        parcel_clear(&job->input);
    }
    const struct description *description = job->description;
    if (task->cause != CAUSE_STUCK &&
        (job->surroundings ||
         (description && (description->values.attachments > 0 || description->parent ||
                          description->weight > SMALL_DESCRIPTION)))) {
        let_go_of_context(job);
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
    }
    let_go_of_context(job);
    output_release(job->output);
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

/* ---- A failure as the error table that scripts see ---- */

static void push_explanation(lua_State *L, const struct task *task, enum outcome outcome)
{
    char storage[EXPLANATION_SIZE];
    struct buffer text = BUFFER_OVER(storage);
    task_explain(task, outcome, &text);
    if (!task->kind->runs_lua) {
        task->kind->report(task, outcome, &text);
    }
    lua_pushlstring(L, text.data, text.size);
}

void job_push_error(lua_State *L, struct task *task, enum outcome outcome,
                    const struct failure *failure)
{
    NOTE_STACK(L);
    const struct task *source = task_finished(task) ? task_failure_source(task) : task;
    if (failure) {
        lua_pushlstring(L, failure->message, failure->message_size);
        if (source != task && !failure->is_stop) {
            lua_pushfstring(L, " (in task '%s')", label_of(task_name(source)).text);
            lua_concat(L, 2);
        }
    } else {
        push_explanation(L, source, outcome);
    }
    error_wrap(L, outcome);
    int error = lua_gettop(L);
    if (failure && strchr(failure->traceback, '\n')) {
        lua_pushstring(L, failure->traceback);
    } else if (source->kind->runs_lua && job_of((struct task *)source)->last_seen) {
        lua_pushstring(L, job_of((struct task *)source)->last_seen->traceback);
    } else {
        lua_pushfstring(L, "stack traceback:\n\t%s: in the task's function",
                        source->kind->default_name(source));
    }
    lua_setfield(L, error, "traceback");
    if (source != task) {
        lua_pushinteger(L, (lua_Integer)task->plan->request.gate->failed_index);
        lua_setfield(L, error, "index");
    }
    if (failure && failure->value.count > 0) {
        if (parcel_try_unpack(L, &failure->value, in_sandbox()) == LUA_OK) {
            lua_setfield(L, error, "value");
        } else {
            error_pass_on_stop(L);
        }
    }
    lua_settop(L, error);
    ASSERT_STACK(L, 1);
}
