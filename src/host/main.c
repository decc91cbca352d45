/* The tidepool command: runs a script as `lua` does, then finishes the work that it submitted. */
#include "bind/bind.h"
#include "host/command.h"
#include "host/report.h"
#include "host/signals.h"
#include "pool/trace.h"
#include "state/library.h"
#include "tidepool.h"
#include "value/error.h"

#include <lualib.h>
#include <stdlib.h>

static struct command command;
static bool has_unread_failures;

static void print_stats(struct domain *domain)
{
    static atomic_flag printed = ATOMIC_FLAG_INIT;
    if (command.stats && !domain_inherited(domain) && !atomic_flag_test_and_set(&printed)) {
        report_pools(domain);
    }
}

static void note_finished(struct domain *domain)
{
    has_unread_failures = !domain_inherited(domain) && domain_unread_count(domain) > 0;
    print_stats(domain);
}

static int cancel_everything(lua_State *L)
{
    size_t unfinished = domain_abort(anchor_ensure(L)->domain);
    if (unfinished > 0 && !signals_exit_status()) {
        fprintf(stderr, "tidepool: cancelled %zu unfinished task(s), since the script failed\n",
                unfinished);
    }
    return 0;
}

static int conclude(lua_State *L, int status)
{
    signals_forget_state();
    thread_self()->sole_waker = NULL;
    lua_sethook(L, NULL, 0, 0);
    if (status != EXIT_SUCCESS || signals_exit_status()) {
        lua_pushcfunction(L, cancel_everything);
        lua_pcall(L, 0, 0, 0);
    }
    lua_close(L);
    if (signals_exit_status()) {
        return signals_exit_status();
    }
    return status == EXIT_SUCCESS && has_unread_failures ? EXIT_FAILURE : status;
}

/* Lua's own would leave accepted work half done. */
static int os_exit(lua_State *L)
{
    int status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, 0);
    exit(conclude(L, status));
}

static int describe_error(lua_State *L)
{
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

static bool run_script(lua_State *L)
{
    const char *path = command.words[command.script];
    bool is_stdin = strcmp(path, "-") == 0 && strcmp(command.words[command.script - 1], "--") != 0;
    if (luaL_loadfile(L, is_stdin ? NULL : path) != LUA_OK) {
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

/* Returns nothing, or a message. */
static int run(lua_State *L)
{
    luaL_openlibs(L);
    output_install(L);
    library_replace(L, LUA_OSLIBNAME, (const luaL_Reg[]){{"exit", os_exit}, {NULL, NULL}}, false);
    luaL_requiref(L, "tidepool", luaopen_tidepool, false);
    set_arg(L);

    struct anchor *anchor = anchor_ensure(L);
    anchor->finished = note_finished;
    thread_self()->sole_waker = anchor->domain;
    if (command.stats) {
        domain_keep_history(anchor->domain);
    }
    signals_watch(L, anchor->domain, print_stats);
    int error = command.trace ? trace_start(command.trace, anchor->domain) : 0;
    if (error) {
        lua_pushfstring(L, "cannot write a trace to %s: %s", command.trace, strerror(error));
        return 1;
    }
    for (int i = 0; i < command.action_count; i++) {
        if (!perform(L, command.actions[i])) {
            return 1;
        }
    }
    return command.script < command.count && !run_script(L);
}

int main(int count, char **words)
{
    struct action actions[count + 1];
    command = (struct command){.count = count, .words = words, .actions = actions};
    int status = command_parse(&command);
    if (status != KEEP_GOING) {
        return status;
    }
    lua_State *L = luaL_newstate();
    if (!L) {
        fputs("tidepool: not enough memory\n", stderr);
        return EXIT_FAILURE;
    }
    lua_pushcfunction(L, describe_error);
    lua_pushcfunction(L, run);
    bool failed = lua_pcall(L, 0, 1, 1) != LUA_OK || !lua_isnil(L, -1);
    if (failed && !signals_exit_status()) {
        fprintf(stderr, "tidepool: %s\n", lua_isstring(L, -1) ? lua_tostring(L, -1) : "failed");
    }
    return conclude(L, failed ? EXIT_FAILURE : EXIT_SUCCESS);
}
