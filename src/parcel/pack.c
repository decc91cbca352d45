/* The walk that turns Lua values into bytes. */
#include "names/load_order.h"
#include "names/module_index.h"
#include "names/names.h"
#include "names/paths.h"
#include "parcel/packer.h"
#include "value/code.h"

enum { MAX_RECURSION = 32, KEYS_PAY_FROM = 512 };

void pack_refuse(struct packer *packer, int index, const char *what, const char *hint)
{
    if (!lua_istable(packer->L, packer->walk.rebuilt)) {
        packer->walk.rebuilt = 0;
    }
    refuse_value(packer->L, &packer->walk, index, what, hint);
}

static _Noreturn void refuse_to_leave(struct packer *packer, int index, const char *what)
{
    pack_refuse(packer, index, what,
                ": only plain data, channels and shared tables leave a sandbox");
}

/* Offsets may be patched only while every write has succeeded. */
static char *written(struct packer *packer, size_t offset)
{
    if (packer->out.failed) {
        error_raise_memory(packer->L);
    }
    return packer->out.data + offset;
}

void pack_add_flags(struct packer *packer, size_t offset, unsigned flags)
{
    *(unsigned char *)written(packer, offset) |= (unsigned char)flags;
}

static uint32_t attach(struct packer *packer, const struct handle_type *type, void *object)
{
    struct attachment attachment = {type, object};
    if (!buffer_reserve(&packer->attachments, sizeof attachment)) {
        error_raise_memory(packer->L);
    }
    if (type) {
        type->retain(object);
    } else {
        blob_retain(object);
    }
    buffer_append(&packer->attachments, &attachment, sizeof attachment);
    return (uint32_t)(packer->attachments.size / sizeof attachment - 1);
}

/* Keeps the list in the order of loading. */
static void insert_module(struct packer *packer, const char *module)
{
    struct buffer *modules = &packer->modules;
    for (size_t at = 0; at < modules->size; at += strlen(modules->data + at) + 1) {
        if (strcmp(modules->data + at, module) == 0) {
            return;
        }
    }
    lua_Integer rank = load_order_rank(packer->L, module);
    size_t size = strlen(module) + 1;
    if (!buffer_reserve(modules, size) || !buffer_reserve(&packer->ranks, sizeof rank)) {
        error_raise_memory(packer->L);
    }
    lua_Integer *ranks = (lua_Integer *)packer->ranks.data;
    size_t count = packer->ranks.size / sizeof rank;
    size_t at = 0;
    size_t place = 0;
    for (; place < count && ranks[place] <= rank; place++) {
        at += strlen(modules->data + at) + 1;
    }
    memmove(ranks + place + 1, ranks + place, (count - place) * sizeof rank);
    ranks[place] = rank;
    packer->ranks.size += sizeof rank;
    memmove(modules->data + at + size, modules->data + at, modules->size - at);
    memcpy(modules->data + at, module, size);
    modules->size += size;
}

void pack_need_module(struct packer *packer, const char *module)
{
    if (!module || module_is_standard(module)) {
        return;
    }
    const struct parcel *function = packer->walk.sending->map_function;
    if (function && packer->modules.size == 0) {
        struct module_list earlier = parcel_modules(function);
        for (size_t at = 0; at < earlier.size; at += strlen(earlier.names + at) + 1) {
            insert_module(packer, earlier.names + at);
        }
    }
    insert_module(packer, module);
}

/* Pops the name. */
static void pack_name(struct packer *packer, const void *address)
{
    size_t size;
    const char *name = lua_tolstring(packer->L, -1, &size);
    pack_need_module(packer, names_module(name));
    if (packer->paths == NO_ATTACHMENT && names_need_paths(name, size)) {
        struct blob *paths = paths_current(packer->L);
        packer->paths = paths ? attach(packer, NULL, paths) : NO_ATTACHMENT;
    }
    place(packer, entry_for(packer, address), MARK_OPAQUE);
    put_tagged(&packer->out, TAG_NAME, (uint32_t[]){packer->paths, (uint32_t)size}, 8);
    buffer_append(&packer->out, name, size);
    lua_pop(packer->L, 1);
}

