#include "state/lost_writes.h"

#include "state/library.h"
#include "transfer/description.h"
#include "transfer/error.h"
#include "transfer/layout.h"
#include "transfer/module_index.h"
#include "transfer/standard.h"

/* A watch is a list of entries: a kind, a name, a subject, and what that was before the call. A
 * table that came in a description needs no entry of its own, since it has a digest already. */
enum entry_kind {
    OWN_UPVALUE, /* the function; and the place of the upvalue is added to the kind */
    GLOBAL_VALUE = 256,
    LOCAL_TABLE, /* with its digest, or false for a described one and all that it holds */
    GLOBAL_TABLE,
    ARGUMENT_TABLE,
    BY_HELPER = 512 /* added to any of those */
};
enum { MOST_HELPERS = 16 };
enum { KIND = 1, NAME, SUBJECT, BEFORE, ENTRY_SIZE = BEFORE };

struct watch {
    lua_State *L;
    int list, met;
    lua_Integer length;
    int by_helper; /* BY_HELPER, or 0 */
    bool scans_globals;
    const void **helpers; /* those that it has met, up to a NULL; or NULL to follow none */
};

/* Pops the subject and what it was. */
static void add_entry(struct watch *watch, int kind, const char *name)
{
    lua_State *L = watch->L;
    if (lua_isnil(L, watch->list)) {
        lua_createtable(L, 2 * ENTRY_SIZE, 0);
        lua_replace(L, watch->list);
    }
    lua_pushinteger(L, kind | watch->by_helper);
    lua_pushstring(L, name);
    lua_rotate(L, -ENTRY_SIZE, 2);
    for (int part = ENTRY_SIZE; part > 0; part--) {
        lua_rawseti(L, watch->list, watch->length * ENTRY_SIZE + part);
    }
    lua_pushinteger(L, ++watch->length);
    lua_rawseti(L, watch->list, 0);
}

/* What a module, a class, a cache or a kept state notes for itself is not the task's work. */
static bool is_exempt(lua_State *L, int object, const struct record *record)
{
    int top = lua_gettop(L);
    bool is = (record ? record->flags & (IN_MODULE | IS_CLASS | IS_WEAK) ||
                            record->kind == RECORD_ENVIRONMENT || record->kind == RECORD_STANDARD ||
                            (record->flags & IN_WORLD && library_current()->is_kept)
                      : standard_number_of(L, object) || module_index_push_name(L, object)) ||
              luaL_getmetafield(L, object, "__transfer");
    lua_settop(L, top);
    return is;
}

/* Pops the table on top of the stack, and visits it and the tables that it holds, as long as
 * `visit` gives true for their parents. */
static void each_table(struct watch *watch,
                       bool (*visit)(struct watch *watch, int table, void *data), void *data)
{
    lua_State *L = watch->L;
    int table = lua_gettop(L);
    if (!visit(watch, table, data) || !table_holds_tables(lua_topointer(L, table))) {
        lua_pop(L, 1);
        return;
    }
    if (lua_isnil(L, watch->met)) {
        lua_newtable(L);
        lua_replace(L, watch->met);
    }
    for (lua_Integer due = 0;; lua_rawgeti(L, watch->met, due--)) {
        bool is_first = lua_gettop(L) == table;
        int present = lua_gettop(L);
        bool enters = is_first || (visit(watch, present, data) &&
                                   table_holds_tables(lua_topointer(L, present)));
        for (lua_pushnil(L); enters && lua_next(L, present); lua_settop(L, present + 1)) {
            if (lua_istable(L, -1) && raw_lookup(L, watch->met, present + 2) == LUA_TNIL) {
                lua_pushboolean(L, true);
                raw_store(L, watch->met, present + 2);
                lua_pushvalue(L, present + 2);
                lua_rawseti(L, watch->met, ++due);
            }
        }
        lua_settop(L, table);
        if (due == 0) {
            break;
        }
    }
    lua_pop(L, 1);
}

struct root {
    int kind;
    const char *name;
};

static bool note_table(struct watch *watch, int table, void *data)
{
    lua_State *L = watch->L;
    const struct root *root = data;
    const struct record *record = record_of_copy(L, table);
    if (is_exempt(L, table, record) || (!record && root->kind == GLOBAL_TABLE)) {
        return false;
    }
    lua_pushvalue(L, table);
    if (record) {
        lua_pushboolean(L, false);
    } else {
        push_wide(L, digest_of(lua_topointer(L, table)));
    }
    add_entry(watch, root->kind, root->name);
    return !record;
}

static void note_function(struct watch *watch, int function);

static bool is_of_a_module(lua_State *L, int function)
{
    const struct record *record = record_of_copy(L, function);
    return record ? record->flags & IN_MODULE : is_exempt(L, function, NULL);
}

