/* What a job does in its Lua state. */
#include "job/batch.h"

#include "pool/dependencies.h"
#include "shared/line_reader.h"
#include "state/guard.h"
#include "state/library.h"
#include "state/lost_writes.h"
#include "state/module_search.h"
#include "transfer/error.h"
#include "transfer/identity.h"
#include "transfer/module_index.h"

struct sending job_sending_results(const struct job *job)
{
    return (struct sending){"result",
                            "returned from a task",
                            true,
                            .from_sandbox = in_sandbox(),
                            .to_process = backend_of(job->task.pool)->before_call != NULL,
                            .route = job->map_function ? AS_MAP_RESULT : AS_RESULT,
                            .of_map = job->map_function ? job->description : NULL};
}

/* Packs the whole stack. */
static int keep_results(lua_State *L, struct job *job)
{
    if (task_repeats(&job->task)) {
        lua_settop(L, 0); /* nobody could read them */
    }
    guard_settle_memory(L);
    if (guard_is_stopping(guard_current)) {
        return 0;
    }
    struct sending sending = job_sending_results(job);
    parcel_pack(L, lua_gettop(L), &sending, &job->results);
    return 0;
}

void job_begin_call(const struct job *job)
{
    const struct backend *backend = backend_of(job->task.pool);
    if (backend->before_call) {
        backend->before_call();
    }
    struct library *library = library_current();
    library->phase = IN_TASK;
    if (job->body != BODY_METHOD) {
        library_seed_item(library, job->index);
    }
    attempt_start_clock();
}

/* A worker process leaves that to its pool, which hears of it from all of them. */
void job_warn_of_write(const char *text)
{
    struct pool *pool = current_task()->pool;
    struct verdict verdict = {"", .cure = CURE_BY_RETURNING};
    snprintf(verdict.reason, sizeof verdict.reason, "%s", text);
    if (load_report_add(&state_config_of(pool)->loads, &verdict) &&
        !backend_of(pool)->before_call) {
        pool_warn(pool, verdict.reason);
    }
}

void job_call(lua_State *L, const struct job *job, int arguments, int results, const char *role)
{
    struct state_config *config = state_config_of(job->task.pool);
    job_begin_call(job);
    int64_t began = config->host.measures ? clock_now() : 0;
    if (role) {
        writes_call(L, arguments, results, role, job_warn_of_write);
    } else {
        lua_call(L, arguments, results);
    }
    if (began) {
        config->loads.own_time += clock_now() - began;
    }
}

size_t most_arguments_of(lua_State *L, int function)
{
    lua_Debug info;
    if (!lua_isfunction(L, function)) {
        return SIZE_MAX;
    }
    lua_pushvalue(L, function);
    lua_getinfo(L, ">u", &info);
    return info.isvararg ? SIZE_MAX : info.nparams;
}

/* Puts the first result of each input before the arguments, as far as the function takes them. */
static void insert_inputs(lua_State *L, const struct dependencies *all)
{
    size_t most = most_arguments_of(L, 1);
    int before = lua_gettop(L);
    for (size_t i = 0; i < all->count && i < most; i++) {
        parcel_unpack(L, &job_of(all->inputs[i].input)->results, in_sandbox());
        lua_settop(L, before + (int)i + 1);
    }
    if (before > 1) {
        lua_rotate(L, 2, lua_gettop(L) - before);
    }
}

static int call_function(lua_State *L)
{
    struct job *job = job_of(lua_touserdata(L, 1));
    lua_settop(L, 2);
    lua_replace(L, 1);
    parcel_unpack_onto(L, &job->input, input_flags());
    if (dependencies_of(&job->task)) {
        insert_inputs(L, dependencies_of(&job->task));
    }
    job_call(L, job, lua_gettop(L) - 1, LUA_MULTRET, "an argument");
    return keep_results(L, job);
}

void keep_item_result(lua_State *L)
{
    if (lua_isnil(L, -2) && !lua_isnil(L, -1)) {
        lua_error(L);
    }
    lua_pop(L, 1);
}

static int note_position(lua_State *L)
{
    ((struct job *)lua_touserdata(L, lua_upvalueindex(1)))->position = lua_tointeger(L, 1);
    return 0;
}

static int import(lua_State *L)
{
    search_load_built_in(L, lua_tostring(L, 1));
    lua_call(L, 0, 1);
    return 1;
}

/* The step and the part are the whole stack. */
static int run_part(lua_State *L, struct job *job)
{
    search_load_built_in(L, "run_part");
    luaL_newlib(L, ((const luaL_Reg[]){
                       {"lines_of_part", lines_of_part}, {"import", import}, {NULL, NULL}}));
    lua_call(L, 1, 1);
    lua_insert(L, 1);
    lua_pushlightuserdata(L, job);
    lua_pushcclosure(L, note_position, 1);
    job_call(L, job, 3, 1, NULL);
    return keep_results(L, job);
}

