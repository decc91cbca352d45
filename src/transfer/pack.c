/* The walk that turns Lua values into bytes. */
#include "transfer/homes.h"

#include "transfer/code.h"
#include "transfer/layout.h"
#include "transfer/module_index.h"
#include "transfer/output_file.h"
#include "transfer/packer.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

void pack_refuse(struct packer *packer, int index, const char *what, const char *hint)
{
    if (!lua_istable(packer->L, packer->walk.rebuilt)) {
        packer->walk.rebuilt = 0;
    }
    refuse_value(packer->L, &packer->walk, index, what, hint);
}

static _Noreturn void refuse_to_leave(struct packer *packer, int index, const char *what)
{
    pack_refuse(
        packer, index, what,
        ": only plain data, channels and shared tables leave a sandbox; give what it is made from");
}

/* Offsets may be patched only while every write has succeeded. */
static char *written(struct packer *packer, size_t offset)
{
    if (packer->out.failed) {
        error_raise_memory(packer->L);
    }
    return packer->out.data + offset;
}

static void pack_add_flags(struct packer *packer, size_t offset, unsigned flags)
{
    *(unsigned char *)written(packer, offset) |= (unsigned char)flags;
}

static uint32_t attach(struct packer *packer, const struct handle_type *type, void *object)
{
    return attachments_add(packer->L, &packer->attachments, type, object);
}

static bool is_for_a_task(const struct packer *packer)
{
    return packer->walk.sending->route >= TO_TASK;
}

static bool describes_classes(const struct packer *packer)
{
    return is_for_a_task(packer) || packer->describes_classes;
}

static void defer(struct packer *packer, int index)
{
    ensure_table(packer->L, packer->backlog, 0, 0);
    lua_pushvalue(packer->L, index);
    lua_rawseti(packer->L, packer->backlog, ++packer->backlog_length);
}

static void pack_table_body(struct packer *packer, int table, size_t offset)
{
    lua_State *L = packer->L;
    uint32_t counts[2] = {0, 0}; /* items, pairs */
    bool is_class = false;
    lua_pushnil(L);
    int key = lua_gettop(L);
    for (; lua_next(L, table); lua_settop(L, key)) {
        int type = lua_type(L, key);
        bool is_special = false;
        if (type == LUA_TNUMBER && counts[1] == 0 && lua_tointeger(L, key) == counts[0] + 1) {
            counts[0]++;
        } else {
            counts[1]++;
            is_special = type == LUA_TSTRING && is_metamethod(L);
            is_class |= is_special;
            if (type != LUA_TSTRING ||
                !put_key_slot(&packer->keys, &packer->out, lua_topointer(L, key))) {
                pack_value(packer, key, AS_VALUE);
            }
        }
        pack_value(packer, key + 1, is_special ? AS_INDEX : AS_VALUE);
    }
    char *header = written(packer, offset);
    memcpy(header + 1, counts, sizeof counts);
    enum tag tag = *header & TAG_MASK;
    if (is_class && describes_classes(packer) && !record_of_copy(L, table) &&
        !describer_find(&packer->describer, table)) {
        describe(&packer->describer, table, false); /* so the walk will be repeated */
    }
    if (tag != TAG_ENVIRONMENT && lua_getmetatable(L, table)) {
        pack_object(packer, key, LUA_TTABLE, AS_METATABLE);
        lua_pop(L, 1);
    } else {
        put_tag(&packer->out, TAG_NIL);
    }
}

/* False if this function is the one that carries the upvalue's value, which is on top of the stack.
 */
