/* Where a state loads a module itself, its own objects stand for the sender's. A counterpart is
 * what the same path leads to. It matters where C holds on to it, and where a module must not be
 * the same in every task. */
#include "transfer/overlay.h"

#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/module_index.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

#include <dlfcn.h>

struct binding {
    struct overlay *overlay;
    const struct description *description;
    bool keeps_own; /* the counterparts are not made equal to their records */
    bool replaces_copies, is_from_init;
    int list; /* of those that are bound; it also has true at minus the number of a replaced copy */
    lua_Integer length;
};

static bool is_defined_there(lua_State *L, int function, const struct record *record,
                             const struct token *code)
{
    const struct blob *theirs = parcel_attachment(&record->owner->values, code->attachment).object;
    struct blob *own = code_label_only(L, function);
    bool is_same = own && strcmp(own->label, theirs->label) == 0 &&
                   count_upvalues(L, function) == code->upvalues;
    blob_release(own);
    return is_same;
}

static bool bind_object(struct binding *binding, uint64_t number);

/* It is the same function only if it holds the same objects. */
static bool bind_upvalues(struct binding *binding, int function, struct slots *slots)
{
    lua_State *L = binding->overlay->L;
    int top = lua_gettop(L);
    bool is_same = true;
    for (int i = 1; is_same && slots_next(slots); i++, lua_settop(L, top)) {
        is_same = lua_getupvalue(L, function, i) &&
                  (slots->value.number < FIRST_NUMBER || bind_object(binding, slots->value.number));
    }
    return is_same;
}

static bool is_alike(struct binding *binding, int object, const struct record *record)
{
    lua_State *L = binding->overlay->L;
    struct slots slots = slots_of(record);
    struct token first = slots_take(&slots);
    switch (record->kind) {
    case RECORD_TABLE:
        return lua_istable(L, object);
    case RECORD_FUNCTION:
        return binding->keeps_own && lua_isfunction(L, object) && !lua_iscfunction(L, object) &&
               is_defined_there(L, object, record, &first);
    case RECORD_C_FUNCTION:
        return lua_iscfunction(L, object) &&
               fingerprint_of(L, object) == (uint64_t)slots_take(&slots).integer &&
               bind_upvalues(binding, object, &slots);
    case RECORD_PLACEHOLDER:
        return lua_type(L, object) == first.integer;
    case RECORD_SETTINGS:
        return json_may_be_settings(L, object);
    default:
        return false;
    }
}

/* Of the value on top of the stack. True if that stands for the number now. */
static bool bind_object(struct binding *binding, uint64_t number)
{
    struct overlay *overlay = binding->overlay;
    lua_State *L = overlay->L;
    int object = lua_gettop(L);
    error_need_stack(L, LUA_MINSTACK);
    const struct record *record =
        number >= FIRST_NUMBER ? description_find(binding->description, number) : NULL;
    bool is_taken = overlay_push_known(overlay, number) != LUA_TNIL;
    bool is_bound = lua_rawequal(L, -1, object);
    lua_pop(L, 1);
    if (is_bound || !record || (is_taken && !binding->replaces_copies) || lua_isnil(L, object) ||
        record_of_copy(L, object) || standard_number_of(L, object) || placeholder_at(L, object) ||
        !is_alike(binding, object, record)) {
        return is_bound && is_taken;
    }
    overlay_note_copy(overlay, object, record);
    if (binding->is_from_init) {
        state_table_add(L, OWN_OBJECTS, object);
    }
    if (is_taken) {
        lua_pushboolean(L, true);
        lua_rawseti(L, binding->list, -(lua_Integer)number);
    }
    lua_pushvalue(L, object);
    lua_rawseti(L, binding->list, ++binding->length);
    return true;
}

static void bind_parts(struct binding *binding, int object, const struct record *record)
{
    lua_State *L = binding->overlay->L;
    struct slots slots =
        slots_of(record->kind == RECORD_TABLE || record->kind == RECORD_FUNCTION ? record : NULL);
    if (record->kind == RECORD_FUNCTION) {
        slots_take(&slots);
    }
    for (int place = 1; slots_next(&slots); place++, lua_settop(L, object)) {
        if (record->kind == RECORD_FUNCTION) {
            lua_pushvalue(L, object);
            lua_rawseti(L, binding->overlay->objects, slots.value.integer);
            slots_next(&slots);
            lua_getupvalue(L, object, place);
        } else if (slots.key.tag == TAG_NIL) {
            lua_getmetatable(L, object);
        } else if (slots.value.number && !slots.key.number) {
            overlay_push_token(binding->overlay, record, &slots.key);
            lua_rawget(L, object);
        }
        if (lua_gettop(L) > object) {
            bind_object(binding, slots.value.number);
        }
    }
}

