/* The walk over objects and the names in their code. */
#include "transfer/describer.h"

#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/layout.h"
#include "transfer/locate.h"
#include "transfer/module_index.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

enum { QUEUE_STRIDE = 3, WEIGHT_OF_A_RECORD = 200 };

void describer_init(struct describer *describer, lua_State *L, enum coverage coverage)
{
    memset(describer, 0, offsetof(struct describer, seen));
    describer->L = L;
    describer->coverage = coverage;
    describer->paths = NO_ATTACHMENT;
    seen_init(&describer->seen);
}

void describer_push_slots(struct describer *describer)
{
    error_need_stack(describer->L, DESCRIBER_SLOTS + 3 * LUA_MINSTACK);
    describer->slots = lua_gettop(describer->L) + 1;
    lua_settop(describer->L, describer->slots + DESCRIBER_SLOTS - 1);
}

void describer_free(struct describer *describer)
{
    attachments_recall(&describer->attachments);
    buffer_free(&describer->attachments);
    buffer_free(&describer->out);
    buffer_free(&describer->records);
    seen_free(&describer->seen);
}

int describer_table(struct describer *describer, enum describer_slot slot)
{
    int index = slot_at(describer, slot);
    if (lua_isnil(describer->L, index)) {
        lua_newtable(describer->L);
        lua_replace(describer->L, index);
    }
    return index;
}

void describer_watch(struct describer *describer, int value)
{
    int list = describer_table(describer, WATCHED);
    lua_pushvalue(describer->L, value);
    lua_rawseti(describer->L, list, (lua_Integer)lua_rawlen(describer->L, list) + 1);
}

static struct seen_entry *entry_at(struct describer *describer, const void *address)
{
    struct seen_entry *entry = seen_at(&describer->seen, address);
    if (!entry) {
        error_raise_memory(describer->L);
    }
    return entry;
}

void describer_note_collision(struct describer *describer, const void *address)
{
    describer->has_collided |=
        describer->copied && seen_mark(describer->copied, address) >= MARK_COPIED;
}

uint64_t describer_look_up_met(struct describer *describer, enum describer_slot own,
                               enum describer_slot base)
{
    lua_State *L = describer->L;
    int key = lua_gettop(L);
    if ((lua_isnil(L, slot_at(describer, own)) ||
         raw_lookup(L, slot_at(describer, own), key) == LUA_TNIL) &&
        !lua_isnil(L, slot_at(describer, base))) {
        lua_pushvalue(L, key);
        lua_gettable(L, slot_at(describer, base)); /* which inherits from its parent's */
    }
    uint64_t found = lua_gettop(L) > key ? (uint64_t)lua_tointeger(L, -1) : 0;
    lua_settop(L, key - 1);
    return found;
}

/* ---- Where the walk is, for messages ---- */

void describer_set_root(struct describer *describer, const char *kind, int name)
{
    lua_State *L = describer->L;
    if (kind) {
        lua_pushfstring(L, "%s '%s'", kind,
                        lua_type(L, name) == LUA_TSTRING ? lua_tostring(L, name) : "?");
    } else {
        lua_pushnil(L);
    }
    lua_replace(L, slot_at(describer, PRESENT_ROOT));
    lua_pushnil(L);
    lua_replace(L, slot_at(describer, PRESENT_KEY));
}

bool describer_is_in_a_module(const struct describer *describer)
{
    const char *root = lua_tostring(describer->L, slot_at(describer, PRESENT_ROOT));
    return root && *root == 'm';
}

/* ---- What code names ---- */

unsigned describer_use_of(struct describer *describer, int name)
{
    lua_pushvalue(describer->L, name);
    return (unsigned)describer_look_up_met(describer, NAMES_MET, BASE_NAMES);
}

/* A library's code seldom means the script's globals, and would make every list of futures travel.
 */
static void reach_anything(struct describer *describer)
{
    describer->reach |= REACHES_GLOBALS | REACHES_ANY_MODULE |
                        (describer_is_in_a_module(describer) ? 0 : REACHES_ANY_GLOBAL);
}

