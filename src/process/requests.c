/* Does for a worker process what its task asks: it writes its text, and uses its channels and
 * stores. Nothing that it reads is believed. */
#include "process/parent_side.h"

#include "pool/reports.h"
#include "state/replace.h"
#include "transfer/parcel.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

/* ---- Text that the task writes ---- */

static int write_record(struct child *child, const struct text_record *record, const char *bytes,
                        bool flushes)
{
    const struct known_object *known =
        record->file ? objects_by_number(&child->codec.objects, record->file) : NULL;
    if (record->file && (!known || known->it.type->crossing != CROSSES_AS_OUTPUT)) {
        return EBADF;
    }
    if (writer_current && record->item) { /* a subtask has its item's */
        writer_current->item = record->item;
    }
    return sink_write(known ? known->it.object : &stdout_sink, bytes, (size_t)record->size,
                      flushes);
}

static void note_unreported(int error)
{
    if (error && writer_current && !writer_current->output) {
        writer_current->unreported = error;
    }
}

bool child_has_unread_text(void *source)
{
    const struct child *child = source;
    return notes_of(child)->texts.used > child->text_read;
}

void child_read_text(struct child *child, bool empties)
{
    struct text_log *log = &notes_of(child)->texts;
    size_t used = atomic_load_explicit(&log->used, memory_order_acquire);
    size_t next = child->text_read;
    if (used == 0 || used > sizeof log->bytes) {
        return;
    }
    bool flushes_stdout = false;
    for (struct text_record record; next + sizeof record <= used;
         next += sizeof record + (size_t)record.size) {
        memcpy(&record, log->bytes + next, sizeof record);
        if (record.size > used - next - sizeof record) {
            break;
        }
        flushes_stdout |= record.flushes && !record.file;
        note_unreported(write_record(child, &record, log->bytes + next + sizeof record,
                                     record.flushes && record.file));
    }
    if (flushes_stdout) {
        sink_write(&stdout_sink, "", 0, true);
    }
    if (empties) {
        log->used = 0;
    }
    child->text_read = empties ? 0 : used;
}

/* Gives an error, or 0. */
static int child_serve_write(struct child *child, struct frame *request)
{
    struct text_record record = {0};
    size_t size;
    const char *bytes = frame_take_bytes(request, &size);
    memcpy(&record, bytes, size == sizeof record ? size : 0);
    bytes = frame_take_bytes(request, &size);
    record.size = size;
    child_read_text(child, true);
    int error = write_record(child, &record, bytes, record.flushes);
    if (writer_current && writer_current->unreported) {
        error = writer_current->unreported;
        writer_current->unreported = 0;
    }
    return error;
}

/* ---- Channels and stores ---- */

struct exchange {
    struct child *child;
    struct codec *codec;
    struct frame *request, answer;
    enum link_status status;
};

static const char out_of_turn[] = "a message comes out of turn";

enum request request_open(struct child *child, struct frame *request)
{
    enum request kind = (enum request)frame_take_below(request, REQUESTS);
    child_read_text(child, kind == REQUEST_DONE);
    for (size_t left = frame_take_count(request); left > 0 && !request->problem; left--) {
        struct known_object *known = objects_by_number(&child->codec.objects, frame_take(request));
        if (known) {
            objects_remove(&child->codec.objects, known);
        } else {
            frame_fail(request, "an object is let go that is not known");
        }
    }
    return kind;
}

static void send_answer(struct exchange *exchange)
{
    if (exchange->answer.problem) {
        frame_fail(exchange->request, exchange->answer.problem);
    }
    exchange->status = child_send(exchange->child, &exchange->answer);
}

static void answer(struct exchange *exchange)
{
    send_answer(exchange);
    codec_end_frame(exchange->codec, exchange->status == LINK_OK);
}

/* False if the worker's task cannot have got it. A write proves nothing: it also succeeds to a
 * process that is frozen, or that is killed and not yet gone. */
static bool answer_and_await_receipt(struct exchange *exchange)
{
    send_answer(exchange);
    bool has_crossed = exchange->status == LINK_OK;
    if (has_crossed) {
        struct frame receipt;
        frame_init(&receipt);
        exchange->status = link_receive(&exchange->child->link, &receipt);
        has_crossed = exchange->status != LINK_CLOSED && exchange->status != LINK_UNREAD;
        if (receipt.problem || receipt.control.size > 0) {
            frame_fail(exchange->request, receipt.problem ? receipt.problem : out_of_turn);
        }
        frame_free(&receipt);
    }
    codec_end_frame(exchange->codec, has_crossed);
    return has_crossed;
}

