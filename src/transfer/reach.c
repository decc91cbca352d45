/* Makes reaches, and keeps them. */
#include "transfer/reach.h"

#include "os/hash.h"
#include "transfer/error.h"
#include "transfer/layout.h"
#include "transfer/output_file.h"
#include "transfer/standard.h"
#include "transfer/weak_table.h"

enum { MOST_IDLE_CYCLES = 4 };

uint64_t reach_digest_of_types(lua_State *L)
{
    int top = lua_gettop(L);
    uint64_t digest = 0;
    for (int type = LUA_TNIL; type <= LUA_TTHREAD; type++, lua_settop(L, top)) {
        bool has_one = push_value_of_type(L, type) && lua_getmetatable(L, -1);
        digest = hash_mix(digest) + (has_one ? (uintptr_t)lua_topointer(L, -1) : 0);
    }
    output_file_push_default(L);
    digest += (uintptr_t)lua_topointer(L, -1);
    lua_pop(L, 1);
    return digest;
}

/* ---- Making one ---- */

/* A table for the values of a list that is being filled, and their digests. */
struct watch_list {
    int objects;
    struct reach *reach;
};

static struct watch_list push_reach(lua_State *L, struct description *description, size_t room)
{
    struct reach *reach =
        lua_newuserdatauv(L, sizeof *reach + room * sizeof *reach->digests, REACH_VALUES);
    *reach = (struct reach){description, .types = reach_digest_of_types(L)};
    if (description) {
        handle_push(L, &description_type, description, false);
        description_note_keeper(L);
        lua_setiuservalue(L, -2, ITS_KEEPER);
    }
    lua_createtable(L, (int)room, 0);
    set_weak(L, "v");
    reach->objects = lua_topointer(L, -1);
    lua_pushvalue(L, -1);
    lua_setiuservalue(L, -3, ITS_OBJECTS);
    return (struct watch_list){lua_gettop(L), reach};
}

/* Pops the object. */
static void add_watched(lua_State *L, struct watch_list list, uint64_t digest)
{
    list.reach->digests[list.reach->count++] = digest;
    lua_rawseti(L, list.objects, (lua_Integer)list.reach->count);
}

static void keep_table(struct describer *describer, int reach, int which, enum describer_slot own,
                       enum describer_slot base)
{
    lua_State *L = describer->L;
    bool has_own = !lua_isnil(L, slot_at(describer, own));
    lua_pushvalue(L, slot_at(describer, has_own ? own : base));
    if (has_own && !lua_isnil(L, slot_at(describer, base))) {
        lua_createtable(L, 0, 1);
        lua_pushvalue(L, slot_at(describer, base));
        lua_setfield(L, -2, "__index");
        lua_setmetatable(L, -2);
    }
    lua_setiuservalue(L, reach, which);
}

struct reach *reach_push_finished(struct describer *describer, struct description *made)
{
    lua_State *L = describer->L;
    int watched = slot_at(describer, WATCHED);
    size_t others = lua_isnil(L, watched) ? 0 : (size_t)lua_rawlen(L, watched);
    if (made && !(made->ticket = ticket_create())) {
        error_raise_memory(L);
    }
    struct watch_list list = push_reach(L, made ? made : (struct description *)describer->base,
                                        STD_TYPES + describer->queued + others);
    list.reach->flags = describer->reach;
    for (int which = 1; which < STD_TYPES; which++, lua_settop(L, list.objects)) {
        if (describer->standard_written >> which & 1 && standard_push(L, which) == LUA_TTABLE) {
            add_watched(L, list, digest_of(lua_topointer(L, -1)));
        }
    }
    for (size_t i = 0; i < describer->queued; i++) {
        describer_push_queued(describer, i);
        add_watched(L, list, made->records[i].digest);
        list.reach->has_functions |= made->records[i].kind == RECORD_FUNCTION;
    }
    for (size_t i = 1; i <= others; i++) {
        bool is_table = lua_rawgeti(L, watched, (lua_Integer)i) == LUA_TTABLE;
        add_watched(L, list, is_table ? digest_of(lua_topointer(L, -1)) : 0);
    }
    lua_pop(L, 1);
    keep_table(describer, list.objects - 1, ITS_NAMES, NAMES_MET, BASE_NAMES);
    keep_table(describer, list.objects - 1, ITS_CELLS, CELLS_MET, BASE_CELLS);
    return list.reach;
}

