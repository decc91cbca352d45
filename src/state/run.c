/* From a task's request to its outcome: prepares a state, runs the task in it, and closes it. */
#include "os/forks.h"

#include "state/load_watch.h"
#include "state/module_search.h"
#include "state/state.h"
#include "transfer/error.h"
#include "transfer/module_index.h"
#include "transfer/overlay.h"
#include "transfer/reach.h"

#include <stdlib.h>

/* ---- Preparing a state ---- */

/* Chooses the image that a task starts from, and makes images as they come to pay.
 *
 * A new state opens the libraries, runs init, gets what its task reaches in the script, requires
 * the module that a task from C or from a queue names, and unpacks the function. An image is that
 * same sequence, cut short at some step, so a task cannot tell where it was cut:
 *
 *     base image       the libraries, and init
 *     module image     and the description or the module, as far as what they load is pure
 *     task's image     and its function; also the chunks, not yet run, of what it requires later
 *
 * Whether a module is pure shows only by loading it. So that happens in a state which goes on to
 * serve the task. If it was loaded too far to be saved, the next task leaves more out. */

enum {
    MODULES_AFTER = 2,           /* tasks with the same modules */
    LIGHT_DESCRIPTION = 4 << 10, /* its weight; it waits as long as a small function */
    MOST_LEFT_OUT = 32,          /* objects, each of which takes a task to find */
    FUNCTION_AFTER = 32,         /* tasks with the same small function */
    FUNCTION_BYTES = 16 << 10,   /* of a map's function: as slow to unpack as an image is to make */
    LARGEST_FOR_CODE = 512 << 10,  /* a larger parent is not worth keeping twice for one function */
    LARGEST_FOR_MODULES = 8 << 20, /* a larger base takes longer to copy than modules to load */
    MISS_WEIGHT = 4,               /* a chunk pays if more than one task in five requires it */
    MISSES_BEFORE_REMAKE = 16,     /* doubled at each remake, in case its files keep changing */
    MOST_CHUNK_PATHS = 16 << 10    /* bytes */
};

static bool is_running(const struct state *state)
{
    return state->stage != STAGE_NONE;
}

static bool may_be_saved(enum inspection inspection)
{
    return inspection == SELF_CONTAINED || inspection == HAS_KNOWN_OBJECTS;
}

/* Takes the inputs over if it succeeds. */
static bool save_with_inputs(struct state *state, struct image *image, struct load_inputs *inputs)
{
    if (!inputs_are_complete(inputs) || !state_save(state, image)) {
        image->is_given_up = !guard_is_stopping(&state->library.guard);
        return false;
    }
    image->inputs = *inputs;
    *inputs = (struct load_inputs){0};
    return true;
}

/* ---- The base image ---- */

/* What init itself does is done once, by definition, and so is what its modules do, unless they
 * draw a random number. But beside a known module's objects, a module that is not pure is loaded
 * for each task, as it would be without that knowledge. */
static void save_after_init(struct state *state, struct load_watch *watch)
{
    struct state_config *config = state->config;
    enum inspection inspection =
        state_config_has_init(config) ? state_inspect(state) : SELF_CONTAINED;
    if (inspection == NOT_SELF_CONTAINED || watch->draws > 0 ||
        (inspection == HAS_KNOWN_OBJECTS && watch->impurities > 0)) {
        config->init_per_task = true;
        load_watch_report(watch, &config->loads, CURE_BY_REUSE);
        return;
    }
    inputs_forget_changed_variables(&watch->inputs);
    if (config->sandbox && config->after_init) {
        inputs_free(&watch->inputs); /* the kernel no longer lets this process look at files */
    }
    if (may_be_saved(inspection) && save_with_inputs(state, &state->base, &watch->inputs)) {
        state->baseline = state->library.guard.meter->used;
        load_watch_report(watch, &config->loads, CURE_NOT_NEEDED);
    }
}

static enum outcome make_base(struct state *state)
{
    struct state_config *config = state->config;
    /* Many workers of a burst run one task only. Without init, waiting to see costs little. */
    bool wants_image =
        state->was_used || state->request->only_prepares || state_config_has_init(config);
    state->was_used = true;
    enum outcome outcome = state_build(state);
    if (outcome != OUTCOME_OK || (config->init_per_task && state_save(state, &state->base))) {
        return outcome;
    }
    struct load_watch watch;
    load_watch_begin(&watch, state->L);
    outcome = state_run_init(state);
    load_watch_end(&watch);
    if (outcome == OUTCOME_OK && wants_image) {
        save_after_init(state, &watch);
    }
    load_watch_free(&watch);
    return outcome;
}

