/* Brings a state from one description to the next. */
#include "transfer/overlay.h"

#include "transfer/describer.h"
#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/layout.h"
#include "transfer/module_index.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

static const char metatable_key;

/* Pushes a slot's key as one of a Lua table. False, and nothing, for an object that is not here. */
static bool push_key(struct overlay *overlay, const struct record *record, const struct token *key,
                     bool makes_it)
{
    lua_State *L = overlay->L;
    if (key->tag == TAG_NIL) {
        lua_pushlightuserdata(L, (void *)&metatable_key);
    } else if (makes_it || key->tag != TAG_NUMBERED || key->number < FIRST_NUMBER) {
        overlay_push_token(overlay, record, key);
    } else {
        overlay_push_known(overlay, key->number);
    }
    if (lua_isnil(L, -1) || !lua_rawequal(L, -1, -1)) {
        lua_pop(L, 1);
        return false;
    }
    return true;
}

static void push_real_key(lua_State *L, int key)
{
    lua_pushvalue(L, key);
    if (lua_touserdata(L, -1) == &metatable_key) {
        lua_pop(L, 1);
        lua_pushnil(L);
    }
}

bool overlay_is_own(lua_State *L)
{
    int value = lua_gettop(L);
    return lua_type(L, value) >= LUA_TTABLE && !record_of_copy(L, value) &&
           !standard_number_of(L, value) && !placeholder_at(L, value);
}

bool overlay_keeps_own_slot(const struct overlay *overlay, int object, const struct record *new)
{
    if (!new || new->kind != RECORD_PLACEHOLDER) {
        return false;
    }
    bool is_own = state_table_get(overlay->L, OWN_OBJECTS, object) != LUA_TNIL;
    lua_pop(overlay->L, 1);
    return is_own;
}

/* What could not travel never replaces what `init` or `setup` has put in its place. */
static void change_slot(struct overlay *overlay, int object, const struct record *record, int key,
                        const struct token *value)
{
    lua_State *L = overlay->L;
    int present = lua_gettop(L) + 1;
    if (!lua_istable(L, object) || raw_lookup(L, object, key) == LUA_TNIL) {
        lua_settop(L, present);
    }
    const struct record *new = overlay_record_for(overlay, value);
    if (value->tag == TAG_WITHHELD) {
        if (lua_type(L, present) != value->slot) {
            lua_pushvalue(L, key);
            placeholder_push(L, value->slot, true);
            raw_store(L, object, key);
        }
    } else if (!overlay_keeps_own_slot(overlay, object, new)) {
        bool yields_to_own =
            new && (new->kind == RECORD_PLACEHOLDER ||
                    (record->number == STD_GLOBALS && state_slot_flag(L, HAS_SETUP)));
        if (yields_to_own && overlay_is_own(L)) {
            counterparts_bind(overlay, value->number, NULL, false);
        }
        push_real_key(L, key);
        overlay_push_token(overlay, record, value);
        overlay_set_slot(overlay, object, record);
    }
    lua_settop(L, present - 1);
}

/* Gives the next slot of each that is not the same as the other's. Mostly they are in one order. */
static bool next_difference(struct slots *old, struct slots *new, bool *has_old, bool *has_new)
{
    do {
        *has_old = slots_next(old);
        *has_new = slots_next(new);
    } while (*has_old && *has_new && tokens_are_equal(&old->key, &new->key) &&
             tokens_are_equal(&old->value, &new->value));
    return *has_old || *has_new;
}

/* Pushes a table from each key that may have changed to where its old value is, or to true. */
static void push_old_keys(struct overlay *overlay, int object, const struct record *before,
                          const struct record *record)
{
    lua_State *L = overlay->L;
    lua_newtable(L);
    int keys = lua_gettop(L);
    struct slots old = slots_of(before);
    struct slots new = slots_of(record);
    for (bool has_old, has_new; before && next_difference(&old, &new, &has_old, &has_new);) {
        if (has_old && push_key(overlay, before, &old.key, false)) {
            lua_pushinteger(L, (lua_Integer)old.value.offset);
            lua_rawset(L, keys);
        }
    }
    if (!before && record->kind == RECORD_TABLE) {
        for (lua_pushnil(L); lua_next(L, object); lua_pop(L, 1)) {
            lua_pushboolean(L, true);
            raw_store(L, keys, keys + 1);
        }
        lua_pushboolean(L, true);
        lua_rawsetp(L, keys, &metatable_key);
    }
}