/* The cells of a copy, as CELLS_MET has them. It is on top of the stack. */
static void add_cells(lua_State *L, int cells, const struct record *record)
{
    struct slots slots = slots_of(record);
    slots_take(&slots);
    for (int i = 1; lua_upvalueid(L, -1, i); i++, slots_take(&slots)) {
        lua_Integer number = slots_take(&slots).integer;
        if (number) {
            lua_pushinteger(L, number);
            lua_rawsetp(L, cells, lua_upvalueid(L, -2, i));
            push_wide(L, record->number + (uint64_t)i);
            lua_rawseti(L, cells, number);
        }
    }
}

/* Of the copy on top of the stack, or 0 if it never was as `record` says. */
static uint64_t digest_as_described(lua_State *L, int digests, const struct record *record)
{
    int copy = lua_gettop(L);
    raw_lookup(L, digests, copy);
    uint64_t digest = record_of_copy(L, copy) == record ? (uint64_t)lua_tointeger(L, -1) : 0;
    lua_pop(L, 1);
    return digest;
}

/* A task's subtasks start from the description that it came with, and so from the same images. What
 * its globals' functions name is not known here, so they get every small global. */
void reach_push_inherited(lua_State *L, struct description *description)
{
    size_t room = STD_TYPES + description->count;
    for (const struct description *layer = description->parent; layer; layer = layer->parent) {
        room += layer->count;
    }
    struct watch_list list = push_reach(L, description, room);
    list.reach->is_inherited = true;
    list.reach->flags =
        description->reach | (description->reach & REACHES_GLOBALS ? REACHES_ANY_GLOBAL : 0);
    state_slot_push(L, DEVIATED);
    unsigned deviated = (unsigned)lua_tointeger(L, -1);
    lua_pop(L, 1);
    int cells = list.objects + 1;
    int objects = cells + 1;
    int digests = cells + 2;
    lua_newtable(L);
    state_table_push(L, OBJECTS);
    state_table_push(L, DIGESTS);
    for (int which = 1; which < STD_TYPES; which++, lua_settop(L, digests)) {
        if (standard_push(L, which) == LUA_TTABLE) {
            const struct record *record = description_find(description, (uint64_t)which);
            uint64_t digest = which > STD_LIBRARIES || (!record && deviated >> which & 1) ? 0
                              : record ? digest_as_described(L, digests, record)
                                       : standard_first_digest(L, which);
            add_watched(L, list, digest ? digest : ALWAYS_CHANGED);
        }
    }
    for (const struct description *layer = description; layer; layer = layer->parent) {
        for (const struct record *record = layer->records; record < layer->records + layer->count;
             record++, lua_settop(L, digests)) {
            if (record->number < FIRST_NUMBER || !record_can_change(record) ||
                lua_rawgeti(L, objects, (lua_Integer)record->number) == LUA_TNIL ||
                description_find(description, record->number) != record) {
                continue;
            }
            if (record->kind == RECORD_FUNCTION) {
                add_cells(L, cells, record_of_copy(L, digests + 1));
            }
            uint64_t digest = digest_as_described(L, digests, record);
            add_watched(L, list, digest ? digest : ALWAYS_CHANGED);
        }
    }
    lua_settop(L, cells);
    lua_setiuservalue(L, list.objects - 1, ITS_CELLS);
    lua_pop(L, 1);
}

/* ---- Keeping them ---- */

static void arm_sweeper(lua_State *L);

/* Runs after each collection. Only a reach holds its description, which may hold a pool open. */
static int sweep(lua_State *L)
{
    struct transfer_cache *cache = transfer_cache_find(L);
    if (!cache || cache->closed) {
        return 0;
    }
    cache->reach = NULL;
    lua_settop(L, 0);
    state_table_push(L, REACHES);
    bool has_any = false;
    for (lua_pushnil(L); lua_next(L, 1); lua_pop(L, 1)) {
        struct reach *reach = lua_touserdata(L, -1);
        if (reach && (reach->is_inherited || reach->idle_cycles++ < MOST_IDLE_CYCLES) &&
            list_find_change(reach->objects, NULL, 0, reach->count) == reach->count) {
            has_any = true;
        } else if (lua_isinteger(L, -1) && lua_tointeger(L, -1) > 0) { /* it lasts one more cycle */
            has_any = true;
            lua_pushinteger(L, -lua_tointeger(L, -1));
            raw_store(L, 1, 2);
        } else {
            lua_pushnil(L);
            raw_store(L, 1, 2);
        }
    }
    if (has_any) {
        arm_sweeper(L);
    }
    return 0;
}

