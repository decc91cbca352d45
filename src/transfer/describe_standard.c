/* The end of a description: the standard tables, which depend on all the names that were met, and
 * the flags that go from one record to another. */
#include "transfer/describer.h"

#include "transfer/error.h"
#include "transfer/homes.h"
#include "transfer/output_file.h"
#include "transfer/overlay.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

/* A global that no code names goes if it is no larger. A list of futures would be quadratic. */
enum { SMALL_STRING = 1024, SMALL_TABLE = 1000 };

static bool is_small_table(lua_State *L, int table)
{
    int top = lua_gettop(L);
    int count = 0;
    for (lua_pushnil(L); count <= SMALL_TABLE && lua_next(L, table); lua_pop(L, 1)) {
        count++;
    }
    lua_settop(L, top);
    return count <= SMALL_TABLE;
}

static bool is_withheld(struct describer *describer, int key)
{
    lua_State *L = describer->L;
    int value = key + 1;
    int type = lua_type(L, value);
    const struct placeholder *placeholder = placeholder_at(L, value);
    if (placeholder && placeholder->is_withheld) {
        return true;
    }
    if (type < LUA_TSTRING || (type == LUA_TSTRING && lua_rawlen(L, value) <= SMALL_STRING) ||
        lua_type(L, key) != LUA_TSTRING || describer_use_of(describer, key) & AS_GLOBAL ||
        standard_field_at(L, STD_GLOBALS, key) || standard_number_of(L, value) ||
        describer_find(describer, value)) {
        return false;
    }
    return !describer->is_speculating || !(describer->reach & REACHES_ANY_GLOBAL) ||
           (type == LUA_TTABLE && !is_small_table(L, value));
}

static bool is_wanted_module(struct describer *describer, int table, int key)
{
    lua_State *L = describer->L;
    const char *name = lua_type(L, key) == LUA_TSTRING ? lua_tostring(L, key) : "tidepool";
    return ((describer->is_speculating && describer->reach & REACHES_ANY_MODULE) ||
            (table == STD_LOADED && describer_use_of(describer, key) & AS_MODULE)) &&
           !module_is_standard(name) && !module_is_ours(name);
}

static bool is_as_standard(lua_State *L, int field, int value)
{
    standard_push(L, field);
    bool is_same = lua_rawequal(L, -1, value) && lua_isinteger(L, -1) == lua_isinteger(L, value);
    lua_pop(L, 1);
    if (is_same || !lua_iscfunction(L, value)) {
        return is_same;
    }
    int number = standard_number_of(L, value);
    is_same = number ? number == field
                     : (homes_refresh(L), home_push(L, value) == LUA_TNIL); /* a host's */
    lua_pop(L, number ? 0 : 1);
    return is_same;
}

/* The key and the value are on top of the stack. False if they need no writing. */
static bool put_field(struct describer *describer, int table, int key)
{
    lua_State *L = describer->L;
    int field = table <= STD_LIBRARIES ? standard_field_at(L, table, key) : 0;
    if (table > STD_LIBRARIES ? !is_wanted_module(describer, table, key)
                              : field && is_as_standard(L, field, key + 1)) {
        return false;
    }
    if (table == STD_GLOBALS && is_withheld(describer, key)) {
        const struct placeholder *earlier = placeholder_at(L, key + 1);
        describer_put_value(describer, key);
        put_tagged(&describer->out, TAG_WITHHELD,
                   &(uint8_t){(uint8_t)(earlier ? earlier->type : lua_type(L, key + 1))}, 1);
        return true;
    }
    if (table == STD_SEARCHERS && lua_iscfunction(L, key + 1) && !standard_number_of(L, key + 1)) {
        standard_push(
            L, standard_field(STD_SEARCHERS, "1")); /* which keeps its place, and finds no more */
        lua_replace(L, key + 1);
    }
    if (lua_type(L, key + 1) >= LUA_TTABLE) {
        describer_set_root(describer,
                           table == STD_GLOBALS    ? "global"
                           : table > STD_LIBRARIES ? "module"
                                                   : "the standard library's",
                           key);
    }
    describer_put_value(describer, key);
    describer_put_value(describer, key + 1);
    return true;
}

