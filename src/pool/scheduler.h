/* Every change of a task's status. All of it runs under the pool's lock, and nothing here blocks or
 * calls code that is not ours: such work is noted as an effect, which pool_unlock carries out. */
#pragma once

#include "pool/attempt.h"
#include "pool/queue.h"
#include "pool/task.h"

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

static inline struct task *task_of_turn(struct turn *turn)
{
    return turn ? CONTAINER_OF(turn, struct task_plan, turn)->task : NULL;
}

/* If a stuck task holds this one's key, it cancels the warm-ups in that line. Those are an actor's
 * closes, whose callers must not wait for a stuck worker. */
void scheduler_skip_closes_if_stuck(struct task *task);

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

/* The same, for a task that has a plan and is in no list. */
void scheduler_follow_attempt(struct task *task, enum outcome outcome, int64_t now);

/* For an unfinished task that was paused. */
void scheduler_resume(struct task *task, bool retries);

/* submit_stack.c: a way into the queue without the lock, open only while the decision is foregone.
 *
 * When every worker is busy, the pool is at its cap and the queue has no limit, a task that needs
 * no timer and has no priority can only be queued. Such tasks are pushed on a lock-free stack,
 * which counts as the queue's tail. Whoever locks the pool closes it and absorbs them first, so no
 * decision or snapshot can tell the difference. The exception is a worker that goes straight on to
 * its next task, which changes none of the conditions. */
/* Without the lock. False if it is closed. */
bool submit_stack_push(struct pool *pool, struct task *task);

/* With the lock. The first moves its tasks to the queue; it must be open. */
void submit_stack_absorb(struct pool *pool, bool then_close);
void submit_stack_reopen(struct pool *pool);

/* What a closed stack points to. */
extern struct list submit_stack_closed;

/* subtasks.c: the tree of unfinished tasks and their subtasks, which may span pools.
 *
 * No task points to its parent. One that finishes puts its subtasks in its own place among its
 * siblings, so that a cancel from above still reaches them. Subtasks of a stopped task move to one
 * list, from which they are cancelled one by one with no lock held: no recursion, and never two
 * pools locked. */
/* False if the parent has been stopped, and the subtask must share its fate. */
bool subtasks_add(struct task *parent, struct task *subtask);

/* For a task that finishes. True if it was about to be cancelled. */
bool subtasks_leave(struct task *task);

/* These put a task's subtasks, or a subtask itself, on the list. */
void subtasks_cancel_all_later(struct task *parent);
void subtasks_cancel_later(struct task *subtask);

/* The next on the list, with a reference, or NULL. */
struct task *subtasks_take_pending_cancel(void);
