/* A pool's side of a map: each item in flight is a task with no future. lua/tidepool/window.lua
 * describes the methods, and calls them. */
#pragma once

#include "bind/bind.h"
#include "pool/inbox.h"

/* The stack of each method starts with the map's handle. These are its user values. */
enum { MAP = 1 };
enum { MAP_REACH = 1, MAP_PINS, MAP_REQUEST, MAP_POOL, MAP_FUNCTION, MAP_VALUES = MAP_FUNCTION };

/* See map_batches.c. */
struct batches {
    lua_Integer size; /* 0 if the map has no batches */
    lua_Integer asked_window;
    size_t most_in_flight;
    struct task_request request;
    bool is_adaptive, has_second_chances, ends_at_failure, has_objects, is_cut_off;
    int64_t target, preparing; /* the time that a batch should take, and the least that one costs */

    struct job *filling;
    lua_Integer wanted;
    size_t bytes;
    int64_t filling_since;

    struct list refused;
    struct job *draining;
    size_t next, finished, end; /* places in it */
};

struct map {
    struct inbox inbox;
    struct pool *pool;
    const struct task_request *request; /* may be NULL */
    struct map_function *function;
    struct description *description; /* for its jobs; a reference, or NULL */
    struct history history;
    uint64_t seed;
    struct output_order *order; /* NULL inline */
    enum ordering ordering;
    bool may_write; /* false while neither its function nor any item so far could */
    int64_t delaying_item, delayed_since, looks_at; /* see watch_held_output */
    struct job *held;                               /* between two calls that may raise */
    size_t workers, in_flight;
    lua_Integer window, grain;
    lua_Integer length; /* LUA_MAXINTEGER for an iterator */
    struct batches batches;
    bool is_inline;
    bool is_in_use, must_close; /* see call_exclusively */
};

/* What adding an item comes to. The last two push an error. */
enum addition { ITEM_ADDED, ITEM_REFUSED, MAP_CUT_OFF };

/* map.c */

size_t map_default_window(struct pool *pool);
void map_let_go(struct map *map); /* of `held` */

/* A new job with the map's function, in `owner`. It may raise. */
struct job *map_create_job(lua_State *L, const struct map *map, struct job **owner);

/* Pops the item. False, with an error pushed, if it cannot travel. */
bool map_pack_item(lua_State *L, struct parcel *parcel);

/* The job's outcome will come to the inbox under `index`, unless it is refused. */
enum admission map_submit(lua_State *L, struct map *map, struct job *job, lua_Integer index,
                          const struct task_request *request);

/* Pushes the refusal, or raises it if the map cannot go on. */
enum addition map_refuse(lua_State *L, const struct map *map, enum admission admission);

/* For a job that has come back, once any that go on with its items have been submitted. */
static inline void map_end_output(struct job *job)
{
    if (job->output) {
        output_end(job->output);
    }
}

/* map_batches.c */

void batches_open(struct map *map, lua_Integer size, lua_Integer asked_window,
                  bool fails_fast); /* size 0 is `true` */

/* No more may be begun, however few items they have. */
static inline bool batches_are_full(const struct map *map)
{
    const struct batches *batches = &map->batches;
    return batches->size && !batches->filling && !batches->asked_window &&
           map->in_flight >= batches->most_in_flight;
}

void batches_close(struct map *map);

/* Pops the item, unless that is given as `text`. */
enum addition batches_add(lua_State *L, struct map *map, lua_Integer index, const char *text,
                          size_t size);
void batches_flush(lua_State *L, struct map *map);

/* Takes over a batch that has ended. batches_push_next then pushes each item's index, success and
 * value, and batches_take_numbers moves the next results that are numbers into a list. */
void batches_begin_draining(lua_State *L, struct map *map, struct job *job);
bool batches_push_next(lua_State *L, struct map *map);
lua_Integer batches_take_numbers(lua_State *L, struct map *map, int results);