static void answer_number(struct exchange *exchange, uint64_t number)
{
    frame_put(&exchange->answer, number);
    answer(exchange);
}

static void publish(struct exchange *exchange, const struct handle_type *type, void *object)
{
    if (!object) {
        frame_fail(exchange->request, frame_ran_out_of_memory);
        return;
    }
    codec_put_object(exchange->codec, &exchange->answer, (struct attachment){type, object});
    type->release(object);
    answer(exchange);
}

/* NULL after a problem. */
static struct message *take_message(struct exchange *exchange, unsigned most_values)
{
    struct parcel parcel = {0};
    codec_take_parcel(exchange->codec, exchange->request, &parcel);
    struct message *message = NULL;
    if (parcel.count == 0 || parcel.count > most_values) {
        frame_fail(exchange->request, "a message has too few or too many values");
    } else if (!(message = message_create(&parcel))) {
        frame_fail(exchange->request, frame_ran_out_of_memory);
    }
    if (!message) {
        parcel_clear(&parcel);
    }
    return message;
}

/* A task that is cleaning up after a stop may still wait a little, as on a thread. */
static int64_t take_deadline(struct exchange *exchange)
{
    struct stop_token *stop = stop_current();
    int64_t deadline = (int64_t)frame_take_below(exchange->request, (uint64_t)FOREVER + 1);
    if (frame_take_below(exchange->request, 2) && stop && stop_reason(stop) != OUTCOME_OK &&
        !stop_is_cleaning_up(stop)) {
        stop_begin_cleanup(stop);
    }
    return time_min(deadline, exchange->child->link.deadline);
}

static void put_wait_result(struct exchange *exchange, enum wait_result result)
{
    stop_deliver(stop_current()); /* so that the worker has the signal before the answer */
    frame_put(&exchange->answer, result == WAIT_SIGNALLED ? WAIT_TIMED_OUT : result);
}

static void serve_send(struct exchange *exchange, struct channel *channel)
{
    int64_t deadline = take_deadline(exchange);
    struct message *message = take_message(exchange, 1);
    bool sent = false;
    if (message) {
        put_wait_result(exchange, local_channel.send(channel, message, deadline, &sent));
        if (!sent) {
            message->destroy(message);
        }
        answer_number(exchange, sent);
    }
}

static void serve_receive(struct exchange *exchange)
{
    struct frame *request = exchange->request;
    size_t count = frame_take_count(request);
    struct listener *listeners = calloc(count + 1, sizeof *listeners);
    if (!listeners) {
        frame_fail(request, frame_ran_out_of_memory);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        listeners[i].channel = codec_take_object(exchange->codec, request, CROSSES_AS_CHANNEL);
    }
    int64_t deadline = take_deadline(exchange);
    if (!request->problem) {
        struct message *message;
        size_t index = 0;
        put_wait_result(exchange,
                        local_channel.receive(listeners, count, deadline, &message, &index));
        frame_put(&exchange->answer, index);
        frame_put(&exchange->answer, message != NULL);
        if (message) {
            codec_put_parcel(exchange->codec, &exchange->answer, message_parcel(message));
        }
        if (!message) {
            answer(exchange);
        } else if (answer_and_await_receipt(exchange)) {
            message->destroy(message);
        } else {
            channel_put_back(listeners[index].channel, message);
        }
    }
    free(listeners);
}

static void serve_channel(struct exchange *exchange, enum request kind, struct channel *channel)
{
    struct frame *out = &exchange->answer;
    if (kind == REQUEST_SEND) {
        serve_send(exchange, channel);
    } else if (kind == REQUEST_CLOSE) {
        struct message *error =
            frame_take_below(exchange->request, 2) ? take_message(exchange, 2) : NULL;
        if (!exchange->request->problem) {
            local_channel.close(channel, error);
            answer(exchange);
        }
    } else if (kind == REQUEST_ERROR) {
        const struct message *error = local_channel.error(channel);
        frame_put(out, error != NULL);
        if (error) {
            codec_put_parcel(exchange->codec, out, message_parcel(error));
        }
        answer(exchange);
    } else if (kind == REQUEST_LENGTH) {
        answer_number(exchange, local_channel.length(channel));
    } else if (exchange->codec->trust == TRUST_PLAIN_DATA) {
        answer_number(exchange, EPERM);
    } else {
        int descriptor = local_channel.descriptor(channel);
        if (descriptor >= 0) {
            frame_put_descriptor(out, descriptor);
        }
        answer_number(exchange, descriptor >= 0 ? 0 : (uint64_t)errno);
    }
}

