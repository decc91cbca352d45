#include "os/channel.h"

#include "os/forks.h"
#include "os/lock.h"
#include "os/refcount.h"
#include "os/stop.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

/* A sender that found no room. A receiver completes the send for it. */
struct offer {
    struct list link;
    struct thread *thread;
    struct message *message; /* NULL once accepted */
};

struct channel {
    atomic_uint references;
    atomic_uint outsiders; /* changed under the lock */
    unsigned generation;
    size_t capacity;
    struct channel_source *source;
    const struct channel_ops *_Atomic ops;

    struct lock lock; /* guards the rest */
    struct list messages;
    size_t length;
    struct list offers;    /* non-empty only while there is no room */
    struct list listeners; /* asleep, longest first */
    size_t roused;         /* listeners woken that have not looked yet */
    bool closed;
    struct message *error;
    struct flag flag; /* NO_FLAG until asked for */
    bool is_raised;
};

struct channel *channel_create(size_t capacity, struct channel_source *source)
{
    struct channel *channel = malloc(sizeof *channel);
    if (channel) {
        *channel = (struct channel){.references = 1,
                                    .generation = fork_generation(),
                                    .capacity = capacity,
                                    .source = source,
                                    .ops = &local_channel,
                                    .flag = NO_FLAG};
        list_init(&channel->messages);
        list_init(&channel->offers);
        list_init(&channel->listeners);
    }
    return channel;
}

void channel_retain(struct channel *channel)
{
    refcount_add(&channel->references);
}

/* A message may hold the last reference to another channel, and so on. Dead messages are
 * gathered in one list, so that a long chain takes no stack. */
void messages_destroy(struct list *messages)
{
    static THREAD_LOCAL struct list *gathering;
    if (gathering) {
        list_splice(gathering, messages);
        return;
    }
    gathering = messages;
    for (struct list *link; (link = list_pop(messages));) {
        struct message *message = CONTAINER_OF(link, struct message, link);
        message->destroy(message);
    }
    gathering = NULL;
}

void channel_release(struct channel *channel)
{
    if (refcount_drop(&channel->references) && !channel_inherited(channel)) {
        if (channel->error) {
            list_append(&channel->messages, &channel->error->link);
        }
        messages_destroy(&channel->messages);
        platform_flag_close(channel->flag);
        free(channel);
    }
}

bool channel_inherited(const struct channel *channel)
{
    return is_from_before_fork(channel->generation);
}

static void unlock(struct channel *channel)
{
    if (channel->flag.readable >= 0 && channel_ops(channel) == &local_channel) {
        bool is_ready = channel->length > 0 || !list_empty(&channel->offers) || channel->closed;
        if (is_ready != channel->is_raised) {
            (is_ready ? platform_flag_raise : platform_flag_lower)(channel->flag);
        }
        channel->is_raised = is_ready;
    }
    lock_release(&channel->lock);
}

static int channel_descriptor(struct channel *channel)
{
    lock_acquire(&channel->lock);
    if (channel->flag.readable < 0) {
        channel->flag = platform_flag_open();
    }
    int flag = channel->flag.readable;
    int error = errno;
    unlock(channel);
    errno = error;
    return flag;
}

static void rouse_listener(struct channel *channel)
{
    struct list *link = list_pop(&channel->listeners);
    if (link) {
        channel->roused++;
        thread_wake(CONTAINER_OF(link, struct listener, link)->thread);
    }
}

/* Waiters are woken when the first comes and the last goes, to choose their deadlines anew. */
static void count_outsider(struct channel *channel, bool is_new)
{
    if (channel_inherited(channel)) {
        return;
    }
    lock_acquire(&channel->lock);
    if (is_new ? channel->outsiders++ == 0 : --channel->outsiders == 0) {
        while (!list_empty(&channel->listeners)) {
            rouse_listener(channel);
        }
        for (struct list *link = channel->offers.next; link != &channel->offers;
             link = link->next) {
            thread_wake(CONTAINER_OF(link, struct offer, link)->thread);
        }
    }
    unlock(channel);
}

void channel_hold_outside(struct channel *channel)
{
    channel_retain(channel);
    count_outsider(channel, true);
}

