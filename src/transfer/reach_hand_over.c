/* Chooses the reach that a hand-over starts from, and decides when to make it anew. */
#include "transfer/reach.h"

#include "transfer/code.h"
#include "transfer/homes.h"
#include "transfer/layout.h"
#include "transfer/standard.h"

enum {
    MADE_AFTER = 2, /* hand-overs. A task's state seldom lasts for many more */
    MADE_IN_TASK_AFTER = 16,
    LEAST_WEIGHT = 16 << 10,
    MOST_DOUBLINGS = 6,
    MOST_MAP_REMAKES = 8
};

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
        describer->due |= reach->flags & REACHES_GLOBALS && reach->types != reach_digest_of_types(L)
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
                                         : number > STD_LIBRARIES;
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
    reach_push_kept(L, INHERITED_KEY);
    const struct reach *kept = lua_touserdata(L, -1);
    if (!kept || kept->description != description || state_slot_flag(L, IS_LASTING)) {
        lua_pop(L, 1);
        reach_push_inherited(L, description);
        lua_pushvalue(L, -1);
        reach_keep(L, INHERITED_KEY);
    }
    try_as_base(describer, slot);
}

static bool is_lua_function(lua_State *L, int index)
{
    return lua_isfunction(L, index) && !lua_iscfunction(L, index);
}

static uint64_t key_of_function(lua_State *L, const struct hand_over *hand_over, int function)
{
    return reach_key_of(is_lua_function(L, function) ? code_of(L, function) : NULL,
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
        bool has_reach = reach_push_kept(L, key) == LUA_TUSERDATA;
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
            reach_keep(L, key);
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
    struct reach *reach = reach_push_finished(describer, made);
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
    if (describer->has_new_deviation) {
        reach_drop_all(L); /* they have no record of that table, to tell if the change is undone */
    }
    history->waste += made ? describer->recurring_weight : 0;
    bool is_due = lua_istable(L, slot_at(describer, RECURRING)) && !(latest && latest->has_effects);
    bool is_the_jobs = sending->route == AS_MAP_FUNCTION && made && !made->has_effects;
    if (sending->route == AS_MAP_FUNCTION && (made || !base || describer->reach != base->flags)) {
        reach_push_finished(describer, made);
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
            reach_keep(L, key_of_function(L, hand_over, slots.function));
        }
    }
    return is_the_jobs;
}
