#include "base/process.h"
#include "vm/state.h"

#include <stdlib.h>

static enum outcome run_in(struct state *state)
{
    const struct run_request *request = state->request;
    const struct state_config *config = state->config;
    struct guard *guard = &state->library.guard;
    bool has_function = false;
    guard_enter(guard, request->stop);
    guard->pool_name = request->pool_name;
    if (config->on_running) {
        config->on_running(guard);
    }
    state->library.phase = BEFORE_TASK;
    enum outcome outcome = state_prepare(state, &has_function);
    if (outcome == OUTCOME_OK && !request->only_prepares) {
        state_limit_memory(state, true);
        atomic_store_explicit(&guard->may_look, true, memory_order_relaxed);
        outcome = state_call(state, request->body, request->argument,
                             has_function ? FUNCTION_SLOT : 0, false);
    }
    bool has_run_out = outcome == OUTCOME_MEMORY && (!request->has_lost_state || !*state->failure);
    bool is_sound =
        state->stage == STAGE_READY && !state->library.is_spoiled && !guard_is_stopping(guard) &&
        !has_run_out &&
        (outcome == OUTCOME_OK || !config->discards_on_error || request->has_lost_state);
    if (request->has_lost_state) {
        *request->has_lost_state = !is_sound;
    }
    if (state->stage != STAGE_NONE && !(state->library.is_kept && is_sound)) {
        state_close(state);
    }
    state_limit_memory(state, false);
    atomic_store_explicit(&guard->may_look, false, memory_order_relaxed);
    if (config->on_running) {
        config->on_running(NULL);
    }
    state->library.is_spoiled = false;
    state_learn_chunks(state);
    library_end_task(&state->library);
    guard_leave(guard);
    return outcome;
}

static struct state *create_state(const struct run_request *request)
{
    struct state_config *config = request->config;
    struct state *state = calloc(1, sizeof *state);
    if (!state || !(state->arena = arena_create())) {
        free(state);
        return NULL;
    }
    state->config = config;
    state->images.arena = state->arena;
    state->library.report = &config->loads;
    state->library.is_kept = config->reuse_state || request->has_lost_state;
    state->library.owns_process = config->after_init != NULL;
    state->library.guard.generation = process_generation();
    state->library.guard.meter = arena_meter(state->arena);
    state->library.guard.allowance = SIZE_MAX;
    return state;
}

enum outcome state_run(const struct run_request *request, void **local, struct failure **failure)
{
    void *borrowed = NULL;
    struct state **link = (struct state **)(local ? local : &borrowed);
    while (*link && (*link)->busy) {
        link = &(*link)->inner;
    }
    if (!*link && !(*link = create_state(request))) {
        return OUTCOME_MEMORY;
    }
    struct state *state = *link;
    state->busy = true;
    state->request = request;
    state->failure = failure;
    struct cached_code *outer = recent_code;
    recent_code = state->recent_code;
    enum outcome outcome = run_in(state);
    recent_code = outer;
    state->busy = false;
    states_destroy(borrowed);
    return outcome;
}

bool states_are_past_init(const void *chain)
{
    const struct state *state = chain;
    return state &&
           (state->stage == STAGE_READY || (state->base.saved && state->base.stage == STAGE_READY));
}

/* Now, so that the next task need not wait for it, if it is like the last. */
void states_idle(void *chain)
{
    struct state *state = chain;
    if (!state || !state->base.saved) {
        return;
    }
    struct image *latest = &state->base;
    const struct images *images = &state->images;
    for (size_t i = 0; i < images->count && images->all[i]->used_at == images->clock; i++) {
        bool is_further = latest == &state->base || images->all[i]->key.is_for_task;
        latest = images->all[i]->saved && is_further ? images->all[i] : latest;
    }
    state_restore(state, latest);
}

void states_rest(void *chain)
{
    struct state *state = chain;
    if (state && !state->library.is_kept) {
        states_destroy(state->inner);
        state->inner = NULL;
        if (images_drop_spent(&state->images)) {
            state->untouched = NULL;
            arena_reset(state->arena);
        }
    }
    for (; state; state = state->inner) {
        arena_trim(state->arena);
    }
}

void states_destroy(void *chain)
{
    for (struct state *state = chain, *inner; state; state = inner) {
        inner = state->inner;
        if (state->stage != STAGE_NONE) {
            guard_enter(&state->library.guard, NULL);
            state_close(state);
            guard_leave(&state->library.guard);
        }
        images_drop_all(&state->images);
        inputs_free(&state->base.inputs);
        buffer_free(&state->missed_chunks);
        buffer_free(&state->library.reported);
        arena_destroy(state->arena);
        for (int i = 0; i < RECENT_CODE; i++) {
            blob_release(state->recent_code[i].code);
        }
        free(state);
    }
}