/* A helper that returns nothing is there for what it changes. One with a memo returns a value. */
static void note_helper(struct watch *watch, int function)
{
    lua_State *L = watch->L;
    const void *closure = lua_topointer(L, function);
    size_t place = 0;
    while (watch->helpers[place] && watch->helpers[place] != closure) {
        place++;
    }
    if (place < MOST_HELPERS && !watch->helpers[place] && !is_of_a_module(L, function) &&
        code_returns_no_value(closure)) {
        int by_helper = watch->by_helper;
        watch->helpers[place] = closure;
        watch->by_helper = BY_HELPER;
        note_function(watch, function);
        watch->by_helper = by_helper;
    }
}

/* Pops a value. */
static void note_root(struct watch *watch, int kind, const char *name)
{
    lua_State *L = watch->L;
    if (lua_istable(L, -1)) {
        each_table(watch, note_table, &(struct root){kind, name});
        return;
    }
    if (watch->helpers && lua_isfunction(L, -1) && !lua_iscfunction(L, -1)) {
        note_helper(watch, lua_gettop(L));
    }
    lua_pop(L, 1);
}

static bool came_from_script(lua_State *L, const char *global)
{
    struct slots slots =
        slots_of(description_find(state_slot_pointer(L, CURRENT_DESCRIPTION), STD_GLOBALS));
    while (slots_next(&slots)) {
        if (slots.key.bytes && slots.key.size == strlen(global) &&
            memcmp(slots.key.bytes, global, slots.key.size) == 0) {
            return true;
        }
    }
    return false;
}

static void note_global(void *data, enum mention mention, const char *name)
{
    struct watch *watch = data;
    lua_State *L = watch->L;
    lua_pushglobaltable(L);
    if (raw_field(L, lua_gettop(L), name) == LUA_TNIL
            ? mention == SETS_GLOBAL
            : mention == SETS_GLOBAL && came_from_script(L, name)) {
        add_entry(watch, GLOBAL_VALUE, name);
    } else if (lua_remove(L, -2), mention == READS_GLOBAL) {
        note_root(watch, GLOBAL_TABLE, name);
    } else {
        lua_pop(L, 1);
    }
}

static void note_function(struct watch *watch, int function)
{
    lua_State *L = watch->L;
    int top = lua_gettop(L);
    error_need_stack(L, 2 * LUA_MINSTACK);
    const struct record *record = record_of_copy(L, function);
    bool has_globals[UINT8_MAX];
    const char *name;
    for (int i = 1; (name = lua_getupvalue(L, function, i)); i++, lua_settop(L, top)) {
        has_globals[i - 1] = strcmp(name, "_ENV") == 0;
        if (!has_globals[i - 1] &&
            !(record && record->flags & IN_WORLD && library_current()->is_kept)) {
            lua_pushvalue(L, function);
            lua_pushvalue(L, -2);
            add_entry(watch, OWN_UPVALUE + i, name);
            note_root(watch, LOCAL_TABLE, name);
        }
    }
    if (watch->scans_globals) {
        code_scan(lua_topointer(L, function), has_globals, note_global, watch);
    }
}

void writes_watch(lua_State *L, int function, int count, const char *role)
{
    int list = lua_gettop(L) + 1;
    bool has_tables = false;
    lua_pushnil(L);
    for (int index = list - count; index < list; index++) {
        has_tables |= lua_istable(L, index);
    }
    if (!lua_isfunction(L, function) || lua_iscfunction(L, function) ||
        (!has_tables && !lua_upvalueid(L, function, 1))) {
        return;
    }
    enum silence silence = code_silence(lua_topointer(L, function));
    if (silence == ALWAYS_RETURNS || is_of_a_module(L, function)) {
        return;
    }
    error_need_stack(L, 2 * LUA_MINSTACK);
    lua_pushnil(L);
    bool warns = role && silence == MAY_RETURN_NOTHING;
    const void *helpers[MOST_HELPERS + 1] = {lua_topointer(L, function)};
    struct watch watch = {L, list, list + 1, .scans_globals = warns && !library_current()->is_kept,
                          .helpers = warns ? helpers : NULL};
    for (int index = list - count; warns && index < list; index++) {
        if (lua_istable(L, index)) {
            lua_pushvalue(L, index);
            note_root(&watch, ARGUMENT_TABLE, role);
        }
    }
    note_function(&watch, function);
    lua_pop(L, 1);
}

/* A copy that init has changed has the digest 0. A prototype becomes a class with its first object.
 */
static bool find_change(struct watch *watch, int table, void *found)
{
    lua_State *L = watch->L;
    int top = lua_gettop(L);
    const struct record *record = record_of_copy(L, table);
    if (*(bool *)found || !record || is_exempt(L, table, record)) {
        return false;
    }
    state_table_get(L, DIGESTS, table);
    *(bool *)found = lua_tointeger(L, -1) != 0 && !copy_is_unchanged(L, table) &&
                     raw_field(L, table, "__index") == LUA_TNIL;
    lua_settop(L, top);
    return true;
}

static bool is_same_value(lua_State *L, int one, int other)
{
    return lua_rawequal(L, one, other) ||
           (!lua_rawequal(L, one, one) && !lua_rawequal(L, other, other));
}

