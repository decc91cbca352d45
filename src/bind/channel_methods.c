/* Channels of Lua values. */
#include "os/channel.h"

#include "bind/bind.h"
#include "state/guard.h"
#include "state/subscriptions.h"
#include "transfer/error.h"
#include "transfer/format.h"
#include "transfer/parcel.h"

#include <errno.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>

static bool is_remote(const struct channel *channel)
{
    return channel_ops(channel) != &local_channel;
}

/* Pops the values. */
static struct message *pack_message(lua_State *L, const struct channel *channel, int count)
{
    struct parcel parcel = {0};
    struct sending sending = {"message", "sent on a channel", .from_sandbox = in_sandbox(),
                              .to_process = is_remote(channel)};
    parcel_pack(L, count, &sending, &parcel);
    struct message *message = message_create(&parcel);
    if (!message) {
        parcel_clear(&parcel);
        error_raise_memory(L);
    }
    return message;
}

/* Another thread may make it remote at any time. So the operations are chosen only once for each
 * use, and what the local half then says of itself is believed only if this still passes. */
static const struct channel_ops *reachable_ops(lua_State *L, const struct channel *channel)
{
    const struct channel_ops *ops = channel_ops(channel);
    check_reachable(L, ops != &local_channel);
    return ops;
}

/* For where nothing may be raised: its local half, which is closed, stands in. */
static const struct channel_ops *usable_ops(const struct channel *channel)
{
    return thread_self()->is_worker ? &local_channel : channel_ops(channel);
}

static struct channel *check_channel(lua_State *L)
{
    struct channel *channel = handle_check(L, 1, channel_type.name);
    if (channel_inherited(channel)) {
        raise_inherited(L);
    }
    reachable_ops(L, channel);
    return channel;
}

static _Noreturn void raise_closed(lua_State *L, struct channel *channel)
{
    const struct message *error = reachable_ops(L, channel)->error(channel);
    if (!error) {
        error_raise(L, OUTCOME_CLOSED, "the channel is closed");
    }
    int text = lua_gettop(L) + 1; /* above the handle, which keeps the error alive */
    if (parcel_try_unpack(L, message_parcel(error), in_sandbox()) != LUA_OK) {
        const char *reason = error_push_text(L, text);
        error_raise(L, OUTCOME_CLOSED, CLOSED_BY_ERROR, reason);
    }
    lua_settop(L, text + 1);
    lua_pushvalue(L, text);
    error_wrap(L, OUTCOME_CLOSED);
    lua_insert(L, -2);
    lua_setfield(L, -2, "value");
    error_throw(L);
}

static int method_send(lua_State *L)
{
    struct channel *channel = check_channel(L);
    luaL_argcheck(L, !lua_isnoneornil(L, 2), 2, "nil cannot be sent");
    int64_t deadline = check_deadline(L, 3);
    lua_settop(L, 2);
    struct message *packed = pack_message(L, channel, 1);
    enum wait_result result;
    bool sent;
    do {
        result = usable_ops(channel)->send(channel, packed, deadline, &sent);
    } while (must_wait_again(L, result, packed));
    if (sent) {
        lua_pushboolean(L, true);
        return 1;
    }
    parcel_recall(message_parcel(packed));
    packed->destroy(packed);
    if (result == WAIT_DONE) {
        raise_closed(L, channel);
    }
    luaL_pushfail(L);
    lua_pushliteral(L, "timeout");
    return 2;
}

static const struct channel_ops *ops_for_all(lua_State *L, const struct listener *listeners,
                                             size_t count)
{
    const struct channel_ops *ops = &local_channel;
    for (size_t i = 0; i < count && ops == &local_channel; i++) {
        ops = reachable_ops(L, listeners[i].channel);
    }
    return ops;
}

/* Pushes the value and returns 1, or pushes nil and the reason and returns 2. */
static int receive(lua_State *L, struct listener *listeners, size_t count, int64_t deadline,
                   size_t *index)
{
    struct message *message;
    enum wait_result result;
    const struct channel_ops *ops = ops_for_all(L, listeners, count);
    do {
        result = ops->receive(listeners, count, deadline, &message, index);
    } while (must_wait_again(L, result, NULL));
    if (message) {
        int status = parcel_try_unpack(L, message_parcel(message), in_sandbox());
        message->destroy(message);
        return status == LUA_OK ? 1 : lua_error(L);
    }
    ops_for_all(L, listeners, count);
    if (result == WAIT_DONE && count > 0 && ops->error(listeners[*index].channel)) {
        raise_closed(L, listeners[*index].channel);
    }
    luaL_pushfail(L);
    lua_pushstring(L, result == WAIT_DONE ? "closed" : "timeout");
    return 2;
}

