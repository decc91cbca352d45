/* The elastic executor. Every function may be called from any thread. */
#pragma once

#include "pool/policy.h"
#include "pool/task.h"

enum { DEFAULT_STACK_SIZE = 2 << 20, MIN_STACK_SIZE = 1 << 20 };

struct domain;

/* What may change while the pool runs. */
struct pool_settings {
    struct limits limits;
    struct task_settings defaults;
    unsigned version; /* shows pool_configure that another change came in between */
};

/* What an application chooses for a pool's threads. Zeros mean the defaults. */
struct pool_environment {
    int interrupt_signal;
    size_t stack_size;
    void (*warn)(void *data, const char *message);
    void *warn_data;
};

/* Looks after what tasks keep on their worker. The layer that defines tasks embeds this. */
struct keeper {
    void (*idle)(void *local);  /* the worker has no task */
    void (*rest)(void *local);  /* the worker is about to sleep */
    void (*leave)(void *local); /* the worker has retired */
    void (*destroy)(struct keeper *keeper);
};

struct latency {
    int64_t p50, p99, max;
};

/* Applies X to the name of each count in the statistics. */
#define POOL_COUNTS(X)                                                                             \
    X(workers)                                                                                     \
    X(idle)                                                                                        \
    X(active)                                                                                      \
    X(stuck)                                                                                       \
    X(queued)                                                                                      \
    X(scheduled)                                                                                   \
    X(peak_workers)                                                                                \
    X(spawned) X(retired) X(submitted) X(completed) X(failed) X(cancelled) X(rejected)

#define DECLARE_COUNT(name) uint64_t name;
struct pool_stats {
    struct latency wait, run;
    POOL_COUNTS(DECLARE_COUNT)
};

enum admission {
    ADMITTED,
    REFUSED_SHUT_DOWN,
    REFUSED_FULL,
    REFUSED_NO_THREAD,
    REFUSED_NO_MEMORY,
    REFUSED_INHERITED,
    ADMISSION_STOPPED,  /* as WAIT_STOPPED */
    ADMISSION_SIGNALLED /* as WAIT_SIGNALLED */
};

struct pool_settings pool_default_settings(void);

/* The caller is the first owner. `name` may be NULL. On failure, NULL, and the keeper is still
 * the caller's. */
struct pool *pool_create(struct domain *domain, const char *name,
                         const struct pool_settings *settings, struct keeper *keeper);

/* The pool shuts down when its last owner lets go. A mere reference only keeps its memory. */
void pool_own(struct pool *pool);
void pool_disown(struct pool *pool);
struct pool *pool_retain(struct pool *pool);
void pool_release(struct pool *pool);

const char *pool_name(const struct pool *pool);
const struct pool_environment *pool_environment(const struct pool *pool);
struct keeper *pool_keeper(const struct pool *pool);
struct domain *pool_domain(const struct pool *pool);

/* Created before a fork. Of the functions below, only those that can say so may then be called. */
bool pool_inherited(const struct pool *pool);

/* `request` may be NULL. A refused task is untouched, and may be submitted again. With `detach`,
 * acceptance also takes over the caller's reference. */
enum admission pool_submit(struct pool *pool, struct task *task, const struct task_request *request,
                           bool detach);
const char *admission_reason(enum admission admission);

struct pool_settings pool_settings(struct pool *pool);

/* False, and nothing changes, if `settings` is not an edit of the current version. */
bool pool_configure(struct pool *pool, const struct pool_settings *settings);

/* Starts workers up to the minimum, and returns how many. */
size_t pool_prestart(struct pool *pool);

void pool_stats(struct pool *pool, struct pool_stats *stats);

void pool_shutdown(struct pool *pool);

/* Returns how many tasks never started. */
size_t pool_shutdown_now(struct pool *pool);

enum wait_result pool_wait_idle(struct pool *pool, int64_t deadline);
enum wait_result pool_join(struct pool *pool, int64_t deadline);

/* True when called from one of the pool's tasks, which must not wait for the pool. */
bool pool_is_current(const struct pool *pool);
