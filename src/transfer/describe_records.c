/* The record of each kind of object. */
#include "transfer/describer.h"

#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/layout.h"
#include "transfer/locate.h"
#include "transfer/module_index.h"
#include "transfer/output_file.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

/* A weak table is a cache, so an entry that cannot travel is left out. */
static bool is_surely_stuck(lua_State *L, int index)
{
    int top = lua_gettop(L);
    bool is_stuck = lua_isthread(L, index) ||
                    (lua_type(L, index) == LUA_TUSERDATA && !handle_at(L, index) &&
                     !standard_number_of(L, index) && !luaL_getmetafield(L, index, "__transfer") &&
                     !known_value_push_home(L, index));
    lua_settop(L, top);
    return is_stuck;
}

static void write_table(struct describer *describer, int table, struct record *record)
{
    lua_State *L = describer->L;
    int key = lua_gettop(L) + 1;
    bool is_weak = luaL_getmetafield(L, table, "__mode") != LUA_TNIL;
    record->flags |= (is_weak ? IS_WEAK : 0) | (is_class_or_sentinel(L, table) ? IS_CLASS : 0);
    lua_settop(L, key - 1);
    for (lua_pushnil(L); lua_next(L, table); lua_settop(L, key)) {
        if (is_weak && (is_surely_stuck(L, key) || is_surely_stuck(L, key + 1))) {
            continue;
        }
        if (record->pairs == 0 && lua_isinteger(L, key) &&
            lua_tointeger(L, key) == record->items + 1) {
            record->items++;
            describer_put_value(describer, key + 1);
        } else {
            record->pairs++;
            describer_put_pair(describer, key);
        }
    }
    lua_pushnil(L);
    if (record->kind == RECORD_TABLE && lua_getmetatable(L, table)) {
        record->pairs++;
        describer_put_pair(describer, key);
    }
}

uint64_t describer_find_cell(struct describer *describer, const void *cell)
{
    lua_pushlightuserdata(describer->L, (void *)cell);
    uint64_t number = describer_look_up_met(describer, CELLS_MET, BASE_CELLS);
    return number ? (push_wide(describer->L, number),
                     describer_look_up_met(describer, CELLS_MET, BASE_CELLS))
                  : 0;
}

/* A copy's cells have the numbers that they came with. */
static uint64_t number_in_holder(lua_State *L, int holder, const void *cell)
{
    const struct record *record = record_of_copy(L, holder);
    struct slots slots = slots_of(record);
    slots_take(&slots);
    for (int i = 1; lua_upvalueid(L, holder, i); i++, slots_take(&slots)) {
        uint64_t given = (uint64_t)slots_take(&slots).integer;
        if (lua_upvalueid(L, holder, i) == cell) {
            return given ? given : number_of(L, holder, &(bool){0}) + (uint64_t)i;
        }
    }
    return 0;
}

/* A cell is no value, so it is numbered after the first function that was seen to have it. */
static uint64_t number_of_cell(struct describer *describer, int function, uint64_t place,
                               const void *cell)
{
    lua_State *L = describer->L;
    int top = lua_gettop(L);
    lua_pushlightuserdata(L, (void *)cell);
    uint64_t number = describer_look_up_met(describer, CELLS_MET, BASE_CELLS);
    if (number == 0) {
        state_table_push(L, CELLS);
        if (lua_rawgetp(L, top + 1, cell) == LUA_TNIL ||
            !(number = number_in_holder(L, top + 2, cell))) {
            number = number_in_holder(L, function, cell);
            lua_pushvalue(L, function);
            lua_rawsetp(L, top + 1, cell);
        }
        int cells = describer_table(describer, CELLS_MET);
        push_wide(L, number);
        lua_rawsetp(L, cells, cell);
        push_wide(L, place);
        lua_rawseti(L, cells, (lua_Integer)number);
        describer_note_collision(describer, cell);
    }
    lua_settop(L, top);
    return number;
}

