#include "shared/moved.h"

#include "os/append.h"
#include "os/external.h"
#include "os/platform.h"
#include "os/refcount.h"
#include "transfer/error.h"
#include "transfer/handle.h"
#include "transfer/module_index.h"
#include "transfer/output_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

/* A file or a socket moves as the bytes of its userdata, so its buffer and settings go with it.
 * LuaSocket's starts with the descriptor, and soon after has three pointers into itself. */
enum { SELF_POINTERS = 3, SOCKET_HEADER_WORDS = 16, BUFFER_SIZE = 8192 };

/* Its layout, for one that comes from another process. */
struct lua_socket {
    int descriptor;
    struct {
        void *context, *functions[3];
    } io;
    struct {
        double birthday;
        size_t sent, received;
        void *io, *timeouts;
        size_t first, last;
    } buffer;
};

struct moved {
    atomic_uint references;
    atomic_uint parcels;
    atomic_bool is_gone;  /* delivered, or closed */
    char type[32];        /* its metatable's name */
    const char *module;   /* NULL for a file */
    uintptr_t address;    /* of the userdata that it was */
    bool is_foreign;      /* a socket of another process, whose pointers mean nothing here */
    int descriptor;       /* of a file that has been made ready to cross; else -1 */
    struct buffer unread; /* likewise */
    int write_error;      /* see struct moved_form; its `close` reports it */
    size_t size;
    _Alignas(max_align_t) char bytes[];
};

atomic_int moved_count;

static void count_descriptors(int change)
{
    moved_count += change;
    external_add_descriptors(change);
}

static void close_if_here(struct moved *moved)
{
    if (atomic_exchange(&moved->is_gone, true)) {
        return;
    }
    if (moved->module || moved->descriptor >= 0) {
        close(moved->module ? *(int *)moved->bytes : moved->descriptor);
    } else {
        append_close(((luaL_Stream *)moved->bytes)->f);
    }
}