void describe_standard(struct describer *describer, int number)
{
    static const char *const loaders[] = {"dofile", "load", "loadfile", "package", "require"};
    if (describer->coverage != DESCRIBES_ALL || number == STD_STRING ||
        number == STD_STRING_METATABLE) {
        return;
    }
    bool loads = number >= STD_PACKAGE && number <= STD_REGISTRY;
    for (size_t i = 0; number >= STD_FIRST_FIELD && i < sizeof loaders / sizeof *loaders; i++) {
        loads |= strcmp(standard_name(number), loaders[i]) == 0;
    }
    bool writes = number == standard_field(STD_IO, standard_name(number)) ||
                  number == standard_field(STD_GLOBALS, "print");
    describer->reach |= number < STD_FIRST_FIELD || writes ? REACHES_GLOBALS : 0;
    if (loads) {
        reach_anything(describer);
    }
}

struct reading {
    struct describer *describer;
    unsigned extra_use;
};

static void queue_module(struct describer *describer, int name);

static void note_mention(void *data, enum mention mention, const char *text)
{
    const struct reading *reading = data;
    struct describer *describer = reading->describer;
    lua_State *L = describer->L;
    lua_pushstring(L, text);
    int name = lua_gettop(L);
    unsigned before = describer_use_of(describer, name);
    unsigned use =
        before | (mention == REQUIRES_MODULE ? AS_MODULE : AS_GLOBAL | reading->extra_use);
    int field = mention == REQUIRES_MODULE ? 0 : standard_field(STD_GLOBALS, text);
    if (field && (mention == OTHER_CONSTANT || strcmp(text, "require") != 0)) {
        describe_standard(describer, field);
    }
    if (use != before) {
        lua_pushinteger(L, use);
        raw_store(L, describer_table(describer, NAMES_MET), name);
    }
    if (mention == REQUIRES_MODULE) {
        queue_module(describer, name);
    } else if (use != before) {
        lua_pushglobaltable(L);
        bool is_simple =
            raw_lookup(L, name + 1, name) < LUA_TSTRING || standard_number_of(L, name + 2);
        describer->due |= is_simple ? 0 : 1U << STD_GLOBALS;
    }
    lua_settop(L, name - 1);
}

void describer_name_global(struct describer *describer, const char *name)
{
    describer->reach |= REACHES_GLOBALS;
    note_mention(&(struct reading){describer}, READS_GLOBAL, name);
}

void describe_names_in(struct describer *describer, int function)
{
    lua_State *L = describer->L;
    const void *closure = lua_topointer(L, function);
    struct reading reading = {describer};
    bool has_globals[UINT8_MAX] = {false};
    const char *name;
    for (int i = 1; (name = lua_getupvalue(L, function, i)); i++, lua_pop(L, 1)) {
        bool is_globals = lua_istable(L, -1) && standard_number_of(L, lua_gettop(L)) == STD_GLOBALS;
        has_globals[i - 1] = is_globals || strcmp(name, "_ENV") == 0;
        reading.extra_use |= has_globals[i - 1] && !is_globals ? IN_ENVIRONMENT : 0;
        describer->reach |= has_globals[i - 1] ? REACHES_GLOBALS : 0;
    }
    unsigned flags = code_scan(closure, has_globals, note_mention, &reading);
    describer->reach |= flags & CODE_MAKES_STRINGS ? REACHES_STRINGS : 0;
    if (flags & CODE_REQUIRES_ANY ||
        (flags & CODE_PASSES_GLOBALS && !describer_is_in_a_module(describer))) {
        reach_anything(describer);
    }
}

/* ---- The queue ---- */

