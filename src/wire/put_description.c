/* A description that many tasks come with crosses once, and both ends keep it in a slot. A worker's
 * results refer to the description of their own task by its depth there. */
#include "wire/codec.h"

#include <limits.h>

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
