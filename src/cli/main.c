/* The tidepool command: runs a script as `lua` does, then finishes the work that it submitted. */
#include "bind/bind.h"
#include "cli/cli.h"
#include "os/console.h"
#include "os/output.h"
#include "pool/drain.h"
#include "pool/reports.h"
#include "process/child_side.h"
#include "state/commands.h"
#include "state/replace.h"
#include "tidepool.h"
#include "transfer/error.h"

#include <errno.h>
#include <lualib.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

static struct command_line command;
static struct pool_group *script_group;
static atomic_bool has_lost_profile;
static bool was_rejected;

/* Only its own tasks can end the script's waits. */
static enum park_result wait_and_warn_if_stalled(struct thread *self)
{
    enum park_result result = stop_current()
                                  ? PARK_TIMED_OUT
                                  : group_park_until_stalled(script_group, self, 3 * SECOND / 2);
    if (result == PARK_TIMED_OUT && !stop_current()) {
        console_warn("the script is in a wait that no task can end any more, such as on a channel "
                     "that nobody closes, or in join before shutdown");
    }
    return result == PARK_TIMED_OUT ? thread_park(self, FOREVER) : result;
}

static void print_stats(struct pool_group *group)
{
    static atomic_flag printed = ATOMIC_FLAG_INIT;
    if (!group_inherited(group) && !inspect_finish_profile()) {
        has_lost_profile = true;
    }
    if (command.stats && !group_inherited(group) && !atomic_flag_test_and_set(&printed)) {
        report_pools(group);
    }
}

static int conclude(lua_State *L, int status)
{
    signals_forget_state();
    thread_self()->wait_long = NULL;
    bool cancels = (status != EXIT_SUCCESS || signals_exit_status()) && !signals_are_in_grace();
    status = host_conclude(L, status, cancels, !signals_exit_status());
    if (signals_exit_status()) {
        commands_signal(NULL, SIGKILL); /* those that a kept state still had open */
        return signals_exit_status();
    }
    return status == EXIT_SUCCESS && has_lost_profile ? EXIT_FAILURE : status;
}

static int describe_error(lua_State *L)
{
    was_rejected = error_kind(L, 1) == OUTCOME_REJECTED;
    const char *text = error_push_text(L, 1);
    if (error_kind(L, 1) != OUTCOME_OK && lua_getfield(L, 1, "index") == LUA_TNUMBER) {
        text = lua_pushfstring(L, "%s (item %I)", text, lua_tointeger(L, -1));
    }
    if (error_kind(L, 1) != OUTCOME_OK && lua_getfield(L, 1, "traceback") == LUA_TSTRING) {
        error_push_traceback(L, 1);
        if (lua_rawequal(L, -1, -2)) {
            lua_pushfstring(L, "%s\n%s", text, lua_tostring(L, -1));
        } else {
            lua_pushfstring(L, "%s\ntask's %s\nscript's %s", text, lua_tostring(L, -2),
                            lua_tostring(L, -1));
        }
    } else if (error_is_in_built_in(L)) {
        error_push_traceback(L, 1);
        lua_pushfstring(L, "%s\n%s", text, lua_tostring(L, -1));
    } else {
        luaL_traceback(L, L, text, 1);
    }
    return 1;
}

static void set_arg(lua_State *L)
{
    int zero = command.script < command.count ? command.script : 0;
    lua_createtable(L, command.count - zero - 1, zero + 1);
    for (int i = 0; i < command.count; i++) {
        lua_pushstring(L, command.words[i]);
        lua_rawseti(L, -2, i - zero);
    }
    lua_setglobal(L, "arg");
}

/* The message of a load error needs no traceback, so these return it where they could raise. */
static bool perform(lua_State *L, struct action action)
{
    if (action.option == 'W') {
        lua_warning(L, "@on", false);
        host_context_get(L)->config.shows_warnings = true;
        return true;
    }
    if (action.option == 'e') {
        if (luaL_loadbuffer(L, action.argument, strlen(action.argument), "=(command line)")) {
            return false;
        }
        lua_call(L, 0, 0);
        return true;
    }
    size_t length = strcspn(action.argument, "=");
    const char *global = lua_pushlstring(L, action.argument, length);
    lua_getglobal(L, "require");
    lua_pushstring(L, action.argument[length] ? action.argument + length + 1 : global);
    lua_call(L, 1, 1);
    lua_setglobal(L, global);
    lua_pop(L, 1);
    return true;
}

static bool run_lua_init(lua_State *L)
{
    const char *name = getenv("LUA_INIT" LUA_VERSUFFIX) ? "=LUA_INIT" LUA_VERSUFFIX : "=LUA_INIT";
    const char *code = getenv(name + 1);
    if (!code) {
        return true;
    }
    if (*code == '@' ? luaL_loadfile(L, code + 1) : luaL_loadbuffer(L, code, strlen(code), name)) {
        return false;
    }
    lua_call(L, 0, 0);
    return true;
}

