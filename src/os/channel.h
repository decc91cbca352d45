/* A FIFO of opaque messages between any number of threads.
 *
 * A receiver always takes its message itself, awake and not stopped. Nothing is ever pushed to a
 * sleeper, so a cancel or a timeout cannot strand a message with someone who will not read it. */
#pragma once

#include "os/list.h"
#include "os/wait.h"

struct channel;

/* Embedded in what is sent. */
struct message {
    struct list link;
    void (*destroy)(struct message *message);
};

void messages_destroy(struct list *messages);

/* One channel that a receiver listens to. */
struct listener {
    struct channel *channel;

    struct list link; /* the rest is under that channel's lock */
    struct thread *thread;
    bool listening;
};

/* A sender that is no task, so that a wait on its channel never counts as endless. */
struct channel_source {
    void (*closed)(struct channel_source *source); /* called once, with no lock held */
};

/* NULL when out of memory. `source` may be NULL. */
struct channel *channel_create(size_t capacity, struct channel_source *source);
void channel_retain(struct channel *channel);
void channel_release(struct channel *channel);
bool channel_inherited(const struct channel *channel);

/* A reference of an application's thread, which may send or receive at any time. While there is
 * one, no wait on the channel counts as endless. */
void channel_hold_outside(struct channel *channel);
void channel_release_outside(struct channel *channel);

/* What can be done with a channel. One that stands for a channel of another process has its own. */
struct channel_ops {
    /* With WAIT_DONE, `sent` is false if the channel is closed. An unsent message stays the
     * caller's. */
    enum wait_result (*send)(struct channel *channel, struct message *message, int64_t deadline,
                             bool *sent);

    /* Takes from one of `count` channels, and sets `index` to it. With WAIT_DONE, `message` is NULL
     * if all are closed and drained, or if that one is and has an error. */
    enum wait_result (*receive)(struct listener *listeners, size_t count, int64_t deadline,
                                struct message **message, size_t *index);

    /* Takes over `error`, which may be NULL. Only the first close counts. */
    void (*close)(struct channel *channel, struct message *error);

    const struct message *(*error)(struct channel *channel); /* valid as long as the channel */
    size_t (*length)(struct channel *channel);

    /* Readable while a receive would not block. -1, with errno set, on failure. */
    int (*descriptor)(struct channel *channel);
};

extern const struct channel_ops local_channel;

const struct channel_ops *channel_ops(const struct channel *channel);
void channel_set_ops(struct channel *channel, const struct channel_ops *ops);
size_t channel_capacity(const struct channel *channel);
bool channel_is_shared(const struct channel *channel); /* it has more than one reference */
bool channel_is_closed(struct channel *channel);

/* Returns a received message to the front, for a receiver that turned out to be gone. */
void channel_put_back(struct channel *channel, struct message *message);

/* For a channel that stands for another: it keeps that one's error and descriptor. The second gives
 * the descriptor that it has, which is `descriptor` or a copy. */
void channel_set_error(struct channel *channel, struct message *error);
int channel_adopt_descriptor(struct channel *channel, int descriptor);
bool channel_has_descriptor(const struct channel *channel);
