/* The images that one state keeps beside its base image, and which of them are worth making. */
#pragma once

#include "base/blob.h"
#include "base/buffer.h"
#include "guard/arena.h"

#include <stdint.h>

enum { MOST_IMAGES = 16, MOST_IMAGE_BYTES = 128 << 20, MOST_TALLIES = 32 };

/* Stands for one map's function, without keeping it alive. */
struct map_ticket {
    atomic_uint references;
    atomic_bool is_spent; /* the map will submit no more items */
};

void map_ticket_release(struct map_ticket *ticket); /* NULL is harmless */

/* What an image has beyond the base image. */
struct image_key {
    const char *modules; /* each ended by a NUL */
    size_t modules_size;
    struct blob *paths;     /* may be NULL */
    struct blob *code;      /* a function of this code, without its upvalues; or */
    struct map_ticket *map; /* a map's function, with them; or neither */
};

/* How far the preparation of a state has come. */
enum stage { STAGE_NONE, STAGE_LIBRARIES, STAGE_READY };

struct image {
    struct image_key key; /* owned */
    uint64_t used_at;

    /* Until it is saved. */
    bool is_hopeless;
    bool needs_digests;
    struct buffer plan; /* the load_records of the modules that it can have, if not all */

    struct arena_image *saved;
    size_t size;
    enum stage stage;
    bool shows_warnings;
    bool has_known_objects;
    bool has_all_modules;
    struct buffer files; /* that its modules came from */
    int64_t files_checked_at;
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

/* NULL if there is none. One whose files have changed by `time` is dropped. */
struct image *images_find(struct images *images, const struct image_key *key, int64_t time);

/* Counts a task with this key, and gives an unsaved image at the `threshold`th. NULL before that,
 * and while all the others are in use. */
struct image *images_add_if_frequent(struct images *images, const struct image_key *key,
                                     unsigned threshold);

/* How many bytes one more image may have, once those that are not in use are dropped. */
size_t images_make_room(struct images *images, size_t wanted);

/* True if there were any. */
bool images_drop_spent(struct images *images);
void images_drop_all(struct images *images);