static void enqueue(struct describer *describer, int object, bool is_new)
{
    lua_State *L = describer->L;
    int queue = describer_table(describer, QUEUE);
    const int parts[QUEUE_STRIDE] = {object, slot_at(describer, PRESENT_ROOT),
                                     slot_at(describer, PRESENT_KEY)};
    for (int i = 0; i < QUEUE_STRIDE; i++) {
        lua_pushvalue(L, parts[i]);
        if (lua_isnil(L, -1)) {
            lua_pop(L, 1);
            lua_pushboolean(L, false);
        }
        lua_rawseti(L, queue, (lua_Integer)(describer->queued * QUEUE_STRIDE) + i + 1);
    }
    const void *address = lua_topointer(L, object);
    struct record record = {number_of(L, object, &(bool){0}), .offset = is_new};
    if (!buffer_reserve(&describer->records, sizeof record) || !describer->records.data) {
        error_raise_memory(L);
    }
    struct seen_entry *entry = entry_at(describer, address);
    buffer_append(&describer->records, &record, sizeof record);
    entry->mark = MARK_COPIED;
    entry->place = describer->queued++ & (UINT64_MAX >> 3);
    describer_note_collision(describer, address);
}

void describer_push_queued(const struct describer *describer, size_t place)
{
    lua_rawgeti(describer->L, slot_at(describer, QUEUE), (lua_Integer)(place * QUEUE_STRIDE) + 1);
}

struct record *describer_record_in_queue(const struct describer *describer, const void *address)
{
    return seen_mark(&describer->seen, address) != MARK_COPIED
               ? NULL
               : (struct record *)describer->records.data +
                     seen_probe(&describer->seen, address)->place;
}

bool describer_is_writing(const struct describer *describer, int object)
{
    return describer_record_in_queue(describer, lua_topointer(describer->L, object)) != NULL;
}

uint64_t describer_find(struct describer *describer, int object)
{
    lua_State *L = describer->L;
    const struct record *record = describer_record_in_queue(describer, lua_topointer(L, object));
    if (!record && describer->base) {
        int type = state_table_get(L, NUMBERS, object);
        const struct record *earlier = lua_touserdata(L, -1);
        uint64_t number = earlier ? earlier->number : (uint64_t)lua_tointeger(L, -1);
        record = type == LUA_TNIL ? NULL : description_find(describer->base, number);
        lua_pop(L, 1);
    }
    return record ? record->number : 0;
}

/* A baseline is of one module. It refers to the values of others, but does not describe them. */
static bool is_of_another_module(const struct describer *describer, int object)
{
    lua_State *L = describer->L;
    const char *name = module_index_push_name(L, object);
    /* Not home_push: the closures of a `cjson.new()` belong to the module that made it. */
    bool has_home = state_table_get(L, HOMES, object) == LUA_TTABLE;
    bool is_foreign = has_home ? lua_rawgeti(L, -1, HOME_ROOTS) &&
                                     lua_getfield(L, -1, describer->module) == LUA_TNIL
                               : name && strcmp(name, describer->module) != 0;
    lua_pop(L, has_home ? 4 : 2);
    return is_foreign;
}

uint64_t describer_refer_to(struct describer *describer, int object)
{
    lua_State *L = describer->L;
    bool is_new;
    uint64_t number = number_of(L, object, &is_new);
    if (!is_new && describer->is_in_new_object && !describer->is_speculating &&
        lua_istable(L, slot_at(describer, RECURRING))) {
        int root = slot_at(describer, PRESENT_ROOT);
        lua_isstring(L, root) ? lua_pushvalue(L, root) : lua_pushboolean(L, false);
        raw_store(L, slot_at(describer, RECURRING), object);
    }
    if (!describer_record_in_queue(describer, lua_topointer(L, object)) &&
        (is_new || !description_find(describer->base, number)) &&
        !(describer->coverage == DESCRIBES_MODULE && is_of_another_module(describer, object))) {
        enqueue(describer, object, is_new);
    }
    return number;
}

static void mark_needed(struct describer *describer, int object)
{
    struct record *record =
        describer_record_in_queue(describer, lua_topointer(describer->L, object));
    if (record && !describer->is_speculating) {
        record->flags |= IS_NEEDED;
    }
}

