#include "transfer/reach.h"

#include "os/hash.h"
#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/layout.h"
#include "transfer/output_file.h"
#include "transfer/standard.h"
#include "transfer/weak_table.h"

enum {
    ITS_OBJECTS = 1,
    ITS_NAMES,
    ITS_CELLS,
    ITS_PARENT,
    ITS_KEEPER,
    ITS_SNAPSHOTS,
    REACH_VALUES = ITS_SNAPSHOTS
};

/* Keys of REACHES. Any other is a function's, and has its reach or else a count of hand-overs. */
enum { INHERITED_KEY = 1, PACKAGE_KEY, SWEEPER_KEY };

enum {
    MADE_AFTER = 2, /* hand-overs. A task's state seldom lasts for many more */
    MADE_IN_TASK_AFTER = 16,
    LEAST_WEIGHT = 16 << 10,
    MOST_DOUBLINGS = 6,
    MOST_MAP_REMAKES = 8,
    MOST_IDLE_CYCLES = 4
};

static uint64_t digest_of_types(lua_State *L)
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
    *reach = (struct reach){description, .types = digest_of_types(L)};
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

/* Pushes the reach of a describer that has finished. `made` may be NULL. */
static struct reach *push_finished(struct describer *describer, struct description *made)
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
static void push_inherited(lua_State *L, struct description *description)
{
    size_t room = STD_TYPES;
    for (const struct description *layer = description; layer; layer = layer->parent) {
        room += layer->count;
    }
    struct watch_list list = push_reach(L, description, room);
    list.reach->is_inherited = true;
    list.reach->flags =
        description->reach | (description->reach & REACHES_GLOBALS ? REACHES_ANY_GLOBAL : 0);
    int cells = list.objects + 1;
    int objects = cells + 1;
    int digests = cells + 2;
    lua_newtable(L);
    state_table_push(L, OBJECTS);
    state_table_push(L, DIGESTS);
    for (int which = 1; which < STD_TYPES; which++, lua_settop(L, digests)) {
        if (standard_push(L, which) == LUA_TTABLE) {
            const struct record *record = description_find(description, (uint64_t)which);
            uint64_t digest = which > STD_LIBRARIES ? 0
                              : record              ? digest_as_described(L, digests, record)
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

static int push_kept(lua_State *L, uint64_t key)
{
    push_wide(L, key);
    int type = state_table_get(L, REACHES, lua_gettop(L));
    lua_remove(L, -2);
    return type;
}

/* Pops the value. */
static void keep(lua_State *L, uint64_t key)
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

static uint64_t key_of(const struct blob *code, uint64_t key)
{
    return hash_seeded(hash_mix(key), code ? code->bytes : "", code ? code->size : 0) | UINT64_C(1)
                                                                                            << 62;
}

const struct reach *reach_find(lua_State *L, struct transfer_cache *cache, struct blob *code,
                               uint64_t key)
{
    if (!cache->reach || cache->reach_code != code || cache->reach_key != key) {
        push_kept(L, key_of(code, key));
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
           (!(reach->flags & REACHES_GLOBALS) || reach->types == digest_of_types(L));
}

/* ---- One hand-over ---- */

/* Pushes a list of the objects that have changed, or nil if none has. False if the reach is of no
 * more use: an object is gone, or other modules are loaded. */
static bool push_changes(lua_State *L, int index)
{
    const struct reach *reach = lua_touserdata(L, index);
    int changes = lua_gettop(L) + 1;
    int object = changes + 2;
    lua_Integer count = 0;
    lua_pushnil(L);
    lua_getiuservalue(L, index, ITS_OBJECTS);
    for (size_t at = 0;
         (at = list_find_change(reach->objects, reach->digests, at, reach->count)) < reach->count;
         at++, lua_settop(L, object - 1)) {
        int type = lua_rawgeti(L, changes + 1, (lua_Integer)at + 1);
        if (type == LUA_TUSERDATA && json_digest(L, object) == reach->digests[at]) {
            continue;
        }
        int standard = standard_number_of(L, object);
        if (type == LUA_TNIL ||
            (!reach->is_inherited && (standard == STD_LOADED || standard == STD_PRELOAD)) ||
            (!standard && state_table_get(L, NUMBERS, object) == LUA_TNIL)) {
            lua_settop(L, changes);
            return false;
        }
        if (count == 0) {
            lua_newtable(L);
            lua_replace(L, changes);
        }
        lua_pushvalue(L, object);
        lua_rawseti(L, changes, ++count);
    }
    lua_settop(L, changes);
    return true;
}

static void set_base(struct describer *describer, int index)
{
    lua_State *L = describer->L;
    const struct reach *reach = lua_touserdata(L, index);
    describer->has_base = true;
    describer->base = reach->description;
    describer->base_reach = reach->flags;
    describer->reach |= reach->flags;
    lua_getiuservalue(L, index, ITS_NAMES);
    lua_replace(L, slot_at(describer, BASE_NAMES));
    lua_getiuservalue(L, index, ITS_CELLS);
    lua_replace(L, slot_at(describer, BASE_CELLS));
}

/* Pops a value, and makes it the base if it is a reach that is still of use. */
static bool try_as_base(struct describer *describer, int slot)
{
    lua_State *L = describer->L;
    int index = lua_gettop(L);
    struct reach *reach = lua_touserdata(L, index);
    bool is_of_use = reach && push_changes(L, index);
    if (is_of_use) {
        reach->idle_cycles = 0;
        set_base(describer, index);
        lua_copy(L, index, slot);
        describer->due |= reach->flags & REACHES_GLOBALS && reach->types != digest_of_types(L)
                              ? 1U << STD_TYPES
                              : 0;
        for (lua_Integer i = 1; lua_istable(L, index + 1) && lua_rawgeti(L, index + 1, i);
             i++, lua_pop(L, 1)) {
            int standard = standard_number_of(L, index + 2);
            describer->due |= standard ? 1U << standard : 0;
            if (!standard) {
                describe_again(describer, index + 2);
            }
        }
    }
    lua_settop(L, index - 1);
    return is_of_use;
}

/* Whether a layer says more than this state's copies can show, since modules are copied only as
 * they are required. */
static bool has_unapplied_changes(lua_State *L, const struct description *layer)
{
    bool has_any = false;
    state_table_push(L, OBJECTS);
    for (size_t i = 0; !has_any && i < layer->count; i++, lua_pop(L, 1)) {
        uint64_t number = layer->records[i].number;
        bool is_missing = lua_rawgeti(L, -1, (lua_Integer)number) == LUA_TNIL;
        has_any = number >= FIRST_NUMBER ? is_missing && description_find(layer->parent, number)
                                         : number > STD_LIBRARIES && number != STD_TYPES;
    }
    lua_pop(L, 1);
    return has_any;
}

static void inherit(struct describer *describer, int slot)
{
    lua_State *L = describer->L;
    struct description *description = state_slot_pointer(L, CURRENT_DESCRIPTION);
    while (description && !description->ticket) {
        description = has_unapplied_changes(L, description) ? NULL : description->parent;
    }
    if (!description || description->coverage != DESCRIBES_ALL || description->has_effects ||
        describer->to_process) {
        return;
    }
    push_kept(L, INHERITED_KEY);
    const struct reach *kept = lua_touserdata(L, -1);
    if (!kept || kept->description != description || state_slot_flag(L, IS_LASTING)) {
        lua_pop(L, 1);
        push_inherited(L, description);
        lua_pushvalue(L, -1);
        keep(L, INHERITED_KEY);
    }
    try_as_base(describer, slot);
}

static bool is_lua_function(lua_State *L, int index)
{
    return lua_isfunction(L, index) && !lua_iscfunction(L, index);
}

static uint64_t key_of_function(lua_State *L, const struct hand_over *hand_over, int function)
{
    return key_of(is_lua_function(L, function) ? code_of(L, function) : NULL,
                  hand_over->key + hand_over->needs_globals);
}

static void describe_roots(struct describer *describer, const struct hand_over *hand_over,
                           struct reach_slots slots)
{
    describer->reach |= hand_over->needs_globals ? REACHES_GLOBALS : 0;
    if (is_lua_function(describer->L, slots.function)) {
        describe_names_in(describer, slots.function);
    } else {
        describer->reach |= REACHES_STRINGS;
    }
    if (!lua_isnil(describer->L, slots.init)) {
        describe_as_world(describer, slots.init);
    }
}

static bool has_wasted_enough(const struct history *history, const struct description *description)
{
    unsigned doublings = history->remakes < MOST_DOUBLINGS ? history->remakes : MOST_DOUBLINGS;
    return history->waste >> doublings > LEAST_WEIGHT + (description ? description->weight : 0);
}

void reach_begin(struct describer *describer, const struct sending *sending,
                 struct reach_slots slots)
{
    lua_State *L = describer->L;
    const struct hand_over *hand_over = sending->hand_over;
    const struct reach *reach = lua_touserdata(L, slots.reach);
    bool is_due = false;
    if (sending->route == AS_INIT) {
        describer->reach |= REACHES_GLOBALS;
    } else if (sending->route == AS_MAP_ITEM || sending->route == TO_ACTOR) {
        if (reach) {
            set_base(describer, slots.reach);
        }
        is_due = reach && hand_over->history && hand_over->history->remakes < MOST_MAP_REMAKES &&
                 hand_over->history->waste >> 2 * hand_over->history->remakes > LEAST_WEIGHT / 16;
    } else {
        uint64_t key = key_of_function(L, hand_over, slots.function);
        bool has_reach = push_kept(L, key) == LUA_TUSERDATA;
        lua_Integer count = has_reach ? MADE_IN_TASK_AFTER : llabs(lua_tointeger(L, -1)) + 1;
        if (try_as_base(describer, slots.reach)) {
            reach = lua_touserdata(L, slots.reach);
            is_due = has_wasted_enough(&reach->history, reach->description);
        } else {
            inherit(describer, slots.reach);
            is_due = count >= (state_slot_flag(L, IS_LASTING) && !describer->has_base
                                   ? MADE_AFTER
                                   : MADE_IN_TASK_AFTER);
            lua_pushinteger(L, count);
            keep(L, key);
            describe_roots(describer, hand_over, slots);
        }
    }
    if (is_due) {
        describer_table(describer, RECURRING);
    }
}

/* For the large tables of the reach on top of the stack. It keeps their strings alive, or another
 * could take one's address. */
static void take_snapshots(lua_State *L, struct reach *reach)
{
    int objects = lua_gettop(L) + 1;
    int kept = objects + 1;
    int table = objects + 2;
    lua_Integer count = 0;
    lua_getiuservalue(L, objects - 1, ITS_OBJECTS);
    lua_newtable(L);
    lua_pushvalue(L, kept);
    lua_setiuservalue(L, objects - 1, ITS_SNAPSHOTS);
    for (size_t i = 0; i < reach->count; i++, lua_settop(L, kept)) {
        size_t size = lua_rawgeti(L, objects, (lua_Integer)i + 1) == LUA_TTABLE
                          ? snapshot_size(lua_topointer(L, table))
                          : 0;
        if (size == 0) {
            continue;
        }
        void *snapshot = lua_newuserdatauv(L, size, 0);
        lua_rawseti(L, kept, ++count);
        for (lua_pushnil(L); lua_next(L, table); lua_pop(L, 1)) {
            for (int part = table + 1; part <= table + 2; part++) {
                if (lua_type(L, part) == LUA_TSTRING) {
                    lua_pushvalue(L, part);
                    lua_rawseti(L, kept, ++count);
                }
            }
        }
        const void *memory = lua_topointer(L, table); /* a finalizer may have changed it */
        if (size == snapshot_size(memory) && reach->digests[i] == digest_of(memory)) {
            reach->digests[i] = snapshot_take(memory, reach->digests[i], snapshot);
        }
    }
    lua_settop(L, objects - 1);
}

/* Pushes a new reach, of what this hand-over had that an earlier one had too. */
static struct reach *push_remade(struct describer *describer, const struct sending *sending,
                                 struct reach_slots slots, const struct description *latest)
{
    lua_State *L = describer->L;
    lua_pushvalue(L, slot_at(describer, RECURRING));
    int roots = lua_gettop(L);
    describer_free(describer);
    describer_init(describer, L, DESCRIBES_ALL);
    describer_push_slots(describer);
    describer->to_process = sending->to_process;
    if (sending->route == AS_MAP_ITEM) {
        set_base(describer, slots.reach);
    } else {
        describe_roots(describer, sending->hand_over, slots);
    }
    /* An inherited base tells what the parent task needed, and not what this function does. */
    const struct reach *base = lua_touserdata(L, slots.reach);
    describer->reach |=
        latest && !(base && base->is_inherited) ? latest->reach & REACHES_GLOBALS : 0;
    for (lua_pushnil(L); lua_next(L, roots); lua_pop(L, 1)) {
        int object = lua_gettop(L) - 1;
        const struct record *record = description_find(latest, number_of(L, object, &(bool){0}));
        lua_copy(L, object + 1, slot_at(describer, PRESENT_ROOT));
        describe(describer, object, record && record->kind == RECORD_ENVIRONMENT);
    }
    describer->due |= 1U << STD_GLOBALS;
    struct handle *keeper = handle_new(L, &description_type);
    struct description *made = keeper->claim->object = describer_finish(describer);
    struct reach *reach = push_finished(describer, made);
    if (made) {
        made->deserves_image = true;
    }
    if (made && sending->route == TO_TASK) {
        take_snapshots(L, reach);
    }
    handle_drop(keeper);
    return reach;
}

static void set_parent(lua_State *L, int slot)
{
    lua_pushvalue(L, slot);
    lua_setiuservalue(L, -2, ITS_PARENT);
    lua_replace(L, slot);
}

bool reach_end(struct describer *describer, const struct sending *sending, struct reach_slots slots,
               struct description *made)
{
    lua_State *L = describer->L;
    struct hand_over *hand_over = sending->hand_over;
    struct reach *base = lua_touserdata(L, slots.reach);
    const struct description *latest = made ? made : describer->base;
    struct history *history = hand_over->history ? hand_over->history
                              : base             ? &base->history
                                                 : &(struct history){0};
    history->waste += made ? describer->recurring_weight : 0;
    bool is_due = lua_istable(L, slot_at(describer, RECURRING)) && !(latest && latest->has_effects);
    bool is_the_jobs = sending->route == AS_MAP_FUNCTION && made && !made->has_effects;
    if (sending->route == AS_MAP_FUNCTION && (made || !base || describer->reach != base->flags)) {
        push_finished(describer, made);
        set_parent(L, slots.reach);
    }
    if (hand_over->description) {
        *hand_over->description = description_retain(is_the_jobs ? made : describer->base);
    }
    if (is_due) {
        struct history next = {0, history->remakes + (base != NULL)};
        struct reach *remade = push_remade(describer, sending, slots, latest);
        *history = remade->history = next;
        if (sending->route == AS_MAP_ITEM) {
            set_parent(L, slots.reach);
        } else {
            keep(L, key_of_function(L, hand_over, slots.function));
        }
    }
    return is_the_jobs;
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

/* ---- Descriptions with no parcel ---- */

/* (describer, module, home) */
static int describe_alone(lua_State *L)
{
    enum { MODULE = 2, HOME };
    struct describer *describer = lua_touserdata(L, 1);
    describer_push_slots(describer);
    homes_refresh(L);
    if (describer->module) {
        describe(describer, MODULE, false);
    }
    struct handle *keeper = handle_new(L, &description_type);
    struct description *made = keeper->claim->object = describer_finish(describer);
    if (!describer->module) {
        push_finished(describer, made);
        handle_drop(keeper);
        return 1;
    }
    description_note_keeper(L);
    state_table_push(L, HOMES);
    int homes = lua_gettop(L);
    for (size_t i = 0; i < describer->queued; i++, lua_settop(L, homes)) {
        describer_push_queued(describer, i);
        if (home_push(L, homes + 1) == LUA_TNIL) {
            lua_pushvalue(L, HOME);
            raw_store(L, homes, homes + 1);
        }
    }
    lua_pop(L, 1);
    return 1;
}

/* Pops two values, and pushes one. */
static void call_describer(lua_State *L, enum coverage coverage, const char *module)
{
    struct describer describer;
    describer_init(&describer, L, coverage);
    describer.module = module;
    describer.to_process = true;
    lua_pushcfunction(L, describe_alone);
    lua_pushlightuserdata(L, &describer);
    lua_rotate(L, -4, 2);
    int status = lua_pcall(L, 3, 1, 0);
    describer_free(&describer);
    if (status != LUA_OK) {
        lua_error(L);
    }
}

struct description *reach_of_package(lua_State *L)
{
    push_kept(L, PACKAGE_KEY);
    struct reach *reach = lua_touserdata(L, -1);
    if (!reach || !reach_is_unchanged(L, reach)) {
        lua_pushnil(L);
        call_describer(L, DESCRIBES_PACKAGE, NULL);
        reach = lua_touserdata(L, -1);
        lua_pushvalue(L, -1);
        keep(L, PACKAGE_KEY);
    }
    reach->idle_cycles = 0;
    lua_pop(L, 1);
    return reach->description;
}

void reach_push_baseline(lua_State *L, const char *module, int home)
{
    lua_pushvalue(L, -1);
    lua_pushvalue(L, home);
    call_describer(L, DESCRIBES_MODULE, module);
}
