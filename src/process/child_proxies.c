/* Channels and stores of the parent, as a task here sees them. One that a task makes is an ordinary
 * local one until it first crosses; then its contents move to the parent, and it becomes a proxy.
 */
#include "process/child_side.h"

#include "bind/bind.h"
#include "state/replace.h"
#include "transfer/parcel.h"

#include <errno.h>
#include <stdlib.h>

struct text_log *parent_texts;

static const struct channel_ops remote_channel;
static const struct store_ops remote_store;

static void put_channel(struct frame *frame, struct channel *channel)
{
    codec_put_object(&parent_codec, frame, (struct attachment){&channel_type, channel});
}

static void open_for_channel(struct frame *frame, enum request kind, struct channel *channel)
{
    parent_open(frame, kind);
    put_channel(frame, channel);
}

static void open_for_store(struct frame *frame, enum request kind, struct store *store)
{
    parent_open(frame, kind);
    codec_put_object(&parent_codec, frame, (struct attachment){&store_type, store});
}

static void finish(struct frame *answer)
{
    parent_check(answer);
    frame_free(answer);
}

static uint64_t ask_for_number(struct frame *frame)
{
    parent_ask(frame);
    uint64_t number = frame_take(frame);
    finish(frame);
    return number;
}

static struct message *take_message(struct frame *answer)
{
    struct parcel parcel = {0};
    if (!frame_take(answer)) {
        return NULL;
    }
    codec_take_parcel(&parent_codec, answer, &parcel);
    return or_exit(message_create(&parcel));
}

/* ---- Channels ---- */

static void put_deadline(struct frame *frame, int64_t deadline)
{
    const struct stop_token *stop = stop_current();
    int64_t limit = !stop ? FOREVER : stop_is_due(stop) ? 0 : stop->cleanup_deadline;
    frame_put(frame, (uint64_t)time_min(deadline, limit));
    frame_put(frame, stop && stop_is_cleaning_up(stop));
}

/* The parent's thread may be the application's, and be woken early by a signal. */
static enum wait_result take_wait_result(struct frame *answer, int64_t deadline)
{
    const struct stop_token *stop = stop_current();
    enum wait_result result = (enum wait_result)frame_take(answer);
    bool is_early = result == WAIT_STOPPED || (result == WAIT_TIMED_OUT && clock_now() < deadline);
    if (!is_early || !stop) {
        return is_early ? WAIT_TIMED_OUT : result;
    }
    return stop_reason(stop) != OUTCOME_OK ? WAIT_STOPPED : WAIT_SIGNALLED;
}

static enum wait_result send_message(struct channel *channel, struct message *message,
                                     int64_t deadline, bool *sent)
{
    struct frame frame;
    open_for_channel(&frame, REQUEST_SEND, channel);
    put_deadline(&frame, deadline);
    codec_put_parcel(&parent_codec, &frame, message_parcel(message));
    parent_ask(&frame);
    enum wait_result result = take_wait_result(&frame, deadline);
    *sent = frame_take(&frame);
    finish(&frame);
    codec_end_frame(&parent_codec, *sent);
    if (*sent) {
        message->destroy(message);
    }
    return result;
}

static enum wait_result receive_message(struct listener *listeners, size_t count, int64_t deadline,
                                        struct message **message, size_t *index)
{
    *message = NULL;
    if (stop_current() && stop_is_due(stop_current())) {
        return WAIT_STOPPED;
    }
    struct frame frame;
    parent_open(&frame, REQUEST_RECEIVE);
    frame_put(&frame, count);
    for (size_t i = 0; i < count; i++) {
        put_channel(&frame, listeners[i].channel);
    }
    put_deadline(&frame, deadline);
    parent_ask(&frame);
    enum wait_result result = take_wait_result(&frame, deadline);
    *index = (size_t)frame_take(&frame);
    *message = take_message(&frame);
    finish(&frame);
    if (*message) {
        frame_init(&frame);
        parent_send(&frame);
    }
    return result;
}

static void tell_closed(struct channel *channel, const struct message *error)
{
    struct frame frame;
    open_for_channel(&frame, REQUEST_CLOSE, channel);
    frame_put(&frame, error != NULL);
    if (error) {
        codec_put_parcel(&parent_codec, &frame, message_parcel(error));
    }
    parent_ask(&frame);
    finish(&frame);
    codec_end_frame(&parent_codec, true);
}

