#include "state/images.h"

#include "os/hash.h"

#include <stdlib.h>

/* Making an image costs several tasks, so one that was used within this many is not given up. */
enum { IN_USE_FOR = 256 };

static bool are_same(const struct image_key *one, const struct image_key *other)
{
    return one->code == other->code && one->map == other->map &&
           one->description == other->description && one->is_for_task == other->is_for_task &&
           (one->module && other->module ? strcmp(one->module, other->module) == 0
                                         : one->module == other->module);
}

void images_unsave(struct images *images, struct image *image)
{
    if (image->saved) {
        arena_forget(images->arena, image->saved);
    }
    image->saved = NULL;
    image->size = 0;
    image->is_given_up = false;
    inputs_free(&image->inputs);
}

static void drop(struct images *images, size_t index)
{
    struct image *image = images->all[index];
    memmove(images->all + index, images->all + index + 1,
            (--images->count - index) * sizeof(struct image *));
    images_unsave(images, image);
    buffer_free(&image->chunks);
    buffer_free(&image->left_out);
    ticket_release(image->key.description);
    blob_release(image->key.code);
    ticket_release(image->key.map);
    free(image);
}

static struct image *put_first(struct images *images, size_t index)
{
    struct image *image = images->all[index];
    for (; index > 0; index--) {
        images->all[index] = images->all[index - 1];
    }
    image->used_at = images->clock;
    return images->all[0] = image;
}

struct image *images_find(struct images *images, const struct image_key *key, int64_t time)
{
    for (size_t i = 0; i < images->count; i++) {
        if (!are_same(&images->all[i]->key, key)) {
            continue;
        }
        struct load_inputs *inputs = &images->all[i]->inputs;
        if (inputs_are_empty(inputs) || !inputs_have_changed(inputs, time)) {
            return put_first(images, i);
        }
        drop(images, i);
        break;
    }
    return NULL;
}

static bool is_spent(const struct image *image)
{
    return (image->key.map && image->key.map->is_spent) ||
           (image->key.description && image->key.description->is_spent);
}

/* Never one that the present task has looked up. */
static bool drop_one_unused(struct images *images)
{
    for (size_t i = images->count; i-- > 0;) {
        uint64_t age = images->clock - images->all[i]->used_at;
        if (age > (is_spent(images->all[i]) ? 0 : IN_USE_FOR)) {
            drop(images, i);
            return true;
        }
    }
    return false;
}

/* By a search, since two keys that shared a slot would reset each other's count for ever. */
static struct tally *tally_of(struct images *images, const struct image_key *key)
{
    uint64_t function =
        (uintptr_t)key->code + (key->map ? (uint64_t)key->map->serial << 1 : 0) + key->is_for_task;
    uint64_t hash =
        hash_seeded(hash_pair(function, key->description ? key->description->serial : 0),
                    key->module ? key->module : "", key->module ? strlen(key->module) : 0);
    for (size_t i = 0; i < MOST_TALLIES; i++) {
        if (images->tallies[i].hash == hash) {
            return &images->tallies[i];
        }
    }
    struct tally *tally = &images->tallies[images->oldest_tally++ % MOST_TALLIES];
    *tally = (struct tally){hash, 0};
    return tally;
}

struct image *images_add_if_frequent(struct images *images, const struct image_key *key,
                                     unsigned threshold)
{
    struct tally *tally = tally_of(images, key);
    if (++tally->count < threshold || (images->count == MOST_IMAGES && !drop_one_unused(images))) {
        return NULL;
    }
    tally->count = 0;
    size_t name_size = key->module ? strlen(key->module) + 1 : 0;
    struct image *image = calloc(1, sizeof *image + name_size);
    if (!image) {
        return NULL;
    }
    image->key = *key;
    image->key.module = key->module ? memcpy(image + 1, key->module, name_size) : NULL;
    ticket_retain(key->description);
    blob_retain(key->code);
    ticket_retain(key->map);
    images->all[images->count] = image;
    return put_first(images, images->count++);
}

size_t images_make_room(struct images *images, size_t wanted)
{
    size_t room;
    do {
        room = MOST_IMAGE_BYTES;
        for (size_t i = 0; i < images->count; i++) {
            room -= images->all[i]->size;
        }
    } while (room < wanted && wanted <= MOST_IMAGE_BYTES && drop_one_unused(images));
    return room;
}

bool images_drop_spent(struct images *images)
{
    size_t before = images->count;
    for (size_t i = images->count; i-- > 0;) {
        if (is_spent(images->all[i])) {
            drop(images, i);
        }
    }
    return images->count < before;
}

void images_drop_all(struct images *images)
{
    while (images->count > 0) {
        drop(images, images->count - 1);
    }
}
