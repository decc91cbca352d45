#include "transfer/description.h"

#include "os/external.h"
#include "os/hash.h"
#include "transfer/homes.h"
#include "transfer/layout.h"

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

/* In OBJECTS, whose values are weak: each keeper under its address, and the set of those in use. */
enum { KEEPERS_IN_USE = 0 };

void description_note_keeper(lua_State *L)
{
    state_table_push(L, OBJECTS);
    lua_pushvalue(L, -2);
    lua_rawsetp(L, -2, lua_touserdata(L, -1));
    lua_pop(L, 1);
}

/* Only a collection clears a weak value, so a keeper that is still listed belongs to a state that
 * is closing, and releases it last. One that was collected lives on if a finalizer reaches its
 * copies.
 */
static int finalize_keeper(lua_State *L)
{
    enum { KEEPER = 1, LISTED, IN_USE, BY_COPY };
    lua_settop(L, KEEPER);
    if (state_slot_push(L, OBJECTS) != LUA_TTABLE) {
        return handle_close(L);
    }
    if (lua_rawgetp(L, LISTED, lua_touserdata(L, KEEPER)) != LUA_TNIL) {
        return 0;
    }
    lua_pop(L, 1);
    if (lua_rawgeti(L, LISTED, KEEPERS_IN_USE) == LUA_TNIL) { /* once for each collection */
        lua_newtable(L);
        lua_replace(L, IN_USE);
        bool has_any = state_slot_push(L, KEEPERS) == LUA_TTABLE;
        for (lua_pushnil(L); has_any && lua_next(L, BY_COPY);) {
            lua_pushboolean(L, true);
            lua_rawset(L, IN_USE);
        }
        lua_pushvalue(L, IN_USE);
        lua_rawseti(L, LISTED, KEEPERS_IN_USE);
    }
    if (raw_lookup(L, IN_USE, KEEPER) == LUA_TNIL) {
        return handle_close(L);
    }
    lua_getmetatable(L, KEEPER);
    lua_setmetatable(L, KEEPER);
    lua_settop(L, KEEPER);
    description_note_keeper(L);
    return 0;
}

const struct handle_type description_type = {
    .name = "tidepool.description",
    .metamethods = (const luaL_Reg[]){{"__gc", finalize_keeper}, {NULL, NULL}},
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
    description->has_handles = parent && parent->has_handles;
    description->weight = (parent ? parent->weight : 0) + parcel_size(&description->values) +
                          description->count * BYTES_OF_AN_OBJECT;
    for (size_t i = 0; i < description->count; i++) {
        description->records[i].owner = description;
        description->has_homes |= description->records[i].home != 0;
        description->has_handles |= description->records[i].kind == RECORD_HANDLE;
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
