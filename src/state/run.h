/* Runs a task in a lua_State. A worker has a chain of them, one for each level of tasks run in
 * place. */
#pragma once

#include "os/stop.h"
#include "state/failure.h"
#include "state/images.h"
#include "state/state_config.h"

struct run_request {
    struct state_config *config;
    struct stop_token *stop;
    size_t memory_limit;
    int64_t submitted_at;
    struct image_key needs;
    const struct description *description; /* the job's; its ticket is in `needs` */
    const struct description *latest;      /* that, or one on top of it that its input has */
    uint64_t seed;
    int64_t index, attempt;
    const struct parcel *map_function; /* if `needs` has a map */

    /* Gets `argument` as light userdata, and then the function of `needs`, or nil. */
    lua_CFunction body;
    void *argument;
    const char *pool_name;
    bool *has_lost_state; /* only for an actor, whose state is kept: set if it could not be */
    bool continues;       /* an actor's call: it gets no new seed, and nothing of the script's */
    bool only_prepares;   /* there is no body: it makes the base image, for the tasks to come */
};

/* Runs the body in protected mode, in a ready state, and then the state's finalizers. Sets
 * `failure` unless the result is OUTCOME_OK; it may be NULL even so. */
enum outcome state_run(const struct run_request *request, void **local, struct failure **failure);

/* True if the next task would start without running init. */
bool states_are_past_init(const void *chain);

/* For a worker that has no task, that is about to sleep, and that has retired. */
void states_idle(void *chain);
void states_rest(void *chain);
void states_destroy(void *chain);
