/* The objects that C shares with tasks. A handle to each is the object itself, but for an inbox. */
#include "api/api.h"
#include "job/actor.h"
#include "pool/inbox.h"
#include "shared/region.h"
#include "shared/userdata.h"
#include "transfer/parcel.h"

#include <stdlib.h>

/* ---- Channels ---- */

tidepool_status tidepool_channel_create(tidepool_channel **channel, size_t capacity)
{
    if (!channel) {
        return api_invalid("channel is NULL");
    }
    struct channel *made = channel_create(capacity, NULL);
    *channel = (tidepool_channel *)made;
    if (!made) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    channel_hold_outside(made);
    channel_release(made);
    return TIDEPOOL_OK;
}

static tidepool_status check_channel(tidepool_channel *channel)
{
    if (!channel) {
        return api_invalid("channel is NULL");
    }
    return channel_inherited(channel_of(channel)) ? api_refused(REFUSED_INHERITED) : TIDEPOOL_OK;
}

static tidepool_status write_message(struct value_writer *writer, struct message **message)
{
    struct parcel parcel = {0};
    tidepool_status status = write_parcel(writer, NULL, &parcel);
    if (status == TIDEPOOL_OK && !(*message = message_create(&parcel))) {
        parcel_clear(&parcel);
        return api_refused(REFUSED_NO_MEMORY);
    }
    return status;
}

tidepool_status tidepool_channel_send(tidepool_channel *channel, const tidepool_value *value,
                                      double timeout)
{
    if (!value || value->type == TIDEPOOL_NIL) {
        return api_invalid("value is NULL or nil");
    }
    int64_t deadline;
    tidepool_status status = check_channel(channel);
    if (status != TIDEPOOL_OK || (status = read_deadline(timeout, &deadline)) != TIDEPOOL_OK) {
        return status;
    }
    char storage[256];
    struct value_writer writer = VALUE_WRITER(storage);
    struct message *message = NULL;
    write_value(&writer, value);
    status = write_message(&writer, &message);
    if (!message) {
        return status;
    }
    enum wait_result result;
    bool sent;
    do {
        result =
            channel_ops(channel_of(channel))->send(channel_of(channel), message, deadline, &sent);
    } while (result == WAIT_SIGNALLED);
    if (sent) {
        return TIDEPOOL_OK;
    }
    message->destroy(message);
    return result == WAIT_DONE ? TIDEPOOL_CLOSED : status_of_wait(result);
}

static tidepool_status read_message(const struct message *message, bool is_whole,
                                    tidepool_value **value)
{
    struct values *values = values_read(message_parcel(message), is_whole);
    *value = values ? values->list : NULL;
    return values ? TIDEPOOL_OK : api_refused(REFUSED_NO_MEMORY);
}

tidepool_status tidepool_channel_receive(tidepool_channel *channel, tidepool_value **value,
                                         double timeout)
{
    if (!value) {
        return api_invalid("value is NULL");
    }
    *value = NULL;
    int64_t deadline;
    tidepool_status status = check_channel(channel);
    if (status != TIDEPOOL_OK || (status = read_deadline(timeout, &deadline)) != TIDEPOOL_OK) {
        return status;
    }
    struct listener listener = {.channel = channel_of(channel)};
    const struct channel_ops *ops = channel_ops(listener.channel);
    struct message *message;
    enum wait_result result;
    do {
        result = ops->receive(&listener, 1, deadline, &message, &(size_t){0});
    } while (result == WAIT_SIGNALLED);
    if (message && (status = read_message(message, true, value)) == TIDEPOOL_OK) {
        message->destroy(message);
    } else if (message) {
        channel_put_back(listener.channel, message);
    } else if (result != WAIT_DONE) {
        status = status_of_wait(result);
    } else if (!ops->error(listener.channel)) {
        status = TIDEPOOL_CLOSED;
    } else if ((status = read_message(ops->error(listener.channel), false, value)) == TIDEPOOL_OK) {
        status = TIDEPOOL_ERROR;
    }
    return status;
}