static int method_receive(lua_State *L)
{
    struct listener listener = {.channel = check_channel(L)};
    return receive(L, &listener, 1, check_deadline(L, 2), &(size_t){0});
}

static int next_message(lua_State *L)
{
    lua_settop(L, 0);
    lua_pushvalue(L, lua_upvalueindex(1));
    return method_receive(L) == 1;
}

static int method_each(lua_State *L)
{
    check_channel(L);
    lua_settop(L, 1);
    lua_pushcclosure(L, next_message, 1);
    return 1;
}

int core_channel_of(lua_State *L)
{
    return lua_tocfunction(L, 1) == next_message && lua_getupvalue(L, 1, 1);
}

int channel_select(lua_State *L)
{
    luaL_checktype(L, 1, LUA_TTABLE);
    int64_t deadline = check_deadline(L, 2);
    size_t count = (size_t)lua_rawlen(L, 1);
    luaL_argcheck(L, count > 0, 1, "a list of at least one channel expected");
    struct listener *listeners = lua_newuserdatauv(L, count * sizeof *listeners, 1);
    lua_createtable(L, (int)count, 0); /* the caller's list may change while a module loads */
    for (size_t i = 0; i < count; i++) {
        lua_rawgeti(L, 1, (lua_Integer)i + 1);
        listeners[i].channel = handle_test(L, -1, channel_type.name);
        if (!listeners[i].channel) {
            raise_at_caller(L, "select takes a list of channels, and item %I is a %s",
                            (lua_Integer)i + 1, luaL_typename(L, -1));
        }
        lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
    size_t index;
    if (receive(L, listeners, count, deadline, &index) == 1) {
        lua_rawgeti(L, -2, (lua_Integer)index + 1);
        lua_insert(L, -2);
    }
    return 2;
}

static int close_with_error(lua_State *L)
{
    struct channel *channel = lua_touserdata(L, 1);
    usable_ops(channel)->close(channel, pack_message(L, channel, lua_gettop(L) - 1));
    return 0;
}

static int method_close(lua_State *L)
{
    struct channel *channel = handle_check(L, 1, channel_type.name);
    if (channel_inherited(channel)) {
        return 0;
    }
    reachable_ops(L, channel);
    if (lua_isnoneornil(L, 2)) {
        usable_ops(channel)->close(channel, NULL);
        reachable_ops(L, channel);
        return 0;
    }
    lua_settop(L, 2);
    enum outcome kind = error_kind(L, 2);
    if (kind == OUTCOME_CLOSED) {
        lua_getfield(L, 2, "message"); /* passed down a pipeline as it is */
    } else {
        lua_pushfstring(L, CLOSED_BY_ERROR, error_push_text(L, 2));
    }
    int text = lua_gettop(L);
    lua_pushcfunction(L, close_with_error);
    lua_pushlightuserdata(L, channel);
    lua_pushvalue(L, text);
    if (kind == OUTCOME_OK) {
        lua_pushvalue(L, 2);
    } else {
        lua_getfield(L, 2, "value");
    }
    if (lua_pcall(L, 3, 0, 0) != LUA_OK) {
        lua_pushvalue(L, text); /* the value cannot travel, but the text can */
        usable_ops(channel)->close(channel, pack_message(L, channel, 1));
        error_pass_on_stop(L);
    }
    reachable_ops(L, channel);
    return 0;
}

static int length(lua_State *L)
{
    struct channel *channel = check_channel(L);
    lua_pushinteger(L, (lua_Integer)usable_ops(channel)->length(channel));
    reachable_ops(L, channel);
    return 1;
}

static int method_pollfd(lua_State *L)
{
    struct channel *channel = check_channel(L);
    check_not_sandboxed(L, "opening a descriptor");
    int descriptor = reachable_ops(L, channel)->descriptor(channel);
    if (descriptor < 0) {
        raise_at_caller(L, "cannot open a descriptor for the channel: %s", strerror(errno));
    }
    lua_settop(L, 1);
    lua_pushinteger(L, descriptor);
    return call_built_in(L, "inbox", "lend_descriptor");
}

static int method_events(lua_State *L)
{
    lua_pushliteral(L, "r");
    return 1;
}

int channel_new(lua_State *L)
{
    size_t capacity = UNLIMITED;
    if (!lua_isnoneornil(L, 1) && lua_tonumber(L, 1) != HUGE_VAL) {
        int is_integer;
        lua_Integer given = lua_tointegerx(L, 1, &is_integer);
        if (lua_type(L, 1) != LUA_TNUMBER || !is_integer || given < 0) {
            raise_at_caller(L, "a channel's capacity must be a whole number, 0 or more (got %s)",
                            luaL_tolstring(L, 1, NULL));
        }
        capacity = (lua_Unsigned)given < UNLIMITED ? (size_t)given : UNLIMITED;
    }
    struct handle *handle = handle_new(L, &channel_type);
    handle_hold(L, handle, channel_create(capacity, NULL));
    return 1;
}

static void retain(void *channel)
{
    channel_retain(channel);
}

static void release(void *channel)
{
    channel_release(channel);
}

const struct handle_type channel_type = {
    .name = "tidepool.channel",
    .methods = (const luaL_Reg[]){{"send", method_send},
                                  {"receive", method_receive},
                                  {"each", method_each},
                                  {"close", method_close},
                                  {"pollfd", method_pollfd},
                                  {"events", method_events},
                                  {NULL, NULL}},
    .metamethods = (const luaL_Reg[]){{"__close", method_close}, {"__len", length}, {NULL, NULL}},
    .retain = retain,
    .release = release,
    .crossing = CROSSES_AS_CHANNEL,
    .enters_sandbox = true};

/* ---- tidepool.signals ---- */

static const char *const names[] = {"TERM", "INT", "HUP", "USR1", "USR2", NULL};
static const int numbers[] = {SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2};

/* Lives until its channel is closed. */
struct signal_source {
    struct channel_source source;
    struct subscription subscription;
    struct channel *channel; /* a reference */
};

static void deliver(struct subscription *subscription, int signal_number)
{
    size_t index = 0;
    while (numbers[index] != signal_number) {
        index++;
    }
    char storage[PARCEL_INLINE];
    struct buffer bytes = BUFFER_OVER(storage);
    struct parcel parcel = {0};
    put_string(&bytes, names[index], strlen(names[index]));
    parcel_seal(&parcel, &bytes, 1, 0);
    struct channel *channel =
        CONTAINER_OF(subscription, struct signal_source, subscription)->channel;
    struct message *message = message_create(&parcel);
    bool sent = false;
    if (message && (local_channel.send(channel, message, FOREVER, &sent), !sent)) {
        message->destroy(message);
    }
}

static void closed(struct channel_source *source)
{
    struct signal_source *own = CONTAINER_OF(source, struct signal_source, source);
    subscription_end(&own->subscription);
    channel_release(own->channel);
    free(own);
}

static uint32_t check_signals(lua_State *L)
{
    uint32_t signals = 0;
    for (int argument = 1; argument == 1 || argument <= lua_gettop(L); argument++) {
        const char *name = lua_type(L, argument) == LUA_TSTRING ? lua_tostring(L, argument) : "";
        size_t index = 0;
        while (names[index] && strcmp(names[index], name) != 0) {
            index++;
        }
        if (!names[index]) {
            raise_at_caller(L,
                            "tidepool.signals takes \"TERM\", \"INT\", \"HUP\", \"USR1\" or "
                            "\"USR2\" (got %s)",
                            *name ? label_of(name).text : luaL_typename(L, argument));
        }
        signals |= 1U << numbers[index];
    }
    return signals;
}

int signals_new(lua_State *L)
{
    if (is_task_state(L)) {
        raise_at_caller(
            L, "only the script may call tidepool.signals; it can give a task the channel");
    }
    uint32_t signals = check_signals(L);
    struct host_context *context = host_context_get(L);
    struct handle *handle = handle_new(L, &channel_type);
    struct signal_source *own = buffer_reserve(&context->signal_channels, sizeof(struct channel *))
                                    ? malloc(sizeof *own)
                                    : NULL;
    struct channel *channel = own ? channel_create(UNLIMITED, &own->source) : NULL;
    if (!channel) {
        free(own);
        error_raise_memory(L);
    }
    handle_hold(L, handle, channel);
    *own = (struct signal_source){{closed}, {signals, deliver}, channel};
    if (!subscription_start(&own->subscription)) {
        handle_drop(handle);
        free(own);
        error_raise(L, OUTCOME_REJECTED, "cannot start the thread that delivers signals");
    }
    channel_retain(channel);
    host_context_keep_signals(context, channel);
    return 1;
}
