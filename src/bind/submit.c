/* Turns a function and its arguments into a job, and hands it to a pool. */
#include "bind/bind.h"

#include "value/code.h"
#include "value/code_cache.h"
#include "value/error.h"
#include "value/paths.h"

void pack_for_task(lua_State *L, struct pool *pool, int count, struct sending sending,
                   struct parcel *parcel, struct blob **origin)
{
    int first = lua_gettop(L) - count + 1;
    sending.destination = "sent to a task";
    sending.numbered = sending.leads_with_function = origin != NULL;
    sending.to_sandbox = state_config_of(pool)->sandbox;
    if (origin) {
        lua_pushvalue(L, first); /* a function that travels by name brings no label */
        lua_insert(L, first);
    }
    parcel_pack(L, count, &sending, parcel);
    if (origin) {
        struct blob *code = parcel_leading_code(parcel);
        *origin = code && !code_is_large(code) ? blob_retain(code) : code_label_only(L, first);
        if (!*origin) {
            error_raise_memory(L);
        }
        lua_pop(L, 1);
    }
}

enum admission submit_job(lua_State *L, struct pool *pool, struct job *job,
                          const struct task_request *request)
{
    for (;;) {
        enum admission admission = pool_submit(pool, &job->task, request, false);
        if (admission < ADMISSION_STOPPED) {
            return admission;
        }
        wait_goes_on(L, admission == ADMISSION_STOPPED ? WAIT_STOPPED : WAIT_SIGNALLED, NULL);
    }
}

/* The function is at `function`, and its arguments above it. */
static int submit(lua_State *L, const struct task_request *request, int function)
{
    struct pool *pool = check_pool(L, 1);
    check_task_function(L, function);
    int count = lua_gettop(L) - function + 1;
    warn_of_left_behind(L, pool, true);
    struct handle *future = handle_new(L, &future_type);
    struct job *job = handle_hold(L, future, job_create());
    lua_insert(L, function);
    job->paths = blob_retain(paths_current(L));
    if (parcel_pack_simple(L, count, &job->input, true)) {
        job->origin = blob_retain(parcel_leading_code(&job->input));
    } else {
        pack_for_task(L, pool, count, (struct sending){"argument", .route = TO_TASK}, &job->input,
                      &job->origin);
    }
    enum admission admission = submit_job(L, pool, job, request);
    if (admission != ADMITTED) {
        parcel_recall(&job->input);
        handle_drop(future);
        push_refusal(L, pool, admission);
        return lua_error(L);
    }
    return 1;
}

int pool_method_submit(lua_State *L)
{
    return submit(L, NULL, 2);
}

/* Each new worker runs init at once, as a task that no statistic counts. */
int pool_method_prestart(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    lua_Integer started = 0;
    lua_settop(L, 1);
    for (lua_newtable(L);; lua_rawseti(L, 2, ++started)) {
        struct handle *future = handle_new(L, &future_type);
        struct job *job = handle_hold(L, future, job_create());
        job->paths = blob_retain(paths_current(L));
        if (!(job->origin = blob_create("init", "", 0))) {
            error_raise_memory(L);
        }
        task_mark_read(&job->task);
        if (!pool_prestart(pool, &job->task)) {
            break;
        }
    }
    const int error = lua_gettop(L) + 2;
    for (lua_Integer i = 1; i <= started; i++) {
        lua_rawgeti(L, 2, i);
        struct job *job = handle_check(L, -1, future_type_name);
        lua_pop(L, 1);
        while (wait_goes_on(L, task_wait(&job->task, FOREVER), NULL)) {
        }
        if (task_status(&job->task) == TASK_FAILED && lua_gettop(L) < error) {
            push_outcome(L, job);
        }
    }
    if (lua_gettop(L) == error) {
        return lua_error(L);
    }
    lua_pushinteger(L, started);
    return 1;
}

/* These three take a pool and a request, or nil, first. */

int core_submit(lua_State *L)
{
    return submit(L, to_request(L, 2), 3);
}

static int submit_delayed(lua_State *L, bool repeats)
{
    struct task_request request = {.name = NULL};
    if (to_request(L, 2)) {
        request = *to_request(L, 2);
    }
    request.delayed = true;
    request.repeats = repeats;
    request.delay = check_span(L, 3, repeats ? "period" : "delay");
    if (repeats && request.delay == 0) {
        raise_at_caller(L, "the period must be more than 0 seconds");
    }
    return submit(L, &request, 4);
}

int core_after(lua_State *L)
{
    return submit_delayed(L, false);
}

int core_every(lua_State *L)
{
    return submit_delayed(L, true);
}