void channel_release_outside(struct channel *channel)
{
    count_outsider(channel, false);
    channel_release(channel);
}

static void store(struct channel *channel, struct message *message)
{
    list_append(&channel->messages, &message->link);
    channel->length++;
}

static enum wait_result await_acceptance(struct channel *channel, struct offer *offer,
                                         int64_t deadline)
{
    enum wait_result result = WAIT_DONE;
    list_append(&channel->offers, &offer->link);
    rouse_listener(channel);
    while (offer->message && !channel->closed && result == WAIT_DONE) {
        unlock(channel);
        result = wait_for_wake(deadline_if_external(deadline, channel->outsiders > 0),
                               "room in a channel");
        lock_acquire(&channel->lock);
    }
    /* However short the timeout, a receiver that was already waiting gets its turn. */
    while (offer->message && !channel->closed && result == WAIT_TIMED_OUT && channel->roused > 0 &&
           channel->capacity == 0) {
        unlock(channel);
        sched_yield();
        lock_acquire(&channel->lock);
    }
    list_remove(&offer->link);
    return !offer->message || (channel->closed && result == WAIT_TIMED_OUT) ? WAIT_DONE : result;
}

static enum wait_result channel_send(struct channel *channel, struct message *message,
                                     int64_t deadline, bool *sent)
{
    *sent = false;
    if (channel_inherited(channel)) {
        return WAIT_INHERITED;
    }
    enum wait_result result = WAIT_DONE;
    lock_acquire(&channel->lock);
    if (!channel->closed && channel->length < channel->capacity) {
        store(channel, message);
        rouse_listener(channel);
        *sent = true;
    } else if (!channel->closed) {
        struct offer offer = {.thread = thread_self(), .message = message};
        result = await_acceptance(channel, &offer, deadline);
        *sent = !offer.message;
    }
    unlock(channel);
    return result;
}

static struct message *take(struct channel *channel)
{
    struct list *link = list_pop(&channel->offers);
    if (link) {
        struct offer *offer = CONTAINER_OF(link, struct offer, link);
        store(channel, offer->message);
        offer->message = NULL;
        thread_wake(offer->thread);
    }
    link = list_pop(&channel->messages);
    channel->length -= link != NULL;
    return link ? CONTAINER_OF(link, struct message, link) : NULL;
}

/* A listener that was woken for a message and leaves it passes the turn on. */
static void stop_listening(struct listener *listener)
{
    struct channel *channel = listener->channel;
    bool was_roused = listener->listening && list_empty(&listener->link);
    if (listener->listening) {
        list_remove(&listener->link);
        listener->listening = false;
    }
    if (was_roused) {
        channel->roused--;
        if (channel->length > 0 || !list_empty(&channel->offers)) {
            rouse_listener(channel);
        }
    }
}

enum finding { FOUND_NOTHING, FOUND_MESSAGE, FOUND_CLOSED, FOUND_BROKEN };

static enum finding look(struct listener *listener, bool then_listen, struct message **message)
{
    struct channel *channel = listener->channel;
    enum finding finding = FOUND_MESSAGE;
    lock_acquire(&channel->lock);
    *message = take(channel);
    stop_listening(listener);
    if (!*message && channel->closed) {
        finding = channel->error ? FOUND_BROKEN : FOUND_CLOSED;
    } else if (!*message) {
        finding = FOUND_NOTHING;
        if (then_listen) {
            listener->listening = true;
            list_append(&channel->listeners, &listener->link);
        }
    }
    unlock(channel);
    return finding;
}

/* Starts at a different channel each time, so that a busy one cannot starve the others. */
static bool look_at_all(struct listener *listeners, size_t count, bool then_listen,
                        struct message **message, size_t *index)
{
    static THREAD_LOCAL uint32_t chance;
    size_t first = count > 1 ? ((chance = chance * 1664525 + 1013904223) >> 8) % count : 0;
    size_t closed = 0;
    for (size_t i = 0; i < count; i++) {
        *index = first + i < count ? first + i : first + i - count;
        enum finding finding = look(&listeners[*index], then_listen, message);
        if (finding == FOUND_MESSAGE || finding == FOUND_BROKEN) {
            return true;
        }
        closed += finding == FOUND_CLOSED;
    }
    return closed == count;
}

