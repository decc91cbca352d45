/* A task's standard library: Lua's own, with the parts replaced that could escape a stop, mix
 * output, or reach the whole process. */
#pragma once

#include "os/list.h"
#include "state/guard.h"
#include "state/random.h"
#include "state/replace.h"

/* Who calls `require`. */
enum library_phase { IN_INIT, BEFORE_TASK, IN_TASK };

/* What the library keeps for one state, outside it. */
struct library {
    struct guard guard;
    struct generator *generator; /* in the state */
    struct load_report *report;
    struct buffer reported; /* hashes of the modules that it has told of */
    bool is_kept;           /* under reuse_state, or as an actor's */
    bool owns_process;      /* it is a worker process's */
    enum library_phase phase;
    struct load_watch *watch;     /* NULL but while an image is being made */
    struct buffer *missed_chunks; /* if set, gets the path of each Lua module that is compiled */

    /* Of the present task. */
    uint64_t seed;
    int64_t attempt;
    bool is_seeded_by_module;
    struct generator own_generator; /* until that has loaded */
    bool is_spoiled; /* an item of its batch has failed in a way after which no state is kept */
    bool saw_broken_pipe, has_written_files;
    int64_t load_time;
};

/* Only while guard_current is set. */
static inline struct library *library_current(void)
{
    return CONTAINER_OF(guard_current, struct library, guard);
}

void library_open(lua_State *L, lua_CFunction open_tidepool, bool is_sandboxed);

/* Seeds the generator for what comes before the task's function, and forgets the task before. */
void library_begin_task(struct library *library, uint64_t seed, int64_t index, int64_t attempt);

/* For the task's function. `index` is 0 outside a map. */
static inline void library_seed_item(const struct library *library, int64_t index)
{
    generator_seed(library->generator, library->seed, index, library->attempt);
}

/* Passes on what the task has done that concerns others. */
void library_end_task(struct library *library);

/* control.c */
void control_install(lua_State *L);
int control_call_catching(lua_State *L); /* wraps a function that would keep a stop to itself */

/* sandbox.c */
void sandbox_prepare(lua_State *L);
void sandbox_seal(lua_State *L);
void sandbox_restrict_load(lua_State *L); /* changes the arguments of `load` */