/* Pushes the value's names, or nil. */
static bool is_indexed(struct packer *packer, int index)
{
    lua_pushvalue(packer->L, index);
    return lua_rawget(packer->L, packer->names) != LUA_TNIL;
}

/* Pops what is_indexed pushed. */
static bool pack_if_named(struct packer *packer, int index)
{
    bool named = names_prepare(packer->L, index);
    if (named) {
        pack_name(packer, lua_topointer(packer->L, index));
    }
    return named;
}

static void defer(struct packer *packer, int index)
{
    ensure_table(packer->L, packer->backlog, 0, 0);
    lua_pushvalue(packer->L, index);
    lua_rawseti(packer->L, packer->backlog, ++packer->backlog_length);
}

/* Records repeat their keys, and the reader need not hash each again. */
static void pack_key(struct packer *packer, int index, int type)
{
    lua_State *L = packer->L;
    if (packer->out.size >= KEYS_PAY_FROM && type == LUA_TSTRING) {
        if (!packer->has_keys) {
            memset(packer->keys, 0, sizeof packer->keys);
            packer->has_keys = true;
        }
        const void *key = lua_topointer(L, index);
        uint8_t slot = (uint8_t)(hash_mix((uintptr_t)key) % KEY_SLOTS);
        bool is_old = packer->keys[slot] == key;
        put_tagged(&packer->out, is_old ? TAG_OLD_KEY : TAG_NEW_KEY, &slot, 1);
        packer->keys[slot] = key;
        if (is_old) {
            return;
        }
    }
    pack_value(packer, index, AS_VALUE);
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
        if (type == LUA_TNUMBER && counts[1] == 0 && lua_tointeger(L, key) == counts[0] + 1) {
            counts[0]++;
        } else {
            counts[1]++;
            is_class |= type == LUA_TSTRING && is_metamethod(L);
            pack_key(packer, key, type);
        }
        pack_value(packer, key + 1, AS_VALUE);
    }
    char *header = written(packer, offset);
    enum position position = (unsigned char)header[1]; /* pack_copy left it there */
    memcpy(header + 1, counts, sizeof counts);
    enum tag tag = *header & TAG_MASK;
    if (tag == TAG_TABLE && (is_class || position != AS_VALUE || counts[0] + counts[1] == 0)) {
        pack_note_class(packer, table, position, is_class);
    }
    if (tag != TAG_ENVIRONMENT && lua_getmetatable(L, table)) {
        pack_object(packer, key, LUA_TTABLE, AS_METATABLE);
        lua_pop(L, 1);
    } else {
        put_tag(&packer->out, TAG_NIL);
    }
}

