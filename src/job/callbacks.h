/* `on_error` and `retry_if`. They run as tasks of a second, hidden pool, so that they need neither
 * a free worker nor a working `init`, and no sandbox, rate or cancel of the first pool touches
 * them. */
#pragma once

#include "job/job.h"

#define CALLBACK_LIMIT (60 * SECOND)

enum callback_role { CALLBACK_ON_ERROR, CALLBACK_RETRY_IF };
extern const char *const callback_role_names[];

struct callback {
    struct failure_handler handler;
    enum callback_role role;
    struct map_function *function; /* fill in its parcel, origin and paths */
};

/* NULL when out of memory. The caller has the one reference to its handler. */
struct callback *callback_create(enum callback_role role);

static inline struct callback *callback_of(struct failure_handler *handler)
{
    return CONTAINER_OF(handler, struct callback, handler);
}