tidepool_status tidepool_channel_close(tidepool_channel *channel, const char *error)
{
    struct message *message = NULL;
    tidepool_status status = check_channel(channel);
    if (status == TIDEPOOL_OK && error) {
        char storage[256];
        char text_storage[256];
        struct buffer text = BUFFER_OVER(text_storage);
        struct value_writer writer = VALUE_WRITER(storage);
        buffer_format(&text, CLOSED_BY_ERROR, error);
        write_text(&writer, buffer_text(&text));
        write_text(&writer, error);
        writer.out.failed |= text.failed;
        buffer_free(&text);
        status = write_message(&writer, &message);
    }
    if (status == TIDEPOOL_OK) {
        channel_ops(channel_of(channel))->close(channel_of(channel), message);
    }
    return status;
}

int tidepool_channel_fd(tidepool_channel *channel)
{
    bool is_usable = check_channel(channel) == TIDEPOOL_OK;
    return is_usable ? channel_ops(channel_of(channel))->descriptor(channel_of(channel)) : -1;
}

void tidepool_channel_release(tidepool_channel *channel)
{
    if (channel) {
        channel_release_outside(channel_of(channel));
    }
}

/* ---- Arrays and shared userdata ---- */

_Static_assert((int)TIDEPOOL_F64 == (int)REGION_F64 && (int)TIDEPOOL_U8 == (int)REGION_U8,
               "an element is a kind of region");

tidepool_status tidepool_array_create(tidepool_array **array, tidepool_element type, size_t length)
{
    if (!array || (*array = NULL, (unsigned)type > TIDEPOOL_U8)) {
        return api_invalid("array is NULL, or type is not a tidepool_element");
    }
    *array = (tidepool_array *)array_create((enum region_kind)type, length);
    return *array ? TIDEPOOL_OK : api_refused(REFUSED_NO_MEMORY);
}

void *tidepool_array_data(tidepool_array *array)
{
    return array ? ((struct region *)array)->bytes : NULL;
}

tidepool_element tidepool_array_type(tidepool_array *array)
{
    return (tidepool_element)(array ? ((struct region *)array)->form.kind : 0);
}

size_t tidepool_array_length(tidepool_array *array)
{
    return array ? array_length((struct region *)array) : 0;
}

tidepool_array *tidepool_array_retain(tidepool_array *array)
{
    if (array) {
        region_retain(array);
    }
    return array;
}

void tidepool_array_release(tidepool_array *array)
{
    region_release(array);
}

tidepool_status tidepool_userdata_create(tidepool_userdata **userdata, const char *type,
                                         size_t size, void (*destroy)(void *memory))
{
    if (!userdata || (*userdata = NULL, !type)) {
        return api_invalid("userdata or type is NULL");
    }
    *userdata = (tidepool_userdata *)userdata_create(type, size, destroy);
    return *userdata ? TIDEPOOL_OK : api_refused(REFUSED_NO_MEMORY);
}

void *tidepool_userdata_memory(tidepool_userdata *userdata, const char *type)
{
    struct userdata *own = (struct userdata *)userdata;
    return own && type && strcmp(own->type, type) == 0 ? own->memory : NULL;
}

tidepool_userdata *tidepool_userdata_retain(tidepool_userdata *userdata)
{
    if (userdata) {
        userdata_type.retain(userdata);
    }
    return userdata;
}

void tidepool_userdata_release(tidepool_userdata *userdata)
{
    if (userdata) {
        userdata_type.release(userdata);
    }
}

/* ---- Inboxes ---- */

struct tidepool_inbox {
    struct inbox inbox;
};

tidepool_status tidepool_inbox_create(tidepool_inbox **inbox)
{
    if (!inbox) {
        return api_invalid("inbox is NULL");
    }
    *inbox = malloc(sizeof **inbox);
    if (!*inbox) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    inbox_init(&(*inbox)->inbox, DECIDED_BY_NONE);
    if (inbox_descriptor(&(*inbox)->inbox) < 0) {
        free(*inbox);
        *inbox = NULL;
        return api_fail(TIDEPOOL_MEMORY, "no descriptor could be opened");
    }
    return TIDEPOOL_OK;
}

int tidepool_inbox_fd(tidepool_inbox *inbox)
{
    return inbox ? inbox_descriptor(&inbox->inbox) : -1;
}

