/* The lua_State that a task runs in. A worker has a chain of them, one for each level of tasks
 * run in place. */
#pragma once

#include "guard/guard.h"
#include "stdlib/library.h"
#include "vm/failure.h"
#include "vm/state_config.h"

#include <setjmp.h>

/* How far the preparation of a state, or of an image, has come. */
enum stage { STAGE_NONE, STAGE_LIBRARIES, STAGE_READY };

struct state {
    struct library library;
    struct state_config *config;
    struct arena *arena;
    lua_State *L;
    enum stage stage;
    enum stage image;
    struct blob *paths;     /* those that a ready state was last given */
    size_t baseline;        /* its size when it became ready */
    struct blob *preloaded; /* code that the image holds ready as a function */
    const void *last_code;  /* only compared */
    unsigned streak;        /* tasks in a row with that code */
    bool shows_warnings, is_mid_warning;
    bool image_shows_warnings;
    bool was_used;
    jmp_buf finalized;
    struct state *inner;
    bool busy;
};

struct run_request {
    struct state_config *config;
    struct stop_token *stop;
    size_t memory_limit;
    struct blob *paths;
    struct blob *code; /* of its function; may be NULL */
    /* Gets `argument` as light userdata, and a fresh function of `code` or nil. */
    lua_CFunction body;
    void *argument;
    bool only_prepares; /* there is no body: it makes the image, for the tasks to come */
};

/* Runs the body in protected mode, in a ready state, and then the state's finalizers. Sets
 * `failure` unless the result is OUTCOME_OK; it may be NULL even so. */
enum outcome state_run(const struct run_request *request, void **local, struct failure **failure);

/* For a worker that has no task, that is about to sleep, and that has retired. */
void states_idle(void *chain);
void states_rest(void *chain);
void states_destroy(void *chain);