/* Objects come second, since making one may load a module that reads the others. */
static void change_table(struct overlay *overlay, int object, const struct record *before,
                         const struct record *record)
{
    lua_State *L = overlay->L;
    push_old_keys(overlay, object, before, record);
    int keys = lua_gettop(L);
    int key = keys + 1;
    bool has_objects = false;
    for (int round = 0; round <= has_objects; round++) {
        struct slots old = slots_of(before);
        struct slots new = slots_of(record);
        for (bool has_old, has_new; next_difference(&old, &new, &has_old, &has_new);
             lua_settop(L, keys)) {
            has_objects |= has_new && new.value.tag == TAG_NUMBERED;
            if (!has_new || (new.value.tag == TAG_NUMBERED) != round ||
                !push_key(overlay, record, &new.key, true)) {
                continue;
            }
            bool was_there = raw_lookup(L, keys, key) == LUA_TNUMBER;
            struct token was =
                was_there ? cursor_reread(&old.cursor, (uint64_t)lua_tointeger(L, -1)) : new.key;
            lua_pushnil(L);
            raw_store(L, keys, key);
            if (!was_there || !tokens_are_equal(&was, &new.value)) {
                change_slot(overlay, object, record, key, &new.value);
            }
        }
    }
    for (lua_pushnil(L); record->kind != RECORD_SETTINGS && lua_next(L, keys); lua_settop(L, key)) {
        int field =
            record->kind == RECORD_STANDARD ? standard_field_at(L, (int)record->number, key) : 0;
        push_real_key(L, key);
        standard_push(L, field);
        if (record->kind != RECORD_ENVIRONMENT || !lua_isnil(L, -2)) {
            overlay_set_slot(overlay, object, record);
        }
    }
    lua_settop(L, keys - 1);
}

void overlay_change(struct overlay *overlay, int object, const struct record *before,
                    const struct record *record)
{
    error_need_stack(overlay->L, 2 * LUA_MINSTACK);
    if (record->kind == RECORD_FUNCTION) {
        overlay_fill_function(overlay, object, before, record, false);
    } else if (record_can_change(record)) {
        change_table(overlay, object, before, record);
    }
    if (record_of_copy(overlay->L, object) != record) { /* which may be of an older description */
        overlay_set_record(overlay, object, record);
    }
    if (!before && record_can_change(record)) {
        overlay_set_digest(overlay, object, true);
    }
}

/* Pops it. Lua's own functions would take anything in the registry for a FILE. */
static void set_default_output(lua_State *L)
{
    if (luaL_testudata(L, -1, LUA_FILEHANDLE)) {
        lua_setfield(L, LUA_REGISTRYINDEX, "_IO_output");
        lua_pushnil(L);
    }
    state_slot_set(L, DEFAULT_OUTPUT);
}

/* Pops a type's metatable, or the default output. */
static void set_for_type(lua_State *L, int key)
{
    if (key == DEFAULT_OUTPUT_KEY) {
        set_default_output(L);
    } else if (push_value_of_type(L, key)) {
        lua_insert(L, -2);
        lua_pop(L, lua_istable(L, -1) || lua_isnil(L, -1) ? (lua_setmetatable(L, -2), 1) : 2);
    } else {
        lua_pop(L, 1);
    }
}

