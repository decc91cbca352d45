#include "bind/bind.h"

#include "guard/arena.h"
#include "guard/commands.h"
#include "guard/subscriptions.h"
#include "monitor/drain.h"
#include "monitor/reports.h"
#include "names/module_index.h"
#include "stdlib/replace.h"
#include "sync/channel.h"
#include "value/error.h"
#include "value/transfer_cache.h"

static const char context_key;

/* The list of warnings is on top of the stack. */
static void warn_of_each(lua_State *L, const struct pool_environment *environment)
{
    for (lua_Integer i = 1; lua_rawgeti(L, -1, i) == LUA_TSTRING; i++, lua_pop(L, 1)) {
        environment_warn(environment, lua_tostring(L, -1));
    }
    lua_pop(L, 2);
}

/* A script may change a module at any time, but cannot pay for a look at every submit. */
static bool is_time_to_look_again(struct backend *backend)
{
    unsigned count = atomic_load_explicit(&backend->script_submits, memory_order_relaxed) + 1;
    atomic_store_explicit(&backend->script_submits, count, memory_order_relaxed);
    return count <= 16 || (count & (count - 1) & 4095) == 0;
}

void warn_of_left_behind(lua_State *L, struct pool *pool, bool is_submit)
{
    NOTE_STACK(L);
    const struct state_config *config = state_config_of(pool);
    if (stop_current()) {
        return;
    }
    bool looks_again = is_submit && is_time_to_look_again(backend_of(pool));
    if ((looks_again || left_behind_has_news(config->host.left_behind)) && !is_task_state(L)) {
        left_behind_compare(config->host.left_behind, L, looks_again ? config->serial : 0);
        warn_of_each(L, &pool_config(pool)->environment);
    }
    ASSERT_STACK(L, 0);
}

static int warn_at_the_end(lua_State *L)
{
    const struct host_context *context = lua_touserdata(L, 1);
    left_behind_compare(context->config.left_behind, L, 0);
    warn_of_each(L, group_environment(context->group));
    return 0;
}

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
        lua_pushcfunction(L, warn_at_the_end);
        lua_pushlightuserdata(L, context);
        lua_pcall(L, 1, 0, 0);
        unread_report(context->group);
        if (context->finished) {
            context->finished(context->group);
        }
        group_dissolve(context->group);
        context->group = NULL;
    }
    left_behind_release(context->config.left_behind);
    context->config.left_behind = NULL;
    return 0;
}

static struct host_context *find(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &context_key);
    struct host_context *context = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return context;
}

static struct host_context *create(lua_State *L)
{
    module_index_adapt_with(L, thread_safety_adapt);
    shell_install(L, library_replace_stock);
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
    transfer_cache_get(L)->is_a_scripts = true;
    struct host_context *context = find(L);
    context = context ? context : create(L);
    if (context->group && !group_inherited(context->group)) {
        return context;
    }
    if (!context->config.left_behind) {
        context->config.left_behind = left_behind_create();
    }
    struct pool_group *group = context->config.left_behind ? group_create() : NULL;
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
