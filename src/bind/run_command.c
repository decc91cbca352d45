/* The C half of tidepool.run. lua/tidepool/run.lua has checked the arguments. */
#include "bind/bind.h"

#include "state/commands.h"
#include "state/guard.h"
#include "transfer/error.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

enum { WORDS = 1, INPUT, FOLDER, ADDED };

/* The list at `index` keeps the strings alive. */
static char **push_strings(lua_State *L, int index)
{
    size_t count = (size_t)lua_rawlen(L, index);
    char **strings = lua_newuserdatauv(L, (count + 1) * sizeof *strings, 0);
    for (size_t i = 0; i <= count; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, index, (lua_Integer)i + 1);
        strings[i] = (char *)lua_tostring(L, -1);
    }
    return strings;
}

static char **push_environment(lua_State *L)
{
    lua_newtable(L);
    int list = lua_gettop(L);
    lua_Integer count = 0;
    for (char **entry = environ; *entry; entry++, lua_pop(L, 1)) {
        lua_pushlstring(L, *entry, strcspn(*entry, "="));
        if (lua_rawget(L, ADDED) == LUA_TNIL) {
            lua_pushstring(L, *entry);
            lua_rawseti(L, list, ++count);
        }
    }
    for (lua_pushnil(L); lua_next(L, ADDED); lua_pop(L, 1)) {
        lua_pushfstring(L, "%s=%s", lua_tostring(L, -2), lua_tostring(L, -1));
        lua_rawseti(L, list, ++count);
    }
    return push_strings(L, list);
}

/* posix_spawnp would look in our own PATH, and not in the command's. NULL if it is nowhere. */
static const char *find_program(lua_State *L, const char *name)
{
    if (strchr(name, '/')) {
        return name;
    }
    const char *folders = getenv("PATH") ? getenv("PATH") : "/usr/bin:/bin";
    if (lua_istable(L, ADDED) && lua_getfield(L, ADDED, "PATH") == LUA_TSTRING) {
        folders = lua_tostring(L, -1);
    }
    for (const char *next = folders; next; next = strchr(next, ':'), next += next != NULL) {
        lua_pushlstring(L, next, strcspn(next, ":"));
        const char *path = lua_pushfstring(L, "%s%s/%s", *next && *next != ':' ? "" : ".",
                                           lua_tostring(L, -1), name);
        struct stat file;
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0) {
            return path;
        }
        lua_pop(L, 2);
    }
    return NULL;
}

static _Noreturn void raise_not_started(lua_State *L, const struct command_spec *spec, int error)
{
    struct label program = label_of(spec->arguments[0]);
    struct stat file;
    if (!spec->path) {
        error_raise(L, OUTCOME_ERROR, "cannot run '%s': no such program in PATH", program.text);
    }
    if (spec->folder && (stat(spec->folder, &file) != 0 || !S_ISDIR(file.st_mode))) {
        error_raise(L, OUTCOME_ERROR, "cannot run '%s': cwd '%s' is not a directory", program.text,
                    label_of(spec->folder).text);
    }
    bool lacks_interpreter = error == ENOENT && !spec->folder && stat(spec->path, &file) == 0;
    error_raise(L, error == ENOMEM ? OUTCOME_MEMORY : OUTCOME_ERROR, "cannot run '%s': %s",
                program.text,
                lacks_interpreter ? "the interpreter in its #! line does not exist, or that line "
                                    "ends in CRLF"
                                  : strerror(error));
}

static void release(void *capture)
{
    capture_close(capture);
    free(capture);
}

/* Raises if the caller must stop waiting, or if the output has outgrown its memory. */
static void check_may_go_on(lua_State *L, struct handle *handle, const struct capture *capture)
{
    struct stop_token *stop = stop_current();
    const struct buffer *output = capture->output;
    if (stop && guard_current && output[0].size + output[1].size > guard_current->allowance) {
        stop->source->request(stop, OUTCOME_MEMORY);
    }
    if (stop && stop_is_due(stop)) {
        handle_drop(handle); /* before the task's time to clean up begins */
        guard_raise(L);
    }
    if (output[0].failed || output[1].failed) {
        error_raise_memory(L);
    }
    must_wait_again(L, stop ? WAIT_DONE : WAIT_SIGNALLED, NULL);
}

static void push_result(lua_State *L, const struct capture *capture)
{
    int status = capture->status;
    if (status == -1) {
        error_raise(L, OUTCOME_ERROR, "the command's status was lost: the process ignores SIGCHLD");
    }
    lua_createtable(L, 0, 4);
    lua_pushboolean(L, WIFEXITED(status) && WEXITSTATUS(status) == 0);
    lua_setfield(L, -2, "ok");
    lua_pushinteger(L, WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
    lua_setfield(L, -2, WIFEXITED(status) ? "code" : "signal");
    for (int i = 0; i < 2; i++) {
        lua_pushlstring(L, capture->output[i].data, capture->output[i].size);
        lua_setfield(L, -2, i == 0 ? "stdout" : "stderr");
    }
}

/* (words, input, folder, variables to add) */
int core_run(lua_State *L)
{
    static const luaL_Reg metamethods[] = {{"__close", handle_close}, {NULL, NULL}};
    static const struct handle_type type = {"tidepool.command", .metamethods = metamethods,
                                            .release = release};
    check_not_sandboxed(L, "running a command");
    lua_settop(L, ADDED);
    luaL_checkstack(L, LUA_MINSTACK, NULL);
    struct command_spec spec = {.arguments = push_strings(L, WORDS),
                                .folder = lua_tostring(L, FOLDER)};
    spec.environment = lua_istable(L, ADDED) ? push_environment(L) : NULL;
    if (!(spec.path = find_program(L, spec.arguments[0]))) {
        raise_not_started(L, &spec, ENOENT);
    }
    struct handle *handle = handle_new(L, &type);
    lua_toclose(L, -1);
    struct capture *capture = handle_hold(L, handle, malloc(sizeof *capture));
    int error = capture_start(capture, &spec, lua_tostring(L, INPUT), (size_t)lua_rawlen(L, INPUT));
    if (error) {
        raise_not_started(L, &spec, error);
    }
    for (bool goes_on = true; goes_on;) {
        goes_on = capture_step(capture);
        check_may_go_on(L, handle, capture);
    }
    push_result(L, capture);
    return 1;
}
