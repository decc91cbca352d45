/* The reading half of codec.h. Nothing that it reads is believed. */
#include "transfer/output_file.h"

#include "process/codec.h"
#include "shared/frozen.h"
#include "shared/moved.h"
#include "transfer/code.h"
#include "transfer/key.h"
#include "transfer/lua_versions.h"

#include <limits.h>
#include <math.h>
#include <unistd.h>

static void *or_no_memory(struct frame *frame, void *made)
{
    if (!made) {
        frame_fail(frame, frame_ran_out_of_memory);
    }
    return made;
}

/* Equal code must be one blob, for a worker to see that a function keeps coming. */
static struct blob *take_blob(struct frame *frame)
{
    size_t size;
    const char *label = frame_take_text(frame);
    const char *bytes = frame_take_bytes(frame, &size);
    if (frame->problem || *bytes != *LUA_SIGNATURE) {
        return frame->problem ? NULL : or_no_memory(frame, blob_create(label, bytes, size));
    }
    struct blob *code = code_cache_find_function(bytes, size);
    if (!code && (code = or_no_memory(frame, blob_create(label, bytes, size)))) {
        code_cache_add_function(code);
    }
    return code;
}

static const struct handle_type *type_of(const struct codec *codec, enum crossing crossing)
{
    if (crossing == CROSSES_AS_SHARED || crossing == CROSSES_AS_OUTPUT) {
        return crossing == CROSSES_AS_SHARED ? &shared_type : &output_file_type;
    }
    return crossing == CROSSES_AS_CHANNEL ? codec->types->channel : codec->types->store;
}

void *codec_take_object(struct codec *codec, struct frame *frame, enum crossing crossing)
{
    uint64_t number = frame_take(frame);
    const struct known_object *known = objects_by_number(&codec->objects, number);
    if (!known && !frame->problem && codec->make_proxy && crossing != CROSSES_AS_SHARED) {
        struct attachment it = {type_of(codec, crossing),
                                or_no_memory(frame, codec->make_proxy(crossing))};
        if (it.object) {
            known = or_no_memory(frame, objects_add(&codec->objects, number, it));
            it.type->release(it.object);
        }
    }
    if (!known || known->it.type->crossing != crossing) {
        frame_fail(frame, "a channel, store or shared table is not known");
    }
    return known && !frame->problem ? known->it.object : NULL;
}

static void take_parcel(struct codec *codec, struct frame *frame, struct parcel *parcel,
                        bool is_shared_table);

static struct attachment take_shared_copy(struct codec *codec, struct frame *frame)
{
    uint64_t number = frame_take(frame);
    struct parcel copy = {0};
    take_parcel(codec, frame, &copy, true);
    struct attachment it = {&shared_type};
    if (copy.attachments > 0) {
        it = parcel_attachment(&copy, 0);
    } else if (copy.count != 1 || !(it.object = (void *)shared_from_parcel(&copy))) {
        frame_fail(frame, "a shared table is malformed, or memory ran out");
    } else if (!codec->make_proxy && number != 0 &&
               (number < FIRST_WORKER_NUMBER || objects_by_number(&codec->objects, number))) {
        frame_fail(frame, "a shared table has a number that is taken");
    } else if (number != 0) {
        or_no_memory(frame, objects_add(&codec->objects, number, it));
    }
    parcel_clear(&copy);
    return it;
}

static struct attachment take_known(struct codec *codec, struct frame *frame,
                                    enum crossing crossing)
{
    struct attachment it = {type_of(codec, crossing), codec_take_object(codec, frame, crossing)};
    if (it.object) {
        it.type->retain(it.object);
    }
    return it;
}

/* A reference to any table of a graph is one to the whole. */
static struct attachment take_shared(struct codec *codec, struct frame *frame)
{
    uint64_t part = frame_take(frame);
    struct attachment root = frame_take_below(frame, 2)
                                 ? take_known(codec, frame, CROSSES_AS_SHARED)
                                 : take_shared_copy(codec, frame);
    if (root.type != &shared_type || !root.object) {
        return root;
    }
    const struct frozen_table *table =
        frozen_table_at(((const struct frozen_table *)root.object)->owner, part);
    if (!table) {
        shared_type.release(root.object);
    }
    return (struct attachment){&shared_type, (void *)table};
}

static struct attachment take_moved(struct frame *frame)
{
    struct moved_form form = {frame_take_text(frame)};
    form.bytes = frame_take_bytes(frame, &form.size);
    form.write_error = (int)frame_take_below(frame, INT_MAX);
    form.descriptor = frame_take_descriptor(frame);
    struct moved *moved = form.descriptor >= 0 ? moved_adopt(&form) : NULL;
    if (form.descriptor >= 0 && !moved) {
        close(form.descriptor);
    }
    return (struct attachment){&moved_type, moved};
}

struct region *codec_take_region(struct frame *frame)
{
    struct region_form form = {.kind = UINT64_MAX};
    size_t size;
    const char *bytes = frame_take_bytes(frame, &size);
    memcpy(&form, bytes, size == sizeof form ? size : 0);
    int descriptor = frame_take_descriptor(frame);
    return descriptor < 0 ? NULL : or_no_memory(frame, region_adopt(descriptor, form));
}

