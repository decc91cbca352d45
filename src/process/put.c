/* The writing half of codec.h. */
#include "shared/moved.h"

#include "process/codec.h"
#include "shared/region.h"

#include <limits.h>

void codec_init(struct codec *codec, const struct wire_types *types, enum trust trust)
{
    *codec = (struct codec){types, trust};
    objects_init(&codec->objects);
}

void codec_free(struct codec *codec)
{
    codec_end_frame(codec, false);
    objects_free(&codec->objects);
    codec_drop_slots(codec, ~0U);
}

void codec_end_frame(struct codec *codec, bool has_crossed)
{
    for (size_t i = 0; i < codec->loans.size / sizeof(struct moved *); i++) {
        moved_end_loan(((struct moved **)codec->loans.data)[i], has_crossed);
    }
    for (size_t i = 0; i < codec->kept.size / sizeof(struct parcel); i++) {
        parcel_clear(&((struct parcel *)codec->kept.data)[i]);
    }
    if (!has_crossed && !codec->make_proxy) {
        codec_drop_slots(codec, ~0U);
    }
    buffer_free(&codec->loans);
    buffer_free(&codec->kept);
}

/* Publishing sends frames of its own, which must not end the loans of this one. */
static struct known_object *publish(struct codec *codec, struct attachment it)
{
    struct buffer loans = codec->loans;
    struct buffer kept = codec->kept;
    codec->loans = codec->kept = (struct buffer){0};
    struct known_object *known = codec->publish(it);
    codec->loans = loans;
    codec->kept = kept;
    return known;
}

void codec_put_object(struct codec *codec, struct frame *frame, struct attachment it)
{
    struct known_objects *objects = &codec->objects;
    const struct known_object *known = objects_by_address(objects, it.object);
    if (!known) {
        known =
            codec->publish ? publish(codec, it) : objects_add(objects, ++objects->last_number, it);
    }
    frame_put(frame, known ? known->number : frame_fail(frame, frame_ran_out_of_memory));
}

/* The graph crosses once, and is known by its root. A part of it is then only a number. */
static void put_shared(struct codec *codec, struct frame *frame, struct attachment it)
{
    struct known_objects *objects = &codec->objects;
    const struct frozen_table *part = it.object;
    it.object = (void *)frozen_table_at(part->owner, 0);
    const struct known_object *known = objects_by_address(objects, it.object);
    struct parcel copy = {0};
    frame_put(frame, part->number);
    frame_put(frame, known != NULL);
    if (known) {
        frame_put(frame, known->number);
    } else if (buffer_reserve(&codec->kept, sizeof copy) && shared_to_parcel(part->owner, &copy)) {
        buffer_append(&codec->kept, &copy, sizeof copy);
        known = copy.has_pointer ? NULL : objects_add(objects, ++objects->last_number, it);
        frame_put(frame, known ? known->number : 0);
        codec_put_parcel(codec, frame, &copy);
    } else {
        frame_fail(frame, frame_ran_out_of_memory);
    }
}

static void put_refusal(struct frame *frame, enum refusal refusal)
{
    frame_put(frame, ATTACHED_REFUSAL);
    frame_put(frame, refusal);
}

static void put_moved(struct codec *codec, struct frame *frame, struct moved *moved)
{
    struct moved_form form;
    if (frame->descriptors.size == MOST_DESCRIPTORS * sizeof(int)) {
        put_refusal(frame, REFUSED_MANY_FILES);
    } else if (!buffer_reserve(&codec->loans, sizeof(struct moved *))) {
        frame_fail(frame, frame_ran_out_of_memory);
    } else if (!moved_lend(moved, &form)) {
        put_refusal(frame, REFUSED_GONE);
    } else {
        buffer_append(&codec->loans, &moved, sizeof(struct moved *));
        frame_put(frame, CROSSES_AS_MOVED);
        frame_put_text(frame, form.type);
        frame_put_bytes(frame, form.bytes, form.size);
        frame_put(frame, (uint64_t)form.write_error);
        frame_put_descriptor(frame, form.descriptor);
    }
}

