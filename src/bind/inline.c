/* isolation = "none": the scheduler accepts, counts and ends a task as usual, but the submitter
 * runs it, at once and in its own state. Functions are not copied, so that they may be spies. */
#include "bind/bind.h"

#include "job/job.h"
#include "os/text.h"
#include "pool/drain.h"
#include "shared/moved.h"
#include "state/random.h"
#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/format.h"
#include "transfer/weak_table.h"

/* ---- The pool's own functions ---- */

/* Pushes a table of each pool's options, by its number. The pool's handle keeps them alive. */
static void push_options_by_pool(lua_State *L)
{
    static const char key;
    push_weak_registry_table(L, &key);
}

void inline_adopt(lua_State *L, int pool, int options)
{
    push_options_by_pool(L);
    lua_pushvalue(L, options);
    lua_rawseti(L, -2, (lua_Integer)pool_number(check_pool(L, pool)));
    lua_pushvalue(L, options);
    lua_setiuservalue(L, pool, 1);
    lua_pop(L, 1);
}

static void push_options(lua_State *L, int pool)
{
    push_options_by_pool(L);
    if (lua_rawgeti(L, -1, (lua_Integer)pool_number(check_pool(L, pool))) == LUA_TNIL) {
        raise_unsupported(L, "submitting from another state", WITH_NO_ISOLATION,
                          "such a pool works only in the state that made it", "a pool of threads");
    }
    lua_remove(L, -2);
    lua_pushvalue(L, -1);
    lua_setiuservalue(L, pool, 1);
}

/* Pops the callback, and gives its answer, or false if it raised. */
static bool call_back(lua_State *L, struct job *job, enum callback_role role, enum outcome outcome)
{
    NOTE_STACK(L);
    struct task *task = &job->task;
    const struct task *source = task_finished(task) ? task_failure_source(task) : task;
    job_push_error(L, task, outcome, job_failure(source, outcome));
    lua_pushstring(L, task_name(task));
    lua_setfield(L, -2, "name");
    lua_pushvalue(L, -1);
    lua_rotate(L, -3, 1);
    bool has_answered = lua_pcall(L, 1, 1, 0) == LUA_OK;
    bool answer = has_answered && lua_toboolean(L, -1);
    if (!has_answered) {
        error_pass_on_stop(L);
        const char *own = error_push_text(L, -1);
        const char *cause = error_push_text(L, -3);
        pool_warn(task->pool,
                  lua_pushfstring(L, "%s failed: %s\nit was called because task '%s' failed: %s",
                                  callback_role_names[role], own, task_name(task), cause));
        group_count_unread(pool_config(task->pool)->group);
        lua_pop(L, 3);
    }
    lua_pop(L, 2);
    ASSERT_STACK(L, -1);
    return answer;
}

/* ---- One attempt ---- */

struct inline_run {
    struct job *job;
    bool is_item;
    bool is_interrupted;
};

static THREAD_LOCAL struct job *running; /* the innermost */
static THREAD_LOCAL const struct stop_token *running_in;

const struct job *inline_running(void)
{
    return running_in == stop_current() ? running : NULL;
}

int core_note_position(lua_State *L)
{
    if (running) {
        running->position = lua_tointeger(L, 1);
    }
    return 0;
}

/* Only tasks of other pools could end an inline task's wait. */
static enum park_result wait_unless_hopeless(struct thread *self)
{
    enum park_result result =
        group_park_until_stalled(pool_config(running->task.pool)->group, self, LONG_WAIT / 4);
    return result == PARK_TIMED_OUT ? give_up_wait() : result;
}

/* (value, parcel) */
static int pack_for_this_state(lua_State *L)
{
    struct parcel *parcel = lua_touserdata(L, 2);
    lua_settop(L, 1);
    parcel_pack(L, 1, &(struct sending){"argument", "sent to a task"}, parcel);
    return 0;
}

