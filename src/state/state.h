/* src/state: a task's lua_State: its memory (arena.h), its images (images.h), its standard library
 * (library.h) and modules (modules.h), and the hook that stops it (guard.h). It knows no pool.
 * run.h is the way in.
 *
 * Who owns what: one thread at a time has a state, with its arena and its images. Others reach it
 * only by a signal to that thread.
 *
 * Invariants:
 * - An image is the first part of what a new state would do, so no task can tell that it has one.
 * - An image owns nothing outside its arena (self_contained.c).
 * - Code runs only while `stage` is not STAGE_NONE, and then `untouched` is NULL.
 * - Between the steps below, the stack has exactly the three slots that are named here.
 * - Every finalizer that a task has made runs before the arena is used again. */
#pragma once

#include "state/library.h"
#include "state/run.h"
#include "transfer/code.h"

#include <setjmp.h>

/* Beneath every call, where not even the debug library reaches. */
enum { SENTINEL_SLOT = 1, HANDLER_SLOT, FUNCTION_SLOT };

struct state {
    struct library library;
    struct state_config *config;
    struct arena *arena;
    lua_State *L;
    enum stage stage;
    bool has_known_objects; /* the sentinel lists some */
    bool shows_warnings, is_mid_warning;
    size_t baseline; /* its size after init */

    struct image base; /* the libraries, and init unless that must run for each task */
    struct images images;
    struct arena_image
        *untouched; /* the image that the arena holds, if no code has run in it since */

    /* Of the present task. */
    const struct run_request *request;
    struct failure **failure;
    struct image *own_image; /* its entry, if that may learn from it, */
    struct cached_code recent_code[RECENT_CODE];
    struct buffer missed_chunks; /* which chunks it lacks */

    bool was_used;
    jmp_buf finalized;
    struct state *inner;
    bool busy;
};

/* The steps that give an outcome fail the task unless it is OUTCOME_OK. */

enum outcome state_build(struct state *state);
enum outcome state_run_init(struct state *state);
void state_begin_task(struct state *state);
void state_limit_memory(struct state *state, bool limits);

/* Calls `function` with `argument` as light userdata and the value in `slot`, and puts its result
 * there if it `returns`. */
enum outcome state_call(struct state *state, lua_CFunction function, void *argument, int slot,
                        bool returns);

/* Readies the state for state_save. It may go on running whatever the answer. */
enum inspection { SELF_CONTAINED, HAS_KNOWN_OBJECTS, NOT_SELF_CONTAINED, NOT_INSPECTED };
enum inspection state_inspect(struct state *state);

/* If it gives true, the state may be used again only after state_start. */
bool state_save(struct state *state, struct image *image);

/* Puts the image in the arena. Starting also readies it for code to run. */
void state_restore(struct state *state, struct image *image);
enum outcome state_start(struct state *state, struct image *image);

/* Runs the finalizers, and drops the contents. */
void state_close(struct state *state);
