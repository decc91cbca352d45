/* Makes a description a state's own, and gives a task its modules as it requires them. */
#include "transfer/overlay.h"

#include "transfer/describer.h"
#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/layout.h"
#include "transfer/module_index.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

/* Of the name on top of the stack. A layer of a task's own adds to the modules of those below. */
static const struct record *find_named(lua_State *L, int table, struct token *value)
{
    size_t size = 0;
    const char *name = lua_type(L, -1) == LUA_TSTRING ? lua_tolstring(L, -1, &size) : NULL;
    const struct description *layer = name ? state_slot_pointer(L, CURRENT_DESCRIPTION) : NULL;
    for (const struct record *record; (record = description_find(layer, (uint64_t)table));
         layer = record->owner->parent) {
        for (struct slots slots = slots_of(record); slots_next(&slots);) {
            if (slots.key.size == size && slots.key.bytes && name &&
                memcmp(slots.key.bytes, name, size) == 0) {
                *value = slots.value;
                return record;
            }
        }
    }
    return NULL;
}

static void set_served(lua_State *L, int name, const struct token *value)
{
    state_table_push(L, SERVED);
    push_wide(L, token_digest(value));
    raw_store(L, lua_gettop(L) - 1, name);
    lua_pop(L, 1);
}

void overlay_note_served(lua_State *L)
{
    struct token value;
    if (find_named(L, STD_LOADED, &value)) {
        set_served(L, lua_gettop(L), &value);
    }
}

int overlay_serve(lua_State *L, int table)
{
    int name = lua_gettop(L);
    struct token value;
    const struct record *record = find_named(L, table, &value);
    bool is_barred = table == STD_LOADED && record &&
                     (state_table_get(L, SERVED, name) != LUA_TNIL ||
                      (state_slot_push(L, MODULE_BEING_LOADED) && lua_rawequal(L, -1, name)));
    lua_settop(L, name);
    if (record && !is_barred) {
        struct overlay overlay;
        overlay_open(L, &overlay, NULL, 0);
        overlay_push_token(&overlay, record, &value);
        lua_replace(L, name + 1);
    }
    lua_settop(L, name + 1);
    if (record && !is_barred && table == STD_LOADED) {
        set_served(L, name, &value);
        standard_push(L, STD_LOADED);
        lua_pushvalue(L, name + 1);
        raw_store(L, name + 2, name);
        lua_pop(L, 1);
    }
    return lua_type(L, -1);
}

static void serve_each(lua_State *L, int table, bool only_copied)
{
    const struct description *layer = state_slot_pointer(L, CURRENT_DESCRIPTION);
    int target = lua_gettop(L) + 1;
    bool has_table = standard_push(L, table) == LUA_TTABLE;
    for (const struct record *record;
         has_table && (record = description_find(layer, (uint64_t)table));
         layer = record->owner->parent) {
        for (struct slots slots = slots_of(record); slots_next(&slots); lua_settop(L, target)) {
            push_wide(L, slots.value.number);
            bool is_due = !only_copied || state_table_get(L, OBJECTS, target + 1) != LUA_TNIL;
            lua_settop(L, target);
            lua_pushlstring(L, slots.key.bytes, slots.key.size);
            if (is_due && raw_lookup(L, target, target + 1) == LUA_TNIL) {
                lua_pop(L, 1);
                overlay_serve(L, table);
                lua_rawset(L, target);
            }
        }
    }
    lua_pop(L, 1);
}

void overlay_serve_all(lua_State *L)
{
    serve_each(L, STD_LOADED, false);
    serve_each(L, STD_PRELOAD, false);
    if (state_slot_pointer(L, CURRENT_DESCRIPTION)) {
        state_slot_set_flag(L, INDEX_IS_STALE, true);
        state_slot_set_flag(L, HAS_SERVED_ALL, true);
    }
}

void overlay_serve_copied(lua_State *L)
{
    serve_each(L, STD_LOADED, true);
}

void overlay_adopt_own_modules(lua_State *L)
{
    if (!state_slot_pointer(L, CURRENT_DESCRIPTION)) {
        return;
    }
    struct overlay overlay;
    int top = overlay_open(L, &overlay, NULL, 0);
    int loaded = lua_gettop(L) + 1;
    standard_push(L, STD_LOADED);
    for (struct slots slots = slots_of(description_find(overlay.description, STD_LOADED));
         slots_next(&slots); lua_settop(L, loaded)) {
        lua_pushlstring(L, slots.key.bytes, slots.key.size);
        if (lua_rawget(L, loaded) != LUA_TNIL && overlay_is_own(L)) {
            counterparts_bind(&overlay, slots.value.number, overlay.description, true);
        }
    }
    lua_settop(L, top);
}

/* A module that the script has loaded again replaces the copy of the one before. */
static void change_loaded(lua_State *L, const struct record *record)
{
    int served = lua_gettop(L) + 1;
    bool has_any = state_slot_push(L, SERVED) == LUA_TTABLE;
    for (struct slots slots = slots_of(record); has_any && slots_next(&slots);
         lua_settop(L, served)) {
        lua_pushlstring(L, slots.key.bytes, slots.key.size);
        if (raw_lookup(L, served, served + 1) == LUA_TNUMBER &&
            (uint64_t)lua_tointeger(L, -1) != token_digest(&slots.value)) {
            counterparts_unload(L, served + 1);
        }
    }
    lua_pop(L, 1);
}

