/* A future's methods, and a finished job's outcome as Lua values. */
#include "bind/bind.h"

#include "job/actor.h"
#include "job/job.h"
#include "pool/inbox.h"
#include "state/guard.h"
#include "transfer/error.h"
#include "transfer/module_index.h"

#include <errno.h>
#include <stdlib.h>

/* Results that cannot arrive are a failure too, though the task succeeded. */
void push_results(lua_State *L, const struct parcel *results)
{
    int base = lua_gettop(L);
    lua_pushboolean(L, true);
    if (results->scalar) {
        parcel_unpack(L, results, in_sandbox());
    } else if (parcel_try_unpack(L, results, in_sandbox()) != LUA_OK) {
        if (error_kind(L, -1) != OUTCOME_TRANSFER) {
            lua_error(L);
        }
        lua_pushboolean(L, false);
        lua_replace(L, base + 1);
    }
}

int push_outcome(lua_State *L, struct job *job)
{
    int base = lua_gettop(L);
    if (task_status(&job->task) == TASK_DONE) {
        push_results(L, &job->results);
    } else {
        const struct task *source = task_failure_source(&job->task);
        lua_pushboolean(L, false);
        job_push_error(L, &job->task, source->outcome, job_failure(source, source->outcome));
        task_mark_read(&job->task);
        if (job->task.cause != CAUSE_STUCK && job->position > 0) {
            lua_pushinteger(L, job->position);
            lua_setfield(L, -2, "index");
        }
    }
    return lua_gettop(L) - base;
}

static struct job *check_future(lua_State *L)
{
    return handle_check(L, 1, future_type_name);
}

static bool note_wait(lua_State *L, struct noted_wait *wait, struct task *task, bool raises)
{
    char storage[1024];
    struct buffer circle = BUFFER_OVER(storage);
    bool may_end = wait_note(wait, task, &circle);
    if (!may_end && raises) {
        push_caller_position(L);
        error_raise(L, OUTCOME_ERROR,
                    "%sthis wait can never end: it is for %s, which is waiting here",
                    lua_tostring(L, -1), buffer_text(&circle));
    }
    return may_end;
}

static bool may_be_in_a_circle(const struct task *task)
{
    return atomic_load_explicit(&actors_alive, memory_order_relaxed) > 0 && current_task() &&
           !task_finished(task);
}

void wait_for_task(lua_State *L, struct task *task, int64_t deadline, bool raises)
{
    enum wait_result result;
    do {
        struct noted_wait wait;
        bool is_noted = deadline == FOREVER && may_be_in_a_circle(task);
        if (is_noted && !note_wait(L, &wait, task, raises)) {
            return;
        }
        result = task_wait(task, deadline);
        if (is_noted) {
            wait_forget(&wait);
        }
    } while (must_wait_again(L, result, NULL));
    writer_catch_up(false);
}

static int forget_wait(lua_State *L)
{
    wait_forget(lua_touserdata(L, 1));
    return 0;
}

int core_note_wait(lua_State *L)
{
    struct task *task = &check_future(L)->task;
    if (!may_be_in_a_circle(task)) {
        return 0;
    }
    struct noted_wait *wait = lua_newuserdatauv(L, sizeof *wait, 0);
    list_init(&wait->link);
    lua_createtable(L, 0, 2);
    lua_pushcfunction(L, forget_wait);
    lua_setfield(L, -2, "__close");
    lua_pushcfunction(L, forget_wait);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    note_wait(L, wait, task, true);
    return 1;
}

static bool await(lua_State *L, struct job *job)
{
    wait_for_task(L, &job->task, check_deadline(L, 2), true);
    /* A task and its subtask are stopped together; the first must see its own stop. */
    const struct stop_token *stop = stop_current();
    if (stop && stop_is_due(stop)) {
        guard_raise(L);
    }
    return task_finished(&job->task);
}

static int method_result(lua_State *L)
{
    struct job *job = check_future(L);
    if (await(L, job)) {
        return push_outcome(L, job);
    }
    lua_pushboolean(L, false);
    lua_pushfstring(L, "task '%s' has not finished after %f s",
                    label_of(task_name(&job->task)).text, lua_tonumber(L, 2));
    error_wrap(L, OUTCOME_PENDING);
    return 2;
}

static int method_get(lua_State *L)
{
    struct job *job = check_future(L);
    if (lua_gettop(L) == 1 && task_status(&job->task) == TASK_DONE && job->results.scalar &&
        !stop_current()) {
        return parcel_unpack(L, &job->results, 0); /* the usual case, in a third of the time */
    }
    int count = method_result(L);
    return lua_toboolean(L, -count) ? count - 1 : lua_error(L);
}

static int method_wait(lua_State *L)
{
    lua_pushboolean(L, await(L, check_future(L)));
    return 1;
}

static const char *status_name(const struct job *job)
{
    static const char *const names[] = {"scheduled", "queued", "queued",   "running",
                                        "done",      "failed", "cancelled"};
    return names[task_status(&job->task)];
}

static bool is_remote(const struct job *job)
{
    return pool_config(job->task.pool)->is_remote;
}