/* Every other image is built on it. */
static void drop_base_if_stale(struct state *state)
{
    struct load_inputs *inputs = &state->base.inputs;
    if (!inputs_are_empty(inputs) && inputs_have_changed(inputs, state->request->submitted_at)) {
        images_drop_all(&state->images);
        images_unsave(&state->images, &state->base);
        state->untouched = NULL;
        arena_reset(state->arena);
    }
}

/* ---- Modules ---- */

/* A sandbox has only those that init loaded. */
static const char *module_of(const struct state *state)
{
    return state->config->sandbox ? NULL : state->request->needs.module;
}

/* The nearest that is worth an image, and that many tasks will have. */
static const struct description *imaged_description(const struct state *state)
{
    const struct description *description = state->request->description;
    while (description && !description->deserves_image && description->coverage == DESCRIBES_ALL) {
        description = description->parent;
    }
    return description;
}

/* A job outlives the state that it runs in, unless that is kept. A kept one gets only the latest
 * description, or it would go back and forth between the two. */
static int apply_description(lua_State *L)
{
    const struct state *state = lua_touserdata(L, 1);
    const struct run_request *request = state->request;
    if (state->library.is_kept) {
        if (overlay_forget_locals(L, request->latest)) {
            reach_drop_all(L);
        }
        overlay_apply(L, request->latest, 0);
    } else {
        overlay_apply(L, request->description, UNPACK_BORROWING);
    }
    return 0;
}

static enum outcome call_within_limit(struct state *state, lua_CFunction function, void *argument,
                                      int slot)
{
    state_limit_memory(state, true);
    enum outcome outcome = state_call(state, function, argument, slot, slot != 0);
    state_limit_memory(state, false);
    return outcome;
}

/* Takes the steps that the image has not. The task's body requires its module. */
static enum outcome finish_preparing(struct state *state, bool has_description)
{
    enum outcome outcome = state->stage == STAGE_READY ? OUTCOME_OK : state_run_init(state);
    return outcome == OUTCOME_OK && state->request->latest && !has_description
               ? call_within_limit(state, apply_description, state, 0)
               : outcome;
}

struct module_image {
    const struct state *state;
    struct image *image;
    const struct load_watch *watch;
    bool may_leave_out_more;
};

static bool is_left_out(const struct image *image, uint64_t number)
{
    const uint64_t *numbers = (const void *)image->left_out.data;
    size_t left = image->left_out.size / sizeof number;
    while (left > 0 && numbers[left - 1] != number) {
        left--;
    }
    return left > 0;
}

/* An error of the module's must not be raised here, since the body may have more to say of it. */
static int load_modules(lua_State *L)
{
    struct module_image *making = lua_touserdata(L, 1);
    const struct description *description = imaged_description(making->state);
    const char *module = module_of(making->state);
    overlay_apply(L, description, UNPACK_BORROWING);
    for (const struct description *layer = description; layer; layer = layer->parent) {
        for (size_t i = 0; i < layer->count && making->watch->impurities == 0;
             i++, lua_settop(L, 1)) {
            uint64_t number = layer->records[i].number;
            if (layer->records[i].flags & IS_NEEDED && !is_left_out(making->image, number)) {
                overlay_push(L, NULL, number, 0);
                making->may_leave_out_more = making->watch->impurities > 0;
            }
            if (making->may_leave_out_more) {
                buffer_append(&making->image->left_out, &number, sizeof number);
            }
        }
    }
    overlay_serve_copied(L);
    if (module && !module_try_require(L, module, NULL, NULL)) {
        load_watch_note_impurity(library_current()->watch, "'%s' cannot be loaded", module);
        state_slot_set(L, MODULE_ERROR);
    }
    return 0;
}

/* Leaves the state running unless it is saved. A description has what its modules read. */
static enum outcome make_module_image(struct state *state, struct image *image)
{
    enum outcome outcome = state_start(state, &state->base);
    struct load_watch watch;
    struct module_image making = {state, image, &watch};
    load_watch_begin(&watch, state->L);
    outcome = outcome == OUTCOME_OK ? call_within_limit(state, load_modules, &making, 0) : outcome;
    load_watch_end(&watch);
    enum inspection inspection = outcome == OUTCOME_OK ? state_inspect(state) : NOT_INSPECTED;
    if (watch.impurities == 0 && may_be_saved(inspection)) {
        if (!module_of(state)) {
            inputs_free(&watch.inputs);
        }
        save_with_inputs(state, image, &watch.inputs);
    } else if (inspection != NOT_INSPECTED) {
        enum cure cure = inspection == SELF_CONTAINED ? CURE_BY_INIT : CURE_BY_REUSE;
        image->is_given_up =
            !making.may_leave_out_more || image->left_out.size > MOST_LEFT_OUT * sizeof(uint64_t);
        load_watch_report(&watch, &state->config->loads, cure);
        if (watch.impurities == 0 && module_of(state)) {
            struct verdict verdict = verdict_of(module_of(state), cure, "it leaves %s",
                                                "a userdata, a coroutine or an open file");
            load_report_add(&state->config->loads, &verdict);
        }
    }
    load_watch_free(&watch);
    return outcome == OUTCOME_OK && is_running(state) ? finish_preparing(state, false) : outcome;
}

