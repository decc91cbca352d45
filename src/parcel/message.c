#include "parcel/message.h"

#include "base/external.h"

#include <stdlib.h>

static void destroy(struct message *message)
{
    parcel_clear(message_parcel(message));
    external_add(-(ptrdiff_t)sizeof(struct parcel_message));
    free(CONTAINER_OF(message, struct parcel_message, message));
}

struct message *message_create(const struct parcel *parcel)
{
    struct parcel_message *made = malloc(sizeof *made);
    if (!made) {
        return NULL;
    }
    external_add(sizeof *made);
    *made = (struct parcel_message){.message.destroy = destroy, .parcel = *parcel};
    return &made->message;
}
