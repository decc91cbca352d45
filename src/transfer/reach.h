/* A *reach* is what a function's tasks see of their submitter: a description, and what it takes to
 * tell that it is still true. A state keeps one for each function that it keeps handing over.
 *
 * What has changed since, or is new, goes with each hand-over as a small description on top. Once
 * those have cost more than the whole, the reach is made anew. Its objects are held weakly, and it
 * is dropped with the first of them. Stack indices here are absolute. */
#pragma once

#include "transfer/describer.h"

struct history {
    size_t waste; /* the weight that was described again, since the reach was made */
    unsigned remakes;
};

struct reach {
    struct description *description; /* may be NULL */
    unsigned flags;                  /* enum reach_flag */
    bool has_functions;
    bool is_inherited;    /* by a task, from its own submitter */
    unsigned idle_cycles; /* of the collector */
    struct history history;
    uint64_t types; /* a digest of their metatables */
    const void *objects;
    size_t count;
    uint64_t digests[];
};

/* One hand-over to a task, as `struct sending` has it. */
struct hand_over {
    uint64_t key;       /* equal for pools that may have the same reach */
    int init;           /* the pool's, whose reach each task's includes; or 0 */
    bool needs_globals; /* since it may get functions later */

    /* A slot that AS_MAP_FUNCTION fills. Later values read it, and items may replace it. */
    int reach;
    struct history *history; /* of a map's items */

    struct description **description; /* the job's: it gets a reference, or NULL; may be NULL */
};

/* NULL if there is none. Borrowed until Lua next runs. */
const struct reach *reach_find(lua_State *L, struct transfer_cache *cache, struct blob *code,
                               uint64_t key);
bool reach_is_unchanged(lua_State *L, const struct reach *reach);

/* For when they could be wrong with no digest to show it, as when a new copy takes an old one's
 * number. */
void reach_drop_all(lua_State *L);

/* The packer's frame. The slot `reach` starts as the hand-over's, or nil, and ends as its new one.
 */
struct reach_slots {
    int function, reach, init;
};

/* Before the walk: gives the describer its base, and describes what has changed there. */
void reach_begin(struct describer *describer, const struct sending *sending,
                 struct reach_slots slots);

/* After it, with the description that the walk has made, or NULL. True if the job is to have that,
 * and not the parcel. */
bool reach_end(struct describer *describer, const struct sending *sending, struct reach_slots slots,
               struct description *made);

/* Pushes a list that keeps the objects of a reach alive, or nil. */
void reach_push_pins(lua_State *L, int reach);

/* For tasks that name their function: where modules come from. Borrowed until Lua next runs. */
struct description *reach_of_package(lua_State *L);

/* Pushes a handle to a description of the module on top of the stack. Each of its objects that has
 * no home gets `home`. */
void reach_push_baseline(lua_State *L, const char *module, int home);

/* ---- Between the files that make and choose reaches ---- */

/* A reach's user values. */
enum {
    ITS_OBJECTS = 1,
    ITS_NAMES,
    ITS_CELLS,
    ITS_PARENT,
    ITS_KEEPER,
    ITS_SNAPSHOTS,
    REACH_VALUES = ITS_SNAPSHOTS
};

/* Keys of REACHES. Any other is a function's, and has its reach or else a count of hand-overs. */
enum { INHERITED_KEY = 1, PACKAGE_KEY, SWEEPER_KEY };

uint64_t reach_key_of(const struct blob *code, uint64_t key);
int reach_push_kept(lua_State *L, uint64_t key);
void reach_keep(lua_State *L, uint64_t key); /* pops the value */

/* Pushes the reach of a describer that has finished. `made` may be NULL. */
struct reach *reach_push_finished(struct describer *describer, struct description *made);
void reach_push_inherited(lua_State *L, struct description *description);
uint64_t reach_digest_of_types(lua_State *L);