static void put_region(const struct codec *codec, struct frame *frame, const struct region *region)
{
    if (codec->is_sandboxed || region->descriptor < 0) {
        put_refusal(frame, codec->is_sandboxed ? REFUSED_FROM_SANDBOX : REFUSED_NO_DESCRIPTOR);
    } else if (frame->descriptors.size == MOST_DESCRIPTORS * sizeof(int)) {
        put_refusal(frame, REFUSED_MANY_FILES);
    } else {
        frame_put(frame, CROSSES_AS_REGION);
        codec_put_region(frame, region);
    }
}

void codec_put_region(struct frame *frame, const struct region *region)
{
    frame_put_bytes(frame, &region->form, sizeof region->form);
    frame_put_descriptor(frame, region->descriptor);
}

/* One that has the script's globals must not even be in a sandboxed process's memory. */
static void put_description(struct codec *codec, struct frame *frame,
                            const struct description *description)
{
    enum refusal refusal = REFUSED_NOTHING;
    for (const struct description *layer = description; layer; layer = layer->parent) {
        refusal = layer->values.has_pointer ? REFUSED_POINTER
                  : layer->coverage == DESCRIBES_ALL && codec->trust == TRUST_PLAIN_DATA
                      ? REFUSED_DESCRIPTION
                      : refusal;
    }
    if (refusal) {
        put_refusal(frame, refusal);
    } else {
        frame_put(frame, CROSSES_AS_DESCRIPTION);
        codec_put_description(codec, frame, description);
    }
}

static void put_attachment(struct codec *codec, struct frame *frame, struct attachment it)
{
    enum crossing crossing = it.type ? it.type->crossing : CROSSES_NEVER;
    if (!it.type) {
        frame_put(frame, ATTACHED_BLOB);
        const struct blob *blob = it.object;
        frame_put_text(frame, blob->label);
        frame_put_bytes(frame, blob->bytes, blob->size);
    } else if (crossing == CROSSES_AS_DESCRIPTION) {
        put_description(codec, frame, it.object);
    } else if (crossing == CROSSES_NEVER ||
               (crossing == CROSSES_AS_MOVED && codec->trust == TRUST_PLAIN_DATA)) {
        put_refusal(frame, refusal_of(it) ? refusal_of(it)
                           : crossing     ? REFUSED_IN_SANDBOX
                                          : REFUSED_HANDLE);
    } else if (crossing == CROSSES_AS_OUTPUT &&
               (codec->trust == TRUST_PLAIN_DATA ||
                (codec->publish && !objects_by_address(&codec->objects, it.object)))) {
        put_refusal(frame, REFUSED_OUTPUT);
    } else if (crossing == CROSSES_AS_REGION) {
        put_region(codec, frame, it.object);
    } else if (crossing == CROSSES_AS_MOVED) {
        put_moved(codec, frame, it.object);
    } else {
        frame_put(frame, crossing);
        (crossing == CROSSES_AS_SHARED ? put_shared : codec_put_object)(codec, frame, it);
    }
}

void codec_put_parcel(struct codec *codec, struct frame *frame, const struct parcel *parcel)
{
    static const char only_a_handle[1 + sizeof(uint32_t)] = {TAG_HANDLE};
    bool is_refused = parcel->has_pointer;
    const char *module = parcel_module(parcel);
    frame_put(frame, is_refused ? 1 : parcel->count);
    frame_put(frame, parcel->has_effects);
    frame_put(frame, parcel->has_description && !is_refused);
    frame_put_large(frame, is_refused ? only_a_handle : parcel_bytes(parcel),
                    is_refused ? sizeof only_a_handle
                               : (size_t)(parcel_values_end(parcel) - parcel_bytes(parcel)));
    frame_put_bytes(frame, module ? module : "", module ? strlen(module) + 1 : 0);
    frame_put(frame, is_refused ? 1 : parcel->attachments);
    if (is_refused) {
        put_refusal(frame, REFUSED_POINTER);
    }
    for (uint32_t i = 0; i < parcel->attachments && !is_refused; i++) {
        put_attachment(codec, frame, parcel_attachment(parcel, i));
    }
}

