#include "parcel/description.h"

#include "base/external.h"
#include "base/hash.h"
#include "names/homes.h"
#include "value/layout.h"

struct description *description_create(struct description *parent, enum coverage coverage)
{
    struct description *description = calloc(1, sizeof *description);
    if (description) {
        atomic_init(&description->references, 1);
        description->parent = description_retain(parent);
        description->coverage = coverage;
    }
    return description;
}

struct description *description_retain(const struct description *description)
{
    struct description *shared = (struct description *)description; /* all else is immutable */
    if (shared) {
        refcount_add(&shared->references);
    }
    return shared;
}

void description_release(struct description *description)
{
    while (description && refcount_drop(&description->references)) {
        struct description *parent = description->parent;
        if (description->ticket) {
            description->ticket->is_spent = true;
        }
        if (description->places) {
            external_add(-(ptrdiff_t)(description->count * sizeof(struct record)));
        }
        ticket_release(description->ticket);
        parcel_clear(&description->values);
        free(description->records);
        free(description->places);
        free(description);
        description = parent;
    }
}

static void retain_description(void *description)
{
    description_retain(description);
}

static void release_description(void *description)
{
    description_release(description);
}

/* What was moved into one that nothing else has may be sent again. */
static void unload_description(void *object, bool was_sent)
{
    struct description *description = object;
    if (!was_sent && description->references == 1) {
        parcel_recall(&description->values);
    }
    description_release(description);
}

const struct handle_type description_type = {.name = "tidepool.description",
                                             .retain = retain_description,
                                             .release = release_description,
                                             .unload = unload_description,
                                             .crossing = CROSSES_AS_DESCRIPTION,
                                             .enters_sandbox = true};

/* Its place in `places`, or the free one where it would go. */
static uint32_t *place_of(const struct description *description, uint64_t number)
{
    for (size_t at = (size_t)hash_mix(number);; at++) {
        uint32_t *place = &description->places[at & description->mask];
        if (*place == 0 || description->records[*place - 1].number == number) {
            return place;
        }
    }
}

bool description_index(struct description *description)
{
    enum { BYTES_OF_AN_OBJECT = 200 };
    size_t room = 2;
    while (room < 2 * description->count) {
        room *= 2;
    }
    if (!(description->places = calloc(room, sizeof *description->places))) {
        return false;
    }
    external_add((ptrdiff_t)(description->count * sizeof(struct record)));
    const struct description *parent = description->parent;
    description->mask = room - 1;
    description->has_effects = description->values.has_effects || (parent && parent->has_effects);
    description->has_homes = parent && parent->has_homes;
    description->weight = (parent ? parent->weight : 0) + parcel_size(&description->values) +
                          description->count * BYTES_OF_AN_OBJECT;
    for (size_t i = 0; i < description->count; i++) {
        description->records[i].owner = description;
        description->has_homes |= description->records[i].home != 0;
        *place_of(description, description->records[i].number) = (uint32_t)i + 1;
    }
    return true;
}

const struct record *description_find(const struct description *description, uint64_t number)
{
    for (; description; description = description->parent) {
        uint32_t place = *place_of(description, number);
        if (place) {
            return &description->records[place - 1];
        }
    }
    return NULL;
}

const struct record *record_of_copy(lua_State *L, int object)
{
    state_table_get(L, NUMBERS, object);
    const struct record *record = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return record;
}

uint64_t copy_digest(lua_State *L, int object)
{
    return lua_isuserdata(L, object) ? json_digest(L, object) : digest_of(lua_topointer(L, object));
}

bool copy_is_unchanged(lua_State *L, int object)
{
    bool is_unchanged = state_table_get(L, DIGESTS, object) == LUA_TNUMBER &&
                        (uint64_t)lua_tointeger(L, -1) == copy_digest(L, object);
    lua_pop(L, 1);
    return is_unchanged;
}

/* A long string is written once. */
static void read_token(struct cursor *cursor, struct token *token)
{
    *token = cursor_read(cursor);
    if (token->tag == TAG_REFERENCE && token->target < token->offset) {
        *token = cursor_reread(cursor, token->target);
        cursor->is_cut_short |= !token->bytes;
    }
}

bool slots_next(struct slots *slots)
{
    if (slots->next_item < slots->items) {
        slots->key = (struct token){TAG_INT32, .integer = ++slots->next_item};
    } else if (slots->pairs > 0) {
        slots->pairs--;
        read_token(&slots->cursor, &slots->key);
    } else {
        return false;
    }
    read_token(&slots->cursor, &slots->value);
    return true;
}

bool tokens_are_equal(const struct token *one, const struct token *other)
{
    if (one->number || other->number) {
        return one->number == other->number;
    }
    if (one->tag != other->tag) {
        return false;
    }
    return one->bytes ? one->size == other->size && memcmp(one->bytes, other->bytes, one->size) == 0
                      : one->target == other->target;
}
