/* Collects tasks as they finish, at a constant cost for each. One thread at a time uses it. */
#pragma once

#include "os/lock.h"
#include "pool/help.h"
#include "pool/pool.h"

/* When the owner runs one task in place and another decides the matter, the first is cancelled. */
enum decider { DECIDED_BY_NONE, DECIDED_BY_SUCCESS, DECIDED_BY_FAILURE };

struct inbox {
    unsigned generation;
    enum decider decider;
    bool has_foreign;
    bool always_helps;      /* in a wait with a deadline too, which it may then overrun */
    struct list candidates; /* not known to have finished, and perhaps in a queue */
    struct list blocked;    /* during a wait: those that may be helped later */
    struct list pending;    /* the others not known to have finished */
    struct list ready;

    char apart[CACHE_LINE];
    struct lock lock; /* guards the rest */
    struct list news; /* finished, or queued again */
    size_t awaited;   /* how many more must succeed before `sleeper` is woken */
    struct inbox_entry *helped;
    struct thread *sleeper;
    struct flag flag; /* raised while a finished task waits; NO_FLAG until asked for */
    bool raised;
    bool is_interrupted;
};

void inbox_init(struct inbox *inbox, enum decider decider);

/* Lets go of every task in it, cancelling them if told to. */
void inbox_destroy(struct inbox *inbox, bool cancel);

/* False if either is from before a fork, and the task could never arrive. */
bool inbox_may_add(const struct inbox *inbox, const struct task *task);

/* Keeps a reference. The task is in `pool`, or about to be submitted to it. False when out of
 * memory. */
bool inbox_add(struct inbox *inbox, struct pool *pool, struct task *task, int64_t tag);

/* Undoes inbox_add for a task that its pool then refused. */
void inbox_retract(struct inbox *inbox, struct task *task);

/* With WAIT_DONE, the caller gets the reference to a finished task. Should it have to sleep, it
 * sleeps until `batch` tasks have succeeded or one has not, which spares wake-ups. */
enum wait_result inbox_take(struct inbox *inbox, int64_t deadline, size_t batch, struct task **task,
                            int64_t *tag);

/* Ends the present or the next sleep of inbox_take, as its deadline would. For any thread. */
void inbox_interrupt(void *object);

/* Readable while a finished task waits to be taken. -1 on failure. */
int inbox_descriptor(struct inbox *inbox);