void codec_put_key(struct frame *frame, const struct key *key)
{
    frame_put(frame, (uint64_t)key->kind);
    frame_put_bytes(frame, key->bytes, key->size);
}

void codec_put_number(struct frame *frame, struct number number)
{
    frame_put(frame, number.kind);
    frame_put(frame, (uint64_t)number.integer);
}

void codec_put_item(struct codec *codec, struct frame *frame, const struct store_value *value)
{
    codec_put_key(frame, &value->item->node.key);
    codec_put_number(frame, value->number);
    if (value->number.kind == NUMBER_NOT) {
        codec_put_parcel(codec, frame, &value->item->parcel);
    }
}

/* ---- Descriptions ---- */

/* A description that many tasks come with crosses once, and both ends keep it in a slot. A worker's
 * results refer to the description of their own task by its depth there. */

static unsigned slot_for(struct codec *codec, const struct description *description)
{
    unsigned slot = codec->next_slot++ % DESCRIPTION_SLOTS;
    for (unsigned other = 0; other < DESCRIPTION_SLOTS; other++) {
        slot = codec->tickets[other] ? slot : other;
    }
    ticket_release(codec->tickets[slot]);
    codec->tickets[slot] = ticket_retain(description->ticket);
    return slot;
}

static bool put_known(const struct codec *codec, struct frame *frame,
                      const struct description *description)
{
    unsigned place = 0;
    if (codec->make_proxy) {
        const struct description *layer = codec->of_task;
        for (; layer && layer != description; layer = layer->parent) {
            place++;
        }
        place = layer ? place : UINT_MAX;
    } else {
        while (place < DESCRIPTION_SLOTS &&
               !(description->ticket && codec->tickets[place] == description->ticket)) {
            place++;
        }
        place = place < DESCRIPTION_SLOTS ? place : UINT_MAX;
    }
    if (place != UINT_MAX) {
        frame_put(frame, codec->make_proxy ? OF_THE_TASK : IN_SLOT);
        frame_put(frame, place);
    }
    return place != UINT_MAX;
}

void codec_put_description(struct codec *codec, struct frame *frame,
                           const struct description *description)
{
    if (!description) {
        frame_put(frame, NO_DESCRIPTION);
        return;
    }
    if (put_known(codec, frame, description)) {
        return;
    }
    frame_put(frame, WRITTEN_OUT);
    codec_put_description(codec, frame, description->parent);
    frame_put(frame, description->coverage);
    frame_put(frame, description->reach);
    frame_put(frame, description->deserves_image);
    frame_put(frame, description->count);
    for (const struct record *record = description->records;
         record < description->records + description->count; record++) {
        const uint64_t words[] = {record->number, record->home, record->offset,
                                  (uint64_t)record->items << 32 | record->pairs,
                                  (uint64_t)record->kind << 8 | record->flags};
        for (size_t i = 0; i < sizeof words / sizeof *words; i++) {
            frame_put(frame, words[i]);
        }
    }
    codec_put_parcel(codec, frame, &description->values);
    frame_put(frame, description->ticket && !codec->make_proxy ? slot_for(codec, description)
                                                               : DESCRIPTION_SLOTS);
}

unsigned codec_drop_spent(struct codec *codec)
{
    unsigned spent = 0;
    for (unsigned slot = 0; slot < DESCRIPTION_SLOTS; slot++) {
        spent |= codec->tickets[slot] && codec->tickets[slot]->is_spent ? 1U << slot : 0;
    }
    codec_drop_slots(codec, spent);
    return spent;
}

void codec_drop_slots(struct codec *codec, unsigned slots)
{
    for (unsigned slot = 0; slots >> slot != 0 && slot < DESCRIPTION_SLOTS; slot++) {
        if (slots >> slot & 1) {
            ticket_release(codec->tickets[slot]);
            description_release(codec->descriptions[slot]);
            codec->tickets[slot] = NULL;
            codec->descriptions[slot] = NULL;
        }
    }
}
