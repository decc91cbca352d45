#include "state/replace.h"

#include "os/append.h"
#include "os/console.h"
#include "state/commands.h"
#include "state/guard.h"
#include "state/library.h"
#include "transfer/identity.h"
#include "transfer/lua_versions.h"
#include "transfer/output_file.h"
#include "transfer/standard.h"

#include <errno.h>
#include <lualib.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* ---- Replacing a function ---- */

/* Pushes two values, the second of which is the library if the state has it. */
static bool push_library(lua_State *L, const char *library)
{
    bool is_methods = strcmp(library, LUA_FILEHANDLE) == 0;
    if (lua_getfield(L, LUA_REGISTRYINDEX, is_methods ? library : LUA_LOADED_TABLE) != LUA_TTABLE) {
        lua_pushnil(L);
        return false;
    }
    return lua_getfield(L, -1, is_methods ? "__index" : library) == LUA_TTABLE;
}

void library_replace(lua_State *L, const char *library, const luaL_Reg *functions, bool wraps)
{
    int which = strcmp(library, LUA_FILEHANDLE) == 0 ? STD_FILE_METHODS : 1;
    while (which != STD_FILE_METHODS && strcmp(standard_name(which), library) != 0) {
        which++;
    }
    bool is_a_scripts = state_slot_flag(L, STANDARD); /* a task's is captured afterwards */
    for (bool is_open = push_library(L, library); is_open && functions->name; functions++) {
        raw_field(L, lua_gettop(L), functions->name);
        int field = is_a_scripts ? standard_field(which, functions->name) : 0;
        if (is_a_scripts && !standard_is_stock(field, lua_tocfunction(L, -1))) {
            lua_pop(L, 1);
            continue;
        }
        lua_pop(L, !wraps);
        lua_pushcclosure(L, functions->func, wraps);
        if (is_a_scripts) {
            lua_pushvalue(L, -1);
            standard_set(L, field);
        }
        lua_setfield(L, -2, functions->name);
    }
    lua_pop(L, 2);
}

/* ---- os.execute and io.popen ---- */

struct pipeline {
    luaL_Stream stream;
    struct command *command;
};

/* Sets errno on failure. */
static struct command *start(const char *line, struct command_spec spec)
{
    spec.path = "/bin/sh";
    spec.arguments = (char *[]){"sh", "-c", (char *)line, NULL};
    spec.owner = guard_current;
    if (guard_current) {
        guard_current->has_commands = true;
    }
    struct command *command = command_start(&spec);
    if (command) {
        guard_interrupt(); /* the signal may have come before the command was listed */
    }
    return command;
}

/* During clean-up no signal will come, so the deadline is watched here. */
static int await_status(struct command *command)
{
    const struct guard *guard = guard_current;
    while (guard && guard_is_cleaning_up(guard) && !command_has_ended(command)) {
        if (stop_is_due(guard->stop)) {
            kill(-command_id(command), SIGKILL);
        }
        nanosleep(&(struct timespec){.tv_nsec = 200 * MICROSECOND}, NULL);
    }
    return command_reap(command);
}

static int os_execute(lua_State *L)
{
    const char *line = luaL_optstring(L, 1, NULL);
    if (!line) {
        lua_pushboolean(L, access("/bin/sh", X_OK) == 0);
        return 1;
    }
    struct command_spec spec = {.streams = {-1, -1, -1}};
    spec.restores_interrupts = !guard_current && commands_ignore_interrupts(true);
    struct command *command = start(line, spec);
    int status = command ? await_status(command) : -1;
    if (!guard_current) {
        int error = errno;
        commands_ignore_interrupts(false);
        errno = error;
    }
    return luaL_execresult(L, status);
}

static int close_pipeline(lua_State *L)
{
    struct pipeline *pipeline = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    fclose(pipeline->stream.f);
    return luaL_execresult(L, await_status(pipeline->command));
}

const struct command *shell_command_of(const luaL_Stream *stream)
{
    return stream->closef == close_pipeline ? ((const struct pipeline *)stream)->command : NULL;
}

/* As Lua does, so that the command finds what was written. A full pipe must not hold us up. */
static void flush_if_regular(FILE *stream)
{
    struct stat file;
    if (platform_may_need_flush(stream) && fstat(fileno(stream), &file) == 0 &&
        S_ISREG(file.st_mode)) {
        fflush(stream);
    }
}

static int io_popen(lua_State *L)
{
    const char *line = luaL_checkstring(L, 1);
    const char *mode = luaL_optstring(L, 2, "r");
    bool reads = strcmp(mode, "r") == 0;
    luaL_argcheck(L, reads || strcmp(mode, "w") == 0, 2, "invalid mode");
    struct pipeline *pipeline = lua_newuserdatauv(L, sizeof *pipeline, 0);
    pipeline->stream = (luaL_Stream){0};
    luaL_setmetatable(L, LUA_FILEHANDLE);

    fflush(stdout);
    if (!guard_current && !platform_each_idle_stream(flush_if_regular)) {
        fflush(NULL);
    }
    int ends[2];
    if (!platform_pipe(ends)) {
        return luaL_fileresult(L, false, line);
    }
    FILE *file = fdopen(ends[!reads], mode);
    struct command_spec spec = {.streams = {reads ? -1 : ends[0], reads ? ends[1] : -1, -1}};
    pipeline->command = file ? start(line, spec) : NULL;
    int error = errno;
    close(ends[reads]);
    if (pipeline->command) {
        pipeline->stream = (luaL_Stream){file, close_pipeline};
        return 1;
    }
    if (file) {
        fclose(file);
    } else {
        close(ends[!reads]);
    }
    errno = error;
    return luaL_fileresult(L, false, line);
}

void shell_install(lua_State *L)
{
    library_replace(L, LUA_OSLIBNAME, (const luaL_Reg[]){{"execute", os_execute}, {NULL, NULL}},
                    false);
    library_replace(L, LUA_IOLIBNAME, (const luaL_Reg[]){{"popen", io_popen}, {NULL, NULL}}, false);
}

/* ---- print and write ---- */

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
    bool is_short = false;
    size_t written = 0;
    int error;
    if (file == stdout) {
        check_stdout(L, error = sink_write(&stdout_sink, text, size, !joined), true);
    } else if (file == stderr) {
        error = console_write(file, text, size) ? 0 : errno;
    } else {
        written = append_write(file, text, size);
        is_short = written < size; /* musl sets no errno for a file that is open for reading */
        error = is_short ? errno : 0;
    }
    if (joined) {
        check_joined(L, joined);
    }
    errno = error;
    return error || is_short ? push_write_failure(L, written) : (lua_pushvalue(L, file_index), 1);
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