static bool pack_join(struct packer *packer, int function, int number, size_t offset)
{
    lua_State *L = packer->L;
    const void *cell = lua_upvalueid(L, function, number);
    bool is_globals = lua_topointer(L, -1) == packer->globals;
    struct seen_entry *entry = entry_for(packer, cell);
    int owners_number = (int)(entry->place & 0xFF);
    if (entry->mark != MARK_NEW) {
        uint64_t owner = entry->place >> 8;
        pack_add_flags(packer, (size_t)owner, FLAG_SHARED);
        put_tagged(&packer->out, TAG_JOIN, &(uint8_t){(uint8_t)owners_number}, 1);
        put_tagged(&packer->out, TAG_REFERENCE, &owner, sizeof owner);
        return true;
    }
    int top = lua_gettop(L);
    uint64_t described = is_globals ? 0 : describer_find_cell(&packer->describer, cell);
    enum route route = packer->walk.sending->route;
    owners_number = described                        ? (int)(described % NUMBER_STEP)
                    : is_globals || route >= AS_COPY ? 0
                                                     : pack_push_original_with_cell(packer, cell);
    bool joins = described || (owners_number > 0 && !lua_rawequal(L, -1, function));
    if (joins) {
        put_tagged(&packer->out, TAG_JOIN, &(uint8_t){(uint8_t)owners_number}, 1);
    }
    if (described) {
        describer_note_cell_used(&packer->describer, described);
        put_numbered(&packer->out, described - (uint64_t)owners_number);
    } else if (joins) {
        pack_object(packer, top + 1, LUA_TFUNCTION, AS_VALUE);
    } else {
        entry = entry_for(packer, cell);
        entry->mark = MARK_COPIED;
        entry->place = (offset << 8 | (size_t)number) & (UINT64_MAX >> 3);
    }
    lua_settop(L, top);
    return joins;
}

static void pack_function_body(struct packer *packer, int function, size_t offset)
{
    lua_State *L = packer->L;
    /* A rebuilding function must not find one half made, so then the upvalues' contents wait. */
    int depth = packer->depth;
    packer->depth = packer->pins && depth < MAX_RECURSION ? MAX_RECURSION : depth;
    const char *name;
    for (int i = 1; (name = lua_getupvalue(L, function, i)); i++, lua_pop(L, 1)) {
        if (!pack_join(packer, function, i, offset)) {
            pack_value(packer, lua_gettop(L), strcmp(name, "_ENV") ? AS_UPVALUE : AS_ENVIRONMENT);
        }
    }
    packer->depth = depth;
}

static void pack_body(struct packer *packer, int index, int type, size_t offset)
{
    descend(packer);
    if (type == LUA_TTABLE) {
        pack_table_body(packer, index, offset);
    } else {
        pack_function_body(packer, index, offset);
    }
    packer->depth--;
}

static void pack_copy(struct packer *packer, int index, struct seen_entry *entry, enum tag tag)
{
    bool deferred = packer->depth >= MAX_RECURSION;
    size_t offset = place(packer, entry, deferred ? MARK_DEFERRED : MARK_COPIED);
    if (tag == TAG_FUNCTION) {
        put_function(packer->L, &packer->out, index,
                     attach(packer, NULL, code_of(packer->L, index)));
    } else {
        put_tagged(&packer->out, tag, (uint8_t[8]){0}, 8);
    }
    if (deferred) {
        pack_add_flags(packer, offset, FLAG_DEFERRED | FLAG_SHARED);
        defer(packer, index);
    } else {
        pack_body(packer, index, tag == TAG_FUNCTION ? LUA_TFUNCTION : LUA_TTABLE, offset);
    }
}

void pack_backlog(struct packer *packer, lua_Integer down_to)
{
    lua_State *L = packer->L;
    while (packer->backlog_length > down_to) {
        int type = lua_rawgeti(L, packer->backlog, packer->backlog_length--);
        struct seen_entry *entry = entry_for(packer, lua_topointer(L, -1));
        if (entry->mark == MARK_DEFERRED) {
            uint64_t offset = entry->place;
            entry->mark = MARK_COPIED;
            put_tagged(&packer->out, TAG_FILL, &offset, sizeof offset);
            pack_body(packer, lua_gettop(L), type, (size_t)offset);
        }
        lua_pop(L, 1);
    }
}

/* ---- What is not copied ---- */

static bool has_entry(lua_State *L, int table, int key)
{
    bool has = !lua_isnil(L, table) && raw_lookup(L, table, key) != LUA_TNIL;
    lua_pop(L, !lua_isnil(L, table));
    return has;
}

