#include "pool/dependencies.h"

#include "os/external.h"

#include <stdlib.h>

static size_t size_for(size_t count)
{
    return sizeof(struct dependencies) + count * sizeof(struct dependency);
}

static void notify(struct watcher *watcher, struct task *input)
{
    struct dependency *dependency = CONTAINER_OF(watcher, struct dependency, watcher);
    struct dependencies *all = dependency->all;
    if (!task_finished(input)) {
        return;
    }
    if (task_status(input) == TASK_DONE) {
        if (--all->left == 0) {
            gate_decide(&all->gate, input);
        }
    } else if (!atomic_exchange(&all->has_failed, true)) {
        all->gate.failed = task_retain(task_failure_source(input));
        all->gate.failed_index = (size_t)(dependency - all->inputs) + 1;
        gate_decide(&all->gate, input);
    }
    atomic_store_explicit(&dependency->was_told, true, memory_order_release);
}

static struct task *input_at(struct task_gate *gate, size_t index)
{
    struct dependencies *all = CONTAINER_OF(gate, struct dependencies, gate);
    return index < all->count ? all->inputs[index].input : NULL;
}

static void let_go(struct dependencies *all)
{
    for (size_t i = 0; i < all->count; i++) {
        struct dependency *dependency = &all->inputs[i];
        if (dependency->input) {
            if (!atomic_load_explicit(&dependency->was_told, memory_order_acquire)) {
                task_unwatch(dependency->input, &dependency->watcher);
            }
            task_release(dependency->input);
            dependency->input = NULL;
        }
    }
}

/* A task that is stuck may still be reading its inputs' results. */
static void settled(struct task_gate *gate)
{
    if (gate->task == NULL || gate->task->cause != CAUSE_STUCK) {
        let_go(CONTAINER_OF(gate, struct dependencies, gate));
    }
}

static void destroy(struct task_gate *gate)
{
    struct dependencies *all = CONTAINER_OF(gate, struct dependencies, gate);
    let_go(all);
    if (gate->failed) {
        task_release(gate->failed);
    }
    external_add(-(ptrdiff_t)size_for(all->count));
    free(all);
}

struct dependencies *dependencies_create(size_t count)
{
    struct dependencies *all = malloc(size_for(count));
    if (all) {
        external_add((ptrdiff_t)size_for(count));
        *all = (struct dependencies){{input_at, settled, destroy}, count, .count = count};
    }
    return all;
}

void dependencies_watch(struct dependencies *all, const struct pool *pool,
                        struct task_request *request)
{
    request->gate = &all->gate;
    if (all->count == 0) {
        gate_decide(&all->gate, NULL);
    }
    for (size_t i = 0; i < all->count; i++) {
        struct task *input = task_retain(all->inputs[i].input);
        all->inputs[i] = (struct dependency){{.notify = notify}, all, input};
        request->is_external |= pool_config(input->pool)->group != pool_config(pool)->group;
        if (task_repeats(input)) {
            request->key = NULL; /* it can never run, and must not keep its input from running */
        }
        task_watch(input, &all->inputs[i].watcher);
    }
}
