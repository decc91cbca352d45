/* Keeps a task scheduled until other tasks, of any pools, have decided its fate. */
#pragma once

#include "os/list.h"

#include <stdatomic.h>

struct task;

/* Embedded by whoever watches those tasks. An accepted task owns its gate. */
struct task_gate {
    /* Under the pool's lock, while the task waits: its inputs from 0 up, and then NULL. */
    struct task *(*input)(struct task_gate *gate, size_t index);
    void (*settled)(struct task_gate *gate); /* the task has finished; no lock is held */
    void (*destroy)(struct task_gate *gate);

    /* Written before gate_decide, if the task is to end as another did. */
    struct task *failed; /* a reference to the task at which the failure began */
    size_t failed_index; /* of the input that passed it on, from 1 */

    /* The rest is for src/pool. */
    atomic_uint steps; /* of the two, the decision and the task's acceptance, that have happened */
    struct task *task;
    struct list link; /* among a pool's effects */
};

/* Call it once: from a watcher that is being told of `finished`, or before the task is submitted.
 */
void gate_decide(struct task_gate *gate, const struct task *finished);
