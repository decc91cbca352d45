/* Every change of a task's status. All of it runs under the pool's lock, and nothing here blocks or
 * calls code that is not ours: such work is noted as an effect, which pool_unlock carries out. */
#pragma once

#include "exec/attempt.h"
#include "exec/queue.h"

struct worker;

/* A pool's unfinished tasks. */
struct tasks {
    size_t unfinished;
    struct list running;
    struct queue queue;
    struct list scheduled;
    size_t scheduled_count;
    size_t external;       /* of those */
    struct list repeating; /* their plans */
    size_t ranked;         /* those with a priority */
    size_t calling_back; /* callbacks that are due, or under way on threads that are not its own */
    struct list held;
    struct hash_table keys;
};

struct effects {
    struct list finished; /* tasks, to be settled */
    size_t dispatches;    /* tasks that no worker has been sought for; done before the release */
};

/* Those that most tasks never cause. They are apart, so that looking at them writes nothing. */
struct rare_effects {
    struct list unstarted; /* workers, whose threads are to be started */
    struct list gates;     /* of any pools, to be opened */
    struct list paused;    /* plans, whose failed runs are to be judged or reported */
    bool cancels_subtasks;
};

/* Takes a place among the pool's timers for the rest of the task's life, if it has none. */
enum admission scheduler_reserve_timer(struct pool *pool, struct task *task);
void scheduler_release_timer(struct pool *pool, struct task *task);

/* Counts a new task. One of the next group must follow. */
void scheduler_accept(struct task *task);

/* These take a task that is in no list. */
void scheduler_dispatch(struct task *task, int64_t now); /* even past the queue's limit */
void scheduler_hand(struct worker *worker, struct task *task);
void scheduler_delay(struct task *task, int64_t due);
void scheduler_suspend(struct task *task); /* scheduled, with no time set */
void scheduler_finish(struct task *task, enum outcome outcome,
                      enum cause cause); /* the one way to end */
void scheduler_start(struct task *task, struct thread *runner);

/* As scheduler_dispatch, but a worker may offer itself before the lock is released. */
void scheduler_requeue(struct task *task, int64_t now);

/* For an unfinished task whose gate has been decided. */
void scheduler_open_gate(struct task *task);

/* Lets the next task with its key go ahead. */
void scheduler_pass_key(struct task *task);

/* For a task with a plan: those that must end before it can start, one for each call, and then
 * NULL. `cursor` starts at 0. */
struct task *scheduler_blocker(struct task *task, size_t *cursor);

/* Takes an unfinished task out of wherever its status has put it. */
void scheduler_detach(struct task *task);

/* Gives queued tasks to workers, as far as the policy allows. */
void scheduler_dispatch_queue(struct pool *pool, size_t most_new_workers);

/* For a worker that is free: the task that it now runs, or NULL if it is now idle. */
struct task *scheduler_next(struct worker *worker, int64_t now);

/* For a task whose worker's thread could not start. */
void scheduler_put_back(struct task *task);

/* ---- stopping.c ---- */

/* True if this call stopped it. A cancel overrules any other stop, which a retry could undo. */
bool scheduler_stop(struct task *task, enum outcome outcome);

void scheduler_arm_timeout(struct attempt *attempt);

/* ---- reruns.c ---- */

/* Ends the task, or lets it run again. The caller dispatches the queue afterwards, so that a worker
 * can offer itself first. */
void scheduler_end_attempt(struct attempt *attempt);

/* For an unfinished task that was paused. */
void scheduler_resume(struct task *task, bool retries);
