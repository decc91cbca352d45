#include "bind/bind.h"

#include "os/channel.h"
#include "os/console.h"
#include "pool/drain.h"
#include "pool/reports.h"
#include "state/arena.h"
#include "state/commands.h"
#include "state/modules.h"
#include "state/random.h"
#include "state/replace.h"
#include "state/subscriptions.h"
#include "transfer/error.h"
#include "transfer/layout.h"
#include "transfer/standard.h"

#include <lualib.h>
#include <stdlib.h>

static const char context_key;

/* Lets go of those that are closed, or closes and lets go of all. */
static void prune_signal_channels(struct host_context *context, bool closes)
{
    struct channel **channels = (struct channel **)context->signal_channels.data;
    size_t kept = 0;
    for (size_t i = 0; i < context->signal_channels.size / sizeof(struct channel *); i++) {
        if (closes && !channel_inherited(channels[i])) {
            local_channel.close(channels[i], NULL);
        }
        if (channel_inherited(channels[i]) || channel_is_closed(channels[i])) {
            channel_release(channels[i]);
        } else {
            channels[kept++] = channels[i];
        }
    }
    context->signal_channels.size = kept * sizeof(struct channel *);
}

void host_context_keep_signals(struct host_context *context, struct channel *channel)
{
    prune_signal_channels(context, false);
    channel_retain(channel);
    buffer_append(&context->signal_channels, &channel, sizeof(struct channel *));
}

/* Older than every handle, so it runs after theirs. */
static int finalize(lua_State *L)
{
    struct host_context *context = lua_touserdata(L, lua_upvalueindex(1));
    transfer_cache_close(L);
    if (context->group) {
        subscriptions_renew(); /* lua5.4 has reset SIGINT by now */
        commands_renew_forwarding();
        group_finish(context->group, !context->hides_long_wait);
        prune_signal_channels(context, true);
        buffer_free(&context->signal_channels);
        subscriptions_join_unused_thread();
        unread_report(context->group);
        if (context->finished) {
            context->finished(context->group);
        }
        group_dissolve(context->group);
        context->group = NULL;
    }
    return 0;
}

static struct host_context *find(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &context_key);
    struct host_context *context = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return context;
}

int host_conclude(lua_State *L, int status, bool cancels, bool says_so)
{
    const struct host_context *context = find(L);
    struct pool_group *group = context && context->group && !group_inherited(context->group)
                                   ? group_retain(context->group)
                                   : NULL;
    size_t unfinished = group && cancels ? group_abort(group) : 0;
    if (unfinished > 0 && says_so) {
        char message[128];
        snprintf(message, sizeof message,
                 "cancelled %zu unfinished task(s), since the script failed", unfinished);
        group_warn(group, message);
    }
    lua_sethook(L, NULL, 0, 0);
    lua_close(L);
    if (group) {
        status = status == EXIT_SUCCESS && group_unread_count(group) > 0 ? EXIT_FAILURE : status;
        group_release(group);
    }
    return status;
}

/* Lua's own would leave accepted work half done. */
static int os_exit(lua_State *L)
{
    int status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, 0);
    const struct host_context *context = find(L);
    exit(context && context->conclude ? context->conclude(L, status)
                                      : host_conclude(L, status, status != EXIT_SUCCESS, true));
}

static struct host_context *create(lua_State *L)
{
    if (!layout_is_as_known(L)) {
        luaL_error(L, "tidepool does not know how this Lua lays out its objects: use a release of "
                      "Lua 5.4 or 5.5 as it is published");
    }
    standard_capture(L, false);
    state_slot_set_flag(L, IS_LASTING, true);
    random_install_in_script(L);
    modules_watch(L);
    shell_install(L);
    library_replace(L, LUA_OSLIBNAME, (const luaL_Reg[]){{"exit", os_exit}, {NULL, NULL}}, false);
    struct host_context *context = lua_newuserdatauv(L, sizeof *context, 0);
    *context = (struct host_context){0};
    lua_createtable(L, 0, 1);
    lua_pushlightuserdata(L, context);
    lua_pushcclosure(L, finalize, 1);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &context_key);
    return context;
}

