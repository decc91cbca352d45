#include "transfer/overlay.h"

#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/layout.h"
#include "transfer/module_index.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

enum { ITEMS_BEFORE_NAME = 4 }; /* in a RECORD_HOME */
enum { DEEPEST_NESTING = 180 }; /* of C closures, and of objects that rebuild themselves */

int overlay_open(lua_State *L, struct overlay *overlay, const struct description *description,
                 unsigned flags)
{
    int top = lua_gettop(L);
    error_need_stack(L, 3 * LUA_MINSTACK);
    const struct description *current = state_slot_pointer(L, CURRENT_DESCRIPTION);
    *overlay = (struct overlay){L,       description ? description : current,
                                flags,   top + 1,
                                top + 2, top + 3,
                                top + 4, top + 5,
                                top + 6, top + 7};
    state_table_push(L, NUMBERS);
    state_table_push(L, OBJECTS);
    state_table_push(L, DIGESTS);
    if (overlay->description == current) {
        bool borrows = state_slot_push(L, CURRENT_KEEPER) != LUA_TUSERDATA;
        overlay->flags =
            (flags & UNPACK_IN_SANDBOX) | UNPACK_AS_INPUT | (borrows ? UNPACK_BORROWING : 0);
    }
    lua_settop(L, overlay->strings);
    return top;
}

void overlay_ensure_list(lua_State *L, int index)
{
    if (lua_isnil(L, index)) {
        lua_newtable(L);
        lua_replace(L, index);
    }
}

static void anchor(const struct overlay *overlay, int value)
{
    lua_State *L = overlay->L;
    if (overlay->flags & UNPACK_AS_INPUT) {
        state_table_push(L, ANCHORS);
        lua_pushvalue(L, value);
        lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
        lua_pop(L, 1);
    }
}

void overlay_push_keeper(const struct overlay *overlay)
{
    lua_State *L = overlay->L;
    if (!lua_isuserdata(L, overlay->keeper) && !(overlay->flags & UNPACK_BORROWING)) {
        handle_push(L, &description_type, (void *)overlay->description, false);
        description_note_keeper(L);
        lua_replace(L, overlay->keeper);
    }
    lua_pushvalue(L, overlay->keeper);
}

void overlay_set_record(struct overlay *overlay, int object, const struct record *record)
{
    lua_State *L = overlay->L;
    if (!(overlay->flags & UNPACK_BORROWING)) {
        state_table_push(L, KEEPERS);
        overlay_push_keeper(overlay);
        raw_store(L, lua_gettop(L) - 1, object);
        lua_pop(L, 1);
    }
    lua_pushlightuserdata(L, (void *)record);
    raw_store(L, overlay->numbers, object);
}

/* Pushes the table that keeps a module's objects in a kept state, with what tasks have put in them.
 * A module that the script loads again has a new home, whose table replaces the old one's. Those
 * that were loaded before any pool have no home, and share a table. */
static void push_kept_of_module(const struct overlay *overlay, const struct record *record)
{
    lua_State *L = overlay->L;
    int modules = lua_gettop(L) + 1;
    int name = modules + 1;
    state_table_push(L, MODULE_OBJECTS);
    struct slots slots = slots_of(description_find(overlay->description, record->home));
    bool has_name = slots.items > ITEMS_BEFORE_NAME;
    for (int i = 0; has_name && i <= ITEMS_BEFORE_NAME; i++) {
        slots_next(&slots);
    }
    uint64_t home = has_name ? record->home : 0;
    lua_pushlstring(L, slots.value.bytes, slots.value.size);
    if (raw_lookup(L, modules, name) == LUA_TNIL ||
        (raw_field(L, name + 1, "home"), (uint64_t)lua_tointeger(L, -1) < home)) {
        lua_settop(L, name);
        lua_createtable(L, 0, 1);
        push_wide(L, home);
        lua_setfield(L, -2, "home");
        lua_pushvalue(L, -1);
        raw_store(L, modules, name);
    }
    lua_copy(L, name + 1, modules);
    lua_settop(L, modules);
}

