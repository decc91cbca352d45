#include "wire/codec.h"

#include <limits.h>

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