static struct binding open_binding(struct overlay *overlay, const struct description *as_of)
{
    lua_newtable(overlay->L);
    return (struct binding){overlay, as_of ? as_of : overlay->description, as_of != NULL,
                            .list = lua_gettop(overlay->L)};
}

/* All are bound before any is changed, since the paths lead through them. */
static void finish_binding(struct binding *binding)
{
    struct overlay *overlay = binding->overlay;
    lua_State *L = overlay->L;
    int object = lua_gettop(L) + 1;
    for (int round = 0; round < 2; round++) {
        for (lua_Integer i = 1; i <= binding->length; i++, lua_settop(L, object - 1)) {
            lua_rawgeti(L, binding->list, i);
            const struct record *record = record_of_copy(L, object);
            const struct record *latest =
                record ? description_find(overlay->description, record->number) : NULL;
            if (round == 0 && record) {
                bind_parts(binding, object, record);
            } else if (latest && latest->kind == record->kind) {
                overlay_change(overlay, object, binding->keeps_own ? record : NULL, latest);
            }
        }
    }
}

void counterparts_bind(struct overlay *overlay, uint64_t number, const struct description *as_of,
                       bool is_from_init)
{
    lua_State *L = overlay->L;
    int own = lua_gettop(L);
    struct binding binding = open_binding(overlay, as_of);
    binding.replaces_copies = binding.is_from_init = is_from_init;
    lua_pushvalue(L, own);
    bind_object(&binding, number);
    finish_binding(&binding);
    lua_settop(L, own);
}

/* ---- Homes ---- */

/* Pushes the module, or else the error. The name is on top of the stack. */
static bool push_own_load(lua_State *L, const char *file)
{
    int name = lua_gettop(L);
    state_slot_push(L, MODULE_BEING_LOADED);
    lua_pushvalue(L, name);
    state_slot_set(L, MODULE_BEING_LOADED);
    bool is_loaded = module_try_require(L, lua_tostring(L, name), file ? "" : NULL, file);
    lua_insert(L, -2);
    state_slot_set(L, MODULE_BEING_LOADED);
    return is_loaded;
}

/* What a module does to others as it loads, such as registering itself, their copies have already.
 */
static void undo_changes(struct overlay *overlay)
{
    lua_State *L = overlay->L;
    lua_Integer count = overlay_push_changed(L);
    int object = lua_gettop(L) + 1;
    for (lua_Integer i = 1; i <= count; i++, lua_settop(L, object - 1)) {
        lua_rawgeti(L, object - 1, i);
        const struct record *record = record_of_copy(L, object);
        struct slots slots = slots_of(record->kind == RECORD_FUNCTION ? record : NULL);
        slots_take(&slots);
        for (int place = 1; (slots_take(&slots), slots_next(&slots)); place++) {
            overlay_push_token(overlay, record, &slots.value);
            lua_setupvalue(L, object, place);
        }
        if (record->kind != RECORD_STANDARD) {
            overlay_change(overlay, object, NULL, record);
        }
    }
}

void counterparts_unload(lua_State *L, int name)
{
    state_table_push(L, SERVED);
    standard_push(L, STD_LOADED);
    for (int i = 0; i < 2; i++, lua_pop(L, 1)) {
        lua_pushnil(L);
        raw_store(L, lua_gettop(L) - 1, name);
    }
}

static bool is_replaced(const struct binding *binding, const struct token *token)
{
    lua_State *L = binding->overlay->L;
    bool is_it = lua_rawgeti(L, binding->list, -(lua_Integer)token->number) != LUA_TNIL;
    lua_pop(L, 1);
    return is_it && token->tag == TAG_NUMBERED;
}

/* The module is on top of the stack. One that it requires may hold it, and has then brought a copy
 * of the script's along. Whatever holds a part of that copy is marked for undo_changes. */
