/* Starts and finishes a parcel, with a walk only if its values need one. */
#include "names/classes.h"
#include "names/module_index.h"
#include "parcel/packer.h"
#include "value/code.h"

static void release_attachments(const struct buffer *attachments)
{
    for (size_t offset = 0; offset < attachments->size; offset += sizeof(struct attachment)) {
        struct attachment attachment;
        memcpy(&attachment, attachments->data + offset, sizeof attachment);
        attachment_release(attachment, false);
    }
}

static void walk(struct packer *packer)
{
    pack_need_module(packer, packer->walk.sending->module);
    for (int index = 1; index <= packer->walk.count; index++) {
        pack_value(packer, index, AS_VALUE);
    }
    pack_backlog(packer, 0);
}

static void forget_classes(struct packer *packer)
{
    packer->class_count = 0;
    lua_pushnil(packer->L);
    lua_replace(packer->L, packer->classes);
}

/* Objects are known by address, and one that __transfer makes could get that of one since freed, as
 * from a weak table. So the first walk calls none, and the second keeps all that it meets alive. */
static void walk_again(struct packer *packer)
{
    forget_classes(packer);
    release_attachments(&packer->attachments);
    packer->attachments.size = packer->out.size = packer->modules.size = packer->ranks.size = 0;
    packer->paths = NO_ATTACHMENT;
    packer->has_keys = false;
    seen_free(&packer->seen);
    seen_init(&packer->seen);
    if (packer->met_transfer) {
        lua_newtable(packer->L);
        packer->pins = lua_gettop(packer->L);
    }
    walk(packer);
}

static int pack_all(lua_State *L)
{
    struct packer *packer = lua_touserdata(L, -1);
    int count = packer->walk.count;
    error_need_stack(L, 2 * STACK_PER_LEVEL);
    lua_settop(L, count + 6);
    packer->backlog = count + 3;
    packer->walk.rebuilt = count + 4;
    packer->classes = count + 5;
    packer->surveyed = count + 6;
    module_index_push(L);
    packer->names = count + 7;
    if (packer->walk.sending->map_classes) {
        lua_rawgeti(L, count + 1, 1);
        lua_rawgeti(L, count + 1, 2);
    } else {
        classes_push_arrivals(L);
    }
    if (!lua_isnil(L, -1) && !packer->walk.sending->from_sandbox &&
        packer->walk.sending->route != TO_ITSELF) {
        packer->identities = count + 8;
        packer->digests = count + 9;
    }
    lua_pushglobaltable(L);
    packer->globals = lua_topointer(L, -1);
    walk(packer);
    if (packer->met_transfer || packer->must_walk_again) {
        walk_again(packer);
    }
    if (packer->class_count > 0) {
        pack_marks(packer);
    }
    return 0;
}

/* In protected mode, since what the packer holds must be released whatever is raised. */
static void pack_objects(lua_State *L, int count, const struct sending *sending,
                         struct parcel *parcel)
{
    char storage[512];
    struct attachment attachments[8];
    char modules[128];
    lua_Integer ranks[8];
    struct packer packer;
    error_need_stack(L, 3);
    memset(&packer, 0, offsetof(struct packer, seen));
    seen_init(&packer.seen);
    seen_init(&packer.originals);
    packer.L = L;
    packer.out = BUFFER_OVER(storage);
    packer.attachments = BUFFER_OVER(attachments);
    packer.modules = BUFFER_OVER(modules);
    packer.ranks = BUFFER_OVER(ranks);
    packer.walk =
        (struct walk){.sending = sending, .seen = &packer.seen, .first = 1, .count = count};
    packer.paths = NO_ATTACHMENT;

    if (sending->map_classes) {
        lua_pushvalue(L, sending->map_classes);
    } else {
        lua_pushnil(L);
    }
    lua_pushcfunction(L, pack_all);
    lua_insert(L, -count - 2);
    lua_pushlightuserdata(L, &packer);
    int status = lua_pcall(L, count + 2, 0, 0);

    bool has_modules = packer.modules.size > 0;
    if (has_modules) {
        buffer_append(&packer.out, packer.modules.data, packer.modules.size);
        buffer_append(&packer.out, &(uint32_t){(uint32_t)packer.modules.size}, sizeof(uint32_t));
    }
    buffer_append(&packer.out, packer.attachments.data, packer.attachments.size);
    packer.out.failed |= status != LUA_OK;
    bool sealed = parcel_seal(parcel, &packer.out, count,
                              packer.attachments.size / sizeof(struct attachment));
    if (sealed) {
        parcel->has_pointer = packer.met_pointer;
        parcel->has_modules = has_modules;
        parcel->has_effects = packer.met_transfer || packer.met_moved;
    } else {
        release_attachments(&packer.attachments);
    }
    buffer_free(&packer.modules);
    buffer_free(&packer.ranks);
    buffer_free(&packer.attachments);
    seen_free(&packer.seen);
    seen_free(&packer.originals);
    if (status != LUA_OK) {
        lua_error(L);
    }
    if (!sealed) {
        error_raise_memory(L);
    }
}

/* Writes a function that was sent before and has only scalars and the globals as upvalues. */
static struct blob *put_simple_function(lua_State *L, const struct transfer_cache *cache,
                                        struct buffer *out, int index)
{
    bool is_same_closure;
    struct blob *code = code_recall(L, cache, index, &is_same_closure);
    /* Another closure of a function that was copied may be a module's, and travel by name. */
    if (!code || !(is_same_closure || module_index_surely_lacks(L, index))) {
        return NULL;
    }
    put_tagged(out, TAG_FUNCTION, "\0\0\0\0", sizeof(uint32_t) + 1);
    int count = 0;
    for (; code && lua_getupvalue(L, index, count + 1); count++, lua_pop(L, 1)) {
        if (!put_scalar(L, out, -1, lua_type(L, -1))) {
            lua_pushglobaltable(L);
            code = lua_rawequal(L, -1, -2) ? code : NULL;
            lua_pop(L, 1);
            put_tag(out, TAG_GLOBALS);
        }
    }
    out->data[1 + sizeof(uint32_t)] = (char)count;
    return code;
}

bool parcel_pack_simple(lua_State *L, int count, struct parcel *parcel,
                        const struct transfer_cache *with_function)
{
    char storage[256];
    struct buffer out = BUFFER_OVER(storage);
    int first = with_function ? lua_gettop(L) - count + 1 : 0;
    struct attachment code = {
        NULL, with_function ? put_simple_function(L, with_function, &out, first) : NULL};
    bool simple = !with_function || code.object;
    for (int index = -count + (with_function != NULL); simple && index < 0; index++) {
        simple = put_scalar(L, &out, index, lua_type(L, index));
    }
    if (with_function) {
        buffer_append(&out, &code, sizeof code);
    }
    out.failed |= !simple;
    if (!parcel_seal(parcel, &out, count, with_function != NULL)) {
        return false;
    }
    if (with_function) {
        blob_retain(code.object);
    }
    parcel->scalar = !with_function;
    lua_pop(L, count);
    return true;
}

void parcel_pack(lua_State *L, int count, const struct sending *sending, struct parcel *parcel)
{
    NOTE_STACK(L);
    if (sending->module || !parcel_pack_simple(L, count, parcel, NULL)) {
        pack_objects(L, count, sending, parcel);
    }
    ASSERT_STACK(L, -count);
}
