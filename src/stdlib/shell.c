#include "stdlib/replace.h"

#include "guard/commands.h"
#include "guard/guard.h"

#include <errno.h>
#include <lualib.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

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