static void serve_set(struct exchange *exchange, struct store *store)
{
    uint64_t version = frame_take(exchange->request);
    bool has_item = frame_take_below(exchange->request, 2);
    struct store_item *item = has_item ? codec_take_item(exchange->codec, exchange->request) : NULL;
    struct key key = item ? item->node.key : codec_take_key(exchange->request);
    if (exchange->request->problem) {
        return;
    }
    bool is_set = local_store.set(store, &key, version, item);
    store_item_release(is_set ? NULL : item);
    answer_number(exchange, is_set);
}

static void serve_snapshot(struct exchange *exchange, struct store *store)
{
    struct store_snapshot *snapshot = local_store.snapshot(store);
    frame_put(&exchange->answer,
              snapshot ? snapshot->count : frame_fail(&exchange->answer, frame_ran_out_of_memory));
    for (size_t i = 0; snapshot && i < snapshot->count; i++) {
        codec_put_item(exchange->codec, &exchange->answer, &snapshot->values[i]);
    }
    answer(exchange);
    store_snapshot_free(snapshot);
}

static void serve_key(struct exchange *exchange, enum request kind, struct store *store)
{
    struct key key = codec_take_key(exchange->request);
    struct number amount = kind == REQUEST_ADD ? codec_take_number(exchange->request)
                                               : (struct number){NUMBER_INTEGER};
    struct store_value value = {{NUMBER_ABSENT}};
    if (amount.kind != NUMBER_INTEGER && amount.kind != NUMBER_REAL) {
        frame_fail(exchange->request, "what is to be added is no number");
    }
    if (exchange->request->problem) {
        return;
    }
    if (kind == REQUEST_ADD) {
        value.number = local_store.add(store, &key, amount);
    } else {
        value = local_store.get(store, &key);
    }
    codec_put_number(&exchange->answer, value.number);
    frame_put(&exchange->answer, value.version);
    if (value.item) {
        codec_put_item(exchange->codec, &exchange->answer, &value);
    }
    answer(exchange);
    store_item_release(value.item);
}

static void serve_store(struct exchange *exchange, enum request kind, struct store *store)
{
    if (kind == REQUEST_SET) {
        serve_set(exchange, store);
    } else if (kind == REQUEST_SNAPSHOT) {
        serve_snapshot(exchange, store);
    } else if (kind == REQUEST_SIZE) {
        answer_number(exchange, local_store.length(store));
    } else {
        serve_key(exchange, kind, store);
    }
}

static void serve_metrics(struct exchange *exchange)
{
    struct buffer text = {0};
    if (exchange->codec->trust != TRUST_PLAIN_DATA) {
        metrics_write(&text);
    }
    frame_put_bytes(&exchange->answer, text.data, text.size);
    answer_number(exchange, text.failed);
    buffer_free(&text);
}

enum link_status request_serve(struct child *child, enum request kind, struct frame *request)
{
    struct exchange exchange = {child, &child->codec, request, .status = LINK_BROKEN};
    const struct wire_types *types = child->codec.types;
    frame_init(&exchange.answer);
    if (request->problem || kind < REQUEST_NEW_CHANNEL || kind == REQUEST_ITEM) {
        frame_fail(request, out_of_turn);
    } else if (kind == REQUEST_NEW_CHANNEL) {
        publish(&exchange, types->channel, channel_create((size_t)frame_take(request), NULL));
    } else if (kind == REQUEST_NEW_STORE) {
        publish(&exchange, types->store, store_create());
    } else if (kind == REQUEST_RECEIVE) {
        serve_receive(&exchange);
    } else if (kind == REQUEST_METRICS) {
        serve_metrics(&exchange);
    } else if (kind == REQUEST_WRITE) {
        answer_number(&exchange, (uint64_t)child_serve_write(child, request));
    } else if (kind == REQUEST_STALL) {
        put_wait_result(&exchange, wait_until(child->link.deadline));
        answer(&exchange);
    } else if (kind == REQUEST_BROKEN_PIPE) {
        struct pollfd out = {STDOUT_FILENO,
                             POLLOUT}; /* a worker's word must not be enough to end us */
        if (poll(&out, 1, 0) > 0 && out.revents & (POLLERR | POLLHUP)) {
            output_note_broken_pipe();
        }
        answer(&exchange);
    } else if (kind < REQUEST_NEW_STORE) {
        struct channel *channel = codec_take_object(&child->codec, request, CROSSES_AS_CHANNEL);
        if (channel) {
            serve_channel(&exchange, kind, channel);
        }
    } else {
        struct store *store = codec_take_object(&child->codec, request, CROSSES_AS_STORE);
        if (store) {
            serve_store(&exchange, kind, store);
        }
    }
    frame_free(&exchange.answer);
    return exchange.status;
}