static uint32_t put_types(struct describer *describer)
{
    lua_State *L = describer->L;
    int top = lua_gettop(L);
    uint32_t pairs = 0;
    for (int type = LUA_TNIL; type <= LUA_TTHREAD; type++, lua_settop(L, top)) {
        lua_pushinteger(L, type);
        if (push_value_of_type(L, type) && lua_getmetatable(L, -1) &&
            !standard_number_of(L, top + 3)) {
            lua_remove(L, -2);
            describer_put_pair(describer, top + 1);
            pairs++;
        }
    }
    lua_pushinteger(L, DEFAULT_OUTPUT_KEY);
    output_file_push_default(L);
    if (describer->reach & REACHES_GLOBALS && lua_isuserdata(L, -1) &&
        standard_number_of(L, top + 2) != standard_field(STD_IO, "stdout")) {
        lua_pushliteral(L, "io.output()");
        describer_set_root(describer, "the standard library's", top + 3);
        describer_put_pair(describer, top + 1);
        pairs++;
    }
    lua_settop(L, top);
    return pairs;
}

static uint32_t put_differences(struct describer *describer, int which)
{
    lua_State *L = describer->L;
    int table = lua_gettop(L) + 1;
    uint32_t pairs = 0;
    if (standard_push(L, which) != LUA_TTABLE ||
        (which <= STD_LIBRARIES && standard_is_untouched(L, which))) {
        lua_pop(L, 1);
        return which == STD_TYPES ? put_types(describer) : 0;
    }
    for (lua_pushnil(L); lua_next(L, table); lua_settop(L, table + 1)) {
        pairs += put_field(describer, which, table + 1);
    }
    for (int field = 0; which <= STD_LIBRARIES && standard_next_field(L, which, &field);
         lua_settop(L, table)) {
        if (raw_lookup(L, table, table + 1) == LUA_TNIL && standard_push(L, field) != LUA_TNIL) {
            describer_put_pair(describer, table + 1);
            pairs++;
        }
    }
    lua_pushnil(L);
    if (which <= STD_LIBRARIES && lua_getmetatable(L, table)) {
        lua_pushstring(L, standard_name(which));
        describer_set_root(describer, "module", table + 3);
        describer_put_pair(describer, table + 1);
        pairs++;
    }
    lua_settop(L, table - 1);
    return pairs;
}

static int read_field(lua_State *L)
{
    lua_gettable(L, 1);
    return 1;
}

/* Its own fields, and what its __index gives for the names that its functions read. */
static uint32_t put_environment(struct describer *describer, int table)
{
    lua_State *L = describer->L;
    int key = lua_gettop(L) + 1;
    uint32_t pairs = 0;
    for (lua_pushnil(L); lua_next(L, table); pairs++, lua_pop(L, 1)) {
        describer_put_pair(describer, key);
    }
    for (enum describer_slot slot = BASE_NAMES; slot <= NAMES_MET; slot += NAMES_MET - BASE_NAMES) {
        bool has_names =
            describer->coverage == DESCRIBES_ALL && lua_istable(L, slot_at(describer, slot));
        for (lua_pushnil(L); has_names && lua_next(L, slot_at(describer, slot));
             lua_settop(L, key)) {
            if (!(lua_tointeger(L, -1) & IN_ENVIRONMENT) || raw_lookup(L, table, key) != LUA_TNIL) {
                continue;
            }
            lua_settop(L, key);
            lua_pushcfunction(L, read_field);
            lua_pushvalue(L, table);
            lua_pushvalue(L, key);
            bool is_read = error_try_call(L, 2, 1) && !lua_isnil(L, -1);
            lua_pushglobaltable(L);
            raw_lookup(L, key + 2, key);
            if (is_read && !lua_rawequal(L, -1, key + 1)) {
                describer_set_root(describer, "global", key);
                describer_put_pair(describer, key);
                pairs++;
            }
        }
        lua_settop(L, key - 1);
    }
    return pairs;
}