static int call_map_function(lua_State *L)
{
    struct job *job = job_of(lua_touserdata(L, 1));
    lua_remove(L, 1);
    if (lua_gettop(L) == 0) {
        parcel_unpack(L, &job->map_function->function, input_flags());
    }
    if (job->batch) {
        return batch_run(L, job);
    }
    parcel_unpack(L, &job->input, input_flags());
    if (job->map_function->is_step) {
        return run_part(L, job);
    }
    enum { ITEMS_LOOKED_AT = 8 };
    struct state_config *config = state_config_of(job->task.pool);
    bool looks_for_memo = config->host.measures && job->index <= ITEMS_LOOKED_AT;
    if (looks_for_memo) {
        lua_pushvalue(L, 1);
        lua_insert(L, 1);
    }
    job_call(L, job, 1, 2, "its item");
    const char *memo = looks_for_memo ? writes_push_memo(L, 1) : NULL;
    if (memo) {
        struct verdict verdict =
            verdict_of(memo, CURE_BY_BATCH, "%s",
                       "each item starts with it as the script has it, and fills it again");
        load_report_add(&config->loads, &verdict);
    }
    if (looks_for_memo) {
        lua_settop(L, 3);
        lua_remove(L, 1);
    }
    keep_item_result(L);
    return keep_results(L, job);
}

/* Skips what luaL_loadfile does, so that a file's text runs as the file would. */
static void compile_source(lua_State *L, const char *name)
{
    const char *source = lua_tostring(L, 1);
    source += strncmp(source, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    source += *source == '#' ? strcspn(source, "\n") : 0;
    if (luaL_loadbufferx(L, source, strlen(source), lua_pushfstring(L, "=%s", name), "t")) {
        lua_error(L);
    }
    lua_replace(L, 1);
    lua_pop(L, 1);
}

/* A queue's worker must be able to tell its own broken module from a job that fails. */
static void find_function(lua_State *L, struct job *job)
{
    const char *module = lua_tostring(L, 1);
    const char *function = lua_tostring(L, 2);
    job->could_not_begin = true;
    if (state_slot_push(L, MODULE_ERROR) != LUA_TNIL ||
        (lua_pop(L, 1), !module_try_require(L, module, NULL, NULL))) {
        if (job->id) {
            luaL_error(L, "module '%s' cannot be loaded: %s", module, error_push_text(L, -1));
        }
        lua_error(L);
    }
    if (!lua_istable(L, -1) || lua_getfield(L, -1, function) == LUA_TNIL) {
        luaL_error(L, "module '%s' has no function '%s'", module, function);
    }
    job->could_not_begin = false;
    lua_replace(L, 2);
    lua_pop(L, 1);
    lua_remove(L, 1);
}

static int call_by_text(lua_State *L, enum job_body body)
{
    struct job *job = job_of(lua_touserdata(L, 1));
    lua_settop(L, 0);
    parcel_unpack(L, &job->input, in_sandbox());
    if (body == BODY_SOURCE) {
        compile_source(L, label_of(task_name(&job->task)).text);
    } else {
        find_function(L, job);
    }
    if (job->batch || body == BODY_STEP_BY_NAME) {
        return job->batch ? batch_run(L, job) : run_part(L, job);
    }
    job_call(L, job, lua_gettop(L) - 1, LUA_MULTRET, NULL);
    return keep_results(L, job);
}

static int call_source(lua_State *L)
{
    return call_by_text(L, BODY_SOURCE);
}

static int call_by_name(lua_State *L)
{
    return call_by_text(L, BODY_MODULE_AND_NAME);
}

static int call_step_by_name(lua_State *L)
{
    return call_by_text(L, BODY_STEP_BY_NAME);
}

static const char object_key;

void check_actor_object(lua_State *L, int index)
{
    if (!lua_istable(L, index) && !lua_isuserdata(L, index)) {
        bool has_reason = lua_isnil(L, index) && lua_isstring(L, index + 1);
        luaL_error(L, "an actor's function must return its object (got %s%s%s)",
                   luaL_typename(L, index), has_reason ? ", " : "",
                   has_reason ? lua_tostring(L, index + 1) : "");
    }
}

static int make_object(lua_State *L)
{
    struct job *job = job_of(lua_touserdata(L, 1));
    lua_settop(L, 0);
    parcel_unpack(L, &job->input, input_flags());
    if (lua_type(L, 1) == LUA_TSTRING) {
        find_function(L, job);
    }
    job_call(L, job, lua_gettop(L) - 1, 2, NULL);
    check_actor_object(L, 1);
    lua_settop(L, 1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &object_key);
    return keep_results(L, job);
}

static int call_method(lua_State *L)
{
    struct job *job = job_of(lua_touserdata(L, 1));
    lua_settop(L, 0);
    lua_rawgetp(L, LUA_REGISTRYINDEX, &object_key);
    int count = parcel_unpack(L, &job->input, in_sandbox());
    lua_pushvalue(L, 2);
    if (lua_gettable(L, 1) != LUA_TFUNCTION && luaL_getmetafield(L, -1, "__call") == LUA_TNIL) {
        job->could_not_begin = true;
        lua_pushfstring(L, "has no method '%s'", label_of(lua_tostring(L, 2)).text);
        return lua_error(L);
    }
    lua_settop(L, count + 2);
    lua_copy(L, 1, 2);
    lua_replace(L, 1);
    job_call(L, job, count, LUA_MULTRET, NULL);
    return keep_results(L, job);
}

lua_CFunction job_body_of(const struct job *job, enum job_body body)
{
    static const lua_CFunction bodies[] = {call_function,     call_source, call_by_name,
                                           call_step_by_name, make_object, call_method};
    return job->map_function ? call_map_function : bodies[body];
}