bool pack_described(struct packer *packer, int index, enum position position)
{
    uint64_t number = describe(&packer->describer, index, position == AS_ENVIRONMENT);
    place(packer, entry_for(packer, lua_topointer(packer->L, index)), MARK_OPAQUE);
    put_numbered(&packer->out, number);
    return true;
}

static bool put_named(struct packer *packer, int index, bool takes_data)
{
    size_t offset = packer->out.size;
    bool is_named =
        put_name(packer->L, &packer->out, &packer->attachments, &packer->paths, index, takes_data);
    if (is_named) {
        struct seen_entry *entry = entry_for(packer, lua_topointer(packer->L, index));
        entry->mark = MARK_OPAQUE;
        entry->place = offset & (UINT64_MAX >> 3);
    }
    return is_named;
}

static bool put_standard(struct packer *packer, int index, int type)
{
    lua_State *L = packer->L;
    bool may_be =
        packer->standard && type != LUA_TTHREAD &&
        (type != LUA_TTABLE ||
         list_find_address(packer->standard, lua_topointer(L, index), STD_REGISTRY) < STD_REGISTRY);
    int number = may_be ? standard_number_of(L, index) : 0;
    if (number) {
        describe_standard(&packer->describer, number);
        put_numbered(&packer->out, (uint64_t)number);
    }
    return number != 0;
}

/* A function's local is worth describing once it has been seen before. So is one that is not just
 * data, and might be a class to the task. */
static bool is_fresh_data(lua_State *L, int table)
{
    enum { SAMPLE = 8 };
    int top = lua_gettop(L);
    bool is_new;
    number_of(L, table, &is_new);
    int count = 0;
    is_new = is_new && !lua_getmetatable(L, table);
    for (lua_pushnil(L); is_new && count < SAMPLE && lua_next(L, table); count++, lua_pop(L, 1)) {
        is_new = !lua_isfunction(L, -1) &&
                 (lua_type(L, -2) != LUA_TSTRING || strncmp(lua_tostring(L, -2), "__", 2) != 0);
    }
    lua_settop(L, top);
    return is_new && count > 0;
}

/* An instance has a metatable that is its own __index, and needs no closer look. */
static bool is_class_at_a_glance(lua_State *L, int table)
{
    int top = lua_gettop(L);
    bool is_worth_a_look =
        lua_getmetatable(L, table) && (raw_field(L, top + 1, "__index"), !lua_rawequal(L, -1, -2));
    lua_settop(L, top);
    return is_worth_a_look && is_class_or_sentinel(L, table);
}

static bool is_known_userdata(lua_State *L, int index)
{
    if (handle_at(L, index)) {
        return false;
    }
    homes_refresh(L);
    bool is_known = known_value_push_home(L, index) != UNKNOWN_VALUE;
    lua_pop(L, 1);
    return is_known;
}

static bool has_home(lua_State *L, int index)
{
    homes_refresh(L);
    bool has = home_push(L, index) != LUA_TNIL;
    lua_pop(L, 1);
    return has;
}