/* A bit for each standard table that so much reaches. */
static unsigned tables_reached(const struct describer *describer, unsigned reach)
{
    const unsigned of_modules = 1U << STD_PRELOAD | 1U << STD_SEARCHERS;
    const unsigned of_strings = 1U << STD_STRING | 1U << STD_STRING_METATABLE | 1U << STD_TYPES;
    if (describer->coverage != DESCRIBES_ALL) {
        return describer->coverage == DESCRIBES_PACKAGE ? of_modules | 1U << STD_PACKAGE : 0;
    }
    unsigned all = (1U << STD_REGISTRY) - 2;
    return reach & REACHES_ANY_MODULE ? all
           : reach & REACHES_GLOBALS  ? all & ~of_modules
                                      : of_strings;
}

static unsigned tables_due(const struct describer *describer)
{
    unsigned grown = describer->reach & ~describer->base_reach;
    unsigned due = describer->due |
                   (describer->has_base ? ~tables_reached(describer, describer->base_reach) : ~0U) |
                   (grown & REACHES_GLOBALS ? 1U << STD_TYPES : 0) |
                   (grown & REACHES_ANY_GLOBAL ? 1U << STD_GLOBALS : 0) |
                   (grown & REACHES_ANY_MODULE ? 1U << STD_LOADED : 0);
    return due & tables_reached(describer, describer->reach);
}

static bool is_anything_due(const struct describer *describer)
{
    return tables_due(describer) || !lua_isnil(describer->L, slot_at(describer, ENVIRONMENTS));
}

/* Writes their records, which come after those of the queue. They are kept only if this `is_final`,
 * and if it gives true, which is that it has met nothing new. */
static bool write_standard(struct describer *describer, bool is_final)
{
    lua_State *L = describer->L;
    unsigned reach = describer->reach;
    unsigned due = describer->standard_written = tables_due(describer);
    struct record records[STD_REGISTRY];
    size_t count = 0;
    size_t start = describer->out.size;
    state_slot_push(L, DEVIATED);
    const unsigned deviated_before = (unsigned)lua_tointeger(L, -1);
    unsigned ever_deviated = deviated_before;
    lua_pop(L, 1);
    for (int which = 1; which < STD_REGISTRY; which++) {
        struct record record = {(uint64_t)which, .offset = describer->out.size,
                                .kind = RECORD_STANDARD, .flags = IN_WORLD};
        record.pairs = due >> which & 1 ? put_differences(describer, which) : 0;
        if (which == STD_LOADED && record.pairs && state_slot_flag(L, KEEPS_BASELINES)) {
            record.flags |= LOADS_HAVE_HOMES;
        }
        ever_deviated |= record.pairs ? 1U << which : 0;
        /* A kept state must also learn that a change has been undone. */
        if (due >> which & 1 &&
            (ever_deviated >> which & 1 || description_find(describer->base, record.number))) {
            records[count++] = record;
        }
    }
    int environments = slot_at(describer, ENVIRONMENTS);
    bool has_any = lua_istable(L, environments);
    for (lua_pushnil(L); has_any && lua_next(L, environments); lua_pop(L, 1)) {
        size_t offset = describer->out.size;
        uint32_t pairs = put_environment(describer, lua_gettop(L) - 1);
        struct record *record = (struct record *)describer->records.data + lua_tointeger(L, -1);
        *record = (struct record){
            record->number,          0, ALWAYS_CHANGED, offset, 0, pairs, RECORD_ENVIRONMENT,
            record->flags | IN_WORLD};
    }
    lua_pop(L, !has_any);
    if (describer->written < describer->queued || describer->reach != reach) {
        describer->out.size = start;
        return false;
    }
    if (is_final) {
        buffer_append(&describer->records, records, count * sizeof *records);
        describer->recurring_weight += describer->out.size - start;
        if (ever_deviated != deviated_before) {
            describer->has_new_deviation = true;
            lua_pushinteger(L, ever_deviated);
            state_slot_set(L, DEVIATED);
        }
    } else {
        describer->out.size = start;
    }
    return true;
}

/* ---- Flags ---- */

