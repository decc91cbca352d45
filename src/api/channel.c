#include "api/api.h"
#include "api/values.h"

#include "parcel/message.h"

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
