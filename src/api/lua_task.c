/* Lua tasks submitted from C. Their input starts with the source, or the module and function. */
#include "api/api.h"

#include "backend/job.h"
#include "guard/guard.h"
#include "value/error.h"
#include "value/format.h"
#include "value/module_index.h"
#include "value/paths.h"

#include <stdlib.h>

enum { MAX_ARGUMENTS = 100000 };

struct lua_task {
    tidepool_task handle;
    struct job job;
    bool is_source;
    size_t count;
    tidepool_value *results; /* one block, with the strings at its end */
};

_Static_assert(offsetof(struct lua_task, job.task) == sizeof(tidepool_task), "see task_of");

static struct lua_task *lua_task_of(struct task *task)
{
    return CONTAINER_OF(task, struct lua_task, job.task);
}

static tidepool_value value_at(lua_State *L, int index, char **strings)
{
    switch (lua_type(L, index)) {
    case LUA_TNIL:
        return (tidepool_value){.type = TIDEPOOL_NIL};
    case LUA_TBOOLEAN:
        return (tidepool_value){TIDEPOOL_BOOLEAN, .boolean = lua_toboolean(L, index)};
    case LUA_TNUMBER:
        return lua_isinteger(L, index)
                   ? (tidepool_value){TIDEPOOL_INTEGER, .integer = lua_tointeger(L, index)}
                   : (tidepool_value){TIDEPOOL_NUMBER, .number = lua_tonumber(L, index)};
    case LUA_TLIGHTUSERDATA:
        return (tidepool_value){TIDEPOOL_POINTER, .pointer = lua_touserdata(L, index)};
    case LUA_TSTRING: {
        size_t length = lua_rawlen(L, index);
        const char *copy = memcpy(*strings, lua_tostring(L, index), length + 1);
        *strings += length + 1;
        return (tidepool_value){TIDEPOOL_STRING, .string = copy, .length = length};
    }
    default:
        return (tidepool_value){.type = TIDEPOOL_OTHER};
    }
}

