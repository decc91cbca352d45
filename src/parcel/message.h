/* A parcel as a channel's message. */
#pragma once

#include "parcel/parcel.h"
#include "sync/channel.h"

#define CLOSED_BY_ERROR "the channel was closed by an error: %s"

struct parcel_message {
    struct message message;
    struct parcel parcel; /* one value; for a channel's error, its text and perhaps its value */
};

/* Takes the parcel over. NULL, and it is left alone, when out of memory. */
struct message *message_create(const struct parcel *parcel);

static inline struct parcel *message_parcel(const struct message *message)
{
    return &CONTAINER_OF(message, struct parcel_message, message)->parcel;
}
