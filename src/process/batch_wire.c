/* A batch's items and results as records: a 16-bit size, and then the bytes of a parcel that is
 * nothing more than its bytes. */
#include "job/batch.h"

#include "process/codec.h"

enum { LARGEST_RECORD = 16 << 10 };
enum { FOLLOWS_APART = 0 }; /* as a size: this item is a parcel of its own, later in the frame */

static size_t record_size(const struct parcel *parcel)
{
    bool is_only_bytes =
        !parcel->attachments && !parcel->has_module && !parcel->has_pointer && !parcel->has_effects;
    return is_only_bytes && parcel_size(parcel) <= LARGEST_RECORD ? parcel_size(parcel)
                                                                  : FOLLOWS_APART;
}

/* A number's fixed size is copied much faster. */
static size_t write_record(char *to, const struct parcel *parcel, size_t size)
{
    memcpy(to, &(uint16_t){(uint16_t)size}, sizeof(uint16_t));
    if (parcel->inline_size != PARCEL_ON_HEAP && size == 1 + sizeof(int64_t)) {
        memcpy(to + sizeof(uint16_t), parcel->inline_bytes, 1 + sizeof(int64_t));
    } else {
        memcpy(to + sizeof(uint16_t), parcel_bytes(parcel), size);
    }
    return sizeof(uint16_t) + size;
}

/* Moves `*next` on. NULL, or what is wrong. The parcel stays empty for FOLLOWS_APART. */
static const char *read_record(const char **next, const char *end, struct parcel *empty)
{
    uint16_t size = 0;
    if ((size_t)(end - *next) < sizeof size ||
        *(uint16_t *)memcpy(&size, *next, sizeof size) > (size_t)(end - *next) - sizeof size) {
        return "a batch's record is cut short";
    }
    const char *bytes = *next + sizeof size;
    *next = bytes + size;
    *empty = (struct parcel){0};
    if (size == 1 + sizeof(int64_t)) {
        *empty = (struct parcel){.count = 1, .inline_size = 1 + sizeof(int64_t)};
        memcpy(empty->inline_bytes, bytes, 1 + sizeof(int64_t));
        return NULL;
    }
    struct buffer borrowed = {(char *)bytes, size, size};
    return size == FOLLOWS_APART || parcel_seal(empty, &borrowed, 1, 0) ? NULL
                                                                        : frame_ran_out_of_memory;
}

void batch_put_items(struct codec *codec, struct frame *frame, const struct batch *batch)
{
    struct buffer records = {0};
    for (size_t i = 0; i < batch->terms.count; i++) {
        size_t size = record_size(&batch->slots[i].value);
        if (buffer_reserve(&records, sizeof(uint16_t) + size)) {
            records.size += write_record(records.data + records.size, &batch->slots[i].value, size);
        }
    }
    if (records.failed) {
        frame_fail(frame, frame_ran_out_of_memory);
    }
    frame_put_bytes(frame, records.data, records.size);
    buffer_free(&records);
    for (size_t i = 0; i < batch->terms.count; i++) {
        if (record_size(&batch->slots[i].value) == FOLLOWS_APART) {
            codec_put_parcel(codec, frame, &batch->slots[i].value);
        }
    }
}

struct batch *batch_take_items(struct codec *codec, struct frame *frame, struct batch_terms terms)
{
    size_t size;
    const char *next = frame_take_bytes(frame, &size);
    const char *end = next + size;
    struct batch *batch = batch_reserve(NULL, (size_t)terms.count);
    if (!batch) {
        return NULL;
    }
    batch->terms = terms;
    for (size_t i = 0; i < terms.count; i++) {
        struct batch_slot *slot = &batch->slots[i];
        *slot = (struct batch_slot){.failure = NULL};
        const char *problem = read_record(&next, end, &slot->value);
        if (problem) {
            frame_fail(frame, problem);
        } else if (slot->value.count == 0) {
            codec_take_parcel(codec, frame, &slot->value);
        }
    }
    return batch;
}

bool journal_append(struct journal *journal, const struct parcel *result)
{
    size_t size = record_size(result);
    size_t used = atomic_load_explicit(&journal->used, memory_order_relaxed);
    if (size == FOLLOWS_APART || used + sizeof(uint16_t) + size > sizeof journal->records) {
        return false;
    }
    used += write_record(journal->records + used, result, size);
    atomic_store_explicit(&journal->used, (uint32_t)used, memory_order_release);
    return true;
}

/* A worker could still be writing, so each record is copied before it is checked. */
const char *journal_drain(struct journal *journal, struct batch *batch, bool is_sandboxed)
{
    size_t used = atomic_exchange(&journal->used, 0);
    if (used > sizeof journal->records) {
        return "a batch's journal is overfull";
    }
    size_t finished = batch->finished;
    const char *problem = NULL;
    for (const char *next = journal->records, *end = next + used; next < end && !problem;) {
        struct parcel result = {0};
        problem = read_record(&next, end, &result);
        if (!problem && (result.count == 0 || finished == batch->terms.count)) {
            problem = "a batch has more results than items";
        } else if (!problem && !batch_is_number(&result)) {
            problem = parcel_check(&result, is_sandboxed ? TRUST_PLAIN_DATA : TRUST_CODE);
        }
        struct parcel *spent = problem ? &result : &batch->slots[finished].value;
        if (!batch_is_number(spent)) {
            parcel_clear(spent);
        }
        if (!problem) {
            batch->slots[finished++].value = result;
        }
    }
    batch->finished = finished;
    return problem == check_ran_out_of_memory ? frame_ran_out_of_memory : problem;
}
