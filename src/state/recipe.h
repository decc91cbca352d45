/* How a pool prepares the state that its Lua tasks start from. Fixed once the pool exists. */
#pragma once

#include "pool/pool.h"
#include "value/parcel.h"

/* An application's own preparation, run before init. */
struct setup {
    void (*function)(lua_State *L, void *data);
    void *data;
};

struct recipe {
    struct keeper keeper;
    lua_CFunction open_tidepool; /* what `require "tidepool"` runs in a task */
    struct setup setup;
    struct parcel init; /* empty, or one function */
    bool reuse_state;
    bool sandbox;

    atomic_bool init_per_task; /* set once init has left something that no image may hold */
    atomic_size_t unweighed;   /* bytes of large results that no collector has been told of */
};

/* NULL when out of memory. */
struct recipe *recipe_create(lua_CFunction open_tidepool, struct setup setup);
void recipe_destroy(struct recipe *recipe);

static inline struct recipe *recipe_of(const struct pool *pool)
{
    return CONTAINER_OF(pool_keeper(pool), struct recipe, keeper);
}

/* "image", "init_per_task", "reused", or in the reference build "new". */
const char *recipe_state_source(const struct recipe *recipe);