/* Its object is NULL after a problem. */
static struct attachment take_attachment(struct codec *codec, struct frame *frame,
                                         bool is_in_shared_table)
{
    uint64_t kind = frame_take(frame);
    bool is_plain = codec->trust == TRUST_PLAIN_DATA;
    if (kind == ATTACHED_REFUSAL) {
        enum refusal refusal = (enum refusal)frame_take_below(frame, REFUSALS);
        return refusal ? refusal_attachment(refusal) : (struct attachment){0};
    }
    if (is_in_shared_table || kind == CROSSES_NEVER || kind > ATTACHED_REFUSAL ||
        (is_plain && (kind == ATTACHED_BLOB || kind == CROSSES_AS_DESCRIPTION ||
                      kind == CROSSES_AS_MOVED || kind == CROSSES_AS_REGION))) {
        return (struct attachment){0};
    }
    if (kind == ATTACHED_BLOB) {
        return (struct attachment){NULL, take_blob(frame)};
    }
    if (kind == CROSSES_AS_DESCRIPTION) {
        return (struct attachment){&description_type, codec_take_description(codec, frame)};
    }
    if (kind == CROSSES_AS_REGION) {
        struct region *region = codec_take_region(frame);
        return (struct attachment){region && !region->bytes ? &text_file_type : &array_type,
                                   region};
    }
    if (kind == CROSSES_AS_MOVED) {
        return take_moved(frame);
    }
    return kind == CROSSES_AS_SHARED ? take_shared(codec, frame)
                                     : take_known(codec, frame, (enum crossing)kind);
}

static size_t take_attachments(struct codec *codec, struct frame *frame, struct buffer *bytes,
                               bool is_shared_table)
{
    size_t count = frame_take_count(frame);
    size_t taken = 0;
    if (!buffer_reserve(bytes, count * sizeof(struct attachment))) {
        frame_fail(frame, frame_ran_out_of_memory);
    }
    while (taken < count && !frame->problem) {
        struct attachment it = take_attachment(codec, frame, is_shared_table);
        if (it.object) {
            buffer_append(bytes, &it, sizeof it);
            taken++;
        } else {
            frame_fail(frame, "an attachment is malformed, or not allowed");
        }
    }
    return taken;
}

/* parcel_seal frees the bytes even if it fails, so the attachments are first noted apart. */
static bool seal(struct parcel *parcel, struct buffer *bytes, int count, size_t attachments)
{
    struct attachment storage[8];
    struct buffer held = BUFFER_OVER(storage);
    const char *first = bytes->data + bytes->size - attachments * sizeof *storage;
    buffer_append(&held, first, attachments * sizeof *storage);
    bool sealed = !held.failed && parcel_seal(parcel, bytes, count, attachments);
    for (size_t i = 0; i < attachments && !sealed; i++) {
        struct attachment it;
        memcpy(&it, (held.failed ? first : held.data) + i * sizeof it, sizeof it);
        attachment_release(it, true);
    }
    buffer_free(bytes);
    buffer_free(&held);
    return sealed;
}

static void take_bytes(struct codec *codec, struct frame *frame, struct parcel *parcel,
                       bool is_shared_table)
{
    char storage[256];
    struct buffer bytes = BUFFER_OVER(storage);
    int count = (int)frame_take_below(frame, MOST_STACK_SLOTS + 1);
    bool has_effects = frame_take_below(frame, 2);
    bool has_description = frame_take_below(frame, 2);
    frame_take_large(frame, &bytes);
    size_t module_size;
    const char *module = frame_take_bytes(frame, &module_size);
    if (module_size > 0) {
        if (codec->trust == TRUST_PLAIN_DATA || module_size > UINT32_MAX ||
            module[module_size - 1]) {
            frame_fail(frame, "a module's name is malformed, or not allowed");
        }
        buffer_append(&bytes, module, module_size);
        buffer_append(&bytes, &(uint32_t){(uint32_t)module_size}, sizeof(uint32_t));
    }
    size_t attachments = take_attachments(codec, frame, &bytes, is_shared_table);
    if (!seal(parcel, &bytes, count, attachments)) {
        frame_fail(frame, frame_ran_out_of_memory);
        return;
    }
    parcel->has_module = module_size > 0;
    parcel->has_effects = has_effects;
    parcel->has_description = has_description && attachments > 0 &&
                              parcel_attachment(parcel, (uint32_t)attachments - 1).type;
}

static void codec_take_unchecked(struct codec *codec, struct frame *frame, struct parcel *empty)
{
    take_bytes(codec, frame, empty, false);
}

