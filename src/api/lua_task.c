/* Lua tasks submitted from C. Their input starts with the source, or the module and function. */
#include "api/api.h"

#include "backend/job.h"
#include "guard/guard.h"
#include "value/format.h"
#include "value/module_index.h"
#include "wire/check.h"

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

/* A string is borrowed from the parcel, and has no NUL. */
static tidepool_value value_at(const char *tag)
{
    tidepool_value value = {.type = TIDEPOOL_STRING};
    switch (*tag & TAG_MASK) {
    case TAG_NIL:
        return (tidepool_value){.type = TIDEPOOL_NIL};
    case TAG_FALSE:
    case TAG_TRUE:
        return (tidepool_value){TIDEPOOL_BOOLEAN, .boolean = *tag == TAG_TRUE};
    case TAG_INT32:
        return (tidepool_value){TIDEPOOL_INTEGER,
                                .integer = *(int32_t *)memcpy(&(int32_t){0}, tag + 1, 4)};
    case TAG_INT64:
    case TAG_FLOAT:
        value.type = *tag == TAG_INT64 ? TIDEPOOL_INTEGER : TIDEPOOL_NUMBER;
        memcpy(&value.integer, tag + 1, sizeof value.integer);
        return value;
    case TAG_POINTER:
        value.type = TIDEPOOL_POINTER;
        memcpy(&value.pointer, tag + 1, sizeof value.pointer);
        return value;
    case TAG_SHORT_STRING:
        return (tidepool_value){TIDEPOOL_STRING, .string = tag + 2, .length = (uint8_t)tag[1]};
    case TAG_STRING:
        value.string = tag + 1 + sizeof(uint64_t);
        value.length = (size_t) * (uint64_t *)memcpy(&(uint64_t){0}, tag + 1, sizeof(uint64_t));
        return value;
    default:
        return (tidepool_value){.type = TIDEPOOL_OTHER};
    }
}

/* False when out of memory. */
static bool keep_values(struct lua_task *own)
{
    const struct parcel *parcel = &own->job.results;
    size_t storage[16];
    struct buffer found = BUFFER_OVER(storage);
    bool is_whole = !parcel_check(parcel, TRUST_POINTERS, &found) && !found.failed;
    const size_t *offsets = (const size_t *)found.data;
    size_t size = (parcel->count + 1U) * sizeof(tidepool_value);
    for (size_t i = 0; is_whole && i < parcel->count; i++) {
        size += value_at(parcel_bytes(parcel) + offsets[i]).length + 1;
    }
    free(own->results);
    own->results = is_whole ? calloc(1, size) : NULL;
    own->count = own->results ? parcel->count : 0;
    for (size_t i = 0, used = own->count * sizeof(tidepool_value); i < own->count; i++) {
        tidepool_value *value = &own->results[i];
        *value = value_at(parcel_bytes(parcel) + offsets[i]);
        if (value->type == TIDEPOOL_STRING) {
            value->string = memcpy((char *)own->results + used, value->string, value->length);
            used += value->length + 1;
        }
    }
    buffer_free(&found);
    return own->results != NULL;
}

static enum outcome run(struct task *task, void **local)
{
    struct lua_task *own = lua_task_of(task);
    enum outcome outcome =
        job_run(&own->job, local, own->is_source ? BODY_SOURCE : BODY_MODULE_AND_NAME);
    return outcome != OUTCOME_OK || keep_values(own) ? outcome : OUTCOME_MEMORY;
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
    bool has_pointer = false;
    for (size_t i = 0; i < count; i++) {
        has_pointer |= arguments[i].type == TIDEPOOL_POINTER && arguments[i].pointer;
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
    own->job.input.has_pointer = has_pointer;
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
