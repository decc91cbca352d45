/* The gate of a task that waits for others: it opens when all have succeeded, or one has not. */
#pragma once

#include "pool/pool.h"

struct dependency {
    struct watcher watcher;
    struct dependencies *all;
    struct task *input; /* a reference, until the waiting task has ended */
    atomic_bool was_told;
};

struct dependencies {
    struct task_gate gate;
    atomic_size_t left; /* inputs that have yet to succeed */
    atomic_bool has_failed;
    size_t count;
    struct dependency inputs[];
};

/* NULL when out of memory. Fill in each `input`, and then watch them. */
struct dependencies *dependencies_create(size_t count);

/* Sets the request's gate. If `pool` then refuses the task, call the gate's `destroy`. */
void dependencies_watch(struct dependencies *all, const struct pool *pool,
                        struct task_request *request);

/* NULL for a task that has none. */
static inline struct dependencies *dependencies_of(const struct task *task)
{
    struct task_gate *gate = task->plan ? task->plan->request.gate : NULL;
    return gate ? CONTAINER_OF(gate, struct dependencies, gate) : NULL;
}
