/* The images that one state keeps beside its base image, and which of them are worth making. */
#pragma once

#include "os/blob.h"
#include "os/buffer.h"
#include "os/ticket.h"
#include "state/arena.h"
#include "state/load_inputs.h"

#include <stdint.h>

enum { MOST_IMAGES = 16, MOST_IMAGE_BYTES = 128 << 20, MOST_TALLIES = 32 };

/* What an image has beyond the base image. Any part may be NULL. */
struct image_key {
    const char *module;
    struct ticket *description;
    bool is_for_task;   /* it adds chunks to the image of those two, and: */
    struct blob *code;  /* a function of this code, without its upvalues; or */
    struct ticket *map; /* a map's function, with them */
};

/* How far the preparation of a state has come. */
enum stage { STAGE_NONE, STAGE_LIBRARIES, STAGE_READY };

struct image {
    struct image_key key; /* owned */
    uint64_t used_at;

    bool is_given_up; /* it has nothing to add to its parent, or cannot be saved */

    struct buffer left_out; /* the numbers of the objects that need a module which is not pure */

    /* Of a task's image. */
    struct buffer chunks; /* paths of the Lua files that its tasks have required */
    unsigned misses;      /* rises with each task that lacked a chunk, and falls with the others */
    unsigned remakes;

    struct arena_image *saved;
    size_t size;
    enum stage stage;
    bool shows_warnings;
    bool has_known_objects;
    bool has_function;
    struct load_inputs inputs;
};

struct images {
    struct arena *arena;
    struct image *all[MOST_IMAGES]; /* the latest used is first */
    size_t count;
    uint64_t clock; /* counts tasks */
    struct tally {
        uint64_t hash;
        unsigned count;
    } tallies[MOST_TALLIES]; /* of keys that have no entry yet */
    size_t oldest_tally;
};

/* NULL if there is none. One whose inputs have changed by `time` is dropped. */
struct image *images_find(struct images *images, const struct image_key *key, int64_t time);

/* Counts a task with this key, and gives an unsaved image at the `threshold`th. NULL before that,
 * and while all the others are in use. */
struct image *images_add_if_frequent(struct images *images, const struct image_key *key,
                                     unsigned threshold);

/* Frees what it has saved, so that it can be made again. */
void images_unsave(struct images *images, struct image *image);

/* How many bytes one more image may have, once those that are not in use are dropped. */
size_t images_make_room(struct images *images, size_t wanted);

/* True if there were any. */
bool images_drop_spent(struct images *images);
void images_drop_all(struct images *images);