void overlay_note_copy(struct overlay *overlay, int object, const struct record *record)
{
    lua_State *L = overlay->L;
    bool is_shared =
        lua_iscfunction(L, object) && raw_lookup(L, overlay->numbers, object) == LUA_TNUMBER;
    lua_settop(L, lua_gettop(L) - lua_iscfunction(L, object));
    if (!is_shared) { /* a C function with no upvalues is one value, which may be an original too */
        overlay_set_record(overlay, object, record);
    }
    lua_pushvalue(L, object);
    lua_rawseti(L, overlay->objects, (lua_Integer)record->number);
    if (record->flags & IS_NAMED && state_slot_flag(L, IS_LASTING)) {
        push_kept_of_module(overlay, record);
        lua_pushvalue(L, object);
        lua_rawseti(L, -2, (lua_Integer)record->number);
        lua_pop(L, 1);
    } else {
        anchor(overlay, object);
    }
}

void overlay_set_digest(const struct overlay *overlay, int object, bool is_as_described)
{
    push_wide(overlay->L, is_as_described ? copy_digest(overlay->L, object) : 0);
    raw_store(overlay->L, overlay->digests, object);
}

/* ---- Values ---- */

void overlay_push_standard(lua_State *L, uint64_t number)
{
    int type = standard_push(L, (int)number);
    if (type == LUA_TNIL || type == LUA_TBOOLEAN) {
        error_raise(
            L, OUTCOME_TRANSFER,
            "the other side has no '%s' (a sandbox leaves some of the library out): do that "
            "part of the work outside it",
            standard_name((int)number));
    }
}

static void push_handle(const struct overlay *overlay, const struct record *record,
                        const struct token *token)
{
    unpack_handle(overlay->L, parcel_attachment(&record->owner->values, token->attachment),
                  overlay->flags);
}

/* Lua does not share long strings, so one that a description has several times is looked up. */
static void push_text(const struct overlay *overlay, const struct token *text)
{
    lua_State *L = overlay->L;
    bool is_shared = text->flags & FLAG_SHARED;
    if (is_shared) {
        overlay_ensure_list(L, overlay->strings);
        if (lua_rawgetp(L, overlay->strings, text->bytes) != LUA_TNIL) {
            return;
        }
        lua_pop(L, 1);
    }
    lua_pushlstring(L, text->bytes, text->size);
    if (text->size > 40) {
        anchor(overlay, lua_gettop(L));
    }
    if (is_shared) {
        lua_pushvalue(L, -1);
        lua_rawsetp(L, overlay->strings, text->bytes);
    }
}

static bool push_object(struct overlay *overlay, uint64_t number);

/* A table or a function may still be empty. False, with nil pushed, for an object that has yet to
 * be rebuilt. */
static bool push_value(struct overlay *overlay, const struct record *record,
                       const struct token *token)
{
    lua_State *L = overlay->L;
    if (token_is_text(token)) {
        push_text(overlay, token);
    } else if (token->tag == TAG_NUMBERED) {
        return push_object(overlay, token->number);
    } else if (token->tag == TAG_NAME) {
        overlay_push_name(L, &record->owner->values, token, overlay->flags);
    } else if (token->tag == TAG_ERROR_METATABLE) {
        error_push_metatable(L);
    } else {
        push_scalar(L, token);
    }
    return true;
}

static void descend(struct overlay *overlay)
{
    error_need_stack(overlay->L, 2 * LUA_MINSTACK);
    if (++overlay->depth > DEEPEST_NESTING) {
        error_raise(overlay->L, OUTCOME_TRANSFER,
                    "objects with __transfer are nested too deep, or refer back to themselves: let "
                    "it return plain data");
    }
}

/* It is only made if all that it holds has arrived, since C code trusts its upvalues. */
static void push_c_function(struct overlay *overlay, const struct record *record)
{
    lua_State *L = overlay->L;
    int first = lua_gettop(L) + 1;
    struct slots slots = slots_of(record);
    int64_t distance = slots_take(&slots).integer;
    lua_CFunction opener = counterparts_opener(overlay, record->home);
    descend(overlay);
    error_need_stack(L, (int)record->items + LUA_MINSTACK);
    const char *reason = opener ? NULL
                                : "a C function cannot arrive, since its library has changed on "
                                  "disk: start the program again";
    for (slots_take(&slots); !reason && slots_next(&slots);) {
        push_value(overlay, record, &slots.value);
        reason = placeholder_at(L, -1) ? placeholder_push_reason(L, lua_gettop(L)) : NULL;
    }
    overlay->depth--;
    if (reason) {
        lua_pushstring(L, reason);
        placeholder_push(L, LUA_TFUNCTION, false);
    } else {
        lua_pushcclosure(L, (lua_CFunction)((const char *)opener + distance),
                         lua_gettop(L) - first + 1);
        if (state_table_get(L, STAND_INS, first) == LUA_TNIL) {
            lua_pop(L, 1);
        }
    }
    lua_copy(L, -1, first);
    lua_settop(L, first);
}