static void write_function(struct describer *describer, int function, struct record *record)
{
    lua_State *L = describer->L;
    struct buffer *out = &describer->out;
    record->kind = RECORD_FUNCTION;
    record->items = 1;
    put_function(L, out, function,
                 attachments_add(L, &describer->attachments, NULL, code_of(L, function)));
    const char *name;
    for (int i = 1; (name = lua_getupvalue(L, function, i));
         i++, record->items += 2, lua_pop(L, 1)) {
        int value = lua_gettop(L);
        bool is_environment = lua_istable(L, value) && strcmp(name, "_ENV") == 0;
        bool is_globals = is_environment && standard_number_of(L, value) == STD_GLOBALS;
        put_integer(out, is_globals ? 0
                                    : (int64_t)number_of_cell(describer, function,
                                                              record->number + (uint64_t)i,
                                                              lua_upvalueid(L, function, i)));
        lua_pushstring(L, name);
        lua_replace(L, slot_at(describer, PRESENT_KEY));
        if (is_environment && !is_globals) {
            describer_refer_to_environment(describer, value);
        }
        describer_put_value(describer, value);
    }
    if (describer->coverage == DESCRIBES_ALL) {
        describe_names_in(describer, function);
    }
}

/* A host's function that a local holds is also a global, or in one. `setup` may give it to tasks
 * under that name. */
static void name_global_holding(struct describer *describer, int function)
{
    lua_State *L = describer->L;
    lua_pushglobaltable(L);
    int globals = lua_gettop(L);
    for (lua_pushnil(L); lua_next(L, globals); lua_settop(L, globals + 1)) {
        bool holds = lua_rawequal(L, -1, function);
        bool is_table = lua_istable(L, -1) && !standard_number_of(L, globals + 2);
        for (lua_pushnil(L); is_table && !holds && lua_next(L, globals + 2); lua_pop(L, 1)) {
            holds = lua_rawequal(L, -1, function);
        }
        if (holds && lua_type(L, globals + 1) == LUA_TSTRING) {
            describer_name_global(describer, lua_tostring(L, globals + 1));
        }
    }
    lua_settop(L, globals - 1);
}

/* `problem` may be NULL. */
static void write_placeholder(struct describer *describer, int object, struct record *record,
                              const char *problem)
{
    lua_State *L = describer->L;
    const struct placeholder *earlier = placeholder_at(L, object);
    const char *root = lua_tostring(L, slot_at(describer, PRESENT_ROOT));
    int key = slot_at(describer, PRESENT_KEY);
    const char *holder = root ? root : "what the task holds";
    const char *place = lua_type(L, key) == LUA_TSTRING
                            ? lua_pushfstring(L, "'%s' in %s", lua_tostring(L, key), holder)
                            : holder;
    bool is_of_module = describer_is_in_a_module(describer) && strncmp(holder, "module '", 8) == 0;
    const char *cure =
        is_of_module
            ? lua_pushfstring(
                  L,
                  "load the module anew in the pool's `init`: package.loaded[%s] = nil; require %s",
                  holder + 7, holder + 7)
            : refusal_cure(L, object, root ? NULL : &(struct sending){.route = TO_TASK});
    const char *reason =
        earlier ? placeholder_push_reason(L, object)
                : lua_pushfstring(L, "%s: %s cannot be sent to a task%s; %s", place,
                                  refusal_push_kind(L, object), problem ? problem : "", cure);
    if (!root && lua_iscfunction(L, object) && describer->coverage == DESCRIBES_ALL) {
        name_global_holding(describer, object);
    }
    record->kind = RECORD_PLACEHOLDER;
    record->items = 2;
    put_integer(&describer->out, earlier ? earlier->type : lua_type(L, object));
    put_string(&describer->out, reason, strlen(reason));
}

/* Pops the object's __transfer. */
static void write_rebuilt(struct describer *describer, int object, struct record *record)
{
    lua_State *L = describer->L;
    int first = lua_gettop(L);
    lua_pushvalue(L, object);
    if (!error_try_call(L, 1, LUA_MULTRET) || !lua_isfunction(L, first)) {
        write_placeholder(describer, object, record, ", since its __transfer gave no function");
        return;
    }
    int last = lua_gettop(L);
    error_need_stack(L, 3 * LUA_MINSTACK);
    record->kind = RECORD_REBUILT;
    record->items = (uint32_t)(last - first + 1);
    describer->has_effects = true;
    for (int index = first; index <= last; index++) {
        describer_put_value(describer, index);
    }
}

