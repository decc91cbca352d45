/* Two small direct-mapped caches. The first knows a closure again; the second knows a new closure
 * of old code, which is then not stored twice, and seldom searched for among the modules. */
#include "value/code.h"

#include "base/buffer.h"
#include "value/depot.h"
#include "value/error.h"
#include "value/names.h"

#include <stdio.h>

enum { LABEL_SIZE = LUA_IDSIZE + 16 };

static int write_piece(lua_State *L, const void *piece, size_t size, void *buffer)
{
    (void)L;
    buffer_append(buffer, piece, size);
    return ((struct buffer *)buffer)->failed;
}

static const char *describe(lua_State *L, int index, char label[LABEL_SIZE])
{
    lua_Debug info;
    lua_pushvalue(L, index);
    lua_getinfo(L, ">S", &info);
    if (*info.what == 'C') {
        return "C function";
    }
    snprintf(label, LABEL_SIZE, "%s:%d", info.short_src, info.linedefined);
    return label;
}

struct blob *code_label_only(lua_State *L, int index)
{
    char label[LABEL_SIZE];
    return blob_create(describe(L, index, label), "", 0);
}

/* With a depot, returns the cached blob of the same bytes if there is one, and sets `slot`. */
static struct blob *dump(lua_State *L, const char *label, struct depot *depot, size_t *slot)
{
    char storage[1024];
    char own_label[LABEL_SIZE];
    struct buffer bytes = BUFFER_OVER(storage);
    struct blob *code = NULL;
    if (lua_dump(L, write_piece, &bytes, false) == 0 && depot) {
        *slot = hash_bytes(bytes.data, bytes.size) % CODE_SLOTS;
        struct blob *known = depot->code_by_content[*slot];
        if (known && known->size == bytes.size && !memcmp(known->bytes, bytes.data, bytes.size)) {
            code = blob_retain(known);
        }
    }
    if (!code && !bytes.failed) {
        code = blob_create(label ? label : describe(L, -1, own_label), bytes.data, bytes.size);
    }
    buffer_free(&bytes);
    return code;
}

struct blob *code_dump(lua_State *L, const char *label)
{
    return dump(L, label, NULL, NULL);
}

static void replace(struct blob **slot, struct blob *code)
{
    blob_release(*slot);
    *slot = code;
}

/* NULL, with the name pushed, if the function turns out to have one. */
static struct blob *learn(lua_State *L, int index, struct depot *depot)
{
    size_t slot = 0;
    lua_pushvalue(L, index);
    struct blob *code = dump(L, NULL, depot, &slot);
    lua_pop(L, 1);
    if (!code) {
        error_raise_memory(L);
    }
    bool is_old = code == depot->code_by_content[slot];
    replace(&depot->code_by_content[slot], code);
    /* Neither runs a finalizer, which could take the slot, unless it finds a name. */
    return (!is_old || name_is_possible(L, index)) && name_search(L, index) ? NULL : code;
}

static int closure_slot(lua_State *L, int index)
{
    return (int)(hash_mix((uintptr_t)lua_topointer(L, index)) % CODE_SLOTS);
}

struct blob *code_recall(lua_State *L, int index)
{
    int slot = closure_slot(L, index);
    const struct depot *depot = depot_push(L);
    lua_getiuservalue(L, -1, DEPOT_CLOSURES);
    lua_rawgeti(L, -1, slot + 1);
    bool known = lua_rawequal(L, -1, index);
    lua_pop(L, 3);
    return known ? depot->code_by_closure[slot] : NULL;
}

struct blob *code_or_name(lua_State *L, int index)
{
    struct blob *code = code_recall(L, index);
    if (code) {
        return code;
    }
    if (name_recall(L, index)) {
        return NULL;
    }
    if (lua_iscfunction(L, index)) {
        if (!name_search(L, index)) {
            lua_pushnil(L);
        }
        return NULL;
    }
    struct depot *depot = depot_get(L);
    int slot = closure_slot(L, index);
    code = learn(L, index, depot);
    if (code) {
        replace(&depot->code_by_closure[slot], blob_retain(code));
        depot_push(L);
        lua_getiuservalue(L, -1, DEPOT_CLOSURES);
        lua_pushvalue(L, index);
        lua_rawseti(L, -2, slot + 1);
        lua_pop(L, 2);
    }
    return code;
}
