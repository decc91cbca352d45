#include "stdlib/replace.h"

#include "base/append.h"
#include "base/console.h"
#include "names/identity.h"
#include "parcel/output_file.h"
#include "stdlib/library.h"
#include "value/lua_versions.h"

#include <errno.h>
#include <lualib.h>
#include <string.h>

/* Workers block SIGPIPE, and few programs check what print or write returns. A task that does check
 * gets to see the first failure. */
static void check_stdout(lua_State *L, int error, bool returns_errors)
{
    if (error != EPIPE || !guard_current) {
        return;
    }
    if (!returns_errors || library_current()->saw_broken_pipe) {
        luaL_error(L, "cannot write to stdout: %s", strerror(EPIPE));
    }
    library_current()->saw_broken_pipe = true;
}

static int base_print(lua_State *L)
{
    int count = lua_gettop(L);
    luaL_Buffer line;
    luaL_buffinit(L, &line);
    for (int i = 1; i <= count; i++) {
        if (i > 1) {
            luaL_addchar(&line, '\t');
        }
        luaL_tolstring(L, i, NULL);
        luaL_addvalue(&line);
    }
    luaL_addchar(&line, '\n');
    check_stdout(L, sink_write(&stdout_sink, luaL_buffaddr(&line), luaL_bufflen(&line), true),
                 false);
    return 0;
}

static FILE *open_stream_at(lua_State *L, int index)
{
    const luaL_Stream *stream = luaL_testudata(L, index, LUA_FILEHANDLE);
    return stream && stream->closef ? stream->f : NULL;
}

/* Without `joined`, it flushes stdout. */
static int push_written(lua_State *L, FILE *file, int file_index, const struct joined *joined)
{
    const char *text = joined ? joined->text : "";
    size_t size = joined ? joined->size : 0;
    size_t written = 0;
    int error;
    if (file == stdout) {
        check_stdout(L, error = sink_write(&stdout_sink, text, size, !joined), true);
    } else if (file == stderr) {
        error = console_write(file, text, size) ? 0 : errno;
    } else {
        error = (written = append_write(file, text, size)) == size ? 0 : errno;
    }
    if (joined) {
        check_joined(L, joined);
    }
    errno = error;
    return error ? push_write_failure(L, written) : (lua_pushvalue(L, file_index), 1);
}

static int file_write(lua_State *L)
{
    if (!open_stream_at(L, 1)) {
        return handle_at(L, 1) ? output_file_write(L) : library_call_replaced(L);
    }
    struct joined joined;
    join_written(L, 2, &joined);
    FILE *file = open_stream_at(L, 1); /* a finalizer may have closed it */
    return file ? push_written(L, file, 1, &joined) : library_call_replaced(L);
}

static int file_flush(lua_State *L)
{
    if (open_stream_at(L, 1) == stdout) {
        return push_written(L, stdout, 1, NULL);
    }
    return handle_at(L, 1) ? output_file_flush(L) : library_call_replaced(L);
}

/* True, with it as the first argument, if the default output is not this state's own. */
static bool takes_other_output(lua_State *L)
{
    bool is_other = state_slot_push(L, DEFAULT_OUTPUT) != LUA_TNIL;
    lua_insert(L, is_other ? 1 : -1);
    lua_pop(L, !is_other);
    return is_other;
}

static int io_write(lua_State *L)
{
    if (takes_other_output(L)) {
        return output_file_write(L);
    }
    struct joined joined;
    join_written(L, 1, &joined);
    lua_getfield(L, LUA_REGISTRYINDEX, "_IO_output");
    FILE *file = open_stream_at(L, -1);
    return file ? push_written(L, file, lua_gettop(L), &joined) : library_call_replaced(L);
}

static int io_flush(lua_State *L)
{
    if (takes_other_output(L)) {
        return output_file_flush(L);
    }
    lua_getfield(L, LUA_REGISTRYINDEX, "_IO_output");
    return open_stream_at(L, -1) == stdout ? push_written(L, stdout, lua_gettop(L), NULL)
                                           : library_call_replaced(L);
}

static int close_appended(lua_State *L)
{
    const luaL_Stream *stream = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    return luaL_fileresult(L, append_close(stream->f) == 0, NULL);
}

int output_open(lua_State *L)
{
    bool appends = lua_type(L, 2) == LUA_TSTRING && *lua_tostring(L, 2) == 'a';
    int results = library_call_replaced(L);
    FILE *file = appends ? open_stream_at(L, -1) : NULL;
    if (file) {
        append_by_lines(file);
        ((luaL_Stream *)lua_touserdata(L, -1))->closef = close_appended;
    }
    return results;
}

/* The child flushes stdout as it ends, and must not repeat what other tasks have written. */
static void flush_before_fork(void)
{
    if (guard_current) {
        fflush(stdout);
    }
}

static void watch_forks(void)
{
    pthread_atfork(flush_before_fork, NULL, NULL);
}

void output_install(lua_State *L)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    library_replace(L, LUA_GNAME, (const luaL_Reg[]){{"print", base_print}, {NULL, NULL}}, false);
    library_replace(L, LUA_IOLIBNAME,
                    (const luaL_Reg[]){{"write", io_write}, {"flush", io_flush}, {NULL, NULL}},
                    true);
    library_replace(L, LUA_FILEHANDLE,
                    (const luaL_Reg[]){{"write", file_write}, {"flush", file_flush}, {NULL, NULL}},
                    true);
}