/* False if this function is the one that carries the upvalue's value. */
static bool pack_join(struct packer *packer, int function, int number, size_t offset)
{
    lua_State *L = packer->L;
    const void *cell = lua_upvalueid(L, function, number);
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
    owners_number = pack_push_owner_of_upvalue(packer, cell);
    bool joins = owners_number > 0 && !lua_rawequal(L, -1, function);
    if (joins) {
        put_tagged(&packer->out, TAG_JOIN, &(uint8_t){(uint8_t)owners_number}, 1);
        pack_object(packer, top + 1, LUA_TFUNCTION, AS_VALUE);
    } else {
        entry->mark = MARK_OPAQUE;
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

/* `detail` is a function's attachment, or a table's position. */
static void pack_copy(struct packer *packer, int index, struct seen_entry *entry, enum tag tag,
                      uint64_t detail)
{
    bool deferred = packer->depth >= MAX_RECURSION;
    size_t offset = place(packer, entry, deferred ? MARK_DEFERRED : MARK_COPIED);
    if (tag == TAG_FUNCTION) {
        put_function(packer->L, &packer->out, index, (uint32_t)detail);
    } else {
        put_tagged(&packer->out, tag, (uint8_t[8]){(uint8_t)detail}, 8);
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

static int probe_for_globals(lua_State *L)
{
    lua_pushvalue(L, 1);
    for (int hops = 0; hops < MAX_RECURSION && luaL_getmetafield(L, -1, "__index"); hops++) {
        if (lua_isfunction(L, -1)) {
            lua_insert(L, -2);
            lua_pushliteral(L, LUA_GNAME);
            lua_call(L, 2, 1);
            break;
        }
        lua_pushglobaltable(L);
        if (lua_rawequal(L, -1, -2)) {
            break;
        }
        lua_pop(L, 1);
    }
    return 1;
}

static bool inherits_globals(struct packer *packer, int index)
{
    lua_State *L = packer->L;
    lua_pushcfunction(L, probe_for_globals);
    lua_pushvalue(L, index);
    bool inherits = error_try_call(L, 1, 1) && lua_topointer(L, -1) == packer->globals;
    lua_pop(L, 1);
    return inherits;
}

static bool is_class_or_sentinel(lua_State *L, int index)
{
    int top = lua_gettop(L);
    lua_pushliteral(L, "__index");
    bool found = lua_rawget(L, index) != LUA_TNIL ||
                 (lua_getmetatable(L, index) && (lua_pushnil(L), !lua_next(L, index)));
    lua_settop(L, top);
    return found;
}

/* A module's other tables are data, and are copied. */
static bool pack_named_table(struct packer *packer, int index, enum position position)
{
    lua_State *L = packer->L;
    if (is_indexed(packer, index) &&
        (position == AS_METATABLE || names_include_a_module(L) || is_class_or_sentinel(L, index))) {
        return pack_if_named(packer, index);
    }
    lua_pop(L, 1);
    return false;
}

/* True if the reader is sure to have the original, and the object has been written so. If it only
 * may have it, this writes what goes before the copy. */
static bool pack_original(struct packer *packer, int index, enum position position,
                          bool *is_returned)
{
    bool is_sure = false;
    identity known = packer->identities || packer->walk.sending->route == TO_ITSELF
                         ? pack_known_as(packer, index, position, &is_sure)
                         : 0;
    if (known && is_sure) {
        place(packer, entry_for(packer, lua_topointer(packer->L, index)), MARK_OPAQUE);
    }
    if (known) {
        put_tagged(&packer->out, is_sure ? TAG_ORIGINAL : TAG_RETURNED, &known, sizeof known);
    }
    *is_returned = known && !is_sure;
    return known && is_sure;
}

/* True if the table has been written in some other way than as a copy. */
static bool pack_special_table(struct packer *packer, int index, enum position position,
                               const void *metatable)
{
    lua_State *L = packer->L;
    bool is_returned;
    if (pack_named_table(packer, index, position) ||
        pack_original(packer, index, position, &is_returned)) {
        return true;
    }
    if (!metatable) {
        return false;
    }
    if (position == AS_ENVIRONMENT && inherits_globals(packer, index)) {
        pack_copy(packer, index, entry_for(packer, lua_topointer(L, index)), TAG_ENVIRONMENT, 0);
        return true;
    }
    if (metatable != packer->plain_metatable && !is_returned) {
        if (luaL_getmetafield(L, index, "__transfer") != LUA_TNIL) {
            pack_rebuilt(packer, index);
            return true;
        }
        if (luaL_getmetafield(L, index, "__gc") != LUA_TNIL) {
            pack_refuse(packer, index, "a table with __gc", "");
        }
        packer->plain_metatable = metatable;
    }
    return false;
}

static void pack_table(struct packer *packer, int index, const void *address,
                       enum position position)
{
    lua_State *L = packer->L;
    const void *metatable = NULL;
    if (lua_getmetatable(L, index)) {
        metatable = lua_topointer(L, -1);
        lua_pop(L, 1);
    }
    if (position == AS_METATABLE && error_is_metatable(L, index)) {
        put_tag(&packer->out, TAG_ERROR_METATABLE);
        return;
    }
    if (packer->walk.sending->from_sandbox) {
        if (metatable && error_kind(L, index) == OUTCOME_OK) {
            refuse_to_leave(packer, index, "a table with a metatable");
        }
    } else if (pack_special_table(packer, index, position, metatable)) {
        return;
    }
    pack_copy(packer, index, entry_for(packer, address), TAG_TABLE, position);
}

static void pack_function(struct packer *packer, int index, const void *address)
{
    if (packer->walk.sending->from_sandbox) {
        refuse_to_leave(packer, index, NULL);
    }
    bool is_c_function = lua_iscfunction(packer->L, index);
    if (!is_indexed(packer, index) && !is_c_function) {
        lua_pop(packer->L, 1);
    } else if (pack_if_named(packer, index)) {
        return;
    } else if (is_c_function) {
        pack_refuse(packer, index, "a C function that is in no loaded module", "");
    }
    if (!pack_original(packer, index, AS_VALUE, &(bool){0})) {
        uint32_t attachment = attach(packer, NULL, code_of(packer->L, index));
        pack_copy(packer, index, entry_for(packer, address), TAG_FUNCTION, attachment);
    }
}

static bool is_standard_stream(lua_State *L, int index)
{
    const luaL_Stream *stream = luaL_testudata(L, index, LUA_FILEHANDLE);
    return stream && (stream->f == stdin || stream->f == stdout || stream->f == stderr);
}

static void pack_userdata(struct packer *packer, int index, const void *address)
{
    lua_State *L = packer->L;
    const struct sending *sending = packer->walk.sending;
    const struct handle *handle = handle_at(L, index);
    void *object = handle ? handle_object(handle) : NULL;
    if (object && handle->type->retain) {
        if (sending->to_sandbox && !handle->type->enters_sandbox) {
            pack_refuse(packer, index, NULL, " in a sandbox");
        }
        if (sending->to_process && handle->type->crossing == CROSSES_NEVER) {
            pack_refuse(packer, index, NULL, ": it cannot cross to another process");
        }
        if (handle->type->deliver) {
            packer->met_moved = true;
            pack_need_module(packer, handle->type->module(object));
        }
        uint32_t attachment = attach(packer, handle->type, object);
        place(packer, entry_for(packer, address), MARK_OPAQUE);
        put_tagged(&packer->out, TAG_HANDLE, &attachment, sizeof attachment);
    } else if (sending->from_sandbox) {
        refuse_to_leave(packer, index, NULL);
    } else if (luaL_getmetafield(L, index, "__transfer") != LUA_TNIL) {
        pack_rebuilt(packer, index);
    } else if (!(is_indexed(packer, index) || is_standard_stream(L, index)) ||
               !pack_if_named(packer, index)) {
        pack_refuse(packer, index, NULL, "");
    }
}

static void pack_reference(struct packer *packer, int index, struct seen_entry entry)
{
    if (entry.mark == MARK_REBUILDING) {
        pack_refuse(packer, index, "an object", ": what its __transfer returns refers back to it");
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
            pack_refuse(packer, index, "a light userdata", ": it cannot cross to another process");
        }
        packer->met_pointer = true;
        put_pointer(&packer->out, address);
        return;
    }
    if (address == packer->globals && !packer->walk.sending->from_sandbox) {
        put_tag(&packer->out, TAG_GLOBALS);
        return;
    }
    struct seen_entry *entry = entry_for(packer, address);
    if (packer->pins && entry->mark < MARK_OPAQUE) {
        lua_pushvalue(L, index);
        lua_rawseti(L, packer->pins, ++packer->pin_count);
    }
    if (entry->mark >= MARK_OPAQUE) {
        bool may_be_sentinel =
            position == AS_UPVALUE && type == LUA_TTABLE && entry->mark != MARK_OPAQUE;
        pack_reference(packer, index, *entry);
        if (may_be_sentinel) { /* only now is it known to be held by name */
            pack_note_class(packer, index, position, false);
        }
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
