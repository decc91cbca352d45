#include "stdlib/replace.h"

#include "base/append.h"
#include "base/console.h"
#include "stdlib/library.h"
#include "value/lua_versions.h"

#include <errno.h>
#include <fcntl.h>
#include <lualib.h>
#include <unistd.h>

static void (*on_broken_pipe)(void); /* set before any thread starts */

void output_on_broken_pipe(void (*action)(void))
{
    on_broken_pipe = action;
}

void output_note_broken_pipe(void)
{
    if (on_broken_pipe) {
        on_broken_pipe();
    }
}

/* Workers block SIGPIPE, and few programs check what print or write returns. A task that does check
 * gets to see the first failure. */
static void check_stdout(lua_State *L, bool returns_errors)
{
    if (errno != EPIPE || !guard_current) {
        return;
    }
    output_note_broken_pipe();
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
    if (!console_write(stdout, luaL_buffaddr(&line), luaL_bufflen(&line)) || fflush(stdout) != 0) {
        check_stdout(L, false);
    }
    luaL_pushresultsize(&line, 0);
    return 0;
}

/* Makes the arguments from `first` on one string. False if Lua would complain of one. */
static bool join_arguments(lua_State *L, int first)
{
    int last = lua_gettop(L);
    for (int i = first; i <= last; i++) {
        if (!lua_isstring(L, i)) {
            return false;
        }
    }
    if (last == first && lua_type(L, first) == LUA_TSTRING) {
        return true;
    }
    luaL_Buffer text;
    luaL_buffinit(L, &text);
    for (int i = first; i <= last; i++) {
        if (lua_type(L, i) == LUA_TNUMBER && !lua_isinteger(L, i)) {
            push_float_as_written(L, i);
        } else {
            lua_pushvalue(L, i);
        }
        luaL_addvalue(&text);
    }
    luaL_pushresult(&text);
    lua_insert(L, first);
    lua_settop(L, first);
    return true;
}

/* Returns how many bytes were written. */
static size_t write_text(FILE *file, const char *text, size_t size)
{
    if (file == stdout || file == stderr) {
        return console_write(file, text, size) ? size : 0;
    }
    int flags = size > LONGEST_WHOLE_LINE / 2 ? fcntl(fileno(file), F_GETFL) : -1;
    /* stdio would split it at the end of its buffer. */
    ssize_t done =
        flags >= 0 && flags & O_APPEND && fflush(file) == 0 ? write(fileno(file), text, size) : 0;
    size_t rest = size - (size_t)(done > 0 ? done : 0);
    return size - rest + fwrite(text + size - rest, 1, rest, file);
}

static FILE *open_stream_at(lua_State *L, int index)
{
    const luaL_Stream *stream = luaL_testudata(L, index, LUA_FILEHANDLE);
    return stream && stream->closef ? stream->f : NULL;
}

/* The stack holds the file and the text. */
static int write_joined(lua_State *L, FILE *file)
{
    size_t size;
    const char *text = lua_tolstring(L, 2, &size);
    size_t written = write_text(file, text, size);
    if (written == size) {
        lua_settop(L, 1);
        return 1;
    }
    if (file == stdout) {
        check_stdout(L, true);
    }
    return push_write_failure(L, written);
}

static int io_write(lua_State *L)
{
    if (join_arguments(L, 1)) {
        lua_getfield(L, LUA_REGISTRYINDEX, "_IO_output");
        FILE *file = open_stream_at(L, 2);
        if (file) {
            lua_insert(L, 1);
            return write_joined(L, file);
        }
        lua_pop(L, 1);
    }
    return library_call_replaced(L);
}

static int file_write(lua_State *L)
{
    FILE *file = open_stream_at(L, 1) && join_arguments(L, 2) ? open_stream_at(L, 1) : NULL;
    return file ? write_joined(L, file) : library_call_replaced(L);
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
    library_replace(L, LUA_IOLIBNAME, (const luaL_Reg[]){{"write", io_write}, {NULL, NULL}}, true);
    library_replace(L, LUA_FILEHANDLE, (const luaL_Reg[]){{"write", file_write}, {NULL, NULL}},
                    true);
}