/* Sets only what differs from the last record, so that what `init` has set since then stays. */
static void change_types(struct overlay *overlay, const struct record *record)
{
    lua_State *L = overlay->L;
    int given = lua_gettop(L) + 1;
    state_table_push(L, GIVEN_FOR_TYPES);
    int last_key = DEFAULT_OUTPUT_KEY - !(overlay->description->reach & REACHES_GLOBALS);
    for (int key = 0; key <= last_key; key++, lua_settop(L, given)) {
        struct slots slots = slots_of(record);
        bool has_key;
        while ((has_key = slots_next(&slots)) && slots.key.integer != key) {
        }
        uint64_t digest = has_key ? token_digest(&slots.value) : 0;
        lua_rawgeti(L, given, key);
        if ((uint64_t)lua_tointeger(L, -1) == digest) {
            continue;
        }
        if (has_key) {
            overlay_push_token(overlay, record, &slots.value);
        } else {
            standard_push(L, key == DEFAULT_OUTPUT_KEY ? standard_field(STD_IO, "stdout")
                             : key == LUA_TSTRING      ? STD_STRING_METATABLE
                                                       : 0);
        }
        set_for_type(L, key);
        push_wide(L, digest);
        lua_rawseti(L, given, key);
    }
    lua_pop(L, 1);
}

/* Pushes CHANGED_CELLS without the cells that are gone, or nil if none is left. */
static void push_changed_cells(const struct overlay *overlay)
{
    lua_State *L = overlay->L;
    int cells = lua_gettop(L) + 1;
    bool has_any = false;
    bool has_table = state_slot_push(L, CHANGED_CELLS) == LUA_TTABLE;
    for (lua_pushnil(L); has_table && lua_next(L, cells); lua_settop(L, cells + 1)) {
        if (raw_lookup(L, overlay->objects, cells + 1) == LUA_TNIL) {
            raw_store(L, cells, cells + 1);
        } else {
            has_any = true;
        }
    }
    lua_settop(L, cells - !has_any);
    lua_settop(L, cells);
}

/* Whether another function has brought a cell of this one a value that its record does not have. */
static bool has_cell_of_another_time(lua_State *L, int cells, const struct record *record)
{
    bool has_one = false;
    struct slots slots =
        slots_of(record->kind == RECORD_FUNCTION && !lua_isnil(L, cells) ? record : NULL);
    for (slots_take(&slots); !has_one && slots_next(&slots); lua_pop(L, 1)) {
        bool has_changed = lua_rawgeti(L, cells, slots.value.integer) != LUA_TNIL;
        slots_next(&slots);
        has_one = has_changed && (uint64_t)lua_tointeger(L, -1) != token_digest(&slots.value);
    }
    return has_one;
}

/* Pushes a list of the copies that have newer records. Each is followed by that record, and by
 * whether it is unchanged, which a cell that two of them share would blur later. */
static lua_Integer push_outdated(struct overlay *overlay, const struct description *known)
{
    lua_State *L = overlay->L;
    push_changed_cells(overlay);
    int cells = lua_gettop(L);
    int list = cells + 1;
    lua_Integer count = 0;
    lua_pushnil(L);
    lua_pushnil(L);
    bool has_copies = lua_next(L, overlay->digests);
    lua_settop(L, list);
    for (const struct description *layer = overlay->description; layer && layer != known;
         layer = layer->parent) {
        /* The standard tables are last, and `package` must be set before the globals are. */
        for (size_t i = layer->count;
             i-- > 0 && (has_copies || layer->records[i].number < FIRST_NUMBER);
             lua_settop(L, list)) {
            const struct record *record = &layer->records[i];
            bool is_standard = record->number <= STD_LIBRARIES;
            if ((is_standard ? standard_push(L, (int)record->number)
                             : overlay_push_known(overlay, record->number)) == LUA_TNIL ||
                (layer != overlay->description &&
                 description_find(overlay->description, record->number) != record)) {
                continue;
            }
            const struct record *before = record_of_copy(L, list + 1);
            if ((before == record && !has_cell_of_another_time(L, cells, record)) ||
                (before ? before->kind != record->kind : !is_standard)) {
                continue;
            }
            bool is_unchanged = before ? record_can_change(record) && copy_is_unchanged(L, list + 1)
                                       : record->number == STD_PACKAGE ||
                                             standard_is_untouched(L, (int)record->number);
            overlay_ensure_list(L, list);
            lua_rawseti(L, list, ++count);
            lua_pushlightuserdata(L, (void *)record);
            lua_rawseti(L, list, ++count);
            lua_pushboolean(L, is_unchanged);
            lua_rawseti(L, list, ++count);
        }
    }
    lua_remove(L, cells);
    return count;
}