static void write_c_function(struct describer *describer, int function, int home,
                             struct record *record)
{
    lua_State *L = describer->L;
    lua_CFunction real = stand_in_unwrap(L, function);
    lua_rawgeti(L, home, HOME_ADDRESS);
    record->kind = RECORD_C_FUNCTION;
    record->items = 2;
    put_integer(&describer->out, (int64_t)((intptr_t)real - (intptr_t)lua_touserdata(L, -1)));
    put_integer(&describer->out, (int64_t)fingerprint_of(L, function));
    for (int i = 1; real == lua_tocfunction(L, function) && lua_getupvalue(L, function, i);
         i++, lua_pop(L, 1)) {
        record->items++;
        if (lua_islightuserdata(L, -1) &&
            lua_touserdata(L, -1)) { /* likely its state's own memory */
            put_numbered(&describer->out, describer_refer_to(describer, lua_gettop(L)));
        } else {
            describer_put_value(describer, lua_gettop(L));
        }
    }
}

/* Pushes the name and the value of the module that comes after the one of this age. A library's
 * modules must load in the script's order, since one may count on another without a check. */
static bool push_next_oldest(lua_State *L, int modules, size_t *age)
{
    int found = lua_gettop(L) + 1;
    size_t least = SIZE_MAX;
    size_t others = 0;
    lua_settop(L, found + 1);
    for (lua_pushnil(L); lua_next(L, modules); lua_pop(L, 1)) {
        size_t own = lua_istable(L, -1) ? count_older_objects(lua_topointer(L, -1))
                                        : SIZE_MAX / 2 + others++;
        if (own > *age && own < least) {
            least = own;
            lua_copy(L, -2, found);
            lua_copy(L, -1, found + 1);
        }
    }
    *age = least;
    lua_settop(L, least == SIZE_MAX ? modules : found + 1);
    return least != SIZE_MAX;
}

static void put_baseline(struct describer *describer, int baselines, int name)
{
    lua_State *L = describer->L;
    raw_lookup(L, baselines, name);
    void *baseline = handle_test(L, -1, description_type.name);
    if (baseline) {
        put_tagged(
            &describer->out, TAG_HANDLE,
            &(uint32_t){attachments_add(L, &describer->attachments, &description_type, baseline)},
            sizeof(uint32_t));
    } else {
        put_tag(&describer->out, TAG_NIL);
    }
    lua_pop(L, 1);
}

void describer_write_home(struct describer *describer, int home, struct record *record)
{
    static const enum home_field first_items[] = {HOME_KIND, HOME_FILE, HOME_VERSION, HOME_OPENER};
    lua_State *L = describer->L;
    record->kind = RECORD_HOME;
    record->flags |= IN_WORLD | IN_MODULE;
    for (; record->items < sizeof first_items / sizeof *first_items; lua_pop(L, 1)) {
        lua_rawgeti(L, home, first_items[record->items++]);
        describer_put_value(describer, lua_gettop(L));
    }
    lua_rawgeti(L, home, HOME_KIND);
    if (lua_tointeger(L, -1) == DRAWS_NUMBERS) {
        describer->reach |= REACHES_GLOBALS | REACHES_ANY_MODULE;
    }
    lua_rawgeti(L, home, HOME_BASELINES);
    lua_rawgeti(L, home, HOME_ROOTS);
    int roots = lua_gettop(L);
    describer_watch(describer, roots);
    for (size_t age = 0; push_next_oldest(L, roots, &age);
         record->items += 5, lua_settop(L, roots)) {
        describer_set_root(describer, "module", roots + 1);
        describer_put_value(describer, roots + 1);
        describer_put_value(describer, roots + 2);
        put_baseline(describer, roots - 1, roots + 1);
        raw_lookup(L, roots - 1, roots + 2);
        describer_put_value(describer, roots + 3);
        put_baseline(describer, roots - 1, roots + 3);
    }
    lua_rawgeti(L, home, HOME_REGISTRY);
    lua_rawgeti(L, home, HOME_OPENER);
    if (lua_isstring(L, -1) && strcmp(lua_tostring(L, -1), "luaopen_lpeg") == 0) {
        lua_getfield(L, LUA_REGISTRYINDEX, "lpeg-maxstack");
        lua_setfield(L, roots + 1, "lpeg-maxstack");
    }
    for (lua_pushnil(L); lua_next(L, roots + 1); record->pairs++, lua_pop(L, 1)) {
        describer_put_pair(describer, roots + 3);
    }
}

static void note_home(struct describer *describer, int home, struct record *record)
{
    if (describer->coverage == DESCRIBES_ALL) {
        describer->is_in_new_object = false; /* so that it is no root */
        record->home = describer_refer_to(describer, home);
        struct record *of_home =
            describer_record_in_queue(describer, lua_topointer(describer->L, home));
        if (of_home) {
            of_home->kind = RECORD_HOME;
        }
    }
}

