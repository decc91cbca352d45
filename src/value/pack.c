/* Lua values to bytes. */
#include "value/code.h"
#include "value/error.h"
#include "value/format.h"
#include "value/locate.h"
#include "value/names.h"
#include "value/paths.h"

enum {
    MAX_RECURSION = 32,
    MAX_REBUILD_DEPTH = 400,
    STACK_PER_LEVEL = 24,
    KEYS_PAY_FROM = 512,
    MARKING_PAYS_FROM = 512
};

/* What the place of a value says about it. */
enum position { AS_VALUE, AS_METATABLE, AS_ENVIRONMENT };

struct packer {
    lua_State *L;
    struct buffer out;
    struct buffer attachments;
    struct walk walk;
    int depth;
    int rebuilding; /* __transfer calls whose results are being written */
    int backlog;    /* stack index of the list of deferred objects; nil until needed */
    lua_Integer backlog_length;
    int index_key; /* stack index of "__index" */
    bool modules_marked, fields_marked;
    const void *globals;
    const void *plain_metatable; /* the last one seen to have no __gc or __transfer */
    uint32_t paths;
    bool has_keys;
    struct seen seen;
    const void *keys[KEY_SLOTS]; /* the string in each of the reader's slots, once `has_keys` */
};

static void pack_object(struct packer *packer, int index, int type, enum position position);
static void pack_backlog(struct packer *packer, lua_Integer down_to);

/* False for a value that has an identity. */
static inline bool put_scalar(lua_State *L, struct buffer *out, int index, int type)
{
    switch (type) {
    case LUA_TNUMBER:
        if (lua_isinteger(L, index)) {
            put_integer(out, lua_tointeger(L, index));
        } else {
            put_float(out, lua_tonumber(L, index));
        }
        return true;
    case LUA_TSTRING: {
        size_t size;
        const char *text = lua_tolstring(L, index, &size);
        if (size <= SHORT_STRING) {
            put_string(out, text, size);
        }
        return size <= SHORT_STRING;
    }
    case LUA_TNIL:
        put_tag(out, TAG_NIL);
        return true;
    case LUA_TBOOLEAN:
        put_tag(out, lua_toboolean(L, index) ? TAG_TRUE : TAG_FALSE);
        return true;
    case LUA_TLIGHTUSERDATA:
        put_pointer(out, lua_touserdata(L, index));
        return true;
    default:
        return false;
    }
}

static inline void pack_value(struct packer *packer, int index, enum position position)
{
    int type = lua_type(packer->L, index);
    if (!put_scalar(packer->L, &packer->out, index, type)) {
        pack_object(packer, index, type, position);
    }
}

static _Noreturn void refuse(struct packer *packer, int index, const char *what, const char *hint)
{
    if (!lua_istable(packer->L, packer->walk.rebuilt)) {
        packer->walk.rebuilt = 0;
    }
    refuse_value(packer->L, &packer->walk, index, what, hint);
}

static _Noreturn void refuse_to_leave(struct packer *packer, int index, const char *what)
{
    refuse(packer, index, what, ": only plain data, channels and shared tables leave a sandbox");
}

static struct sighting *sight(struct packer *packer, const void *address)
{
    struct sighting *sighting = seen_at(&packer->seen, address);
    if (!sighting || packer->out.failed) {
        error_raise_memory(packer->L);
    }
    return sighting;
}

/* Notes that what is written next stands for `sighting`. */
static size_t place(struct packer *packer, struct sighting *sighting, enum mark mark)
{
    sighting->mark = mark & 7U;
    sighting->place = packer->out.size & (UINT64_MAX >> 3);
    return packer->out.size;
}

/* Offsets may be patched only while every write has succeeded. */
static char *written(struct packer *packer, size_t offset)
{
    if (packer->out.failed) {
        error_raise_memory(packer->L);
    }
    return packer->out.data + offset;
}

static void add_flags(struct packer *packer, size_t offset, unsigned flags)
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