/* ---- A task's own image ---- */

static int load_function(lua_State *L)
{
    const struct run_request *request = lua_touserdata(L, 1);
    const struct blob *code = request->needs.code;
    overlay_apply(L, request->description, UNPACK_BORROWING);
    if (!code) {
        return parcel_unpack(L, request->map_function,
                             UNPACK_BORROWING | UNPACK_AS_INPUT | in_sandbox());
    }
    return luaL_loadbufferx(L, code->bytes, code->size, code->label, "b") == LUA_OK ? 1
                                                                                    : lua_error(L);
}

static int load_chunks(lua_State *L)
{
    const struct buffer *paths = lua_touserdata(L, 1);
    for (size_t at = 0; at < paths->size; at += strlen(paths->data + at) + 1) {
        search_keep_chunk(L, paths->data + at);
    }
    return 0;
}

static unsigned tasks_before_own_image(const struct run_request *request)
{
    size_t weight = request->latest ? request->latest->weight : 0;
    size_t tasks = request->needs.map
                       ? 1 + FUNCTION_BYTES / (parcel_size(request->map_function) + weight)
                       : SIZE_MAX;
    return tasks < FUNCTION_AFTER ? (unsigned)tasks : FUNCTION_AFTER;
}

/* Loading bytecode has no effect, so it may come early. Unpacking a map's function must not. */
static bool may_hold_function(const struct state *state, const struct image *parent)
{
    const struct run_request *request = state->request;
    if (parent->stage != STAGE_READY) {
        return false;
    }
    if (request->needs.map) {
        return !request->map_function->has_effects;
    }
    return request->needs.code && parent->size <= 2 * (size_t)LARGEST_FOR_CODE;
}

/* The state is running, from `parent`, and still is afterwards unless it is saved. */
static enum outcome make_own_image(struct state *state, struct image *image,
                                   const struct image *parent)
{
    enum outcome outcome = OUTCOME_OK;
    image->has_function = may_hold_function(state, parent);
    bool is_worth_saving = image->has_function || image->chunks.size > 0;
    if (image->has_function) {
        struct load_watch watch;
        load_watch_begin(&watch, state->L);
        outcome = call_within_limit(state, load_function, (void *)state->request, FUNCTION_SLOT);
        load_watch_end(&watch);
        is_worth_saving =
            outcome == OUTCOME_OK && watch.impurities == 0 &&
            ((image->key.code && !image->key.description) || may_be_saved(state_inspect(state)));
        load_watch_report(&watch, &state->config->loads, CURE_BY_INIT);
        load_watch_free(&watch);
    }
    if (is_worth_saving) {
        outcome = state_call(state, load_chunks, &image->chunks, 0, false);
    }
    image->is_given_up = outcome == OUTCOME_OK;
    if (is_worth_saving && outcome == OUTCOME_OK) {
        struct load_inputs inputs;
        inputs_copy(&inputs, parent == &state->base ? &(struct load_inputs){0} : &parent->inputs);
        image->is_given_up = false;
        save_with_inputs(state, image, &inputs);
        inputs_free(&inputs);
    }
    return outcome;
}

static bool has_text(const struct buffer *list, const char *text)
{
    for (size_t at = 0; at < list->size; at += strlen(list->data + at) + 1) {
        if (strcmp(list->data + at, text) == 0) {
            return true;
        }
    }
    return false;
}