static void write_userdata(struct describer *describer, int object, struct record *record)
{
    lua_State *L = describer->L;
    const struct handle *handle = handle_at(L, object);
    const struct handle_type *type = handle ? handle->type : &output_file_type;
    void *held = handle ? (type->retain ? handle_object(handle) : NULL)
                 : describer->coverage == DESCRIBES_ALL ? output_file_share(L, object)
                                                        : NULL;
    int home = lua_gettop(L) + 1;
    enum known_value known = known_value_push_home(L, object);
    bool is_whole = describer->coverage == DESCRIBES_ALL || describer->coverage == DESCRIBES_MODULE;
    if (held && describer->to_process && type->crossing == CROSSES_NEVER) {
        write_placeholder(describer, object, record, " in another process");
    } else if (held && describer->coverage != DESCRIBES_MODULE &&
               !(type->deliver && describer->is_speculating)) {
        record->kind = RECORD_HANDLE;
        record->items = 1;
        describer->has_effects |= type->deliver != NULL;
        put_tagged(&describer->out, TAG_HANDLE,
                   &(uint32_t){attachments_add(L, &describer->attachments, type, held)},
                   sizeof(uint32_t));
    } else if (known == LPEG_PATTERN) {
        size_t size;
        const char *bytes = pattern_bytes(L, object, &size);
        note_home(describer, home, record);
        record->kind = RECORD_PATTERN;
        record->items = 2;
        put_string(&describer->out, bytes, size);
        lua_getmetatable(L, object);
        if (lua_getiuservalue(L, object, 1) &&
            lua_rawequal(L, -1, -2)) { /* LPeg's way to say none */
            lua_pushnil(L);
        }
        describer_put_value(describer, lua_gettop(L));
    } else if (known == JSON_SETTINGS && is_whole) {
        note_home(describer, home, record);
        record->kind = RECORD_SETTINGS;
        record->digest = json_digest(L, object);
        lua_rawgeti(L, home, HOME_ADDRESS);
        json_push_settings(L, (lua_CFunction)lua_touserdata(L, -1), object);
        for (lua_pushnil(L); lua_next(L, home + 2); record->pairs++, lua_pop(L, 1)) {
            describer_put_pair(describer, home + 3);
        }
    } else {
        write_placeholder(describer, object, record, NULL);
    }
}

void describer_write_object(struct describer *describer, int object, struct record *record)
{
    lua_State *L = describer->L;
    int type = lua_type(L, object);
    const char *name = module_index_push_name(L, object);
    int home = lua_gettop(L) + 1;
    bool is_housed = home_push(L, object) == LUA_TTABLE &&
                     describer->coverage != DESCRIBES_CLASSES &&
                     describer->coverage != DESCRIBES_PACKAGE;
    if (name) {
        record->flags |= IS_NAMED | (lua_rawlen(L, home - 1) == strlen(name) + 1 ? IS_MODULE : 0);
        if (!describer_is_in_a_module(describer) || record->flags & IS_MODULE) {
            describer_set_root(describer, "module", home - 1);
        }
    }
    if (is_housed) {
        note_home(describer, home, record);
    }
    const struct record *copied_from = record_of_copy(L, object);
    record->flags |= name || is_housed || (copied_from && copied_from->flags & IN_MODULE)
                         ? IN_WORLD | IN_MODULE
                         : 0;
    if (type == LUA_TTABLE || (type == LUA_TFUNCTION && !lua_iscfunction(L, object))) {
        record->digest = digest_of(lua_topointer(L, object));
    }
    if (type == LUA_TFUNCTION && record->digest) {
        write_function(describer, object, record);
    } else if (type == LUA_TFUNCTION && is_housed &&
               lua_rawgeti(L, home, HOME_ADDRESS) != LUA_TNIL) {
        write_c_function(describer, object, home, record);
    } else if (describer->coverage != DESCRIBES_MODULE &&
               luaL_getmetafield(L, object, "__transfer") != LUA_TNIL) {
        write_rebuilt(describer, object, record);
    } else if (type == LUA_TUSERDATA) {
        write_userdata(describer, object, record);
    } else if (type != LUA_TTABLE || (is_housed && home_is_private(L, home, object)) ||
               luaL_getmetafield(L, object, "__gc") != LUA_TNIL) {
        record->digest = 0;
        write_placeholder(describer, object, record, NULL);
    } else {
        write_table(describer, object, record);
    }
}
