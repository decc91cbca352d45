/* tidepool.signals. */
#include "bind/bind.h"

#include "guard/subscriptions.h"
#include "parcel/format.h"
#include "parcel/message.h"
#include "sync/channel.h"
#include "value/error.h"

#include <signal.h>
#include <stdlib.h>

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
