/* Parcels, and what is attached to them, into a frame and out of one.
 *
 * Channels, stores and the files that tasks write to stay in the pool's process, and a worker knows
 * them by number. Shared tables are copied, and a worker keeps its copy until it is told to forget
 * it. Code is sent each time, and so is the descriptor of an array. A parcel that cannot cross is
 * replaced by one that raises `transfer` when it is unpacked. */
#pragma once

#include "os/blob.h"
#include "process/check.h"
#include "process/frame.h"
#include "process/objects.h"
#include "shared/frozen.h"
#include "shared/region.h"
#include "shared/store.h"
#include "transfer/description.h"

/* These are of a later layer. */
struct wire_types {
    const struct handle_type *channel, *store;
};

/* An attachment starts with one of these, or with its crossing. */
enum { ATTACHED_BLOB = CROSSES_AS_MOVED + 1, ATTACHED_REFUSAL };

enum { DESCRIPTION_SLOTS = 16 };

/* One end of a link. */
/* How a description crosses. */
enum form { NO_DESCRIPTION, IN_SLOT, OF_THE_TASK, WRITTEN_OUT, FORMS };

struct codec {
    const struct wire_types *types;
    enum trust trust;  /* in the other end */
    bool is_sandboxed; /* this end is, so the other takes no descriptor from it */
    struct known_objects objects;
    const struct description *of_task;                   /* borrowed, while a task runs */
    struct ticket *tickets[DESCRIPTION_SLOTS];           /* in the pool */
    struct description *descriptions[DESCRIPTION_SLOTS]; /* in a worker; both are references */
    unsigned next_slot, depth;
    struct buffer loans; /* moved files in the frame that is being written */
    struct buffer kept;  /* parcels that this frame borrows from */

    /* Set only in a worker. The first gives a channel or a store that was made there a place in the
     * pool's process. The second makes one that stands for a new number, with a reference. */
    struct known_object *(*publish)(struct attachment it);
    void *(*make_proxy)(enum crossing crossing);
};

void codec_init(struct codec *codec, const struct wire_types *types, enum trust trust);
void codec_free(struct codec *codec);

/* The frame borrows from the parcel. */
void codec_put_parcel(struct codec *codec, struct frame *frame, const struct parcel *parcel);
void codec_put_object(struct codec *codec, struct frame *frame, struct attachment it);
void codec_put_region(struct frame *frame, const struct region *region); /* with a descriptor */
void codec_put_key(struct frame *frame, const struct key *key);
void codec_put_number(struct frame *frame, struct number number);
void codec_put_item(struct codec *codec, struct frame *frame, const struct store_value *value);

/* Call it for every frame that was written, once it is known whether its moved files have arrived.
 */
void codec_end_frame(struct codec *codec, bool has_crossed);

/* After a problem, these give an empty parcel, or NULL. */
void codec_take_parcel(struct codec *codec, struct frame *frame, struct parcel *empty);
void *codec_take_object(struct codec *codec, struct frame *frame,
                        enum crossing crossing); /* borrowed */
struct region *codec_take_region(struct frame *frame);
struct key codec_take_key(struct frame *frame);
struct number codec_take_number(struct frame *frame);
struct store_item *codec_take_item(struct codec *codec, struct frame *frame);

/* A description may be NULL; the one that is taken is a reference. */
void codec_put_description(struct codec *codec, struct frame *frame,
                           const struct description *description);
struct description *codec_take_description(struct codec *codec, struct frame *frame);

/* Slots are a bit each. The pool drops those that it will not use again, and tells the worker. */
unsigned codec_drop_spent(struct codec *codec);
void codec_drop_slots(struct codec *codec, unsigned slots);

/* objects.c: what arrives in place of something that could not cross to another process. */
enum refusal {
    REFUSED_NOTHING,
    REFUSED_HANDLE,
    REFUSED_POINTER,
    REFUSED_GONE,
    REFUSED_MANY_FILES,
    REFUSED_IN_SANDBOX,
    REFUSED_NO_DESCRIPTOR,
    REFUSED_FROM_SANDBOX,
    REFUSED_DESCRIPTION,
    REFUSED_OUTPUT,
    REFUSALS
};

/* Unpacking it raises `transfer`. It needs no releasing. */
struct attachment refusal_attachment(enum refusal refusal);

/* REFUSED_NOTHING for any other attachment. */
enum refusal refusal_of(struct attachment attachment);

/* objects.c: a whole frozen graph as a parcel of plain tables, and back. Each table keeps its
 * number. */
/* False when out of memory. */
bool shared_to_parcel(const struct frozen *frozen, struct parcel *empty);

/* Gives the root, for a checked parcel of one value. NULL if that is not plain data, or when out of
 * memory. */
const struct frozen_table *shared_from_parcel(const struct parcel *parcel);