/* One that the script has not loaded may require any other. */
static void queue_module(struct describer *describer, int name)
{
    lua_State *L = describer->L;
    const char *text = lua_tostring(L, name);
    if (module_is_standard(text) || module_is_ours(text)) {
        return;
    }
    standard_push(L, STD_LOADED);
    int module = name + 2;
    if (raw_lookup(L, name + 1, name) == LUA_TNIL) {
        reach_anything(describer);
    } else if (!describer_find(describer, module)) {
        describer->due |= 1U << STD_LOADED;
        if (lua_type(L, module) >= LUA_TTABLE && !standard_number_of(L, module)) {
            homes_refresh(L);
            describer_refer_to(describer, module);
        }
    } else if (!(describer->base_reach & REACHES_ANY_MODULE)) {
        describer->due |= 1U << STD_LOADED;
    }
    mark_needed(describer, module);
}

uint64_t describer_refer_to_environment(struct describer *describer, int object)
{
    lua_State *L = describer->L;
    int top = lua_gettop(L);
    bool was_met = describer_record_in_queue(describer, lua_topointer(L, object)) != NULL;
    bool is_computed = !was_met && luaL_getmetafield(L, object, "__index") == LUA_TFUNCTION &&
                       inherits_globals(L, object);
    lua_settop(L, top);
    uint64_t number = describer_refer_to(describer, object);
    struct record *record =
        is_computed ? describer_record_in_queue(describer, lua_topointer(L, object)) : NULL;
    if (record) {
        record->kind = RECORD_ENVIRONMENT;
    }
    return number;
}

/* ---- Values ---- */

static void put_long_string(struct describer *describer, int index)
{
    lua_State *L = describer->L;
    struct buffer *out = &describer->out;
    struct seen_entry *entry = entry_at(describer, lua_topointer(L, index));
    if (entry->mark == MARK_OPAQUE && !out->failed) {
        out->data[entry->place] |= (char)FLAG_SHARED;
        put_tagged(out, TAG_REFERENCE, &(uint64_t){entry->place}, sizeof(uint64_t));
        return;
    }
    /* The records of standard tables may be written again, elsewhere. */
    if (describer->is_in_record) {
        entry->mark = MARK_OPAQUE;
        entry->place = out->size & (UINT64_MAX >> 3);
    }
    put_string(out, lua_tostring(L, index), (size_t)lua_rawlen(L, index));
}

static bool goes_by_name(struct describer *describer, int index)
{
    lua_State *L = describer->L;
    const char *name = module_index_push_name(L, index);
    bool is_due = name && (module_is_ours(name) || describer->coverage == DESCRIBES_CLASSES ||
                           describer->coverage == DESCRIBES_PACKAGE);
    lua_pop(L, 1);
    return is_due &&
           put_name(L, &describer->out, &describer->attachments, &describer->paths, index, false);
}

static bool has_home(lua_State *L, int index)
{
    bool has = home_push(L, index) != LUA_TNIL;
    lua_pop(L, 1);
    return has;
}

void describer_put_value(struct describer *describer, int index)
{
    lua_State *L = describer->L;
    int type = lua_type(L, index);
    /* Lua makes a new string for each text of more than 40 bytes. */
    if (type == LUA_TSTRING && lua_rawlen(L, index) > 40) {
        describer_watch(describer, index);
    }
    if (put_scalar(L, &describer->out, index, type)) {
        return;
    }
    /* Most values of an object that has changed are as they were. */
    uint64_t known = describer->is_in_record && !describer->is_in_new_object && type >= LUA_TTABLE
                         ? describer_find(describer, index)
                         : 0;
    if (known >= FIRST_NUMBER) {
        put_numbered(&describer->out, known);
        return;
    }
    int standard =
        type == LUA_TSTRING || type == LUA_TLIGHTUSERDATA ? 0 : standard_number_of(L, index);
    if (type == LUA_TSTRING) {
        put_long_string(describer, index);
    } else if (type == LUA_TLIGHTUSERDATA && !describer->to_process && !has_home(L, index)) {
        describer->has_pointer = true;
        put_pointer(&describer->out, lua_touserdata(L, index));
    } else if (type == LUA_TTABLE && !standard && error_is_metatable(L, index)) {
        put_tag(&describer->out, TAG_ERROR_METATABLE);
    } else if (standard || !goes_by_name(describer, index)) {
        if (!standard && lua_iscfunction(L, index) && !has_home(L, index)) {
            standard = standard_place_of(L, index);
        }
        if (standard) {
            describe_standard(describer, standard);
        }
        put_numbered(&describer->out,
                     standard ? (uint64_t)standard : describer_refer_to(describer, index));
    }
}