static void take_parcel(struct codec *codec, struct frame *frame, struct parcel *parcel,
                        bool is_shared_table)
{
    take_bytes(codec, frame, parcel, is_shared_table);
    /* A worker has no reason to doubt the process that it serves. */
    const char *problem =
        frame->problem || codec->make_proxy
            ? frame->problem
            : parcel_check(parcel, is_shared_table ? TRUST_PLAIN_DATA : codec->trust);
    if (problem) {
        frame_fail(frame, problem == check_ran_out_of_memory ? frame_ran_out_of_memory : problem);
        parcel_clear(parcel);
    }
}

void codec_take_parcel(struct codec *codec, struct frame *frame, struct parcel *empty)
{
    take_parcel(codec, frame, empty, false);
}

struct key codec_take_key(struct frame *frame)
{
    int kind = (int)frame_take_below(frame, KEY_BOOLEAN + 1);
    size_t size;
    const char *bytes = frame_take_bytes(frame, &size);
    union key_bytes value = {0};
    memcpy(&value, bytes, size == sizeof value ? size : 0);
    if (kind != KEY_STRING && (size != sizeof value || (kind == KEY_REAL && isnan(value.real)))) {
        frame_fail(frame, "a store's key is malformed");
    }
    return key_of(kind, bytes, size);
}

struct number codec_take_number(struct frame *frame)
{
    struct number number = {(enum number_kind)frame_take_below(frame, NUMBER_NOT + 1)};
    number.integer = (lua_Integer)frame_take(frame);
    return number;
}

struct store_item *codec_take_item(struct codec *codec, struct frame *frame)
{
    struct key key = codec_take_key(frame);
    struct number number = codec_take_number(frame);
    struct parcel parcel = {0};
    if (number.kind == NUMBER_NOT) {
        codec_take_parcel(codec, frame, &parcel);
    }
    if (number.kind == NUMBER_ABSENT || parcel.count != (number.kind == NUMBER_NOT)) {
        frame_fail(frame, "a store's value is malformed");
    }
    if (frame->problem) {
        parcel_clear(&parcel);
        return NULL;
    }
    return or_no_memory(frame, store_item_create(&key, number, &parcel));
}

/* ---- Descriptions ---- */

enum { DEEPEST_PARENT = 64 };

static void take_records(struct frame *frame, struct description *description)
{
    size_t count = frame_take_count(frame);
    if (!(description->records = calloc(count + 1, sizeof *description->records))) {
        frame_fail(frame, frame_ran_out_of_memory);
        return;
    }
    for (description->count = 0; description->count < count; description->count++) {
        struct record *record = &description->records[description->count];
        record->number = frame_take(frame);
        record->home = frame_take(frame);
        record->offset = frame_take(frame);
        uint64_t sizes = frame_take(frame);
        uint64_t kind = frame_take_below(frame, RECORD_KINDS << 8);
        record->items = (uint32_t)(sizes >> 32);
        record->pairs = (uint32_t)sizes;
        record->kind = (uint8_t)(kind >> 8);
        record->flags = (uint8_t)kind;
    }
}

static struct description *take_written(struct codec *codec, struct frame *frame)
{
    struct description *parent = codec_take_description(codec, frame);
    struct description *made =
        description_create(parent, (enum coverage)frame_take_below(frame, COVERAGES));
    description_release(parent);
    if (!made) {
        frame_fail(frame, frame_ran_out_of_memory);
        return NULL;
    }
    made->reach = (unsigned)frame_take_below(frame, UINT8_MAX);
    made->deserves_image = frame_take_below(frame, 2);
    take_records(frame, made);
    codec_take_unchecked(codec, frame, &made->values);
    uint64_t slot = frame_take_below(frame, DESCRIPTION_SLOTS + 1);
    bool is_kept = slot < DESCRIPTION_SLOTS && codec->make_proxy;
    if (!frame->problem &&
        (!description_index(made) || (is_kept && !(made->ticket = ticket_create())))) {
        frame_fail(frame, frame_ran_out_of_memory);
    }
    if (!frame->problem && !codec->make_proxy && !description_is_well_formed(made)) {
        frame_fail(frame, "a description is malformed");
    }
    if (frame->problem) {
        description_release(made);
        return NULL;
    }
    if (is_kept) {
        codec_drop_slots(codec, 1U << slot);
        codec->descriptions[slot] = description_retain(made);
    }
    return made;
}

struct description *codec_take_description(struct codec *codec, struct frame *frame)
{
    uint64_t form = frame_take_below(frame, codec->depth < DEEPEST_PARENT ? FORMS : WRITTEN_OUT);
    if (form == WRITTEN_OUT) {
        codec->depth++;
        struct description *made = take_written(codec, frame);
        codec->depth--;
        return made;
    }
    const struct description *known =
        form == IN_SLOT       ? codec->descriptions[frame_take_below(frame, DESCRIPTION_SLOTS)]
        : form == OF_THE_TASK ? codec->of_task
                              : NULL;
    for (uint64_t depth = form == OF_THE_TASK ? frame_take(frame) : 0; known && depth > 0;
         depth--) {
        known = known->parent;
    }
    if (form != NO_DESCRIPTION && !known) {
        frame_fail(frame, "a description is not known");
    }
    return description_retain(known);
}