/* A moved file becomes a file again only by travelling, so a value that holds one is copied. */
static void deliver_moved_files(lua_State *L, int index)
{
    struct parcel copy = {0};
    int top = lua_gettop(L);
    lua_pushcfunction(L, pack_for_this_state);
    lua_pushvalue(L, index);
    lua_pushlightuserdata(L, &copy);
    bool has_moved = false;
    lua_pcall(L, 2, 0, 0);
    for (uint32_t i = 0; i < copy.attachments; i++) {
        has_moved |= parcel_attachment(&copy, i).type == &moved_type;
    }
    int status = has_moved ? parcel_try_unpack(L, &copy, 0) : LUA_OK;
    parcel_clear(&copy);
    if (status != LUA_OK) {
        lua_error(L);
    }
    if (has_moved) {
        lua_replace(L, index);
    }
    lua_settop(L, top);
}

/* (run, the pool's options, function, ...) */
static int call_and_keep_results(lua_State *L)
{
    const struct inline_run *run = lua_touserdata(L, 1);
    if (lua_getfield(L, 2, "init") != LUA_TNIL) {
        lua_pushnil(L);
        lua_setfield(L, 2, "init"); /* first, since init may submit tasks too */
        lua_pushvalue(L, -1);
        if (lua_pcall(L, 0, 0, 0) != LUA_OK) {
            lua_insert(L, -2);
            lua_setfield(L, 2, "init");
            return lua_error(L);
        }
    }
    lua_rotate(L, 1, -2);
    lua_pop(L, 3);
    for (int i = 1; i <= lua_gettop(L) && moved_count > 0; i++) {
        deliver_moved_files(L, i);
    }
    lua_call(L, lua_gettop(L) - 1, run->is_item ? 2 : LUA_MULTRET);
    if (run->is_item) {
        keep_item_result(L);
    }
    struct sending sending = {"result", "returned from a task", true, .route = AS_RESULT};
    parcel_pack(L, lua_gettop(L), &sending, &run->job->results);
    return 0;
}

/* In a message handler. Ctrl-C is raised by a hook, and a script may use the same words. */
static bool was_raised_by_script(lua_State *L)
{
    lua_Debug frame;
    return lua_getstack(L, 1, &frame) && lua_getinfo(L, "Sn", &frame) && *frame.what == 'C' &&
           frame.name && is_among(frame.name, (const char *[]){"error", "assert", NULL});
}

static int note_error(lua_State *L)
{
    ((struct inline_run *)lua_touserdata(L, lua_upvalueindex(1)))->is_interrupted =
        error_is_interruption(L, 1) && !was_raised_by_script(L);
    return failure_note_traceback(L);
}

/* The pool's options, the function and its arguments lie from `options` to the top. */
static enum outcome attempt(lua_State *L, struct inline_run *run, int options)
{
    NOTE_STACK(L);
    struct job *job = run->job;
    int count = lua_gettop(L) - options + 1;
    error_need_stack(L, count + 3);
    failure_release(job->failure);
    job->failure = NULL;
    lua_pushlightuserdata(L, run);
    lua_pushcclosure(L, note_error, 1);
    lua_pushcfunction(L, call_and_keep_results);
    lua_pushlightuserdata(L, run);
    for (int i = 0; i < count; i++) {
        lua_pushvalue(L, options + i);
    }
    backend_of(job->task.pool)->inline_depth++;
    struct job *outer = running;
    const struct stop_token *outer_in = running_in;
    running = job;
    running_in = stop_current();
    struct thread *self = thread_self();
    enum park_result (*wait_long)(struct thread *) = self->wait_long;
    self->wait_long = running_in ? wait_long : wait_unless_hopeless;
    struct generator *generator = generator_find(L);
    struct generator scripts = generator ? *generator : (struct generator){0};
    if (generator) {
        generator_seed(generator, job->seed, job->index, task_attempt(&job->task));
    }
    int status = lua_pcall(L, count + 1, 0, options + count);
    if (generator) {
        *generator = scripts;
    }
    self->wait_long = wait_long;
    running = outer;
    running_in = outer_in;
    backend_of(job->task.pool)->inline_depth--;
    enum outcome outcome = OUTCOME_OK;
    if (status != LUA_OK) {
        error_pass_on_stop(L);
        if (run->is_interrupted) { /* Ctrl-C is meant for the script */
            task_cancel(&job->task);
            lua_error(L);
        }
        outcome = failure_capture(L, status, &job->failure);
    }
    lua_settop(L, options + count - 1);
    ASSERT_STACK(L, 0);
    return outcome;
}