/* Likewise for the copy of a loader. */
static void change_preload(lua_State *L, const struct record *record)
{
    int preload = lua_gettop(L) + 1;
    bool has_table = standard_push(L, STD_PRELOAD) == LUA_TTABLE;
    for (struct slots slots = slots_of(record); has_table && slots_next(&slots);
         lua_settop(L, preload)) {
        lua_pushlstring(L, slots.key.bytes, slots.key.size);
        const struct record *copied =
            raw_lookup(L, preload, preload + 1) == LUA_TNIL ? NULL : record_of_copy(L, preload + 2);
        if (copied && copied->number != slots.value.number) {
            lua_pushnil(L);
            raw_store(L, preload, preload + 1);
        }
    }
    lua_pop(L, 1);
}

/* For a description that lists every module. It may be older than the script's load of one, and so
 * says nothing of a load that is the state's own. */
static void unload_unlisted(lua_State *L)
{
    int loaded = lua_gettop(L) + 1;
    int served = loaded + 1;
    int name = served + 1;
    standard_push(L, STD_LOADED);
    bool has_any = state_slot_push(L, SERVED) == LUA_TTABLE;
    for (lua_pushnil(L); has_any && lua_next(L, served); lua_settop(L, name)) {
        lua_pop(L, 1);
        if (!find_named(L, STD_LOADED, &(struct token){TAG_NIL}) &&
            (raw_lookup(L, loaded, name) == LUA_TNIL ||
             state_table_get(L, JOINED_LOADS, name + 1) == LUA_TNIL)) {
            counterparts_unload(L, name);
        }
    }
    lua_settop(L, loaded - 1);
}

/* The state's load lies above its name. It gives way to a copy that the state had earlier. */
static void join_own_load(struct overlay *overlay, int name, const struct token *module)
{
    lua_State *L = overlay->L;
    counterparts_load(overlay, module->number);
    if (overlay_push_known(overlay, module->number) != LUA_TNIL && !lua_rawequal(L, -1, name + 1)) {
        counterparts_unload(L, name);
        return;
    }
    set_served(L, name, module);
    state_table_add(L, JOINED_LOADS, name + 1);
}

/* A module that `init` or an earlier task loaded before the script did gets the script's changes,
 * also when only `require` leads to it. One that the script has stored by hand replaces the
 * state's, unless that is a part of another module. */
static void join_own_loads(struct overlay *overlay)
{
    lua_State *L = overlay->L;
    int loaded = lua_gettop(L) + 1;
    int name = loaded + 1;
    standard_push(L, STD_LOADED);
    const struct description *layer = overlay->description;
    for (const struct record *record; (record = description_find(layer, STD_LOADED));
         layer = record->owner->parent) {
        for (struct slots slots = slots_of(record); slots_next(&slots); lua_settop(L, loaded)) {
            lua_pushlstring(L, slots.key.bytes, slots.key.size);
            if (raw_lookup(L, loaded, name) == LUA_TNIL ||
                state_table_get(L, SERVED, name) != LUA_TNIL) {
                continue;
            }
            const struct record *module = overlay_record_for(overlay, &slots.value);
            if (module && module->home) {
                join_own_load(overlay, name, &slots.value);
            } else if (record->flags & LOADS_HAVE_HOMES && !state_slot_flag(L, HAS_SETUP) &&
                       (state_table_get(L, STORED_BY_MODULES, name),
                        !lua_rawequal(L, -1, name + 1))) {
                counterparts_unload(L, name);
            }
        }
    }
    lua_pop(L, 1);
}

static bool have_same_modules(const struct description *one, const struct description *other)
{
    return description_find(one, STD_LOADED) == description_find(other, STD_LOADED) &&
           description_find(one, STD_PRELOAD) == description_find(other, STD_PRELOAD);
}

void overlay_apply(lua_State *L, const struct description *description, unsigned flags)
{
    const struct description *before = state_slot_pointer(L, CURRENT_DESCRIPTION);
    if (!description || description == before) {
        return;
    }
    struct overlay overlay;
    int top = overlay_open(L, &overlay, description, flags | UNPACK_AS_INPUT);
    state_slot_push(L, CURRENT_KEEPER); /* of `before`, until this is done */
    overlay_push_keeper(&overlay);
    state_slot_set(L, CURRENT_KEEPER);
    lua_pushlightuserdata(L, (void *)description);
    state_slot_set(L, CURRENT_DESCRIPTION);
    bool has_other_modules = !before || !have_same_modules(description, before);
    for (const struct description *layer = description;
         has_other_modules && layer && layer != before; layer = layer->parent) {
        const struct record *loaded = description_find(layer, STD_LOADED);
        const struct record *preload = description_find(layer, STD_PRELOAD);
        if (loaded && loaded->owner == layer) {
            change_loaded(L, loaded);
        }
        if (preload && preload->owner == layer) {
            change_preload(L, preload);
        }
    }
    if (has_other_modules && description->coverage == DESCRIBES_ALL &&
        description->reach & REACHES_ANY_MODULE) {
        unload_unlisted(L);
    }
    overlay_advance(&overlay, before);
    if (has_other_modules) {
        join_own_loads(&overlay);
    }
    /* A kept state's reaches watch its tables, and would not see a module that is not there. */
    if (has_other_modules && state_slot_flag(L, IS_LASTING) && state_slot_flag(L, HAS_SERVED_ALL)) {
        overlay_serve_all(L);
    }
    lua_settop(L, top);
}