static void pass_flags(struct record *holder, const struct token *token, unsigned flags,
                       struct buffer *due)
{
    struct record *part = (struct record *)description_find(holder->owner, token->number);
    if (!part || token->number < FIRST_NUMBER || (part->flags & flags) == flags) {
        return;
    }
    if (part->owner == holder->owner) {
        part->flags |= (uint8_t)flags;
        buffer_append(due, &part, sizeof(struct record *));
    } else if (flags & ~part->flags & IN_WORLD) {
        holder->flags |= HOLDS_A_LOCAL;
    }
}

static bool spread_flags(struct description *made)
{
    struct record *storage[64];
    struct buffer due = BUFFER_OVER(storage);
    for (size_t next = 0; next < made->count || due.size > 0;) {
        struct record *record = &made->records[next];
        if (due.size > 0) {
            memcpy(&record, due.data + (due.size -= sizeof(struct record *)),
                   sizeof(struct record *));
        } else {
            next++;
        }
        unsigned flags = (record->flags & (IN_WORLD | IN_MODULE)) |
                         (record->flags & IS_WEAK ? IN_WORLD : 0) |
                         (record->number == STD_LOADED ? IN_MODULE : 0);
        for (struct slots slots = slots_of(record); slots_next(&slots);) {
            if (slots.key.number) {
                pass_flags(record, &slots.key, flags, &due);
            }
            if (slots.value.number) {
                pass_flags(record, &slots.value, flags | (slots.key.tag == TAG_NIL ? IS_CLASS : 0),
                           &due);
            }
        }
    }
    bool has_failed = due.failed;
    buffer_free(&due);
    return !has_failed;
}

/* What the task is sure to need comes first. */
void describer_settle(struct describer *describer)
{
    lua_State *L = describer->L;
    describer_drain(describer);
    for (int round = 0; round < 2 && describer->reach & (REACHES_GLOBALS | REACHES_ANY_MODULE) &&
                        is_anything_due(describer);
         round++) {
        describer->is_speculating = round > 0;
        if (round > 0 && !(describer->reach & (REACHES_ANY_GLOBAL | REACHES_ANY_MODULE))) {
            break;
        }
        if (round > 0 && !describer->base) {
            overlay_serve_all(L);
        }
        homes_refresh(L);
        while (!write_standard(describer, false)) {
            describer_drain(describer);
        }
    }
    describer->is_speculating = false;
    describer->settled_at = describer->queued + 1;
}

struct description *describer_finish(struct describer *describer)
{
    lua_State *L = describer->L;
    describer->reach |= describer->coverage == DESCRIBES_PACKAGE ? REACHES_ANY_MODULE : 0;
    if (describer->settled_at != describer->queued + 1) {
        describer_settle(describer);
    }
    describer->is_speculating = true;
    while (is_anything_due(describer) && !write_standard(describer, true)) {
        describer_drain(describer);
    }
    if (describer->records.size == 0 && !describer->records.failed) {
        return NULL;
    }
    size_t attachments = describer->attachments.size / sizeof(struct attachment);
    buffer_append(&describer->out, describer->attachments.data, describer->attachments.size);
    struct description *made =
        description_create((struct description *)describer->base, describer->coverage);
    if (made && !describer->records.failed &&
        parcel_seal(&made->values, &describer->out, 0, attachments)) {
        describer->attachments.size = 0;
        made->values.has_effects = describer->has_effects;
        made->values.has_pointer = describer->has_pointer;
        made->reach = describer->reach;
        made->count = describer->records.size / sizeof(struct record);
        made->records = (struct record *)describer->records.data;
        describer->records = (struct buffer){0};
        if (description_index(made) && spread_flags(made)) {
            return made;
        }
    }
    if (made) {
        description_type.unload(made, false);
    }
    error_raise_memory(L);
}

bool description_push_refused(lua_State *L, const struct description *description)
{
    for (size_t i = 0; i < description->count; i++) {
        const struct record *record = &description->records[i];
        if (record->kind == RECORD_PLACEHOLDER && !(record->flags & IN_WORLD)) {
            state_table_push(L, OBJECTS);
            lua_rawgeti(L, -1, (lua_Integer)record->number);
            return true;
        }
    }
    return false;
}
