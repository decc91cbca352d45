/* The lua_State that a task runs in. A worker has a chain of them, one for each level of tasks
 * run in place. */
#pragma once

#include "state/failure.h"
#include "state/guard.h"
#include "state/library.h"
#include "state/recipe.h"

#include <setjmp.h>

/* How far the preparation of a state, or of an image, has come. */
enum stage { STAGE_NONE, STAGE_LIBRARIES, STAGE_READY };

struct state {
    struct guard guard;
    struct recipe *recipe;
    struct arena *arena;
    lua_State *L;
    enum stage stage;
    enum stage image;
    struct generator generator;
    struct blob *paths; /* those that a ready state was last given */
    size_t baseline;    /* its size when it became ready */
    bool shows_warnings, is_mid_warning;
    bool image_shows_warnings;
    bool closing;
    jmp_buf finalized;
    struct state *inner;
    bool busy;
};

/* Runs `body` in protected mode, in a ready state, with `task` as light userdata, and then the
 * state's finalizers. Sets `failure` unless the result is OUTCOME_OK; it may be NULL even so. */
enum outcome state_run(struct task *task, void **local, struct blob *paths, lua_CFunction body,
                       struct failure **failure);

/* A keeper's `rest` and `leave`. */
void states_rest(void *chain);
void states_destroy(void *chain);