static void keep_values(lua_State *L, struct lua_task *own)
{
    int count = lua_gettop(L);
    size_t size = ((size_t)count + 1) * sizeof(tidepool_value);
    for (int i = 1; i <= count; i++) {
        size += lua_type(L, i) == LUA_TSTRING ? lua_rawlen(L, i) + 1 : 0;
    }
    free(own->results);
    own->results = malloc(size);
    if (!own->results) {
        error_raise_memory(L);
    }
    char *strings = (char *)(own->results + count);
    for (int i = 0; i < count; i++) {
        own->results[i] = value_at(L, i + 1, &strings);
    }
    own->count = (size_t)count;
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

static void find_function(lua_State *L)
{
    const char *module = lua_tostring(L, 1);
    const char *function = lua_tostring(L, 2);
    paths_require(L, module, NULL);
    if (!lua_istable(L, -1) || lua_getfield(L, -1, function) == LUA_TNIL) {
        luaL_error(L, "module '%s' has no function '%s'", module, function);
    }
    lua_replace(L, 2);
    lua_pop(L, 1);
    lua_remove(L, 1);
}

static int call(lua_State *L)
{
    struct lua_task *own = lua_task_of(lua_touserdata(L, 1));
    lua_pop(L, 1);
    parcel_unpack(L, &own->job.input, in_sandbox());
    if (own->is_source) {
        compile_source(L, label_of(task_name(&own->job.task)).text);
    } else {
        find_function(L);
    }
    job_call(L, lua_gettop(L) - 1, LUA_MULTRET);
    keep_values(L, own);
    return job_keep_results(L, &own->job);
}

static enum outcome run(struct task *task, void **local)
{
    return job_run_body(job_of(task), local, call);
}

static void settled(struct task *task)
{
    job_settled(task);
    call_done(task);
}

static void destroy(struct task *task)
{
    struct lua_task *own = lua_task_of(task);
    job_clear(&own->job);
    free(own->results);
    free(atomic_load_explicit(&own->handle.message, memory_order_relaxed));
    free(own);
}

static const struct task_kind kind = {run,        guard_interrupt, settled, job_label,
                                      job_report, destroy,         true};

struct job *job_of_handle(tidepool_task *task)
{
    return task_of(task)->kind == &kind ? job_of(task_of(task)) : NULL;
}

static bool put_value(struct buffer *out, const tidepool_value *value)
{
    switch (value->type) {
    case TIDEPOOL_NIL:
        put_tag(out, TAG_NIL);
        return true;
    case TIDEPOOL_BOOLEAN:
        put_tag(out, value->boolean ? TAG_TRUE : TAG_FALSE);
        return true;
    case TIDEPOOL_INTEGER:
        put_integer(out, value->integer);
        return true;
    case TIDEPOOL_NUMBER:
        put_float(out, value->number);
        return true;
    case TIDEPOOL_POINTER:
        put_pointer(out, value->pointer);
        return true;
    case TIDEPOOL_STRING:
    case TIDEPOOL_C_STRING:
        if (value->string) {
            put_string(out, value->string,
                       value->type == TIDEPOOL_STRING ? value->length : strlen(value->string));
        }
        return value->string != NULL;
    default:
        return false;
    }
}

/* `function` is NULL for source text. */
static tidepool_status fill_in(struct lua_task *own, const char *first, const char *function,
                               const tidepool_value *arguments, size_t count)
{
    char storage[256];
    struct buffer out = BUFFER_OVER(storage);
    put_string(&out, first, strlen(first));
    if (function) {
        put_string(&out, function, strlen(function));
    }
    for (size_t i = 0; i < count; i++) {
        if (!put_value(&out, &arguments[i])) {
            buffer_free(&out);
            return api_invalid("an argument has a type that cannot be passed, or a NULL string");
        }
    }
    bool has_module = function && !module_is_standard(first);
    if (has_module) {
        buffer_append(&out, first, strlen(first) + 1);
        buffer_append(&out, &(uint32_t){(uint32_t)strlen(first) + 1}, sizeof(uint32_t));
    }
    own->is_source = !function;
    own->job.origin = blob_create(function ? function : "source", "", 0);
    bool sealed = parcel_seal(&own->job.input, &out, (int)count + (function ? 2 : 1), 0);
    own->job.input.has_modules = sealed && has_module;
    return sealed && own->job.origin ? TIDEPOOL_OK : api_refused(REFUSED_NO_MEMORY);
}

static tidepool_status submit_lua(tidepool_pool *pool, const char *first, const char *function,
                                  const tidepool_value *arguments, size_t count,
                                  const tidepool_task_options *options, tidepool_task **task)
{
    if (task) {
        *task = NULL;
    }
    if (!pool || !first || (!arguments && count > 0)) {
        return api_invalid("pool, the source, a name or the arguments are NULL");
    }
    if (count > MAX_ARGUMENTS) {
        return api_invalid("more than 100,000 arguments");
    }
    struct lua_task *own = calloc(1, sizeof *own);
    if (!own) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    task_init(&own->job.task, &kind);
    tidepool_status status = fill_in(own, first, function, arguments, count);
    if (status != TIDEPOOL_OK) {
        task_release(&own->job.task);
        return status;
    }
    return submit_task(pool, &own->handle, options, task);
}

tidepool_status tidepool_submit_source(tidepool_pool *pool, const char *source,
                                       const tidepool_value *arguments, size_t count,
                                       const tidepool_task_options *options, tidepool_task **task)
{
    return submit_lua(pool, source, NULL, arguments, count, options, task);
}

tidepool_status tidepool_submit_call(tidepool_pool *pool, const char *module, const char *function,
                                     const tidepool_value *arguments, size_t count,
                                     const tidepool_task_options *options, tidepool_task **task)
{
    return submit_lua(pool, function ? module : NULL, function, arguments, count, options, task);
}

const tidepool_value *tidepool_results(tidepool_task *task, size_t *count)
{
    bool has_results = task && task_status(task_of(task)) == TASK_DONE && job_of_handle(task);
    const struct lua_task *own = has_results ? lua_task_of(task_of(task)) : NULL;
    if (count) {
        *count = own ? own->count : 0;
    }
    return own ? own->results : NULL;
}