/* Pushes it, still empty. */
static void push_new(struct overlay *overlay, const struct record *record)
{
    lua_State *L = overlay->L;
    struct slots slots = slots_of(record);
    struct token first =
        record->kind > RECORD_ENVIRONMENT ? slots_take(&slots) : (struct token){TAG_NIL};
    switch (record->kind) {
    case RECORD_FUNCTION:
        unpack_function(L, &record->owner->values, &first);
        break;
    case RECORD_C_FUNCTION:
        push_c_function(overlay, record);
        break;
    case RECORD_HANDLE:
        push_handle(overlay, record, &first);
        break;
    case RECORD_PATTERN:
        pattern_push_new(L, first.bytes, first.size);
        break;
    case RECORD_SETTINGS:
        json_push_new(L, counterparts_opener(overlay, record->home));
        break;
    case RECORD_PLACEHOLDER:
        slots_next(&slots);
        lua_pushlstring(L, slots.value.bytes, slots.value.size);
        placeholder_push(L, (int)first.integer, false);
        break;
    default:
        lua_createtable(L, (int)record->items, (int)record->pairs);
    }
}

static void push_new_rebuilt(struct overlay *overlay, const struct record *record);

static bool push_object(struct overlay *overlay, uint64_t number)
{
    lua_State *L = overlay->L;
    if (number < FIRST_NUMBER) {
        overlay_push_standard(L, number);
        return true;
    }
    if (overlay_push_known(overlay, number) != LUA_TNIL) {
        return true;
    }
    const struct record *record = description_find(overlay->description, number);
    if (!record || record->kind == RECORD_HOME) {
        error_raise(
            L, OUTCOME_TRANSFER,
            "a class or a module is gone from its sender: keep it until its objects have arrived");
    }
    if (overlay->flags & UNPACK_IN_SANDBOX && (record->home || record->flags & IS_NAMED)) {
        error_raise(L, OUTCOME_TRANSFER,
                    "a module's value cannot enter a sandbox from a task: send plain data");
    }
    if (record->kind == RECORD_REBUILT) {
        return false;
    }
    lua_pop(L, 1);
    push_new(overlay, record);
    overlay_note_copy(overlay, lua_gettop(L), record);
    if (record_can_change(record) || record->kind == RECORD_PATTERN) {
        overlay_ensure_list(L, overlay->queue);
        lua_pushvalue(L, -1);
        lua_rawseti(L, overlay->queue, ++overlay->queued);
    }
    return true;
}

/* ---- Filling ---- */

void overlay_set_slot(struct overlay *overlay, int object, const struct record *record)
{
    lua_State *L = overlay->L;
    if (record->kind == RECORD_FUNCTION) {
        lua_setupvalue(L, object, (int)lua_tointeger(L, -2));
        lua_pop(L, 1);
    } else if (record->kind == RECORD_SETTINGS) {
        json_set(L, counterparts_opener(overlay, record->home), object);
    } else if (!lua_isnil(L, -2) && lua_rawequal(L, -2, -2)) {
        lua_rawset(L, object);
    } else if (lua_istable(L, -1) || lua_isnil(L, -1)) {
        lua_setmetatable(L, object);
        lua_pop(L, 1);
    } else {
        error_raise(L, OUTCOME_TRANSFER, "%s",
                    placeholder_at(L, -1) ? placeholder_push_reason(L, lua_gettop(L))
                                          : "a metatable arrived as no table");
    }
}

/* The key is on top of the stack. An object that rebuilds itself waits until the others are whole.
 */
