/* How the code that runs a task learns that it must stop. Only its own thread uses a token, but for
 * its `look`.
 *
 * A stop is delivered once. The task then has CLEANUP_TIME of ordinary running, after which it must
 * stop again, for good. */
#pragma once

#include "os/buffer.h"
#include "os/outcome.h"
#include "os/thread.h"

#define CLEANUP_TIME (100 * MILLISECOND)

enum { EXPLANATION_SIZE = 512 }; /* enough for any, so that its buffer owns no memory */

/* What the code can ask of whoever runs it. */
struct stop_source {
    void (*request)(struct stop_token *token, enum outcome reason);
    void (*explain)(const struct stop_token *token, struct buffer *text);
};

/* Where running code was seen to be. */
struct sighting {
    int64_t items_done; /* of a batch in a worker process, which the pool has yet to read */
    char *waiting_for;  /* empty if it was in no wait of ours */
    char traceback[];
};

struct lua_State;

/* How another thread asks for one. See state/look.h. */
struct look {
    atomic_bool is_wanted;
    struct sighting *_Atomic sighting;                /* the answer, for whoever takes it */
    struct lua_State *_Atomic const *_Atomic running; /* NULL until it runs Lua on this thread */
};

struct stop_token {
    const struct stop_source *source;
    const _Atomic uint8_t *reason; /* the outcome that the task must end with, or OUTCOME_OK */
    void (*interrupt)(void);       /* may be NULL; often called in a signal handler */

    int64_t cleanup_deadline; /* FOREVER until the stop is delivered; then these are noted: */
    int64_t processor_time;
    long sleeps;

    /* Set by code that can end the task by force. When the grace is over, it is then interrupted
     * again with `must_kill`, instead of being given up. */
    atomic_bool can_kill, must_kill;

    struct look look;
    void (*locate)(struct buffer *text); /* may be NULL; writes the line that the code is at */
    void (*on_wake)(
        void); /* likewise, for a look; it is called while the thread is still in its wait */
};

/* NULL outside any task. */
static inline struct stop_token *stop_current(void)
{
    return thread_current ? atomic_load_explicit(&thread_current->stop, memory_order_relaxed)
                          : NULL;
}

static inline enum outcome stop_reason(const struct stop_token *token)
{
    return atomic_load(token->reason);
}

static inline bool stop_is_cleaning_up(const struct stop_token *token)
{
    return token->cleanup_deadline != FOREVER;
}

bool stop_cleanup_is_over(const struct stop_token *token);

static inline bool stop_is_due(const struct stop_token *token)
{
    return stop_reason(token) != OUTCOME_OK &&
           (!stop_is_cleaning_up(token) || stop_cleanup_is_over(token));
}

void stop_begin_cleanup(struct stop_token *token);

/* Makes `token`, which may be NULL, the innermost one again, and returns the one that was. */
struct stop_token *stop_switch(struct stop_token *token);

/* Calls the token's `interrupt` if the task is to stop. */
static inline void stop_deliver(const struct stop_token *token)
{
    if (token && token->interrupt && stop_reason(token) != OUTCOME_OK) {
        token->interrupt();
    }
}
