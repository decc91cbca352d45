/* How a pool prepares the state that its Lua tasks start from. Fixed once the pool exists. */
#pragma once

#include "state/load_report.h"
#include "transfer/parcel.h"

struct guard;

/* An application's own preparation, run before init. */
struct setup {
    void (*function)(lua_State *L, void *data);
    void *data;
};

/* What a pool takes over from the state or the task that makes it. */
struct host_config {
    lua_CFunction open_tidepool; /* what `require "tidepool"` runs in a task */
    struct setup setup;
    bool measures; /* for --stats, at a small cost for each task */
    bool profiles;
    bool shows_warnings; /* as after warn "@on" */
};

struct state_config {
    struct host_config host;
    uint64_t serial;
    struct parcel init;          /* empty, or one function */
    struct description *package; /* where a sandbox's init finds modules; a reference or NULL */
    bool reuse_state;
    bool discards_on_error; /* a reused state */
    bool sandbox;

    /* Set only in a worker process. The second gets NULL when the task is over. */
    void (*after_init)(void);
    void (*on_running)(struct guard *guard);

    atomic_bool init_per_task; /* set once init has left something that no image may hold */
    struct load_report loads;
};

void state_config_init(struct state_config *config, const struct host_config *host);
void state_config_clear(struct state_config *config);

static inline bool state_config_has_init(const struct state_config *config)
{
    return config->init.count > 0 || config->host.setup.function;
}

/* "image", "init_per_task", "reused", or in the reference build "new". */
const char *state_config_source(const struct state_config *config);