/* Of the description's layers, `known` and those below it are in the state already. */
static void update(struct overlay *overlay, const struct description *known)
{
    lua_State *L = overlay->L;
    lua_Integer count = push_outdated(overlay, known);
    int list = lua_gettop(L);
    for (int round = 0; round < 2; round++) {
        for (lua_Integer at = 1; at < count; at += 3, lua_settop(L, list)) {
            for (int i = 0; i < 3; i++) {
                lua_rawgeti(L, list, at + i);
            }
            const struct record *record = lua_touserdata(L, list + 2);
            if (round == 0) {
                overlay_change(overlay, list + 1, record_of_copy(L, list + 1), record);
            } else if (record_can_change(record)) {
                overlay_set_digest(overlay, list + 1, lua_toboolean(L, list + 3));
            }
        }
    }
    lua_pop(L, 1);
}

/* ---- The calls ---- */

void overlay_update(lua_State *L, const struct description *description, unsigned flags)
{
    struct overlay overlay;
    int top = overlay_open(L, &overlay, description, flags);
    update(&overlay, description->parent);
    lua_settop(L, top);
}

void overlay_advance(struct overlay *overlay, const struct description *before)
{
    update(overlay, before);
    const struct record *types = description_find(overlay->description, STD_TYPES);
    if (types) {
        change_types(overlay, types);
    }
}

void overlay_push(lua_State *L, const struct description *description, uint64_t number,
                  unsigned flags)
{
    if (number < FIRST_NUMBER) {
        overlay_push_standard(L, number);
        return;
    }
    push_wide(L, number);
    int place = lua_gettop(L);
    if (state_table_get(L, OBJECTS, place) == LUA_TNIL) {
        /* The state's own description is the better one, since it has the globals to go with it. */
        bool is_at_hand = description_find(state_slot_pointer(L, CURRENT_DESCRIPTION), number) &&
                          !(description && description->coverage == DESCRIBES_CLASSES &&
                            description_find(description, number));
        struct overlay overlay;
        overlay_open(L, &overlay, is_at_hand ? NULL : description, flags);
        overlay_push_token(&overlay, NULL, &(struct token){TAG_NUMBERED, .number = number});
    }
    lua_replace(L, place);
    lua_settop(L, place);
}

void overlay_push_name(lua_State *L, const struct parcel *parcel, const struct token *name,
                       unsigned flags)
{
    push_wide(L, name->number);
    bool is_known = name->number &&
                    (state_table_get(L, OBJECTS, lua_gettop(L)) != LUA_TNIL ||
                     description_find(state_slot_pointer(L, CURRENT_DESCRIPTION), name->number));
    lua_pop(L, name->number ? 2 : 1);
    if (is_known) {
        overlay_push(L, NULL, name->number, flags);
    } else {
        module_index_resolve(L, name->bytes, name->size, name->fingerprint,
                             name->attachment == NO_ATTACHMENT
                                 ? NULL
                                 : parcel_attachment(parcel, name->attachment).object);
    }
}

lua_Integer overlay_push_changed(lua_State *L)
{
    lua_newtable(L);
    int list = lua_gettop(L);
    lua_Integer count = 0;
    bool has_any = state_slot_push(L, DIGESTS) == LUA_TTABLE;
    for (lua_pushnil(L); has_any && lua_next(L, list + 1); lua_pop(L, 1)) {
        if (lua_tointeger(L, -1) != 0 &&
            (uint64_t)lua_tointeger(L, -1) != copy_digest(L, list + 2)) {
            lua_pushvalue(L, list + 2);
            lua_rawseti(L, list, ++count);
        }
    }
    lua_settop(L, list);
    return count;
}

void overlay_accept_changes(lua_State *L)
{
    lua_Integer count = overlay_push_changed(L);
    state_slot_push(L, DIGESTS);
    for (; count > 0; count--) {
        lua_rawgeti(L, -2, count);
        lua_pushinteger(L, 0);
        lua_rawset(L, -3);
    }
    lua_pop(L, 2);
}