static void fill_slot(struct overlay *overlay, int object, const struct record *record,
                      const struct token *value)
{
    lua_State *L = overlay->L;
    if (push_value(overlay, record, value)) {
        overlay_set_slot(overlay, object, record);
        return;
    }
    const struct record *rebuilt = description_find(overlay->description, value->number);
    lua_createtable(L, 3, 0);
    lua_pushvalue(L, object);
    lua_rawseti(L, -2, 1);
    lua_pushvalue(L, -3);
    lua_rawseti(L, -2, 2);
    lua_pushlightuserdata(L, (void *)rebuilt);
    lua_rawseti(L, -2, 3);
    overlay_ensure_list(L, overlay->waiting);
    lua_rawseti(L, overlay->waiting, ++overlay->waiting_count);
    lua_pop(L, 2);
    for (struct slots slots = slots_of(rebuilt); slots_next(&slots); lua_pop(L, 1)) {
        push_value(overlay, rebuilt, &slots.value);
    }
}

/* The value that a function's record has for a cell, and the upvalue's place there, or 0. */
static int find_cell(const struct record *record, int64_t cell, struct token *value)
{
    struct slots slots = slots_of(record);
    slots_take(&slots);
    for (int place = 1; slots_next(&slots); place++) {
        bool is_it = slots.value.integer == cell;
        *value = slots_take(&slots);
        if (is_it) {
            return place;
        }
    }
    return 0;
}

/* A kept state may hold records of different times for the functions that share a cell. So once the
 * cell has changed, none of them tells whether a value is current, and CHANGED_CELLS does. */
static bool is_current_value(const struct overlay *overlay, int64_t cell, const struct token *value,
                             bool is_known, bool is_as_held)
{
    lua_State *L = overlay->L;
    int changed = lua_gettop(L) + 1;
    bool has_changed = state_slot_push(L, CHANGED_CELLS) == LUA_TTABLE &&
                       lua_rawgeti(L, changed, cell) != LUA_TNIL;
    bool is_current = has_changed
                          ? is_known && (uint64_t)lua_tointeger(L, -1) == token_digest(value)
                          : is_as_held;
    if (!is_current && (has_changed || (is_known && overlay->flags & UNPACK_AS_INPUT &&
                                        state_slot_flag(L, IS_LASTING)))) {
        state_table_push(L, CHANGED_CELLS);
        push_wide(L, token_digest(value));
        lua_rawseti(L, -2, cell);
    }
    lua_settop(L, changed - 1);
    return is_current;
}

/* The function that last had a cell described also has the value that it was described with. One
 * that lasts is not replaced in that by a mere local. True if the cell has this value already. */
static bool join_cell(struct overlay *overlay, int function, int place, const struct record *before,
                      const struct record *record, int64_t cell, const struct token *value)
{
    lua_State *L = overlay->L;
    int holder = lua_gettop(L) + 1;
    bool is_shared = overlay_push_known(overlay, (uint64_t)cell) == LUA_TFUNCTION &&
                     !lua_rawequal(L, holder, function);
    const struct record *latest = is_shared ? record_of_copy(L, holder) : before;
    struct token described;
    int place_there = find_cell(latest, cell, &described);
    if (is_shared && place_there && lua_upvalueid(L, holder, place_there)) {
        lua_upvaluejoin(L, function, place, holder, place_there);
    }
    bool is_current = place_there && tokens_are_equal(&described, value);
    if (!(overlay->flags & UNPACK_BORROWING)) { /* which a kept state never does */
        is_current = is_current_value(overlay, cell, value, place_there != 0, is_current);
    }
    if (!is_shared || !place_there || record->flags & IN_WORLD ||
        (!is_current && !(latest->flags & IN_WORLD))) {
        lua_pushvalue(L, function);
        lua_rawseti(L, overlay->objects, cell);
    }
    lua_pop(L, 1);
    return is_current;
}

void overlay_fill_function(struct overlay *overlay, int function, const struct record *before,
                           const struct record *record, bool is_new)
{
    struct slots slots = slots_of(record);
    slots_take(&slots);
    for (int place = 1; slots_next(&slots); place++) {
        int64_t cell = slots.value.integer;
        slots_next(&slots);
        if (cell ? join_cell(overlay, function, place, before, record, cell, &slots.value)
                 : !is_new) {
            continue;
        }
        if (!is_new &&
            overlay_keeps_own_slot(overlay, function, overlay_record_for(overlay, &slots.value))) {
            continue;
        }
        lua_pushinteger(overlay->L, place);
        if (is_new) {
            fill_slot(overlay, function, record, &slots.value);
        } else {
            overlay_push_token(overlay, record, &slots.value);
            overlay_set_slot(overlay, function, record);
        }
    }
}