static bool pack_for_a_task(struct packer *packer, int index, int type, enum position position)
{
    lua_State *L = packer->L;
    enum route route = packer->walk.sending->route;
    bool has_number = has_entry(L, packer->numbers, index);
    if (has_number && describer_find(&packer->describer, index)) {
        bool may_have_changed =
            route == AS_MAP_ITEM && !describer_is_writing(&packer->describer, index);
        return (!may_have_changed || pack_is_unchanged(packer, index, true)) &&
               pack_described(packer, index, position);
    }
    const struct record *copied_from = has_number ? record_of_copy(L, index) : NULL;
    if (copied_from && copied_from->flags & IN_MODULE) {
        return pack_described(packer, index, position);
    }
    if (has_entry(L, packer->names, index)) {
        const char *name = module_index_push_name(L, index);
        bool is_ours = name && module_is_ours(name);
        lua_pop(L, 1);
        if (name) {
            return is_ours ? put_named(packer, index, true)
                           : pack_described(packer, index, position);
        }
    }
    bool is_described;
    if (type == LUA_TTABLE) {
        bool is_direct = position == AS_UPVALUE || (packer->depth == 0 && route == AS_MAP_FUNCTION);
        is_described = position >= AS_METATABLE || route == AS_INIT ||
                       is_class_at_a_glance(L, index) ||
                       (is_direct && (route != TO_TASK || !is_fresh_data(L, index)));
        if (is_described && luaL_getmetafield(L, index, "__transfer") != LUA_TNIL) {
            lua_pop(L, 1);
            is_described = false;
        }
    } else if (type == LUA_TFUNCTION) {
        int standard =
            lua_iscfunction(L, index) && !has_home(L, index) ? standard_place_of(L, index) : 0;
        if (standard) {
            describe_standard(&packer->describer, standard);
            put_numbered(&packer->out, (uint64_t)standard);
            return true;
        }
        is_described =
            lua_iscfunction(L, index) || index != packer->reach.function || route >= AS_INIT;
    } else {
        is_described = type == LUA_TUSERDATA && !handle_at(L, index) &&
                       (placeholder_at(L, index) || is_known_userdata(L, index) ||
                        has_home(L, index) || output_file_share(L, index));
    }
    return is_described && pack_described(packer, index, position);
}

static bool pack_for_anyone(struct packer *packer, int index, int type, enum position position)
{
    lua_State *L = packer->L;
    enum route route = packer->walk.sending->route;
    bool has_number = route != AS_COPY && has_entry(L, packer->numbers, index);
    if (has_number && describer_find(&packer->describer, index)) {
        return (describer_is_writing(&packer->describer, index) ||
                pack_is_unchanged(packer, index, true)) &&
               pack_described(packer, index, position);
    }
    if (has_number && record_of_copy(L, index)) {
        return pack_as_original(packer, index, position);
    }
    if (has_entry(L, packer->names, index) &&
        put_named(packer, index,
                  position == AS_METATABLE || route == AS_RESULT || route == AS_MAP_RESULT)) {
        return true;
    }
    int standard = lua_iscfunction(L, index) ? standard_place_of(L, index) : 0;
    if (standard) {
        put_numbered(&packer->out, (uint64_t)standard);
        return true;
    }
    bool is_described =
        type == LUA_TTABLE
            ? packer->describes_classes && (position == AS_METATABLE || position == AS_INDEX ||
                                            is_class_at_a_glance(L, index))
            : type == LUA_TUSERDATA && route != AS_COPY && is_known_userdata(L, index);
    return is_described && pack_described(packer, index, position);
}

static bool pack_by_identity(struct packer *packer, int index, int type, enum position position)
{
    if (position == AS_METATABLE && error_is_metatable(packer->L, index)) {
        put_tag(&packer->out, TAG_ERROR_METATABLE);
        return true;
    }
    return !packer->walk.sending->from_sandbox && type != LUA_TSTRING &&
           (put_standard(packer, index, type) ||
            (is_for_a_task(packer) ? pack_for_a_task : pack_for_anyone)(packer, index, type,
                                                                        position));
}

/* ---- What is ---- */

static void pack_table(struct packer *packer, int index, const void *address,
                       enum position position)
{
    lua_State *L = packer->L;
    const void *metatable = NULL;
    if (lua_getmetatable(L, index)) {
        metatable = lua_topointer(L, -1);
        lua_pop(L, 1);
    }
    enum tag tag = TAG_TABLE;
    if (metatable && packer->walk.sending->from_sandbox) {
        if (error_kind(L, index) == OUTCOME_OK) {
            refuse_to_leave(packer, index, "a table with a metatable");
        }
    } else if (metatable && position == AS_ENVIRONMENT && inherits_globals(L, index)) {
        tag = TAG_ENVIRONMENT;
    } else if (metatable && metatable != packer->plain_metatable) {
        if (luaL_getmetafield(L, index, "__transfer") != LUA_TNIL) {
            pack_rebuilt(packer, index);
            return;
        }
        if (luaL_getmetafield(L, index, "__gc") != LUA_TNIL) {
            pack_refuse(packer, index, NULL, "");
        }
        packer->plain_metatable = metatable;
    }
    pack_copy(packer, index, entry_for(packer, address), tag);
}