tidepool_status tidepool_inbox_add(tidepool_inbox *inbox, tidepool_task *task)
{
    if (!inbox || !task) {
        return api_invalid("inbox or task is NULL");
    }
    if (!inbox_may_add(&inbox->inbox, task_of(task))) {
        return api_refused(REFUSED_INHERITED);
    }
    return inbox_add(&inbox->inbox, task_of(task)->pool, task_of(task), (intptr_t)task)
               ? TIDEPOOL_OK
               : api_refused(REFUSED_NO_MEMORY);
}

tidepool_task *tidepool_inbox_take(tidepool_inbox *inbox)
{
    struct task *task;
    int64_t handle = 0;
    if (inbox) {
        inbox_take(&inbox->inbox, 0, 1, &task, &handle);
    }
    return (tidepool_task *)(intptr_t)handle; // NOLINT(performance-no-int-to-ptr)
}

void tidepool_inbox_destroy(tidepool_inbox *inbox)
{
    if (inbox) {
        inbox_destroy(&inbox->inbox, false);
        free(inbox);
    }
}

/* ---- Actors ---- */

/* Takes over the job, whose input `status` is about. */
static tidepool_status submit_call(struct job *job, tidepool_status status, const char *method,
                                   const tidepool_task_options *options, tidepool_task **task)
{
    struct task_request request = {.name = NULL};
    struct key unused;
    if (status == TIDEPOOL_OK && options) {
        status = read_task_options(options, &request, &unused, handle_of_job(job));
    }
    if (status == TIDEPOOL_OK && (request.key || request.repeats)) {
        status = api_invalid("an actor's calls take no key and no period");
    }
    if (request.calls_back) {
        task_mark_read(&job->task);
    }
    for (enum admission admission = ADMISSION_SIGNALLED;
         status == TIDEPOOL_OK && admission != ADMITTED;) {
        if (!actor_submit(job, request, method, &admission)) {
            status = api_fail(TIDEPOOL_CLOSED, "the actor's pool has ended");
        } else if (admission != ADMITTED && admission != ADMISSION_SIGNALLED) {
            status = api_refused(admission);
        }
    }
    if (status == TIDEPOOL_OK && task) {
        *task = handle_of_job(job);
    } else {
        task_release(&job->task);
    }
    return status;
}

tidepool_status tidepool_actor_create(tidepool_pool *pool, const char *module, const char *function,
                                      const tidepool_value *arguments, size_t count,
                                      const tidepool_task_options *options, tidepool_actor **actor)
{
    if (!actor || (*actor = NULL, !pool || !module || !function)) {
        return api_invalid("pool, module, function or actor is NULL");
    }
    if (pool_inherited(pool->pool)) {
        return api_refused(REFUSED_INHERITED);
    }
    struct actor *made =
        actor_create(pool->pool, options && options->name ? options->name : module);
    struct job *job =
        made ? actor_create_call(made, CALL_MAKE, &(struct call_site){.line = 0}) : NULL;
    tidepool_status status =
        job ? submit_call(job, fill_in_job(job, module, function, arguments, count), NULL, options,
                          NULL)
            : api_refused(REFUSED_NO_MEMORY);
    if (status == TIDEPOOL_OK) {
        *actor = (tidepool_actor *)made;
    } else {
        tidepool_actor_release((tidepool_actor *)made);
    }
    return status;
}

tidepool_status tidepool_actor_call(tidepool_actor *actor, const char *method,
                                    const tidepool_value *arguments, size_t count,
                                    const tidepool_task_options *options, tidepool_task **task)
{
    struct actor *callee = (struct actor *)actor;
    if (task) {
        *task = NULL;
    }
    if (!callee) {
        return api_invalid("actor is NULL");
    }
    struct job *job = actor_create_call(callee, CALL_METHOD, &(struct call_site){.line = 0});
    return job ? submit_call(job, fill_in_job(job, method, NULL, arguments, count), method, options,
                             task)
               : api_refused(REFUSED_NO_MEMORY);
}

void tidepool_actor_release(tidepool_actor *actor)
{
    if (actor) {
        actor_release((struct actor *)actor);
    }
}