static bool has_unseen_sender(const struct listener *listeners, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (listeners[i].channel->source || listeners[i].channel->outsiders > 0) {
            return true;
        }
    }
    return false;
}

static enum wait_result channel_receive(struct listener *listeners, size_t count, int64_t deadline,
                                        struct message **message, size_t *index)
{
    *message = NULL;
    for (size_t i = 0; i < count; i++) {
        if (channel_inherited(listeners[i].channel)) {
            return WAIT_INHERITED;
        }
        listeners[i].thread = thread_self();
        listeners[i].listening = false;
    }
    const struct stop_token *stop = stop_current();
    enum wait_result result = stop && stop_is_due(stop) ? WAIT_STOPPED : WAIT_DONE;
    while (result == WAIT_DONE && !look_at_all(listeners, count, true, message, index)) {
        result = wait_for_wake(deadline_if_external(deadline, has_unseen_sender(listeners, count)),
                               "a value from a channel");
    }
    if (result == WAIT_TIMED_OUT && look_at_all(listeners, count, false, message, index)) {
        result = WAIT_DONE;
    }
    for (size_t i = 0; i < count; i++) {
        if (listeners[i].listening) {
            lock_acquire(&listeners[i].channel->lock);
            stop_listening(&listeners[i]);
            lock_release(&listeners[i].channel->lock);
        }
    }
    return result;
}

static void channel_close(struct channel *channel, struct message *error)
{
    lock_acquire(&channel->lock);
    bool first = !channel->closed;
    if (first) {
        channel->closed = true;
        channel->error = error;
    }
    while (!list_empty(&channel->listeners)) {
        rouse_listener(channel);
    }
    for (struct list *link; (link = list_pop(&channel->offers));) {
        thread_wake(CONTAINER_OF(link, struct offer, link)->thread);
    }
    unlock(channel);
    if (first && channel->source) {
        channel->source->closed(channel->source);
    }
    if (error && !first) {
        error->destroy(error);
    }
}

static const struct message *channel_error(struct channel *channel)
{
    lock_acquire(&channel->lock);
    const struct message *error = channel->error;
    unlock(channel);
    return error;
}

static size_t channel_length(struct channel *channel)
{
    lock_acquire(&channel->lock);
    size_t length = channel->length;
    unlock(channel);
    return length;
}

bool channel_is_closed(struct channel *channel)
{
    lock_acquire(&channel->lock);
    bool closed = channel->closed;
    unlock(channel);
    return closed;
}

const struct channel_ops local_channel = {channel_send,  channel_receive, channel_close,
                                          channel_error, channel_length,  channel_descriptor};

const struct channel_ops *channel_ops(const struct channel *channel)
{
    return atomic_load_explicit(&channel->ops, memory_order_relaxed);
}

void channel_set_ops(struct channel *channel, const struct channel_ops *ops)
{
    channel->ops = ops;
}

size_t channel_capacity(const struct channel *channel)
{
    return channel->capacity;
}

bool channel_is_shared(const struct channel *channel)
{
    return channel->references > 1;
}

void channel_put_back(struct channel *channel, struct message *message)
{
    lock_acquire(&channel->lock);
    list_prepend(&channel->messages, &message->link);
    channel->length++;
    rouse_listener(channel);
    unlock(channel);
}

void channel_set_error(struct channel *channel, struct message *error)
{
    lock_acquire(&channel->lock);
    channel->error = error;
    unlock(channel);
}

int channel_adopt_descriptor(struct channel *channel, int descriptor)
{
    lock_acquire(&channel->lock);
    if (channel->flag.readable >= 0) {
        dup2(descriptor, channel->flag.readable);
        fcntl(channel->flag.readable, F_SETFD, FD_CLOEXEC);
        close(descriptor);
    } else {
        channel->flag.readable = descriptor;
    }
    unlock(channel);
    return channel->flag.readable;
}

bool channel_has_descriptor(const struct channel *channel)
{
    return channel->flag.readable >= 0;
}