static void release(void *object)
{
    struct moved *moved = object;
    if (refcount_drop(&moved->references)) {
        close_if_here(moved);
        buffer_free(&moved->unread);
        count_descriptors(-1);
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

static int close_file(lua_State *L)
{
    const luaL_Stream *stream = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    bool is_closed = append_close(stream->f) == 0;
    if (lua_getiuservalue(L, 1, 1) == LUA_TNUMBER) {
        errno = (int)lua_tointeger(L, -1);
        is_closed = false;
    }
    return luaL_fileresult(L, is_closed, NULL);
}

/* ungetc is sure to take only one byte. So stdio reads them itself, from a pipe that stands in for
 * the file for a moment. */
static bool refill(FILE *file, const struct buffer *unread)
{
    int ends[2];
    int real = fcntl(fileno(file), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (real < 0 || !platform_pipe(ends)) {
        close(real);
        return false;
    }
    fcntl(ends[1], F_SETFL, O_NONBLOCK);
    bool is_written = write(ends[1], unread->data, unread->size) == (ssize_t)unread->size;
    close(ends[1]);
    dup2(ends[0], fileno(file));
    bool is_whole =
        is_written && ungetc(getc(file), file) != EOF && read(ends[0], &(char){0}, 1) == 0;
    dup2(real, fileno(file));
    fcntl(fileno(file), F_SETFD, FD_CLOEXEC);
    close(real);
    close(ends[0]);
    return is_whole;
}

/* Closes the descriptor if it fails. */
static bool reopen_file(struct moved *moved)
{
    static const char *const modes[] = {[O_RDONLY] = "r", [O_WRONLY] = "w", [O_RDWR] = "r+"};
    int flags = fcntl(moved->descriptor, F_GETFL);
    FILE *file =
        (flags & O_ACCMODE) <= O_RDWR ? fdopen(moved->descriptor, modes[flags & O_ACCMODE]) : NULL;
    if (!file) {
        close(moved->descriptor);
        return false;
    }
    if (flags & O_APPEND) {
        append_by_lines(file);
    }
    if (moved->unread.size > 0 && !refill(file, &moved->unread)) {
        append_close(file);
        return false;
    }
    memcpy(moved->bytes, &(luaL_Stream){file, close_file}, sizeof(luaL_Stream));
    return true;
}

/* Takes every pointer from a new socket of this process, and checks the rest against it. */
static void adopt_socket(lua_State *L, const struct moved *moved, char *bytes)
{
    module_require(L, moved->module);
    lua_getfield(L, -1, strcmp(moved->module, "socket") == 0 ? "tcp" : "stream");
    lua_call(L, 0, 1);
    const struct lua_socket *model = lua_touserdata(L, -1);
    struct lua_socket *socket = (void *)bytes;
    if (!model || lua_rawlen(L, -1) != moved->size || socket->buffer.last > BUFFER_SIZE ||
        socket->buffer.first > socket->buffer.last) {
        error_raise(L, OUTCOME_TRANSFER,
                    "a moved socket cannot arrive: LuaSocket differs here; give both sides the "
                    "same package.cpath");
    }
    socket->io = model->io;
    socket->buffer.io = model->buffer.io;
    socket->buffer.timeouts = model->buffer.timeouts;
    relocate(bytes, moved->size, (uintptr_t)model, (uintptr_t)bytes);
    lua_pop(L, 2);
}

static void deliver(lua_State *L, void *object)
{
    struct moved *moved = object;
    if (moved->module && luaL_getmetatable(L, moved->type) == LUA_TNIL) {
        module_require(L, moved->module);
        lua_pop(L, 1);
    }
    lua_pop(L, moved->module != NULL);
    char *bytes = lua_newuserdatauv(L, moved->size, 1);
    if (luaL_getmetatable(L, moved->type) != LUA_TTABLE) {
        error_raise(L, OUTCOME_TRANSFER,
                    "a moved %s cannot arrive: this state has no such type; open its library there",
                    moved->type);
    }
    if (moved->module && moved->is_foreign) {
        adopt_socket(L, moved, memcpy(bytes, moved->bytes, moved->size));
    }
    if (atomic_exchange(&moved->is_gone, true)) {
        error_raise(L, OUTCOME_TRANSFER,
                    "a moved %s can be delivered only once, and this one is gone: " CURE_FOR_GONE,
                    moved->module ? "socket" : "file");
    }
    if (moved->descriptor >= 0 && !reopen_file(moved)) {
        error_raise(L, OUTCOME_TRANSFER,
                    "a moved file cannot arrive: no memory or descriptor is left; close some "
                    "files, or raise `ulimit -n`");
    }
    if (!moved->is_foreign) {
        memcpy(bytes, moved->bytes, moved->size);
    }
    if (moved->module && !moved->is_foreign) {
        relocate(bytes, moved->size, moved->address, (uintptr_t)bytes);
    }
    lua_setmetatable(L, -2);
    if (moved->write_error) {
        lua_pushinteger(L, moved->write_error);
        lua_setiuservalue(L, -2, 1);
    }
}

const struct handle_type moved_type = {.name = "tidepool.moved",
                                       .retain = load,
                                       .release = release,
                                       .deliver = deliver,
                                       .unload = unload,
                                       .crossing = CROSSES_AS_MOVED};

static void check_file(lua_State *L, const luaL_Stream *stream)
{
    luaL_argcheck(L, stream->closef, 1, "the file is closed");
    luaL_argcheck(L, stream->f != stdin && stream->f != stdout && stream->f != stderr, 1,
                  "a standard stream travels as it is");
    luaL_argcheck(
        L, lua_rawlen(L, 1) == sizeof *stream, 1,
        "a command's pipe stays with whoever started it: send the command, or what it has given");
}

static const char *module_of_socket(const char *type)
{
    if (strncmp(type, "unixstream{", 11) == 0 || strncmp(type, "unix{", 5) == 0) {
        return "socket.unix";
    }
    return strncmp(type, "tcp{", 4) == 0 ? "socket" : NULL;
}

/* Returns its module. */
static const char *check_socket(lua_State *L, const char *type)
{
    luaL_argexpected(L, module_of_socket(type), 1,
                     "a file, or a TCP or Unix stream socket of LuaSocket");
    lua_getfield(L, 1, "getfd");
    lua_pushvalue(L, 1);
    lua_call(L, 1, 1);
    lua_Number descriptor = lua_tonumber(L, -1);
    luaL_argcheck(L, descriptor >= 0, 1, "the socket is not open");
    char *bytes = lua_touserdata(L, 1);
    size_t size = (size_t)lua_rawlen(L, 1);
    luaL_argcheck(L,
                  size > SOCKET_HEADER_WORDS * sizeof(void *) && *(int *)bytes == descriptor &&
                      relocate(bytes, size, (uintptr_t)bytes, (uintptr_t)bytes) == SELF_POINTERS,
                  1, "this version of LuaSocket cannot be moved");
    return module_of_socket(type);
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
        output_file_unshare(L, 1);
    }
    const char *module = stream ? NULL : check_socket(L, type);
    size_t size = (size_t)lua_rawlen(L, 1);
    struct handle *handle = handle_new(L, &moved_type);
    struct moved *moved = handle_hold(L, handle, malloc(sizeof *moved + size));
    char *bytes = lua_touserdata(L, 1);
    *moved = (struct moved){.references = 1,
                            .module = module,
                            .address = (uintptr_t)bytes,
                            .descriptor = -1,
                            .size = size};
    snprintf(moved->type, sizeof moved->type, "%s", stream ? LUA_FILEHANDLE : type);
    memcpy(moved->bytes, bytes, size);
    count_descriptors(1);
    if (stream) {
        lua_getiuservalue(L, 1, 1);
        moved->write_error = stream->closef == close_file ? (int)lua_tointeger(L, -1) : 0;
        lua_pop(L, 1);
        stream->closef = NULL;
    } else {
        *(int *)bytes = -1;
    }
    return 1;
}

/* Parts a file from its FILE. Where it cannot seek back over what stdio has read ahead, those bytes
 * are read out, with the descriptor replaced by one that has no more. */
static bool detach_file(struct moved *moved)
{
    FILE *file = ((luaL_Stream *)moved->bytes)->f;
    int empty = platform_open("/dev/null", O_RDONLY);
    moved->descriptor = empty < 0 ? -1 : fcntl(fileno(file), F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (moved->descriptor >= 0) {
        /* musl would drop what it has read ahead, even where it cannot seek back. */
        bool may_have_output = platform_may_need_flush(file);
        if ((may_have_output || lseek(moved->descriptor, 0, SEEK_CUR) >= 0) && fflush(file) != 0 &&
            may_have_output && errno != ESPIPE) {
            moved->write_error = errno;
        }
        dup2(empty, fileno(file));
        for (int byte; (byte = getc(file)) != EOF;) {
            buffer_append(&moved->unread, &(char){(char)byte}, 1);
        }
        append_close(file);
    }
    close(empty);
    return moved->descriptor >= 0;
}

bool moved_lend(struct moved *moved, struct moved_form *form)
{
    if (atomic_exchange(&moved->is_gone, true)) {
        return false;
    }
    if (moved->module) {
        *form = (struct moved_form){moved->type, *(int *)moved->bytes, moved->bytes, moved->size};
    } else if (moved->descriptor >= 0 || detach_file(moved)) {
        *form = (struct moved_form){moved->type, moved->descriptor, moved->unread.data,
                                    moved->unread.size, moved->write_error};
    } else {
        moved->is_gone = false;
        return false;
    }
    refcount_add(&moved->references);
    return true;
}

void moved_end_loan(struct moved *moved, bool has_crossed)
{
    if (has_crossed) {
        close(moved->module ? *(int *)moved->bytes : moved->descriptor);
    }
    moved->is_gone = has_crossed;
    release(moved);
}

struct moved *moved_adopt(const struct moved_form *form)
{
    const char *module = module_of_socket(form->type);
    size_t size = module ? form->size : sizeof(luaL_Stream);
    bool is_valid = module ? size > BUFFER_SIZE : strcmp(form->type, LUA_FILEHANDLE) == 0;
    struct moved *moved = is_valid ? calloc(1, sizeof *moved + size) : NULL;
    if (!moved) {
        return NULL;
    }
    *moved = (struct moved){1,
                            1,
                            .module = module,
                            .is_foreign = module != NULL,
                            .descriptor = module ? -1 : form->descriptor,
                            .write_error = form->write_error,
                            .size = size};
    snprintf(moved->type, sizeof moved->type, "%s", form->type);
    if (module) {
        *(int *)memcpy(moved->bytes, form->bytes, size) = form->descriptor;
    } else {
        buffer_append(&moved->unread, form->bytes, form->size);
    }
    if (moved->unread.failed) {
        free(moved);
        return NULL;
    }
    count_descriptors(1);
    return moved;
}