/* Once the state is closed: lets the task's image have the chunks that its tasks keep needing. */
static void state_learn_chunks(struct state *state)
{
    struct image *image = state->own_image;
    struct buffer *missed = &state->missed_chunks;
    if (!image || (missed->size == 0 && image->misses == 0)) {
        return;
    }
    image->misses = missed->size > 0 ? image->misses + MISS_WEIGHT : image->misses - 1;
    if (image->misses >= (unsigned)MISSES_BEFORE_REMAKE << image->remakes) {
        for (size_t at = 0; at < missed->size; at += strlen(missed->data + at) + 1) {
            const char *path = missed->data + at;
            if (image->chunks.size < MOST_CHUNK_PATHS && !has_text(&image->chunks, path)) {
                buffer_append(&image->chunks, path, strlen(path) + 1);
            }
        }
        image->misses = 0;
        image->remakes += image->remakes < 16;
        images_unsave(&state->images, image);
    }
    missed->size = 0;
}

/* ---- The choice ---- */

/* From here on, whatever the task has to compile could have waited in its image. */
static enum outcome finish_with_own_image(struct state *state, struct image *own,
                                          bool has_description)
{
    state->own_image = own;
    state->library.missed_chunks = &state->missed_chunks;
    if (own->chunks.size > 0 && state->request->memory_limit != SIZE_MAX) {
        search_drop_chunks(state->L); /* a new state would not count them */
    }
    return finish_preparing(state, has_description);
}

static enum outcome start_own_image(struct state *state, struct image *own, bool *has_function)
{
    *has_function = own->has_function;
    enum outcome outcome = state_start(state, own);
    return outcome == OUTCOME_OK ? finish_with_own_image(state, own, own->has_function) : outcome;
}

static struct image *find_module_image(struct state *state, bool is_for_own_image)
{
    const struct description *description = imaged_description(state);
    struct image_key key = {module_of(state), description ? description->ticket : NULL};
    if ((!key.module && !key.description) || state->base.stage != STAGE_READY ||
        state->base.size >= 2 * (size_t)LARGEST_FOR_MODULES) {
        return NULL;
    }
    struct image *image = images_find(&state->images, &key, state->request->submitted_at);
    bool is_light = !key.module && description->weight < LIGHT_DESCRIPTION;
    unsigned threshold = is_for_own_image ? 1 : is_light ? FUNCTION_AFTER : MODULES_AFTER;
    return image ? image : images_add_if_frequent(&state->images, &key, threshold);
}

/* `own` is the entry for the task's own image, which is not saved, or NULL. */
static enum outcome prepare_slowly(struct state *state, struct image *own, bool *has_function)
{
    const struct run_request *request = state->request;
    own = own ? own
              : images_add_if_frequent(&state->images, &request->needs,
                                       tasks_before_own_image(request));
    struct image *modules = find_module_image(state, own != NULL);
    enum outcome outcome = OUTCOME_OK;
    if (modules && !modules->saved && !modules->is_given_up &&
        ((outcome = make_module_image(state, modules)) != OUTCOME_OK || is_running(state))) {
        return outcome;
    }
    struct image *parent = modules && modules->saved ? modules : &state->base;
    outcome = state_start(state, parent);
    if (outcome == OUTCOME_OK && own && !own->is_given_up) {
        outcome = make_own_image(state, own, parent);
        if (own->saved) {
            return start_own_image(state, own, has_function);
        }
        *has_function = own->has_function;
    }
    if (outcome != OUTCOME_OK) {
        return outcome;
    }
    return own ? finish_with_own_image(state, own, false) : finish_preparing(state, false);
}

static enum outcome prepare_without_images(struct state *state)
{
    if (is_running(state)) {
        if (!state->request->continues) {
            state_begin_task(state);
        }
        return finish_preparing(state, state->request->continues);
    }
    enum outcome outcome = state_build(state);
    return outcome == OUTCOME_OK ? finish_preparing(state, false) : outcome;
}

/* Makes the state ready for the request's body, and says if it has the function. */
static enum outcome state_prepare(struct state *state, bool *has_function)
{
    const struct run_request *request = state->request;
    state->own_image = NULL;
    state->library.missed_chunks = NULL;
    if (state->library.is_kept || !arena_frees_in_bulk) {
        return prepare_without_images(state);
    }
    state->images.clock++;
    drop_base_if_stale(state);
    if (!state->base.saved) {
        enum outcome outcome = make_base(state);
        if (outcome != OUTCOME_OK || is_running(state)) {
            return outcome == OUTCOME_OK ? finish_preparing(state, false) : outcome;
        }
    }
    struct image *own = images_find(&state->images, &request->needs, request->submitted_at);
    return own && own->saved ? start_own_image(state, own, has_function)
                             : prepare_slowly(state, own, has_function);
}

/* ---- Running a task ---- */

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
        !has_run_out && (outcome == OUTCOME_OK || !state_slot_flag(state->L, HAS_HALF_LOADED)) &&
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
    state->library.guard.generation = fork_generation();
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