static void pack_function(struct packer *packer, int index, const void *address)
{
    if (packer->walk.sending->from_sandbox) {
        refuse_to_leave(packer, index, NULL);
    }
    if (lua_iscfunction(packer->L, index)) {
        pack_refuse(packer, index, NULL, "");
    }
    pack_copy(packer, index, entry_for(packer, address), TAG_FUNCTION);
}

static void pack_userdata(struct packer *packer, int index, const void *address)
{
    lua_State *L = packer->L;
    const struct sending *sending = packer->walk.sending;
    const struct handle *handle = handle_at(L, index);
    const struct handle_type *type = handle ? handle->type : &output_file_type;
    bool is_handed_over = is_for_a_task(packer) || sending->route == TO_ACTOR;
    void *object = handle           ? handle_object(handle)
                   : is_handed_over ? output_file_share(L, index)
                                    : NULL;
    if (object && type->retain) {
        if (sending->to_sandbox && !type->enters_sandbox) {
            pack_refuse(packer, index, NULL,
                        type->deliver
                            ? " in a sandbox: read it in the script, and send the text"
                            : " in a sandbox: let the script use it, with `when` or a channel");
        }
        if (sending->to_process && type->crossing == CROSSES_NEVER) {
            pack_refuse(packer, index, NULL,
                        ": it cannot cross to another process; " CURE_FOR_HANDLE);
        }
        packer->met_moved |= type->deliver != NULL;
        packer->describer.reach |= REACHES_GLOBALS; /* a function may come by way of it */
        uint32_t attachment = attach(packer, type, object);
        place(packer, entry_for(packer, address), MARK_OPAQUE);
        put_tagged(&packer->out, TAG_HANDLE, &attachment, sizeof attachment);
    } else if (sending->from_sandbox) {
        refuse_to_leave(packer, index, NULL);
    } else if (luaL_getmetafield(L, index, "__transfer") != LUA_TNIL) {
        pack_rebuilt(packer, index);
    } else if (placeholder_at(L, index)) {
        error_raise(L, OUTCOME_TRANSFER, "%s", placeholder_push_reason(L, index));
    } else {
        pack_refuse(packer, index, NULL, "");
    }
}

static void pack_reference(struct packer *packer, int index, struct seen_entry entry)
{
    if (entry.mark == MARK_REBUILDING) {
        pack_refuse(packer, index, "an object",
                    ": what its __transfer returns refers back to it; let that return only what "
                    "the object is made from");
    }
    if (entry.mark == MARK_DEFERRED && packer->rebuilding > 0) {
        defer(packer, index); /* a second time, so that it is filled before the call */
    }
    pack_add_flags(packer, (size_t)entry.place, FLAG_SHARED);
    put_tagged(&packer->out, TAG_REFERENCE, &(uint64_t){entry.place}, sizeof(uint64_t));
}

