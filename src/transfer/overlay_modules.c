/* Gives a task the modules of its description, as it requires them. */
#include "transfer/overlay.h"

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