bool is_task_state(lua_State *L)
{
    return lua_getallocf(L, NULL) == arena_allocate;
}

struct host_context *host_context_get(lua_State *L)
{
    if (is_task_state(L)) {
        return NULL;
    }
    luaL_checkversion(L);
    transfer_cache_get(L);
    struct host_context *context = find(L);
    context = context ? context : create(L);
    if (context->group && !group_inherited(context->group)) {
        return context;
    }
    struct pool_group *group = group_create();
    if (!group) {
        error_raise_memory(L);
    }
    if (context->group) {
        *group_environment(group) = *group_environment(context->group);
        group_dissolve(context->group);
    }
    context->group = group;
    return context;
}

struct pool_group *group_for_state(lua_State *L, struct host_config *config)
{
    const struct host_context *context = host_context_get(L);
    if (context) {
        *config = context->config;
        return context->group;
    }
    const struct task *task = current_task();
    if (!task) {
        error_raise(L, OUTCOME_CLOSED, "tidepool cannot be used: this Lua state is closing");
    }
    *config = state_config_of(task->pool)->host;
    return pool_config(task->pool)->group;
}

/* ---- A second copy of Lua ---- */

/* An application may have a copy of Lua that it does not export, and then the library runs on
 * another. Each has its own static data, and perhaps its own way to raise, so a state works with
 * only one. Lua does not say which made a state, but the functions of its base library do. */

/* A program may replace or remove some, so one that is ours is proof, and a few others are needed.
 */
static const char *const witnesses[] = {"error",  "ipairs", "next", "rawequal",
                                        "rawget", "select", "type"};
enum { WITNESSES = sizeof witnesses / sizeof *witnesses, FEWEST_OTHERS = 3 };

/* Without allocating, which could raise. Gives how many are C functions. */
static int find_witnesses(lua_State *L, lua_CFunction found[WITNESSES])
{
    int count = 0;
    lua_pushglobaltable(L);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        for (int i = 0; i < WITNESSES && lua_type(L, -2) == LUA_TSTRING; i++) {
            if (lua_iscfunction(L, -1) && strcmp(lua_tostring(L, -2), witnesses[i]) == 0) {
                found[i] = lua_tocfunction(L, -1);
                count++;
            }
        }
    }
    lua_pop(L, 1);
    return count;
}

static bool find_our_witnesses(lua_CFunction found[WITNESSES])
{
    lua_State *L = luaL_newstate();
    if (!L) {
        return false;
    }
    lua_pushcfunction(L, luaopen_base);
    bool is_open = lua_pcall(L, 0, 0, 0) == LUA_OK && find_witnesses(L, found) == WITNESSES;
    lua_close(L);
    return is_open;
}

bool is_foreign_state(lua_State *L)
{
    lua_CFunction theirs[WITNESSES] = {NULL};
    lua_CFunction ours[WITNESSES] = {NULL};
    if (!lua_checkstack(L, 3) || is_task_state(L) || transfer_cache_find(L) ||
        find_witnesses(L, theirs) < FEWEST_OTHERS || !find_our_witnesses(ours)) {
        return false;
    }
    for (int i = 0; i < WITNESSES; i++) {
        if (theirs[i] == ours[i]) {
            return false;
        }
    }
    return true;
}

const char foreign_state_problem[] =
    "this lua_State belongs to another copy of Lua than the one that tidepool is linked with: "
    "link libtidepool.a, or compile the amalgamation, with the application's own Lua";

/* By the state's own `error`, since our Lua could not reach a pcall of the other. */
int refuse_foreign_state(lua_State *L)
{
    lua_CFunction theirs[WITNESSES] = {NULL};
    find_witnesses(L, theirs);
    if (!theirs[0]) {
        console_warn(foreign_state_problem);
        return 0;
    }
    lua_settop(L, 0);
    lua_pushstring(L, foreign_state_problem);
    return theirs[0](L);
}