/* Pops the name. */
static void pack_name(struct packer *packer, const void *address)
{
    size_t size;
    const char *name = lua_tolstring(packer->L, -1, &size);
    if (packer->paths == NO_ATTACHMENT && !name_is_standard(name)) {
        struct blob *paths = paths_current(packer->L);
        packer->paths = paths ? attach(packer, NULL, paths) : NO_ATTACHMENT;
    }
    place(packer, sight(packer, address), MARK_OPAQUE);
    put_tagged(&packer->out, TAG_NAME, (uint32_t[]){packer->paths, (uint32_t)size}, 8);
    buffer_append(&packer->out, name, size);
    lua_pop(packer->L, 1);
}

static bool pack_if_named(struct packer *packer, int index)
{
    bool named = name_recall(packer->L, index) || name_search(packer->L, index);
    if (named) {
        pack_name(packer, lua_topointer(packer->L, index));
    }
    return named;
}

static void ensure_table(lua_State *L, int index)
{
    if (lua_isnil(L, index)) {
        lua_newtable(L);
        lua_replace(L, index);
    }
}

static void defer(struct packer *packer, int index)
{
    ensure_table(packer->L, packer->backlog);
    lua_pushvalue(packer->L, index);
    lua_rawseti(packer->L, packer->backlog, ++packer->backlog_length);
}

static void descend(struct packer *packer)
{
    /* A level keeps three slots, and its calls need some more for a moment. */
    if (++packer->depth > 2) {
        error_need_stack(packer->L, STACK_PER_LEVEL);
    }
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
    lua_pushnil(L);
    int key = lua_gettop(L);
    for (; lua_next(L, table); lua_settop(L, key)) {
        int type = lua_type(L, key);
        if (type == LUA_TNUMBER && counts[1] == 0 && lua_tointeger(L, key) == counts[0] + 1) {
            counts[0]++;
        } else {
            counts[1]++;
            pack_key(packer, key, type);
        }
        pack_value(packer, key + 1, AS_VALUE);
    }
    char *header = written(packer, offset);
    memcpy(header + 1, counts, sizeof counts);
    if ((*header & TAG_MASK) == TAG_TABLE && lua_getmetatable(L, table)) {
        pack_object(packer, key, LUA_TTABLE, AS_METATABLE);
        lua_pop(L, 1);
    } else {
        put_tag(&packer->out, TAG_NIL);
    }
}