static void arm_sweeper(lua_State *L)
{
    lua_newuserdatauv(L, 0, 0);
    lua_createtable(L, 0, 1);
    lua_pushcfunction(L, sweep);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    state_table_push(L, REACHES);
    lua_pushboolean(L, true);
    lua_rawseti(L, -2, SWEEPER_KEY);
    lua_pop(L, 2);
}

int reach_push_kept(lua_State *L, uint64_t key)
{
    push_wide(L, key);
    int type = state_table_get(L, REACHES, lua_gettop(L));
    lua_remove(L, -2);
    return type;
}

void reach_keep(lua_State *L, uint64_t key)
{
    transfer_cache_get(L)->reach = NULL;
    state_table_push(L, REACHES);
    lua_insert(L, -2);
    lua_rawseti(L, -2, (lua_Integer)key);
    if (lua_rawgeti(L, -1, SWEEPER_KEY) == LUA_TNIL && state_slot_flag(L, IS_LASTING)) {
        arm_sweeper(L);
    }
    lua_pop(L, 2);
}

void reach_drop_all(lua_State *L)
{
    struct transfer_cache *cache = transfer_cache_find(L);
    if (!cache) {
        return;
    }
    cache->reach = NULL;
    state_table_push(L, REACHES);
    int reaches = lua_gettop(L);
    for (lua_pushnil(L); lua_next(L, reaches); lua_pop(L, 1)) {
        if (lua_isuserdata(L, -1)) {
            lua_pushnil(L);
            raw_store(L, reaches, reaches + 1);
        }
    }
    lua_pop(L, 1);
}

uint64_t reach_key_of(const struct blob *code, uint64_t key)
{
    return hash_seeded(hash_mix(key), code ? code->bytes : "", code ? code->size : 0) | UINT64_C(1)
                                                                                            << 62;
}

const struct reach *reach_find(lua_State *L, struct transfer_cache *cache, struct blob *code,
                               uint64_t key)
{
    if (!cache->reach || cache->reach_code != code || cache->reach_key != key) {
        reach_push_kept(L, reach_key_of(code, key));
        struct reach *reach = lua_touserdata(L, -1);
        lua_pop(L, 1);
        if (reach) {
            reach->idle_cycles = 0;
        }
        blob_release(cache->reach_code);
        cache->reach = reach;
        cache->reach_code = blob_retain(code);
        cache->reach_key = key;
    }
    return cache->reach;
}

bool reach_is_unchanged(lua_State *L, const struct reach *reach)
{
    return list_find_change(reach->objects, reach->digests, 0, reach->count) == reach->count &&
           (!(reach->flags & REACHES_GLOBALS) || reach->types == reach_digest_of_types(L));
}

void reach_push_pins(lua_State *L, int reach)
{
    int pins = lua_gettop(L) + 1;
    lua_Integer count = 0;
    lua_pushnil(L);
    for (lua_pushvalue(L, reach); !lua_isnil(L, pins + 1); lua_settop(L, pins + 1)) {
        const struct reach *layer = lua_touserdata(L, pins + 1);
        lua_getiuservalue(L, pins + 1, ITS_OBJECTS);
        for (size_t i = 1; layer->description && i <= layer->count; i++) {
            if (count == 0) {
                lua_createtable(L, (int)layer->count, 0);
                lua_replace(L, pins);
            }
            lua_rawgeti(L, pins + 2, (lua_Integer)i);
            lua_rawseti(L, pins, ++count);
        }
        lua_getiuservalue(L, pins + 1, ITS_PARENT);
        lua_replace(L, pins + 1);
    }
    lua_settop(L, pins);
}