/* Calls the function of that name in the executor's module, with the future and its input. The
 * module keeps a function in the registry, under its own name, that gives its parts. */
static int ask_executor(lua_State *L, const char *question)
{
    const struct job *job = check_future(L);
    const char *module = backend_of(job->task.pool)->remote_module;
    lua_settop(L, 1);
    module_require(L, module);
    lua_getfield(L, LUA_REGISTRYINDEX, module);
    lua_pushliteral(L, "futures");
    lua_call(L, 1, 1);
    lua_getfield(L, -1, question);
    lua_pushvalue(L, 1);
    lua_call(L, 1 + parcel_unpack(L, &job->input, 0), 1);
    return 1;
}

static int method_id(lua_State *L)
{
    const struct job *job = check_future(L);
    if (!is_remote(job)) {
        lua_pushnil(L);
        return 1;
    }
    lua_settop(L, 1);
    parcel_unpack(L, &job->input, 0);
    lua_settop(L, 2);
    return 1;
}

static int method_status(lua_State *L)
{
    if (is_remote(check_future(L)) && !task_finished(&check_future(L)->task)) {
        return ask_executor(L, "status");
    }
    lua_pushstring(L, status_name(check_future(L)));
    return 1;
}

static int method_cancel(lua_State *L)
{
    if (is_remote(check_future(L)) && !task_finished(&check_future(L)->task)) {
        return ask_executor(L, "cancel");
    }
    lua_pushboolean(L, task_cancel(&check_future(L)->task));
    return 1;
}

static int to_string(lua_State *L)
{
    const struct job *job = check_future(L);
    lua_pushfstring(L, "tidepool.future: %s (%s)", label_of(task_name(&job->task)).text,
                    status_name(job));
    return 1;
}

int core_mark_read(lua_State *L)
{
    task_mark_read(&check_future(L)->task);
    return 0;
}

static int refuse_to_be_polled(lua_State *L)
{
    raise_at_caller(L, "a future cannot be polled: use tidepool.await(future), or an inbox");
}

static void retain(void *job)
{
    task_retain(&((struct job *)job)->task);
}

static void release(void *job)
{
    task_release(&((struct job *)job)->task);
}

const struct handle_type future_type = {
    .name = future_type_name,
    .methods = (const luaL_Reg[]){{"get", method_get},
                                  {"result", method_result},
                                  {"wait", method_wait},
                                  {"status", method_status},
                                  {"cancel", method_cancel},
                                  {"id", method_id},
                                  {NULL, NULL}},
    .metamethods = (const luaL_Reg[]){{"__tostring", to_string}, {NULL, NULL}},
    .unlisted = (const luaL_Reg[]){{"pollfd", refuse_to_be_polled}, {NULL, NULL}},
    .own_claim = offsetof(struct job, claim),
    .retain = retain,
    .release = release};

/* ---- The inbox of futures that lua/tidepool builds on ---- */

static const struct handle_type inbox_type;

static void destroy(void *inbox)
{
    inbox_destroy(inbox, false);
    free(inbox);
}

/* (decider) */
int core_inbox(lua_State *L)
{
    static const char *const deciders[] = {"none", "success", "failure", NULL};
    enum decider decider = (enum decider)luaL_checkoption(L, 1, "none", deciders);
    struct handle *handle = handle_new(L, &inbox_type);
    inbox_init(handle_hold(L, handle, malloc(sizeof(struct inbox))), decider);
    return 1;
}

/* (future, tag) */
static int method_add(lua_State *L)
{
    struct inbox *inbox = handle_check(L, 1, inbox_type.name);
    struct job *job = handle_check(L, 2, future_type_name);
    if (!inbox_may_add(inbox, &job->task)) {
        raise_inherited(L);
    }
    if (!inbox_add(inbox, job->task.pool, &job->task, lua_tointeger(L, 3))) {
        error_raise_memory(L);
    }
    return 0;
}

/* (deadline) Returns a tag, or nothing. */
static int method_take(lua_State *L)
{
    struct task *task;
    int64_t tag;
    enum wait_result result;
    do { /* a signal's hook may close it between two waits */
        struct inbox *inbox = handle_check(L, 1, inbox_type.name);
        result = inbox_take(inbox, lua_tointeger(L, 2), 1, &task, &tag);
    } while (must_wait_again(L, result, NULL));
    if (result != WAIT_DONE) {
        return 0;
    }
    task_release(task);
    lua_pushinteger(L, tag);
    return 1;
}

static int method_descriptor(lua_State *L)
{
    struct inbox *inbox = handle_check(L, 1, inbox_type.name);
    check_not_sandboxed(L, "opening a descriptor");
    int descriptor = inbox_descriptor(inbox);
    if (descriptor < 0) {
        raise_at_caller(L, "cannot open a descriptor for the inbox: %s", strerror(errno));
    }
    lua_pushinteger(L, descriptor);
    return 1;
}

static const struct handle_type inbox_type = {
    .name = "tidepool.collector",
    .methods = (const luaL_Reg[]){{"add", method_add},
                                  {"take", method_take},
                                  {"descriptor", method_descriptor},
                                  {"close", handle_close},
                                  {NULL, NULL}},
    .release = destroy};
