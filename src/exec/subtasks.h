/* The tree of unfinished tasks and their subtasks, which may span pools.
 *
 * No task points to its parent. One that finishes puts its subtasks in its own place among its
 * siblings, so that a cancel from above still reaches them. Subtasks of a stopped task move to one
 * list, from which they are cancelled one by one with no lock held: no recursion, and never two
 * pools locked. */
#pragma once

#include "exec/task.h"

/* False if the parent has been stopped, and the subtask must share its fate. */
bool subtasks_add(struct task *parent, struct task *subtask);

/* For a task that finishes. True if it was about to be cancelled. */
bool subtasks_leave(struct task *task);

/* These put a task's subtasks, or a subtask itself, on the list. */
void subtasks_cancel_all_later(struct task *parent);
void subtasks_cancel_later(struct task *subtask);

/* The next on the list, with a reference, or NULL. */
struct task *subtasks_take_pending_cancel(void);