static bool is_to_be_retried(lua_State *L, struct job *job, enum outcome outcome, int request,
                             int options)
{
    if (!task_may_retry(&job->task, outcome)) {
        return false;
    }
    job->task.plan->retries_used++;
    if (push_request_option(L, request, "retry_if") == LUA_TNIL) {
        lua_pop(L, 1);
        lua_getfield(L, options, "retry_if");
    }
    return lua_isnil(L, -1) ? (lua_pop(L, 1), true) : call_back(L, job, CALLBACK_RETRY_IF, outcome);
}

/* ---- A task ---- */

BUILT_IN(combinators, first_results)

/* True if all have succeeded. Their first results then go before the function's arguments. */
static bool await_inputs(lua_State *L, int futures, int function)
{
    lua_pushcfunction(L, built_in_first_results);
    lua_pushvalue(L, futures);
    int top = lua_gettop(L) - 2;
    lua_call(L, 1, LUA_MULTRET);
    bool have_succeeded = lua_toboolean(L, top + 1);
    lua_remove(L, top + 1);
    lua_rotate(L, function + 1, lua_gettop(L) - top);
    return have_succeeded;
}

struct job *inline_submit(lua_State *L, int pool_index, struct inline_task task)
{
    struct pool *pool = check_pool(L, pool_index);
    const int request = pool_index + 1;
    const int function = task.function ? task.function : request + 1;
    push_options(L, pool_index);
    bool may_run = true;
    if (task.futures) {
        lua_pop(L, 1);
        may_run = await_inputs(L, task.futures, function);
        push_options(L, pool_index);
    }
    struct task_request own = {.has_no_runner = true,
                               .is_from_inside = backend_of(pool)->inline_depth > 0};
    if (to_request(L, request)) {
        own.name = to_request(L, request)->name;
        own.settings = to_request(L, request)->settings;
    }
    /* Nothing could stop it, so it needs no timer. */
    own.settings.timeout = FOREVER;
    own.settings.retry_delay = 0;
    own.settings.given |= 1U << OPTION_timeout | 1U << OPTION_retry_delay;
    struct handle *future = handle_new(L, &future_type);
    struct job *job = handle_hold(L, future, job_create());
    job->index = task.index;
    job->seed = task.seed ? task.seed : hand_over_seed(L, transfer_cache_get(L), pool);
    if (!(job->origin = code_label_only(L, function))) {
        error_raise_memory(L);
    }
    submit_future(L, future, pool, &own, may_run ? 0 : task.futures);
    lua_insert(L, function);
    const int options = function + 1;
    lua_insert(L, options);
    if (may_run) {
        struct inline_run run = {job, task.index > 0};
        enum outcome outcome;
        do {
            outcome = attempt(L, &run, options);
        } while (is_to_be_retried(L, job, outcome, request, options));
        task_complete(&job->task, outcome);
    }
    if (task_status(&job->task) == TASK_FAILED &&
        lua_getfield(L, options, "on_error") != LUA_TNIL) {
        task_mark_read(&job->task);
        call_back(L, job, CALLBACK_ON_ERROR, job->task.outcome);
    }
    lua_settop(L, function);
    return job;
}