static bool run_script(lua_State *L)
{
    const char *path = command.words[command.script];
    bool is_stdin = strcmp(path, "-") == 0 && strcmp(command.words[command.script - 1], "--") != 0;
    if (command.is_subcommand) {
        luaL_loadstring(L, "require 'tidepool.redis' "
                           "return debug.getregistry()['tidepool.redis'] 'command'(arg[0], ...)");
        lua_pushstring(L, command.url);
        lua_call(L, 1, 1);
    } else if (luaL_loadfile(L, is_stdin ? NULL : path) != LUA_OK) {
        return false;
    }
    int count = command.count - command.script - 1;
    luaL_checkstack(L, count, "too many arguments to the script");
    for (int i = 1; i <= count; i++) {
        lua_pushstring(L, command.words[command.script + i]);
    }
    lua_call(L, count, 0);
    return true;
}

static void end_as_lua_does(void)
{
    kill(getpid(), SIGPIPE);
}

/* Lets `require` find the tidepool.redis that was built or installed with this command. */
static void add_own_modules(lua_State *L)
{
    static const char *const folders[] = {"lua",
                                          "lib/lua/" LUA_VERSION_MAJOR "." LUA_VERSION_MINOR};
    const char *file = launch_own_file();
    int top = lua_gettop(L);
    for (size_t i = 0; i < 2 && strrchr(file, '/'); i++, lua_settop(L, top)) {
        lua_pushlstring(L, file, (size_t)(strrchr(file, '/') - file));
        const char *folder = lua_pushfstring(L, "%s/../%s", lua_tostring(L, -1), folders[i]);
        if (access(lua_pushfstring(L, "%s/tidepool/redis.so", folder), R_OK) == 0) {
            lua_getglobal(L, LUA_LOADLIBNAME);
            lua_getfield(L, -1, "cpath");
            lua_pushfstring(L, "%s;%s/?.so", lua_tostring(L, -1), folder);
            lua_setfield(L, -3, "cpath");
        }
    }
}

/* Returns nothing, or a message. */
static int run(lua_State *L)
{
    if (command.ignores_environment) {
        lua_pushboolean(L, true);
        lua_setfield(L, LUA_REGISTRYINDEX, "LUA_NOENV");
    }
    lua_warning(L, "@off", false); /* a new state of Lua 5.5 has them on */
    luaL_openlibs(L);
    output_on_broken_pipe(end_as_lua_does);
    luaL_requiref(L, "tidepool", luaopen_tidepool, false);
    output_install(L);
    library_replace(L, LUA_IOLIBNAME, (const luaL_Reg[]){{"open", output_open}, {NULL, NULL}},
                    true);
    set_arg(L);
    add_own_modules(L);

    struct host_context *context = host_context_get(L);
    context->finished = print_stats;
    context->conclude = conclude;
    context->hides_long_wait = !isatty(STDERR_FILENO);
    script_group = group_retain(context->group);
    thread_self()->wait_long = wait_and_warn_if_stalled;
    if (command.stats) {
        group_keep_history(context->group);
        context->config.measures = true;
    }
    if (!signals_watch(L, script_group, command.grace, print_stats)) {
        lua_pushliteral(
            L,
            "cannot start the thread that handles signals: too many threads, or too little memory");
        return 1;
    }
    int error = command.trace ? trace_start(command.trace, context->group) : 0;
    if (error) {
        lua_pushfstring(L, "cannot write a trace to %s: %s", command.trace, strerror(error));
        return 1;
    }
    if ((context->config.profiles = command.profile != NULL) &&
        !inspect_start_profile(command.profile)) {
        lua_pushfstring(L, "cannot write a profile to %s: %s", command.profile, strerror(errno));
        return 1;
    }
    if (!command.ignores_environment && !run_lua_init(L)) {
        return 1;
    }
    for (int i = 0; i < command.action_count; i++) {
        if (!perform(L, command.actions[i])) {
            return 1;
        }
    }
    return command.script < command.count && !run_script(L);
}

int command_main(int count, char **words, const char *script)
{
    launch_own_program(script);
    if (count == 3 && strcmp(words[1], CHILD_FLAG) == 0) {
        return child_main((int)strtol(words[2], NULL, 10));
    }
    if (count == 2 && strcmp(words[1], REAPER_FLAG) == 0) {
        return reaper_main();
    }
    struct action actions[count + 1];
    command = (struct command_line){.count = count, .words = words, .actions = actions};
    int status = command_parse(&command);
    if (status != KEEP_GOING) {
        return status;
    }
    first_process_step_aside();
    lua_State *L = luaL_newstate();
    if (!L) {
        fputs("tidepool: not enough memory\n", stderr);
        return EXIT_FAILURE;
    }
    lua_pushcfunction(L, describe_error);
    lua_pushcfunction(L, run);
    bool failed = lua_pcall(L, 0, 1, 1) != LUA_OK || !lua_isnil(L, -1);
    if (failed && (!signals_exit_status() || (signals_are_in_grace() && !was_rejected))) {
        console_warn(lua_isstring(L, -1) ? lua_tostring(L, -1) : "failed");
    }
    return conclude(L, failed ? EXIT_FAILURE : EXIT_SUCCESS);
}
