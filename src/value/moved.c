#include "value/moved.h"

#include "base/refcount.h"
#include "value/error.h"
#include "value/handle.h"
#include "value/paths.h"

#include <stdlib.h>
#include <unistd.h>

/* A file or a socket moves as the bytes of its userdata, so its buffer and settings go with it.
 * LuaSocket's starts with the descriptor, and soon after has three pointers into itself. */
enum { SELF_POINTERS = 3, SOCKET_HEADER_WORDS = 16 };

struct moved {
    atomic_uint references;
    atomic_uint parcels;
    atomic_bool is_gone; /* delivered, or closed */
    char type[32];       /* its metatable's name */
    const char *module;  /* NULL for a file */
    uintptr_t address;   /* of the userdata that it was */
    size_t size;
    _Alignas(void *) char bytes[];
};

static void close_if_here(struct moved *moved)
{
    if (atomic_exchange(&moved->is_gone, true)) {
        return;
    }
    if (moved->module) {
        close(*(int *)moved->bytes);
    } else {
        fclose(((luaL_Stream *)moved->bytes)->f);
    }
}

static void release(void *object)
{
    struct moved *moved = object;
    if (refcount_drop(&moved->references)) {
        close_if_here(moved);
        free(moved);
    }
}

static void load(void *object)
{
    struct moved *moved = object;
    refcount_add(&moved->references);
    refcount_add(&moved->parcels);
}

/* The peer must not wait until the sender's wrapper is collected. */
static void unload(void *object, bool was_sent)
{
    struct moved *moved = object;
    if (refcount_drop(&moved->parcels) && was_sent) {
        close_if_here(moved);
    }
    release(moved);
}

/* Points those that pointed into `from` into `to`, and returns how many there were. */
static int relocate(char *bytes, size_t size, uintptr_t from, uintptr_t to)
{
    int found = 0;
    for (size_t word = 1; word < SOCKET_HEADER_WORDS && found < SELF_POINTERS; word++) {
        uintptr_t pointer;
        memcpy(&pointer, bytes + word * sizeof pointer, sizeof pointer);
        if (pointer - from < size) {
            pointer += to - from;
            memcpy(bytes + word * sizeof pointer, &pointer, sizeof pointer);
            found++;
        }
    }
    return found;
}

static void deliver(lua_State *L, void *object)
{
    struct moved *moved = object;
    if (moved->module && luaL_getmetatable(L, moved->type) == LUA_TNIL) {
        paths_require(L, moved->module, NULL);
        lua_pop(L, 1);
    }
    lua_pop(L, moved->module != NULL);
    char *bytes = lua_newuserdatauv(L, moved->size, 1);
    if (luaL_getmetatable(L, moved->type) != LUA_TTABLE) {
        error_raise(L, OUTCOME_TRANSFER, "a moved %s cannot arrive: this state has no such type",
                    moved->type);
    }
    if (atomic_exchange(&moved->is_gone, true)) {
        error_raise(L, OUTCOME_TRANSFER,
                    "a moved %s can be delivered only once, and this one is gone",
                    moved->module ? "socket" : "file");
    }
    memcpy(bytes, moved->bytes, moved->size);
    if (moved->module) {
        relocate(bytes, moved->size, moved->address, (uintptr_t)bytes);
    }
    lua_setmetatable(L, -2);
}

static const char *module_of(const void *moved)
{
    return ((const struct moved *)moved)->module;
}

static const struct handle_type moved_type = {.name = "tidepool.moved",
                                              .retain = load,
                                              .release = release,
                                              .deliver = deliver,
                                              .unload = unload,
                                              .module = module_of};

static void check_file(lua_State *L, const luaL_Stream *stream)
{
    luaL_argcheck(L, stream->closef, 1, "the file is closed");
    luaL_argcheck(L, stream->f != stdin && stream->f != stdout && stream->f != stderr, 1,
                  "a standard stream travels as it is");
    luaL_argcheck(L, lua_rawlen(L, 1) == sizeof *stream, 1,
                  "a command's pipe stays with whoever started it");
}

/* Returns its module. */
static const char *check_socket(lua_State *L, const char *type)
{
    bool is_tcp = strncmp(type, "tcp{", 4) == 0;
    luaL_argexpected(
        L, is_tcp || strncmp(type, "unixstream{", 11) == 0 || strncmp(type, "unix{", 5) == 0, 1,
        "a file, or a TCP or Unix stream socket of LuaSocket");
    lua_getfield(L, 1, "getfd");
    lua_pushvalue(L, 1);
    lua_call(L, 1, 1);
    lua_Number descriptor = lua_tonumber(L, -1);
    luaL_argcheck(L, descriptor >= 0, 1, "the socket is not open");
    char *bytes = lua_touserdata(L, 1);
    size_t size = lua_rawlen(L, 1);
    luaL_argcheck(L,
                  size > SOCKET_HEADER_WORDS * sizeof(void *) && *(int *)bytes == descriptor &&
                      relocate(bytes, size, (uintptr_t)bytes, (uintptr_t)bytes) == SELF_POINTERS,
                  1, "this version of LuaSocket cannot be moved");
    return is_tcp ? "socket" : "socket.unix";
}

int moved_move(lua_State *L)
{
    lua_settop(L, 1);
    luaL_Stream *stream = luaL_testudata(L, 1, LUA_FILEHANDLE);
    bool is_named =
        lua_type(L, 1) == LUA_TUSERDATA && luaL_getmetafield(L, 1, "__name") == LUA_TSTRING;
    const char *type = is_named ? lua_tostring(L, -1) : "";
    if (stream) {
        check_file(L, stream);
    }
    const char *module = stream ? NULL : check_socket(L, type);
    size_t size = lua_rawlen(L, 1);
    struct handle *handle = handle_new(L, &moved_type);
    struct moved *moved = handle_hold(L, handle, malloc(sizeof *moved + size));
    char *bytes = lua_touserdata(L, 1);
    *moved = (struct moved){
        .references = 1, .module = module, .address = (uintptr_t)bytes, .size = size};
    snprintf(moved->type, sizeof moved->type, "%s", stream ? LUA_FILEHANDLE : type);
    memcpy(moved->bytes, bytes, size);
    if (stream) {
        stream->closef = NULL;
    } else {
        *(int *)bytes = -1;
    }
    return 1;
}
