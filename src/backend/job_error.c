#include "backend/job.h"

#include "guard/guard.h"
#include "value/error.h"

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