static void close_channel(struct channel *channel, struct message *error)
{
    tell_closed(channel, error);
    if (error) {
        error->destroy(error);
    }
}

/* It must last as long as the channel, so the local half keeps it. */
static const struct message *find_error(struct channel *channel)
{
    if (!local_channel.error(channel)) {
        struct frame frame;
        open_for_channel(&frame, REQUEST_ERROR, channel);
        parent_ask(&frame);
        struct message *error = take_message(&frame);
        finish(&frame);
        if (error) {
            channel_set_error(channel, error);
        }
    }
    return local_channel.error(channel);
}

static size_t count_messages(struct channel *channel)
{
    struct frame frame;
    open_for_channel(&frame, REQUEST_LENGTH, channel);
    return (size_t)ask_for_number(&frame);
}

/* The parent's descriptor takes the place of the local half's, which is closed with the channel. */
static int find_descriptor(struct channel *channel)
{
    struct frame frame;
    open_for_channel(&frame, REQUEST_DESCRIPTOR, channel);
    parent_ask(&frame);
    int error = (int)frame_take(&frame);
    int descriptor = error ? -1 : channel_adopt_descriptor(channel, frame_take_descriptor(&frame));
    finish(&frame);
    errno = error;
    return descriptor;
}

static const struct channel_ops remote_channel = {send_message, receive_message, close_channel,
                                                  find_error,   count_messages,  find_descriptor};

static void publish_contents(struct channel *channel)
{
    channel_set_ops(channel, &remote_channel);
    bool was_closed = channel_is_closed(channel); /* a later close finds it remote, and raises */
    local_channel.close(channel, NULL);           /* for the waits of other threads */
    struct stop_token *task = stop_switch(NULL);
    for (;;) {
        struct message *message;
        local_channel.receive(&(struct listener){channel}, 1, 0, &message, &(size_t){0});
        bool sent = false;
        if (!message) {
            break;
        }
        if (send_message(channel, message, 0, &sent), !sent) {
            message->destroy(message);
        }
    }
    stop_switch(task);
    if (channel_has_descriptor(channel)) {
        find_descriptor(channel);
    }
    if (was_closed) {
        tell_closed(channel, local_channel.error(channel));
    }
}

/* ---- Stores ---- */

static struct store_value ask_about_key(struct store *store, enum request kind,
                                        const struct key *key, struct number amount)
{
    struct frame frame;
    open_for_store(&frame, kind, store);
    codec_put_key(&frame, key);
    codec_put_number(&frame, amount);
    parent_ask(&frame);
    struct store_value value = {codec_take_number(&frame)};
    value.version = frame_take(&frame);
    if (kind == REQUEST_GET && value.number.kind == NUMBER_NOT) {
        value.item = codec_take_item(&parent_codec, &frame);
    }
    finish(&frame);
    return value;
}

static bool put_item(struct store *store, const struct key *key, uint64_t version,
                     struct store_item *item)
{
    struct frame frame;
    open_for_store(&frame, REQUEST_SET, store);
    frame_put(&frame, version);
    frame_put(&frame, item != NULL);
    if (item) {
        codec_put_item(&parent_codec, &frame, &(struct store_value){item->number, item});
    } else {
        codec_put_key(&frame, key);
    }
    bool is_kept = ask_for_number(&frame);
    codec_end_frame(&parent_codec, is_kept);
    return is_kept;
}

static struct store_value get(struct store *store, const struct key *key)
{
    return ask_about_key(store, REQUEST_GET, key, (struct number){NUMBER_ABSENT});
}

static bool set(struct store *store, const struct key *key, uint64_t version,
                struct store_item *item)
{
    bool is_set = put_item(store, key, version, item);
    store_item_release(is_set ? item : NULL);
    return is_set;
}

static struct number add(struct store *store, const struct key *key, struct number amount)
{
    return ask_about_key(store, REQUEST_ADD, key, amount).number;
}