static void bind_new_load(struct overlay *overlay, uint64_t root,
                          const struct description *baseline)
{
    lua_State *L = overlay->L;
    int own = lua_gettop(L);
    struct binding binding = open_binding(overlay, baseline);
    binding.replaces_copies = overlay_push_known(overlay, root) != LUA_TNIL;
    lua_pushvalue(L, own);
    bind_object(&binding, root);
    finish_binding(&binding);
    int holder = lua_gettop(L) + 1;
    for (lua_pushnil(L); binding.replaces_copies && lua_next(L, overlay->digests);
         lua_settop(L, holder)) {
        for (struct slots slots = slots_of(record_of_copy(L, holder)); slots_next(&slots);) {
            if (is_replaced(&binding, &slots.key) || is_replaced(&binding, &slots.value)) {
                lua_pushinteger(L, ALWAYS_CHANGED);
                raw_store(L, overlay->digests, holder);
            }
        }
    }
    lua_settop(L, own);
}

static void load_drawing_module(struct overlay *overlay, int name, uint64_t root,
                                const struct description *baseline)
{
    lua_State *L = overlay->L;
    overlay_accept_changes(L);
    const char *problem = push_own_load(L, NULL) ? NULL : error_push_text(L, -1);
    /* The copy of a module that requires this one would not do to it what its load did. */
    if (!problem && state_table_get(L, STORED_EARLY, name + 1) != LUA_TNIL &&
        overlay_push_known(overlay, root) != LUA_TNIL) {
        problem = "it is in a circle of modules that require each other";
    }
    if (problem) {
        counterparts_unload(L, name);
        state_slot_set_flag(L, HAS_HALF_LOADED, true);
        error_raise(
            L, OUTCOME_TRANSFER,
            "module '%s' draws a random number as it loads, so each task loads it, and that "
            "has failed: %s; draw the number in a function of it",
            lua_tostring(L, name), problem);
    }
    lua_settop(L, name + 1);
    bind_new_load(overlay, root, baseline);
    undo_changes(overlay);
    if (state_table_get(L, SERVED, name) != LUA_TNIL && (uint64_t)lua_tointeger(L, -1) != root) {
        counterparts_unload(L, name); /* the script has another under that name by now */
    }
    lua_settop(L, name);
}

/* Calls in a library are counted from its opener, which holds only while the file is the same. */
static void note_opener(struct overlay *overlay, const struct record *home, const char *file,
                        const char *version, const char *opener)
{
    lua_State *L = overlay->L;
    void *library = dlopen(file, RTLD_NOW | RTLD_NOLOAD);
    home_push_version(L, file);
    lua_pushlightuserdata(
        L, library && strcmp(lua_tostring(L, -1), version) == 0 ? dlsym(library, opener) : NULL);
    if (library) {
        dlclose(library);
    }
    lua_rawseti(L, overlay->objects, (lua_Integer)home->number);
}

static const struct description *take_baseline(struct slots *slots, const struct record *home)
{
    struct token handle = slots_take(slots);
    return handle.tag == TAG_HANDLE
               ? parcel_attachment(&home->owner->values, handle.attachment).object
               : NULL;
}