void pack_object(struct packer *packer, int index, int type, enum position position)
{
    lua_State *L = packer->L;
    const void *address = lua_topointer(L, index);
    if (type == LUA_TLIGHTUSERDATA) {
        if (packer->walk.sending->to_process) {
            pack_refuse(packer, index, "a light userdata",
                        ": it cannot cross to another process; send what it points to, or use a "
                        "pool of threads");
        }
        packer->met_pointer = true;
        put_pointer(&packer->out, address);
        return;
    }
    if (address == packer->globals && !packer->walk.sending->from_sandbox) {
        bool is_passed = position != AS_ENVIRONMENT && position != AS_UPVALUE;
        packer->describer.reach |=
            REACHES_GLOBALS | (is_passed ? REACHES_ANY_GLOBAL | REACHES_ANY_MODULE : 0);
        put_tag(&packer->out, TAG_GLOBALS);
        return;
    }
    struct seen_entry *entry = entry_for(packer, address);
    if (packer->pins && entry->mark < MARK_OPAQUE) {
        lua_pushvalue(L, index);
        lua_rawseti(L, packer->pins, ++packer->pin_count);
    }
    if (entry->mark >= MARK_OPAQUE) {
        pack_reference(packer, index, *entry);
    } else if (pack_by_identity(packer, index, type, position)) {
        return;
    } else if (type == LUA_TTABLE) {
        pack_table(packer, index, address, position);
    } else if (type == LUA_TSTRING) {
        place(packer, entry, MARK_OPAQUE);
        put_string(&packer->out, lua_tostring(L, index), (size_t)lua_rawlen(L, index));
    } else if (type == LUA_TFUNCTION) {
        pack_function(packer, index, address);
    } else if (type == LUA_TUSERDATA) {
        pack_userdata(packer, index, address);
    } else {
        pack_refuse(packer, index, NULL, "");
    }
}

/* ---- Objects with __transfer ---- */

enum { MAX_REBUILD_DEPTH = 400 };

/* Calls the __transfer on top of the stack, and returns how many results replace it. */
static int call_transfer(struct packer *packer, int index)
{
    lua_State *L = packer->L;
    int first = lua_gettop(L);
    if (lua_type(L, first) < LUA_TTABLE) {
        pack_refuse(packer, index, "an object", ": make its __transfer a function");
    }
    lua_pushvalue(L, index);
    bool succeeded = error_try_call(L, 1, LUA_MULTRET);
    packer->keys.are_in_use = false; /* it may have freed one */
    int count = lua_gettop(L) - first + 1;
    error_need_stack(L, STACK_PER_LEVEL);
    if (!succeeded) {
        const char *reason = error_push_text(L, -1);
        pack_refuse(packer, index, "an object",
                    lua_pushfstring(L, ": its __transfer raised: %s", reason));
    }
    if (count == 0 || !lua_isfunction(L, first)) {
        pack_refuse(packer, index, "an object",
                    ": its __transfer must return a function first, and then the arguments from "
                    "which that makes the object");
    }
    /* For the path in an error. */
    ensure_table(L, packer->walk.rebuilt, 0, 0);
    lua_pushvalue(L, index);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushvalue(L, first + i);
        lua_rawseti(L, -2, i + 1);
    }
    lua_rawset(L, packer->walk.rebuilt);
    return count;
}

void pack_rebuilt(struct packer *packer, int index)
{
    lua_State *L = packer->L;
    const void *address = lua_topointer(L, index);
    if (!packer->pins) {
        packer->met_transfer = true;
        lua_pop(L, 1);
        return;
    }
    if (packer->depth >= MAX_REBUILD_DEPTH) {
        pack_refuse(
            packer, index, "an object",
            ": objects with __transfer are nested too deep; let the outer ones return plain data");
    }
    /* Its arguments may be tables written earlier, with parts still deferred. */
    if (packer->backlog_length > 0 && packer->depth < MAX_REBUILD_DEPTH / 2) {
        pack_backlog(packer, 0);
        lua_pop(L, 1);
        pack_object(packer, index, lua_type(L, index), AS_VALUE);
        return;
    }
    int first = lua_gettop(L);
    int count = call_transfer(packer, index);
    lua_Integer backlog_before = packer->backlog_length;
    place(packer, entry_for(packer, address), MARK_REBUILDING);
    put_tagged(&packer->out, TAG_REBUILD, &(uint32_t){(uint32_t)count}, sizeof(uint32_t));
    descend(packer);
    packer->rebuilding++;
    for (int i = 0; i < count; i++) {
        pack_value(packer, first + i, AS_VALUE);
    }
    pack_backlog(packer, backlog_before); /* the function must find its arguments whole */
    packer->rebuilding--;
    packer->depth--;
    put_tag(&packer->out, TAG_END);
    entry_for(packer, address)->mark = MARK_COPIED;
    lua_settop(L, first - 1);
}