/* The entry is on top of the stack. */
static bool has_changed(struct watch *watch, int entry)
{
    lua_State *L = watch->L;
    lua_Integer kind = lua_tointeger(L, entry + KIND) & ~BY_HELPER;
    bool found = false;
    if (kind < GLOBAL_VALUE) {
        found =
            lua_getupvalue(L, entry + SUBJECT, (int)kind) && !is_same_value(L, -1, entry + BEFORE);
    } else if (kind == GLOBAL_VALUE) {
        found =
            (raw_lookup(L, entry + SUBJECT, entry + NAME), !is_same_value(L, -1, entry + BEFORE));
    } else if (lua_toboolean(L, entry + BEFORE)) {
        found = (uint64_t)lua_tointeger(L, -1) != digest_of(lua_topointer(L, entry + SUBJECT));
    } else {
        lua_pop(L, 1);
        each_table(watch, find_change, &found);
    }
    return found;
}

void writes_check(lua_State *L, int list, write_warner *warn)
{
    if (lua_isnil(L, list)) {
        return;
    }
    error_need_stack(L, 2 * LUA_MINSTACK);
    lua_rawgeti(L, list, 0);
    struct watch watch = {L, list, lua_gettop(L) + 1, lua_tointeger(L, -1)};
    lua_pushnil(L);
    for (lua_Integer i = 0; i < watch.length; i++, lua_settop(L, watch.met)) {
        for (int part = 1; part <= ENTRY_SIZE; part++) {
            lua_rawgeti(L, list, i * ENTRY_SIZE + part);
        }
        lua_Integer kind = lua_tointeger(L, watch.met + KIND) & ~BY_HELPER;
        const char *name = lua_tostring(L, watch.met + NAME);
        bool is_local = kind < GLOBAL_VALUE || kind == LOCAL_TABLE;
        bool fails = is_local && kind == lua_tointeger(L, watch.met + KIND);
        if (!(fails || warn) || !has_changed(&watch, watch.met)) {
            continue;
        }
        if (fails && library_current()->phase == IN_INIT) {
            error_raise(L, OUTCOME_TRANSFER,
                        "init %s its copy of the local '%s', which the script would never see: "
                        "make it a global, or return true if only tasks use it",
                        kind < GLOBAL_VALUE ? "assigned to" : "changed", name);
        }
        bool may_count = kind <= GLOBAL_VALUE && lua_isinteger(L, watch.met + BEFORE);
        const char *text = lua_pushfstring(
            L,
            "a task %s its copy of %s%s%s and returned nothing, so the change is lost: return it, "
            "use reduce, a store or an array, or return true to drop it on purpose%s",
            kind <= GLOBAL_VALUE ? "assigned to" : "changed",
            is_local                 ? "the local '"
            : kind == ARGUMENT_TABLE ? ""
                                     : "the global '",
            name, kind == ARGUMENT_TABLE ? "" : "'",
            may_count ? ". To number a map's items, use tidepool.current().index" : "");
        if (fails) {
            error_raise(L, OUTCOME_TRANSFER, "%s", text);
        }
        warn(text);
        warn = NULL;
    }
    lua_settop(L, watch.met - 2);
}

void writes_call(lua_State *L, int arguments, int results, const char *role, write_warner *warn)
{
    int function = lua_gettop(L) - arguments;
    writes_watch(L, function, arguments, role);
    if (lua_isnil(L, -1)) {
        lua_pop(L, 1);
        lua_call(L, arguments, results);
        return;
    }
    lua_insert(L, function);
    lua_call(L, arguments, LUA_MULTRET);
    if (lua_gettop(L) == function) {
        writes_check(L, function, warn);
    }
    lua_remove(L, function);
    if (results != LUA_MULTRET) {
        lua_settop(L, function + results - 1);
    }
}

const char *writes_push_memo(lua_State *L, int function)
{
    error_need_stack(L, 2 * LUA_MINSTACK);
    lua_newtable(L);
    lua_pushnil(L);
    struct watch watch = {L, lua_gettop(L) - 1, lua_gettop(L)};
    int helper = watch.met + 1;
    lua_pushvalue(L, function);
    for (lua_Integer due = 0;; lua_rawgeti(L, watch.list, due--)) {
        const struct record *record = record_of_copy(L, helper);
        const char *name;
        for (int i = 1;
             !(record && record->flags & IN_MODULE) && (name = lua_getupvalue(L, helper, i));
             i++, lua_settop(L, helper)) {
            bool found = false;
            if (lua_istable(L, -1)) {
                each_table(&watch, find_change, &found);
            } else if (lua_isfunction(L, -1) && !lua_iscfunction(L, -1) &&
                       raw_lookup(L, watch.list, helper + 1) == LUA_TNIL) {
                lua_pushboolean(L, true);
                raw_store(L, watch.list, helper + 1);
                lua_pushvalue(L, helper + 1);
                lua_rawseti(L, watch.list, ++due);
            }
            if (found) {
                return lua_pushstring(L, name);
            }
        }
        lua_pop(L, 1);
        if (due == 0) {
            return NULL;
        }
    }
}