static void load_home(struct overlay *overlay, const struct record *home)
{
    lua_State *L = overlay->L;
    int top = lua_gettop(L);
    error_need_stack(L, 2 * LUA_MINSTACK);
    struct slots slots = slots_of(home);
    enum home_kind kind = (enum home_kind)slots_take(&slots).integer;
    const char *texts[3];
    for (int i = 0; i < 3; i++) {
        slots_next(&slots);
        overlay_push_token(overlay, home, &slots.value);
        texts[i] = lua_tostring(L, -1);
    }
    const char *file = texts[0] && texts[1] && texts[2] ? texts[0] : NULL;
    lua_pushlightuserdata(L, NULL); /* so that it is not loaded again meanwhile */
    lua_rawseti(L, overlay->objects, (lua_Integer)home->number);
    standard_push(L, STD_LOADED);
    int loaded = lua_gettop(L);
    struct binding equal = open_binding(overlay, NULL);
    int name = equal.list + 1;
    bool has_new_load = false;
    for (; slots.next_item < slots.items; lua_settop(L, name - 1)) {
        struct token text = slots_take(&slots);
        lua_pushlstring(L, text.bytes, text.size);
        uint64_t root = slots_take(&slots).number;
        const struct description *baseline = take_baseline(&slots, home);
        text = slots_take(&slots);
        const struct description *with_half = take_baseline(&slots, home);
        lua_pushlstring(L, text.bytes, text.size);
        baseline = lua_rawget(L, loaded) != LUA_TNIL && with_half ? with_half : baseline;
        lua_pop(L, 1);
        bool was_loaded = raw_lookup(L, loaded, name) != LUA_TNIL;
        if (!was_loaded && kind == DRAWS_NUMBERS) {
            lua_pop(L, 1);
            load_drawing_module(overlay, name, root, baseline);
            continue;
        }
        if (!was_loaded && (kind == MAY_BE_OWN || (lua_pop(L, 1), !push_own_load(L, file)))) {
            if (file) {
                error_raise(
                    L, OUTCOME_TRANSFER,
                    "module '%s' cannot be loaded for the task: %s; leave its file in place",
                    lua_tostring(L, name), error_push_text(L, -1));
            }
            continue;
        }
        if (file) {
            note_opener(overlay, home, file, texts[1], texts[2]);
            lua_pop(L, 1);
        }
        if (was_loaded && baseline) {
            counterparts_bind(overlay, root, baseline, false);
        } else {
            has_new_load = true;
            bind_object(&equal, root);
        }
    }
    for (; slots_next(&slots); lua_settop(L, name - 1)) {
        overlay_push_token(overlay, home, &slots.key);
        if (!slots.value.number) {
            overlay_push_token(overlay, home, &slots.value);
            lua_rawset(L, LUA_REGISTRYINDEX);
        } else if (lua_rawget(L, LUA_REGISTRYINDEX), has_new_load) {
            bind_object(&equal, slots.value.number);
        } else {
            counterparts_bind(overlay, slots.value.number, overlay->description, false);
        }
    }
    finish_binding(&equal);
    lua_settop(L, top);
}

static void need_home(struct overlay *overlay, uint64_t number)
{
    bool is_missing = overlay_push_known(overlay, number) == LUA_TNIL;
    lua_pop(overlay->L, 1);
    const struct record *home = is_missing ? description_find(overlay->description, number) : NULL;
    if (home && home->kind == RECORD_HOME) {
        load_home(overlay, home);
    }
}

lua_CFunction counterparts_opener(struct overlay *overlay, uint64_t home)
{
    lua_State *L = overlay->L;
    /* A task that describes a copy again gives it a home of its own, beside the script's. */
    need_home(overlay, home);
    if (overlay_push_known(overlay, home) == LUA_TTABLE) { /* the original */
        lua_rawgeti(L, -1, HOME_ADDRESS);
        lua_remove(L, -2);
    }
    lua_CFunction opener = (lua_CFunction)lua_touserdata(L, -1);
    lua_pop(L, 1);
    return opener;
}

static void add_if_missing(const struct overlay *overlay, uint64_t number, int due,
                           lua_Integer *count)
{
    lua_State *L = overlay->L;
    if (number >= FIRST_NUMBER && overlay_push_known(overlay, number) == LUA_TNIL &&
        lua_rawgeti(L, due, -(lua_Integer)number) == LUA_TNIL) {
        lua_pushboolean(L, true);
        lua_rawseti(L, due, -(lua_Integer)number);
        push_wide(L, number);
        lua_rawseti(L, due, ++*count);
    }
    lua_settop(L, due);
}

/* Before anything is copied, since a module that loads must find no copy half made. */
void counterparts_load(struct overlay *overlay, uint64_t number)
{
    lua_State *L = overlay->L;
    int due = lua_gettop(L) + 1;
    if (number < FIRST_NUMBER || overlay_push_known(overlay, number) != LUA_TNIL) {
        lua_settop(L, due - 1);
        return;
    }
    lua_newtable(L);
    lua_replace(L, due);
    lua_Integer count = 0;
    add_if_missing(overlay, number, due, &count);
    for (; count > 0; lua_settop(L, due)) {
        lua_rawgeti(L, due, count--);
        const struct record *record =
            description_find(overlay->description, (uint64_t)lua_tointeger(L, -1));
        if (record && record->home) {
            need_home(overlay, record->home);
        }
        struct slots slots = slots_of(
            record && overlay_push_known(overlay, record->number) == LUA_TNIL ? record : NULL);
        for (lua_settop(L, due); slots_next(&slots);) {
            add_if_missing(overlay, slots.key.number, due, &count);
            add_if_missing(overlay, slots.value.tag == TAG_NUMBERED ? slots.value.number : 0, due,
                           &count);
        }
    }
    lua_pop(L, 1);
}