/* The value lies above the key. */
void describer_put_pair(struct describer *describer, int key)
{
    describer_put_value(describer, key);
    lua_copy(describer->L, key, slot_at(describer, PRESENT_KEY));
    describer_put_value(describer, key + 1);
}

void describer_drain(struct describer *describer)
{
    lua_State *L = describer->L;
    int object = lua_gettop(L) + 1;
    error_need_stack(L, 3 * LUA_MINSTACK);
    describer->is_in_record = true;
    for (; describer->written < describer->queued;
         describer->written++, lua_settop(L, object - 1)) {
        for (int i = 1; i <= QUEUE_STRIDE; i++) {
            lua_rawgeti(L, slot_at(describer, QUEUE),
                        (lua_Integer)(describer->written * QUEUE_STRIDE) + i);
        }
        lua_replace(L, slot_at(describer, PRESENT_KEY));
        lua_replace(L, slot_at(describer, PRESENT_ROOT));
        struct record record = ((struct record *)describer->records.data)[describer->written];
        bool is_new = describer->is_in_new_object = record.offset; /* until now, that said so */
        record.offset = describer->out.size;
        if (record.kind == RECORD_ENVIRONMENT) {
            int list = describer_table(describer, ENVIRONMENTS);
            lua_pushinteger(L, (lua_Integer)describer->written);
            raw_store(L, list, object);
        } else if (record.kind == RECORD_HOME) {
            describer_write_home(describer, object, &record);
        } else {
            describer_write_object(describer, object, &record);
        }
        if (!is_new) {
            describer->recurring_weight +=
                WEIGHT_OF_A_RECORD + (size_t)(describer->out.size - record.offset);
        }
        struct record *kept = (struct record *)describer->records.data + describer->written;
        record.flags |= kept->flags;
        *kept = record;
    }
    describer->is_in_record = false;
    describer->is_in_new_object = true;
    describer_set_root(describer, NULL, 0);
}

uint64_t describe(struct describer *describer, int object, bool is_environment)
{
    if (describer->coverage == DESCRIBES_ALL || lua_isuserdata(describer->L, object)) {
        homes_refresh(describer->L);
    }
    describer->is_in_new_object = true;
    bool may_be_environment = lua_istable(describer->L, object) && is_environment;
    uint64_t number = (may_be_environment ? describer_refer_to_environment
                                          : describer_refer_to)(describer, object);
    mark_needed(describer, object);
    describer_drain(describer);
    return number;
}

void describer_note_cell_used(struct describer *describer, uint64_t place)
{
    lua_State *L = describer->L;
    if (lua_istable(L, slot_at(describer, RECURRING))) {
        state_table_push(L, OBJECTS);
        if (lua_rawgeti(L, -1, (lua_Integer)(place - place % NUMBER_STEP)) != LUA_TNIL) {
            describe(describer, lua_gettop(L), false);
        }
        lua_pop(L, 2);
    }
}

void describe_as_world(struct describer *describer, int object)
{
    describe(describer, object, false);
    struct record *record =
        describer_record_in_queue(describer, lua_topointer(describer->L, object));
    if (record) {
        record->flags |= IN_WORLD;
    }
}

void describe_again(struct describer *describer, int object)
{
    uint64_t number = describer_find(describer, object);
    const struct record *before = description_find(describer->base, number);
    if (before && !describer_record_in_queue(describer, lua_topointer(describer->L, object))) {
        homes_refresh(describer->L);
        describer_set_root(describer, before->flags & IN_MODULE ? "module" : NULL, object);
        enqueue(describer, object, false);
        struct record *record =
            describer_record_in_queue(describer, lua_topointer(describer->L, object));
        record->flags = before->flags;
        record->kind = before->kind == RECORD_ENVIRONMENT || before->kind == RECORD_HOME
                           ? before->kind
                           : RECORD_TABLE;
    }
}
