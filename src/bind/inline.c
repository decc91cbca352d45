/* What lua/tidepool/inline.lua needs to run a task in the caller's own state, and to give its
 * outcome to an ordinary future. */
#include "bind/bind.h"

#include "backend/job_error.h"
#include "base/words.h"
#include "value/code.h"
#include "value/error.h"

/* (pool, request, function, futures) Returns a future. With `futures`, of which one has failed, it
 * has ended as that one did. */
int core_open_job(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    const struct task_request *given = to_request(L, 2);
    struct task_request request = {.name = given ? given->name : NULL,
                                   .has_no_runner = true,
                                   .is_from_inside = backend_of(pool)->inline_depth > 0};
    int futures = lua_isnoneornil(L, 4) ? 0 : 4;
    lua_settop(L, 4);
    struct handle *future = handle_new(L, &future_type);
    struct job *job = handle_hold(L, future, job_create());
    job->origin = lua_isfunction(L, 3) ? code_label_only(L, 3) : blob_create("callable", "", 0);
    if (!job->origin) {
        error_raise_memory(L);
    }
    submit_future(L, pool, &request, futures);
    return 1;
}

static int call_and_keep_results(lua_State *L)
{
    struct job *job = lua_touserdata(L, 1);
    lua_remove(L, 1);
    lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
    struct sending sending = {"result", "returned from a task", true, .route = TO_ITSELF};
    parcel_pack(L, lua_gettop(L), &sending, &job->results);
    return 0;
}

/* What lua5.4 and the command raise for Ctrl-C is meant for the script. Only its text tells. */
static bool is_interruption(lua_State *L)
{
    const char *text = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "";
    const char *word = strstr(text, "interrupted");
    return word &&
           is_among(word, (const char *[]){"interrupted!", "interrupted by a signal", NULL});
}

/* (future, function, ...) Returns the error, if it fails. */
int core_attempt(lua_State *L)
{
    struct job *job = handle_check(L, 1, future_type_name);
    failure_release(job->failure);
    job->failure = NULL;
    lua_pushcfunction(L, failure_note_traceback);
    lua_pushcfunction(L, call_and_keep_results);
    lua_pushlightuserdata(L, job);
    lua_rotate(L, 2, 3);
    backend_of(job->task.pool)->inline_depth++;
    int status = lua_pcall(L, lua_gettop(L) - 3, 0, 2);
    backend_of(job->task.pool)->inline_depth--;
    if (status == LUA_OK) {
        return 0;
    }
    error_pass_on_stop(L);
    if (is_interruption(L)) {
        task_cancel(&job->task);
        return lua_error(L);
    }
    enum outcome outcome = failure_capture(L, status, TO_ITSELF, &job->failure);
    job_push_error(L, &job->task, outcome, job->failure);
    return 1;
}

/* (future, whether its last attempt succeeded) */
int core_complete(lua_State *L)
{
    struct job *job = handle_check(L, 1, future_type_name);
    enum outcome failed = job->failure ? job->failure->kind : OUTCOME_MEMORY;
    task_complete(&job->task, lua_toboolean(L, 2) ? OUTCOME_OK : failed);
    return 0;
}