static struct store_snapshot *snapshot(struct store *store)
{
    struct frame frame;
    open_for_store(&frame, REQUEST_SNAPSHOT, store);
    parent_ask(&frame);
    size_t count = (size_t)frame_take(&frame);
    struct store_snapshot *all = or_exit(calloc(1, sizeof *all + count * sizeof *all->values));
    for (; all->count < count; all->count++) {
        struct store_item *item = or_exit(codec_take_item(&parent_codec, &frame));
        all->values[all->count] = (struct store_value){item->number, item};
    }
    finish(&frame);
    return all;
}

static size_t count_keys(struct store *store)
{
    struct frame frame;
    open_for_store(&frame, REQUEST_SIZE, store);
    return (size_t)ask_for_number(&frame);
}

static const struct store_ops remote_store = {get, set, add, snapshot, count_keys};

static void publish_items(struct store *store)
{
    store->ops = &remote_store;
    struct store_snapshot *all = or_exit(local_store.snapshot(store));
    for (size_t i = 0; i < all->count; i++) {
        put_item(store, NULL, ANY_VERSION, all->values[i].item);
        local_store.set(store, &all->values[i].item->node.key, ANY_VERSION, NULL);
    }
    store_snapshot_free(all);
}

/* ---- For the codec ---- */

/* What is in one may be another, and so on. Only the outermost call moves contents, in a loop. */
static struct known_object *publish(struct attachment it)
{
    static struct buffer waiting;
    bool is_channel = it.type == &channel_type;
    bool is_outermost = waiting.size == 0;
    struct frame frame;
    parent_open(&frame, is_channel ? REQUEST_NEW_CHANNEL : REQUEST_NEW_STORE);
    frame_put(&frame, is_channel ? channel_capacity(it.object) : 0);
    struct known_object *known =
        or_exit(objects_add(&parent_codec.objects, ask_for_number(&frame), it));
    it.type->retain(it.object);
    buffer_append(&waiting, &it, sizeof it);
    or_exit(waiting.failed ? NULL : &waiting);
    for (size_t done = 0; is_outermost && done < waiting.size; done += sizeof it) {
        memcpy(&it, waiting.data + done, sizeof it);
        if (it.type == &channel_type) {
            publish_contents(it.object);
        } else {
            publish_items(it.object);
        }
        it.type->release(it.object);
    }
    if (is_outermost) {
        buffer_free(&waiting);
    }
    return known;
}

static void *make_proxy(enum crossing crossing)
{
    if (crossing == CROSSES_AS_OUTPUT) {
        return or_exit(sink_create(NULL));
    }
    if (crossing == CROSSES_AS_STORE) {
        struct store *store = or_exit(store_create());
        store->ops = &remote_store;
        return store;
    }
    struct channel *channel = or_exit(channel_create(0, NULL));
    channel_set_ops(channel, &remote_channel);
    return channel;
}

static void write_metrics(struct buffer *text)
{
    struct frame frame;
    size_t size;
    parent_open(&frame, REQUEST_METRICS);
    parent_ask(&frame);
    const char *bytes = frame_take_bytes(&frame, &size);
    buffer_append(text, bytes, size);
    text->failed |= frame_take(&frame) != 0;
    finish(&frame);
}

static void tell_of_broken_pipe(void)
{
    if (parent_is_reachable()) {
        struct frame frame;
        parent_open(&frame, REQUEST_BROKEN_PIPE);
        parent_ask(&frame);
        finish(&frame);
    }
}

static int forward_text(const struct text *text)
{
    const struct known_object *known = objects_by_address(&parent_codec.objects, text->sink);
    struct text_record record = {known ? known->number : 0, text->item, text->size, text->flushes};
    /* A task that flushes is owed the outcome. */
    if (parent_texts && text->size > 0 && text_log_append(parent_texts, &record, text->bytes)) {
        return 0;
    }
    struct frame frame;
    parent_open(&frame, REQUEST_WRITE);
    frame_put_bytes(&frame, &record, sizeof record);
    frame_put_bytes(&frame, text->bytes, text->size);
    return (int)ask_for_number(&frame);
}

void proxies_install(void)
{
    or_exit(output_create_root(forward_text, parent_is_reachable));
    parent_codec.publish = publish;
    parent_codec.make_proxy = make_proxy;
    module_write_metrics = write_metrics;
    output_on_broken_pipe(tell_of_broken_pipe);
}