static void fill(struct overlay *overlay, int object, const struct record *record)
{
    lua_State *L = overlay->L;
    struct slots slots = slots_of(record);
    if (record->kind == RECORD_FUNCTION) {
        overlay_fill_function(overlay, object, NULL, record, true);
        return;
    }
    if (record->kind == RECORD_PATTERN) {
        slots_take(&slots);
        slots_next(&slots);
        if (push_value(overlay, record, &slots.value), lua_isnil(L, -1)) {
            lua_getmetatable(L, object);
        }
        lua_setiuservalue(L, object, 1);
        return;
    }
    while (slots_next(&slots)) {
        if (!push_value(overlay, record, &slots.key)) {
            lua_pop(L, 1);
            push_new_rebuilt(overlay, description_find(overlay->description, slots.key.number));
        }
        fill_slot(overlay, object, record, &slots.value);
    }
    if (record->kind == RECORD_ENVIRONMENT) {
        unpack_inherit_globals(L, object);
    }
}

static void fill_queued(struct overlay *overlay)
{
    lua_State *L = overlay->L;
    int object = lua_gettop(L) + 1;
    for (; overlay->filled < overlay->queued; lua_settop(L, object - 1)) {
        lua_rawgeti(L, overlay->queue, ++overlay->filled);
        raw_lookup(L, overlay->numbers, object);
        fill(overlay, object, lua_touserdata(L, -1));
    }
}

/* Those that were met last are made first, since the others may hold them. */
static void rebuild_waiting(struct overlay *overlay, lua_Integer down_to)
{
    lua_State *L = overlay->L;
    int entry = lua_gettop(L) + 1;
    for (; fill_queued(overlay), overlay->waiting_count > down_to; lua_settop(L, entry - 1)) {
        lua_rawgeti(L, overlay->waiting, overlay->waiting_count--);
        for (int i = 1; i <= 3; i++) {
            lua_rawgeti(L, entry, i);
        }
        const struct record *rebuilt = lua_touserdata(L, -1);
        lua_pop(L, 1);
        if (overlay_push_known(overlay, rebuilt->number) == LUA_TNIL) {
            lua_pop(L, 1);
            push_new_rebuilt(overlay, rebuilt);
        }
        overlay_set_slot(overlay, entry + 1, record_of_copy(L, entry + 1));
    }
}

static void push_new_rebuilt(struct overlay *overlay, const struct record *record)
{
    lua_State *L = overlay->L;
    lua_Integer waiting_before = overlay->waiting_count;
    descend(overlay);
    error_need_stack(L, (int)record->items + 2 * LUA_MINSTACK);
    for (struct slots slots = slots_of(record); slots_next(&slots);) {
        if (!push_value(overlay, record, &slots.value)) {
            lua_pop(L, 1);
            push_new_rebuilt(overlay, description_find(overlay->description, slots.value.number));
        }
    }
    rebuild_waiting(overlay, waiting_before);
    overlay->depth--;
    unpack_call_rebuild(L, (int)record->items - 1);
    lua_pushvalue(L, -1);
    lua_rawseti(L, overlay->objects, (lua_Integer)record->number);
    anchor(overlay, lua_gettop(L));
}

void overlay_push_token(struct overlay *overlay, const struct record *record,
                        const struct token *token)
{
    lua_State *L = overlay->L;
    if (token->tag == TAG_NUMBERED && overlay->description && overlay->description->has_homes &&
        !(overlay->flags & UNPACK_IN_SANDBOX)) {
        counterparts_load(overlay, token->number);
    }
    if (!push_value(overlay, record, token)) {
        lua_pop(L, 1);
        push_new_rebuilt(overlay, description_find(overlay->description, token->number));
    }
    rebuild_waiting(overlay, 0);
    for (; overlay->queued > 0; lua_pop(L, 1)) {
        if (lua_rawgeti(L, overlay->queue, overlay->queued--) != LUA_TUSERDATA ||
            record_can_change(record_of_copy(L, lua_gettop(L)))) {
            overlay_set_digest(overlay, lua_gettop(L), true);
        }
    }
    overlay->filled = 0;
}