static void pack_function_body(struct packer *packer, int function, size_t offset)
{
    lua_State *L = packer->L;
    const char *name;
    for (int i = 1; (name = lua_getupvalue(L, function, i)); i++, lua_pop(L, 1)) {
        struct sighting *cell = sight(packer, lua_upvalueid(L, function, i));
        if (cell->mark == MARK_NEW) {
            cell->mark = MARK_OPAQUE;
            cell->place = (offset << 8 | (size_t)i) & (UINT64_MAX >> 3);
            pack_value(packer, lua_gettop(L), strcmp(name, "_ENV") ? AS_VALUE : AS_ENVIRONMENT);
        } else {
            uint64_t owner = cell->place;
            add_flags(packer, owner >> 8, FLAG_SHARED);
            put_tagged(&packer->out, TAG_JOIN, &(uint64_t){owner >> 8}, sizeof owner);
            buffer_append(&packer->out, &(uint8_t){owner & 0xFF}, 1);
        }
    }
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

static void pack_copy(struct packer *packer, int index, struct sighting *sighting, enum tag tag,
                      uint32_t code)
{
    bool deferred = packer->depth >= MAX_RECURSION;
    size_t offset = place(packer, sighting, deferred ? MARK_DEFERRED : MARK_COPIED);
    put_tagged(&packer->out, tag, (uint32_t[]){code, 0}, tag == TAG_FUNCTION ? 4 : 8);
    if (deferred) {
        add_flags(packer, offset, FLAG_DEFERRED | FLAG_SHARED);
        defer(packer, index);
    } else {
        pack_body(packer, index, tag == TAG_FUNCTION ? LUA_TFUNCTION : LUA_TTABLE, offset);
    }
}

static void pack_backlog(struct packer *packer, lua_Integer down_to)
{
    lua_State *L = packer->L;
    while (packer->backlog_length > down_to) {
        int type = lua_rawgeti(L, packer->backlog, packer->backlog_length--);
        struct sighting *sighting = sight(packer, lua_topointer(L, -1));
        if (sighting->mark == MARK_DEFERRED) {
            uint64_t offset = sighting->place;
            sighting->mark = MARK_COPIED;
            put_tagged(&packer->out, TAG_FILL, &offset, sizeof offset);
            pack_body(packer, lua_gettop(L), type, offset);
        }
        lua_pop(L, 1);
    }
}

/* Calls the __transfer on top of the stack, and returns how many results replace it. */
static int call_transfer(struct packer *packer, int index)
{
    lua_State *L = packer->L;
    int first = lua_gettop(L);
    lua_pushvalue(L, index);
    int status = lua_pcall(L, 1, LUA_MULTRET, 0);
    packer->has_keys = false; /* it may have freed one */
    if (status == LUA_ERRMEM) {
        lua_error(L);
    }
    int count = lua_gettop(L) - first + 1;
    error_need_stack(L, STACK_PER_LEVEL);
    if (status != LUA_OK) {
        const char *reason = error_push_text(L, -1);
        refuse(packer, index, "an object",
               lua_pushfstring(L, ": its __transfer raised: %s", reason));
    }
    if (count == 0 || !lua_isfunction(L, first)) {
        refuse(packer, index, "an object", ": its __transfer must return a function");
    }
    /* Kept alive to the end, or a later object could get the address of one of them. */
    ensure_table(L, packer->walk.rebuilt);
    lua_pushvalue(L, index);
    lua_createtable(L, count, 0);
    for (int i = 0; i < count; i++) {
        lua_pushvalue(L, first + i);
        lua_rawseti(L, -2, i + 1);
    }
    lua_rawset(L, packer->walk.rebuilt);
    return count;
}

static void pack_rebuilt(struct packer *packer, int index)
{
    lua_State *L = packer->L;
    const void *address = lua_topointer(L, index);
    if (packer->depth >= MAX_REBUILD_DEPTH) {
        refuse(packer, index, "an object", ": objects with __transfer are nested too deep");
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
    place(packer, sight(packer, address), MARK_REBUILDING);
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
    sight(packer, address)->mark = MARK_COPIED;
    lua_settop(L, first - 1);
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
    int status = lua_pcall(L, 1, 1, 0);
    if (status == LUA_ERRMEM) {
        lua_error(L);
    }
    bool inherits = status == LUA_OK && lua_topointer(L, -1) == packer->globals;
    lua_pop(L, 1);
    return inherits;
}

static bool is_error_metatable(lua_State *L, int index)
{
    error_push_metatable(L);
    bool same = lua_rawequal(L, -1, index);
    lua_pop(L, 1);
    return same;
}

static bool is_class_or_sentinel(struct packer *packer, int index, bool has_metatable)
{
    lua_State *L = packer->L;
    int top = lua_gettop(L);
    lua_pushvalue(L, packer->index_key);
    bool found = lua_rawget(L, index) != LUA_TNIL || (has_metatable && !lua_next(L, index));
    lua_settop(L, top);
    return found;
}

static void mark_modules(struct packer *packer, bool fields)
{
    bool *marked = fields ? &packer->fields_marked : &packer->modules_marked;
    if (!*marked) {
        *marked = true;
        names_mark(packer->L, &packer->seen, fields);
    }
}

/* True if the table has been written in some other way than as a copy. */
static bool pack_special_table(struct packer *packer, int index, enum position position,
                               const void *metatable)
{
    lua_State *L = packer->L;
    if (position == AS_METATABLE || is_class_or_sentinel(packer, index, metatable != NULL)) {
        mark_modules(packer, true);
        if (sight(packer, lua_topointer(L, index))->mark == MARK_FIELD &&
            pack_if_named(packer, index)) {
            return true;
        }
    }
    if (!metatable) {
        return false;
    }
    if (position == AS_ENVIRONMENT && inherits_globals(packer, index)) {
        pack_copy(packer, index, sight(packer, lua_topointer(L, index)), TAG_ENVIRONMENT, 0);
        return true;
    }
    if (metatable != packer->plain_metatable) {
        if (luaL_getmetafield(L, index, "__transfer") != LUA_TNIL) {
            pack_rebuilt(packer, index);
            return true;
        }
        if (luaL_getmetafield(L, index, "__gc") != LUA_TNIL) {
            refuse(packer, index, "a table with __gc", "");
        }
        packer->plain_metatable = metatable;
    }
    return false;
}

static void pack_table(struct packer *packer, int index, struct sighting *sighting,
                       enum position position)
{
    lua_State *L = packer->L;
    const void *address = sighting->address;
    const void *metatable = NULL;
    if (lua_getmetatable(L, index)) {
        metatable = lua_topointer(L, -1);
        lua_pop(L, 1);
    } else if (packer->fields_marked && sighting->mark == MARK_NEW && position != AS_METATABLE) {
        pack_copy(packer, index, sighting, TAG_TABLE, 0);
        return;
    }
    if (packer->seen.count > MARKING_PAYS_FROM) {
        mark_modules(packer, true); /* once, rather than asking of each table if it is a class */
    }
    if (position == AS_METATABLE && is_error_metatable(L, index)) {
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
    pack_copy(packer, index, sight(packer, address), TAG_TABLE, 0);
}

static void pack_function(struct packer *packer, int index, const void *address)
{
    if (packer->walk.sending->from_sandbox) {
        refuse_to_leave(packer, index, NULL);
    }
    struct blob *code = code_or_name(packer->L, index);
    if (code) {
        uint32_t attachment = attach(packer, NULL, code);
        pack_copy(packer, index, sight(packer, address), TAG_FUNCTION, attachment);
    } else if (lua_isnil(packer->L, -1)) {
        refuse(packer, index, "a C function that is in no loaded module", "");
    } else {
        pack_name(packer, address);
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
    if (handle && handle->object && handle->type->retain) {
        if (sending->to_sandbox && !handle->type->enters_sandbox) {
            refuse(packer, index, NULL, " in a sandbox");
        }
        uint32_t attachment = attach(packer, handle->type, handle->object);
        place(packer, sight(packer, address), MARK_OPAQUE);
        put_tagged(&packer->out, TAG_HANDLE, &attachment, sizeof attachment);
    } else if (sending->from_sandbox) {
        refuse_to_leave(packer, index, NULL);
    } else if (luaL_getmetafield(L, index, "__transfer") != LUA_TNIL) {
        pack_rebuilt(packer, index);
    } else {
        mark_modules(packer, false);
        bool has_name = sight(packer, address)->mark == MARK_MODULE || is_standard_stream(L, index);
        if (!has_name || !pack_if_named(packer, index)) {
            refuse(packer, index, NULL, "");
        }
    }
}

static void pack_reference(struct packer *packer, int index, struct sighting sighting)
{
    if (sighting.mark == MARK_REBUILDING) {
        refuse(packer, index, "an object", ": what its __transfer returns refers back to it");
    }
    if (sighting.mark == MARK_DEFERRED && packer->rebuilding > 0) {
        defer(packer, index); /* a second time, so that it is filled before the call */
    }
    add_flags(packer, sighting.place, FLAG_SHARED);
    put_tagged(&packer->out, TAG_REFERENCE, &(uint64_t){sighting.place}, sizeof(uint64_t));
}

static void pack_object(struct packer *packer, int index, int type, enum position position)
{
    lua_State *L = packer->L;
    const void *address = lua_topointer(L, index);
    if (type == LUA_TTABLE && !packer->walk.sending->from_sandbox) {
        if (address == packer->globals) {
            put_tag(&packer->out, TAG_GLOBALS);
            return;
        }
        mark_modules(packer, false);
    }
    struct sighting *sighting = sight(packer, address);
    if (sighting->mark >= MARK_OPAQUE) {
        pack_reference(packer, index, *sighting);
    } else if (type == LUA_TTABLE) {
        if (sighting->mark != MARK_MODULE || !pack_if_named(packer, index)) {
            pack_table(packer, index, sighting, position);
        }
    } else if (type == LUA_TSTRING) {
        place(packer, sighting, MARK_OPAQUE);
        put_string(&packer->out, lua_tostring(L, index), lua_rawlen(L, index));
    } else if (type == LUA_TFUNCTION) {
        pack_function(packer, index, address);
    } else if (type == LUA_TUSERDATA) {
        pack_userdata(packer, index, address);
    } else {
        refuse(packer, index, NULL, "");
    }
}

static int pack_all(lua_State *L)
{
    struct packer *packer = lua_touserdata(L, -1);
    int count = packer->walk.count;
    error_need_stack(L, 2 * STACK_PER_LEVEL);
    lua_settop(L, count + 3);
    packer->backlog = count + 2;
    packer->walk.rebuilt = count + 3;
    lua_pushliteral(L, "__index");
    packer->index_key = count + 4;
    lua_pushglobaltable(L);
    packer->globals = lua_topointer(L, -1);
    for (int index = 1; index <= count; index++) {
        pack_value(packer, index, AS_VALUE);
    }
    pack_backlog(packer, 0);
    return 0;
}

static void release_attachments(const struct buffer *attachments)
{
    for (size_t offset = 0; offset < attachments->size; offset += sizeof(struct attachment)) {
        struct attachment attachment;
        memcpy(&attachment, attachments->data + offset, sizeof attachment);
        attachment_release(attachment);
    }
}

/* In protected mode, since what the packer holds must be released whatever is raised. */
static void pack_objects(lua_State *L, int count, const struct sending *sending,
                         struct parcel *parcel)
{
    char storage[512];
    struct attachment attachments[8];
    struct packer packer;
    error_need_stack(L, 2);
    memset(&packer, 0, offsetof(struct packer, seen));
    seen_init(&packer.seen);
    packer.L = L;
    packer.out = BUFFER_OVER(storage);
    packer.attachments = BUFFER_OVER(attachments);
    packer.walk =
        (struct walk){.sending = sending, .seen = &packer.seen, .first = 1, .count = count};
    packer.paths = NO_ATTACHMENT;

    lua_pushcfunction(L, pack_all);
    lua_insert(L, -count - 1);
    lua_pushlightuserdata(L, &packer);
    int status = lua_pcall(L, count + 1, 0, 0);

    buffer_append(&packer.out, packer.attachments.data, packer.attachments.size);
    packer.out.failed |= status != LUA_OK;
    bool sealed = parcel_seal(parcel, &packer.out, count,
                              packer.attachments.size / sizeof(struct attachment));
    if (!sealed) {
        release_attachments(&packer.attachments);
    }
    buffer_free(&packer.attachments);
    seen_free(&packer.seen);
    if (status != LUA_OK) {
        lua_error(L);
    }
    if (!sealed) {
        error_raise_memory(L);
    }
}

/* Writes a function that was sent before and has only scalars and the globals as upvalues. */
static struct blob *put_simple_function(lua_State *L, struct buffer *out, int index)
{
    struct blob *code = lua_checkstack(L, 3) ? code_recall(L, index) : NULL;
    put_tagged(out, TAG_FUNCTION, &(uint32_t){0}, sizeof(uint32_t));
    for (int i = 1; code && lua_getupvalue(L, index, i); i++, lua_pop(L, 1)) {
        if (!put_scalar(L, out, -1, lua_type(L, -1))) {
            lua_pushglobaltable(L);
            code = lua_rawequal(L, -1, -2) ? code : NULL;
            lua_pop(L, 1);
            put_tag(out, TAG_GLOBALS);
        }
    }
    return code;
}

bool parcel_pack_simple(lua_State *L, int count, struct parcel *parcel, bool with_function)
{
    char storage[256];
    struct buffer out = BUFFER_OVER(storage);
    int index = lua_gettop(L) - count + 1;
    struct attachment code = {NULL, with_function ? put_simple_function(L, &out, index++) : NULL};
    bool simple = !with_function || code.object;
    for (int left = count - with_function; simple && left > 0; left--, index++) {
        simple = put_scalar(L, &out, index, lua_type(L, index));
    }
    if (with_function) {
        buffer_append(&out, &code, sizeof code);
    }
    out.failed |= !simple;
    if (!parcel_seal(parcel, &out, count, with_function)) {
        return false;
    }
    blob_retain(code.object);
    parcel->scalar = !with_function;
    lua_pop(L, count);
    return true;
}

void parcel_pack(lua_State *L, int count, const struct sending *sending, struct parcel *parcel)
{
    if (!parcel_pack_simple(L, count, parcel, false)) {
        pack_objects(L, count, sending, parcel);
    }
}
