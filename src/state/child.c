#include "state/child.h"

#include "state/guard.h"
#include "state/library.h"

#include <errno.h>
#include <lualib.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

/* Listed in the guard from its start until just before it is reaped, so its id cannot be reused.
 * Not part of a userdata, which Lua may free without its finalizer. */
struct child {
    struct child *_Atomic next;
    pid_t id;
};

struct pipeline {
    luaL_Stream stream;
    struct child *child;
};

void children_kill(struct guard *guard)
{
    for (const struct child *child = guard->children; child; child = child->next) {
        kill(-child->id, SIGKILL);
    }
}

void children_forget(struct guard *guard)
{
    for (struct child *child; (child = guard->children); free(child)) {
        guard->children = child->next;
    }
}

static int spawn_shell(pid_t *id, const char *command, const posix_spawn_file_actions_t *actions)
{
    posix_spawnattr_t attributes;
    int error = posix_spawnattr_init(&attributes);
    if (error) {
        return error;
    }
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigfillset(&signals);
    sigdelset(&signals, SIGHUP); /* nohup holds for children too */
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF |
                                              POSIX_SPAWN_SETPGROUP);
    char *arguments[] = {"sh", "-c", (char *)command, NULL};
    error = posix_spawn(id, "/bin/sh", actions, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* Sets errno on failure. */
static struct child *start(const char *command, const posix_spawn_file_actions_t *actions)
{
    struct child *child = malloc(sizeof *child);
    int error = child ? spawn_shell(&child->id, command, actions) : ENOMEM;
    if (error) {
        free(child);
        errno = error;
        return NULL;
    }
    child->next = guard_current->children;
    guard_current->children = child;
    guard_interrupt(); /* the signal may have come before the child was listed */
    return child;
}

/* During clean-up no signal will come, so the deadline is watched here. */
static void await_exit(const struct child *child)
{
    const struct guard *guard = guard_current;
    for (;;) {
        bool polls = guard_is_cleaning_up(guard);
        siginfo_t info = {0};
        int result =
            waitid(P_PID, (id_t)child->id, &info, WEXITED | WNOWAIT | (polls ? WNOHANG : 0));
        if (result == 0 ? info.si_pid != 0 : errno != EINTR) {
            return;
        }
        if (polls && task_must_stop(guard->task)) {
            kill(-child->id, SIGKILL);
        }
        nanosleep(&(struct timespec){.tv_nsec = 200 * MICROSECOND}, NULL);
    }
}

static int finish(lua_State *L, struct child *child)
{
    await_exit(child);
    struct child *_Atomic *link = &guard_current->children;
    while (*link != child) {
        link = &(*link)->next;
    }
    *link = child->next;
    pid_t id = child->id;
    free(child);
    int status = -1;
    errno = 0;
    waitpid(id, &status, 0);
    return luaL_execresult(L, status);
}

static int os_execute(lua_State *L)
{
    const char *command = luaL_optstring(L, 1, NULL);
    if (!command) {
        lua_pushboolean(L, access("/bin/sh", X_OK) == 0);
        return 1;
    }
    struct child *child = start(command, NULL);
    return child ? finish(L, child) : luaL_fileresult(L, false, NULL);
}

static int close_pipeline(lua_State *L)
{
    struct pipeline *pipeline = luaL_checkudata(L, 1, LUA_FILEHANDLE);
    fclose(pipeline->stream.f);
    return finish(L, pipeline->child);
}

static bool start_piped(struct pipeline *pipeline, const char *command, int child_end, int target)
{
    posix_spawn_file_actions_t actions;
    if ((errno = posix_spawn_file_actions_init(&actions)) != 0) {
        return false;
    }
    bool started = (errno = posix_spawn_file_actions_adddup2(&actions, child_end, target)) == 0 &&
                   (pipeline->child = start(command, &actions));
    posix_spawn_file_actions_destroy(&actions);
    return started;
}

static int io_popen(lua_State *L)
{
    const char *command = luaL_checkstring(L, 1);
    const char *mode = luaL_optstring(L, 2, "r");
    bool reads = strcmp(mode, "r") == 0;
    luaL_argcheck(L, reads || strcmp(mode, "w") == 0, 2, "invalid mode");
    struct pipeline *pipeline = lua_newuserdatauv(L, sizeof *pipeline, 0);
    pipeline->stream = (luaL_Stream){0};
    luaL_setmetatable(L, LUA_FILEHANDLE);

    /* Not every stream, as Lua does: that would wait for any task that is reading one. */
    fflush(stdout);
    int ends[2];
    if (!platform_pipe(ends)) {
        return luaL_fileresult(L, false, command);
    }
    FILE *file = fdopen(ends[!reads], mode);
    bool started =
        file && start_piped(pipeline, command, ends[reads], reads ? STDOUT_FILENO : STDIN_FILENO);
    int error = errno;
    close(ends[reads]);
    if (started) {
        pipeline->stream = (luaL_Stream){file, close_pipeline};
        return 1;
    }
    if (file) {
        fclose(file);
    } else {
        close(ends[!reads]);
    }
    errno = error;
    return luaL_fileresult(L, false, command);
}

void child_install(lua_State *L)
{
    static const luaL_Reg os[] = {{"execute", os_execute}, {NULL, NULL}};
    static const luaL_Reg io[] = {{"popen", io_popen}, {NULL, NULL}};
    library_replace(L, LUA_OSLIBNAME, os, false);
    library_replace(L, LUA_IOLIBNAME, io, false);
}
