#include "job/callbacks.h"

#include "job/backend.h"
#include "job/job.h"
#include "state/guard.h"

#include <stdio.h>
#include <stdlib.h>

const char *const callback_role_names[] = {"on_error", "retry_if"};

/* One call of a callback. */
struct call {
    struct job job;
    enum callback_role role;
    struct task *failed; /* a reference, as is the next */
    struct failure *failure;
    enum outcome outcome;
    bool is_final; /* the task has ended, and not just one of its runs */
    atomic_bool answer;
};

static struct call *call_of(struct task *task)
{
    return CONTAINER_OF(task, struct call, job.task);
}

static int call_with_error(lua_State *L)
{
    struct call *call = call_of(lua_touserdata(L, 1));
    lua_remove(L, 1);
    if (lua_gettop(L) == 0) {
        parcel_unpack(L, &call->job.map_function->function, input_flags());
    }
    job_push_error(L, call->failed, call->outcome, call->failure);
    lua_pushstring(L, task_name(call->failed));
    lua_setfield(L, -2, "name");
    job_call(L, &call->job, 1, 1, "its error");
    call->answer = lua_toboolean(L, -1);
    return 0;
}

static enum outcome run(struct task *task, void **local)
{
    const struct call *call = call_of(task);
    bool is_moot = call->role == CALLBACK_RETRY_IF && task_finished(call->failed);
    return is_moot ? OUTCOME_OK : job_run_here(job_of(task), local, call_with_error);
}

/* `own` is the call's task, or NULL if that could not be submitted. */
static void report_both(const struct call *call, const struct task *own)
{
    char storage[1024];
    struct buffer text = BUFFER_OVER(storage);
    buffer_format(&text, "%s %s", callback_role_names[call->role],
                  own ? "failed" : "could not be started");
    if (own && job_failure(own, own->outcome) && own->outcome != OUTCOME_TIMEOUT) {
        job_report(own, own->outcome, &text);
    } else if (own) {
        buffer_format(&text, ": ");
        task_explain(own, own->outcome, &text);
    }
    buffer_format(&text, "\nit was called because ");
    task_explain(call->is_final ? task_failure_source(call->failed) : call->failed, call->outcome,
                 &text);
    if (call->failure && !call->failure->is_stop) {
        buffer_format(&text, ": %s\n%s", call->failure->message, call->failure->traceback);
    }
    pool_warn(call->failed->pool, buffer_text(&text));
    buffer_free(&text);
}

static void conclude(struct call *call, const struct task *own)
{
    struct pool *pool = pool_retain(call->failed->pool);
    bool has_run = own && task_status(own) == TASK_DONE;
    if (!has_run) {
        report_both(call, own);
        group_count_unread(pool_config(pool)->group);
    }
    if (call->is_final) {
        task_mark_read(call->failed);
        pool_end_callback(pool);
    } else {
        task_resume(call->failed, has_run && call->answer);
    }
    pool_release(pool);
}

static void settled(struct task *task)
{
    conclude(call_of(task), task);
}

static void let_go(struct call *call)
{
    failure_release(call->failure);
    task_release(call->failed);
}

static void destroy(struct task *task)
{
    struct call *call = call_of(task);
    let_go(call);
    job_clear(&call->job);
    free(call);
}

static struct pool *create_hidden_pool(struct pool *pool)
{
    char name[sizeof(struct label) + 16];
    snprintf(name, sizeof name, "%s callbacks", pool_label(pool));
    struct pool_settings settings = pool_default_settings();
    settings.limits.max_workers = UNLIMITED; /* its two keys are the limit */
    settings.limits.keep_alive = SECOND;
    settings.defaults.timeout = CALLBACK_LIMIT;
    struct backend *backend = backend_create(&state_config_of(pool)->host);
    if (!backend) {
        return NULL;
    }
    struct pool_config config = {name, .hooks = &backend->hooks, .serves = pool};
    struct pool *hidden = group_create_pool(pool_config(pool)->group, config, &settings);
    if (!hidden) {
        backend_destroy(backend);
    }
    return hidden;
}

/* NULL when out of memory. */
static struct pool *hidden_pool_of(struct pool *pool)
{
    struct pool *_Atomic *slot = &backend_of(pool)->callback_pool;
    struct pool *earlier = NULL;
    struct pool *made = *slot ? NULL : create_hidden_pool(pool);
    if (made && !atomic_compare_exchange_strong(slot, &earlier, made)) {
        pool_disown(made);
    }
    return *slot;
}

static bool submit(const struct callback *callback, const struct call *wanted)
{
    static const struct task_kind kind = {run,        guard_interrupt, settled, job_label,
                                          job_report, destroy,         true};
    struct pool *hidden = hidden_pool_of(wanted->failed->pool);
    struct call *call = hidden ? malloc(sizeof *call) : NULL;
    if (!call) {
        return false;
    }
    memcpy(call, wanted, sizeof *call);
    task_init(&call->job.task, &kind);
    job_use_function(&call->job, callback->function);
    task_mark_read(&call->job.task);
    struct key key = key_of((int)call->role, "", 0);
    struct task_request request = {
        .name = callback_role_names[call->role], .key = &key, .is_independent = true};
    /* Both pools may have ended before the submit returns. */
    bool admitted = pool_submit(pool_retain(hidden), &call->job.task, &request, true) == ADMITTED;
    pool_release(hidden);
    if (!admitted) {
        job_clear(&call->job);
        free(call);
    }
    return admitted;
}

static void handle(struct failure_handler *handler, struct task *task, enum outcome outcome)
{
    const struct callback *callback = callback_of(handler);
    bool is_final = task_status(task) == TASK_FAILED;
    struct call call = {.role = callback->role,
                        .failed = task_retain(task),
                        .failure = failure_retain(
                            job_failure(is_final ? task_failure_source(task) : task, outcome)),
                        .outcome = outcome,
                        .is_final = is_final};
    if (!submit(callback, &call)) {
        conclude(&call, NULL);
        let_go(&call);
    }
}

static void destroy_callback(struct failure_handler *handler)
{
    struct callback *callback = callback_of(handler);
    callback->function->ticket->is_spent = true;
    map_function_release(callback->function);
    free(callback);
}

struct callback *callback_create(enum callback_role role)
{
    struct callback *callback = malloc(sizeof *callback);
    struct map_function *function = callback ? map_function_create() : NULL;
    if (!function) {
        free(callback);
        return NULL;
    }
    *callback = (struct callback){{1, handle, destroy_callback}, role, function};
    return callback;
}
