/* An actor is a key that owns a state. The key gives its calls their order, lets them wait without
 * a worker, and lets a waiter run them in place. The state goes from thread to thread with them. */
#pragma once

#include "job/job.h"

struct actor {
    atomic_uint references;
    atomic_uint uses; /* one while it is open, and one for each call; at 0 its state is closed */
    atomic_bool is_closed;
    struct pool *pool;   /* a reference, and owned while it is open */
    struct list link;    /* among its pool's, under LOCK_ACTORS */
    struct task *making; /* a reference, until its state is closed */
    bool is_over;        /* its state is closed, or a call is stuck; under LOCK_ACTORS */
    struct list closers; /* who wait for that, under the same lock */

    /* For the call whose turn it is. */
    void *local; /* as a worker's: its state, or its process */
    bool is_made;
    struct failure *end; /* why it has ended, as each later call fails */

    char name[];
};

/* NULL when out of memory. Its creator's release also closes it. */
struct actor *actor_create(struct pool *pool, const char *name);
void actor_release(struct actor *actor);

/* Takes no more calls. The state is closed after those that were accepted. */
void actor_close(struct actor *actor);

/* Until the state is closed or a call is stuck. No circle of waits is seen through this one, so it
 * is not for a task: the actor's call or finalizer may be that task, or be waiting for it. */
enum wait_result actor_wait_over(struct actor *actor);

/* For a pool that has ended. */
void actors_close_all(struct backend *backend);

enum call_kind { CALL_MAKE, CALL_METHOD, CALL_CLOSE };

struct call_site {
    char source[LUA_IDSIZE];
    int line;
};

/* A job whose input is the function, or its module and its name, or else the method's name; and
 * then the arguments. NULL
 * when out of memory. */
struct job *actor_create_call(struct actor *actor, enum call_kind kind,
                              const struct call_site *site);

/* As pool_submit, once. The task is named after the actor and `method`, which may be NULL. False if
 * the actor is closed, or for a close if its last call has ended too. */
bool actor_submit(struct job *job, struct task_request request, const char *method,
                  enum admission *admission);

/* NULL for any other task. */
struct actor *actor_of(const struct task *task);

/* ---- Waits that can never end, since actors wait for each other ---- */

extern atomic_uint actors_alive;

struct noted_wait {
    struct list link;
    struct task *waiter, *awaited;
};

/* Notes that the current task waits for `awaited`, until wait_forget. False, with the actors' names
 * in `circle` and nothing noted, if that wait could never end. */
bool wait_note(struct noted_wait *wait, struct task *awaited, struct buffer *circle);
void wait_forget(struct noted_wait *wait);
