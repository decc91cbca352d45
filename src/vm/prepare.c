/* Chooses the image that a task starts from, and makes images as they come to pay.
 *
 * A new state opens the libraries, runs init, requires the task's modules in the order in which the
 * script did, and unpacks the function. An image is that same sequence, cut short at some step, so
 * a task cannot tell where it was cut:
 *
 *     base image       the libraries, and init
 *     module image     and the task's modules, up to the first that is not pure
 *     task's image     and its function; also the chunks, not yet run, of what it requires later
 *
 * Whether a module is pure shows only by loading it. So that happens in a state which goes on to
 * serve the task, and nothing is ever loaded for no task. If it was loaded too far to be saved, the
 * next task stops earlier. */
#include "names/loaders.h"
#include "stdlib/load_watch.h"
#include "stdlib/module_search.h"
#include "value/error.h"
#include "vm/state.h"

enum {
    MODULES_AFTER = 2,         /* tasks with the same modules */
    FUNCTION_AFTER = 32,       /* tasks with the same small function */
    FUNCTION_BYTES = 16 << 10, /* of a map's function: as slow to unpack as an image is to make */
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

/* What init itself does is done once, by definition, and so is what its modules do. But beside a
 * known module's objects, a module that is not pure is loaded for each task, as it would be without
 * that knowledge. */
static void save_after_init(struct state *state, struct load_watch *watch)
{
    struct state_config *config = state->config;
    enum inspection inspection =
        state_config_has_init(config) ? state_inspect(state) : SELF_CONTAINED;
    if (inspection == NOT_SELF_CONTAINED ||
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

/* A task from C brings none, and a sandboxed worker process cannot run init again. */
static bool have_loaders_of_init_changed(struct state *state)
{
    const struct buffer *names = &state->library.sought_by_init;
    if (state->loaders == loaders_current || !state->request->needs.paths ||
        (state->config->sandbox && state->config->after_init)) {
        return false;
    }
    bool has_changed = names->failed;
    for (size_t at = 0; !has_changed && at < names->size; at += strlen(names->data + at) + 1) {
        has_changed = loaders_find(state->loaders, names->data + at).hash !=
                      loaders_find(loaders_current, names->data + at).hash;
    }
    blob_release(state->loaders);
    state->loaders = blob_retain(loaders_current);
    return has_changed;
}

/* Every other image is built on it. */
static void drop_base_if_stale(struct state *state)
{
    struct load_inputs *inputs = &state->base.inputs;
    if (have_loaders_of_init_changed(state) ||
        (!inputs_are_empty(inputs) && inputs_have_changed(inputs, state->request->submitted_at))) {
        images_drop_all(&state->images);
        images_unsave(&state->images, &state->base);
        state->untouched = NULL;
        arena_reset(state->arena);
    }
}

static enum outcome start_from(struct state *state, struct image *image)
{
    enum outcome outcome = state_start(state, image);
    bool lacks_paths = image == &state->base && image->stage == STAGE_READY;
    return outcome == OUTCOME_OK && lacks_paths ? state_apply_paths(state) : outcome;
}

/* ---- Modules ---- */

/* A sandbox has only those that init loaded. */
static struct module_list modules_of(const struct state *state)
{
    struct module_list modules = state->request->needs.modules;
    return (struct module_list){modules.names, state->config->sandbox ? 0 : modules.size};
}

static int require_all(lua_State *L)
{
    struct load_watch *watch = library_current()->watch;
    const struct module_list *modules = lua_touserdata(L, 1);
    if (!paths_require_all(L, *modules, NULL) && watch) {
        load_watch_note_impurity(watch, "'%s' cannot be loaded", modules->names);
    }
    return 0;
}

/* `first` and `end` are places in the task's list. */
static enum outcome require_part(struct state *state, size_t first, size_t end)
{
    if (first >= end) {
        return OUTCOME_OK;
    }
    state_limit_memory(state, true);
    struct module_list part = {modules_of(state).names + first, end - first};
    enum outcome outcome = state_call(state, require_all, &part, 0, false);
    state_limit_memory(state, false);
    return outcome;
}

/* Takes the steps that the image has not. */
static enum outcome finish_preparing(struct state *state, size_t module_bytes)
{
    enum outcome outcome = state->stage == STAGE_READY ? OUTCOME_OK : state_run_init(state);
    return outcome == OUTCOME_OK ? require_part(state, module_bytes, modules_of(state).size)
                                 : outcome;
}

static void report_modules_from(struct state *state, const struct load_watch *watch, size_t first)
{
    struct load_report *report = &state->config->loads;
    struct module_list modules = modules_of(state);
    const char *culprit = modules.names + first;
    enum cure cure = state_inspect(state) == SELF_CONTAINED ? CURE_BY_INIT : CURE_BY_REUSE;
    load_watch_report(watch, report, cure);
    for (const char *name = culprit; name < modules.names + modules.size;
         name += strlen(name) + 1) {
        struct verdict verdict =
            name != culprit
                ? verdict_of(name, CURE_BY_INIT, "the script loads it after '%s'", culprit)
            : watch->impurities > 0
                ? verdict_of(name, cure, "%s", watch->latest.reason)
                : verdict_of(name, cure, "it leaves %s", "a userdata, a coroutine or an open file");
        load_report_add(report, &verdict);
    }
}

/* Leaves the state running, with all the modules, unless it is saved. */
static enum outcome make_module_image(struct state *state, struct image *image)
{
    enum outcome outcome = start_from(state, &state->base);
    struct load_watch watch;
    load_watch_begin(&watch, state->L);
    size_t pure_bytes = 0;
    size_t loaded = 0;
    while (outcome == OUTCOME_OK && loaded == pure_bytes && loaded < image->module_bytes) {
        loaded += strlen(modules_of(state).names + loaded) + 1;
        outcome = require_part(state, pure_bytes, loaded);
        bool is_pure = outcome == OUTCOME_OK && watch.impurities == 0 &&
                       (!image->inspects_each || state_inspect(state) != NOT_SELF_CONTAINED);
        pure_bytes = is_pure ? loaded : pure_bytes;
    }
    bool is_short = outcome == OUTCOME_OK && pure_bytes < image->module_bytes;
    if (is_short) { /* still watched, for the reasons of the others */
        outcome = require_part(state, loaded, modules_of(state).size);
        loaded = modules_of(state).size;
    }
    load_watch_end(&watch);
    if (outcome == OUTCOME_OK && is_short) {
        image->module_bytes = pure_bytes;
        image->is_given_up = pure_bytes == 0;
        report_modules_from(state, &watch, pure_bytes);
    } else if (outcome == OUTCOME_OK && may_be_saved(state_inspect(state))) {
        save_with_inputs(state, image, &watch.inputs);
    } else {
        image->inspects_each |= outcome == OUTCOME_OK;
    }
    load_watch_free(&watch);
    return outcome == OUTCOME_OK && is_running(state) ? finish_preparing(state, loaded) : outcome;
}

/* ---- A task's own image ---- */

static int load_function(lua_State *L)
{
    const struct run_request *request = lua_touserdata(L, 1);
    const struct blob *code = request->needs.code;
    if (!code) {
        return parcel_unpack(L, request->map_function, UNPACK_BORROWING | in_sandbox());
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
    size_t tasks =
        request->needs.map ? 1 + FUNCTION_BYTES / parcel_size(request->map_function) : SIZE_MAX;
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
        return !request->map_function->has_effects &&
               parent->module_bytes == modules_of(state).size;
    }
    return request->needs.code && parent->size <= 2 * (size_t)LARGEST_FOR_CODE;
}

/* The state is running, from `parent`, and still is afterwards unless it is saved. */
static enum outcome make_own_image(struct state *state, struct image *image,
                                   const struct image *parent)
{
    enum outcome outcome = OUTCOME_OK;
    image->has_function = may_hold_function(state, parent);
    image->module_bytes = parent->module_bytes;
    bool is_worth_saving = image->has_function || image->chunks.size > 0;
    if (image->has_function) {
        /* A name that the first choice of module lacks makes it load another. */
        struct load_watch watch;
        load_watch_begin(&watch, state->L);
        state_limit_memory(state, true);
        outcome = state_call(state, load_function, (void *)state->request, FUNCTION_SLOT, true);
        state_limit_memory(state, false);
        load_watch_end(&watch);
        is_worth_saving = outcome == OUTCOME_OK && watch.impurities == 0 &&
                          inputs_are_empty(&watch.inputs) &&
                          (image->key.code || may_be_saved(state_inspect(state)));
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

void state_learn_chunks(struct state *state)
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
                                          size_t module_bytes)
{
    state->own_image = own;
    state->library.missed_chunks = &state->missed_chunks;
    if (own->chunks.size > 0 && state->request->memory_limit != SIZE_MAX) {
        search_drop_chunks(state->L); /* a new state would not count them */
    }
    return finish_preparing(state, module_bytes);
}

static enum outcome start_own_image(struct state *state, struct image *own, bool *has_function)
{
    *has_function = own->has_function;
    enum outcome outcome = state_start(state, own);
    return outcome == OUTCOME_OK ? finish_with_own_image(state, own, own->module_bytes) : outcome;
}

static struct image *find_module_image(struct state *state, unsigned threshold)
{
    struct image_key key = {modules_of(state), state->request->needs.paths};
    if (key.modules.size == 0 || state->base.stage != STAGE_READY ||
        state->base.size >= 2 * (size_t)LARGEST_FOR_MODULES) {
        return NULL;
    }
    struct image *image = images_find(&state->images, &key, state->request->submitted_at);
    return image ? image : images_add_if_frequent(&state->images, &key, threshold);
}

/* `own` is the entry for the task's own image, which is not saved, or NULL. */
static enum outcome prepare_slowly(struct state *state, struct image *own, bool *has_function)
{
    const struct run_request *request = state->request;
    own = own ? own
              : images_add_if_frequent(&state->images, &request->needs,
                                       tasks_before_own_image(request));
    struct image *modules = find_module_image(state, own ? 1 : MODULES_AFTER);
    enum outcome outcome = OUTCOME_OK;
    if (modules && !modules->saved && !modules->is_given_up &&
        ((outcome = make_module_image(state, modules)) != OUTCOME_OK || is_running(state))) {
        return outcome;
    }
    struct image *parent = modules && modules->saved ? modules : &state->base;
    outcome = start_from(state, parent);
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
    return own ? finish_with_own_image(state, own, parent->module_bytes)
               : finish_preparing(state, parent->module_bytes);
}

static enum outcome prepare_without_images(struct state *state)
{
    if (is_running(state)) { /* what it lacks of the task's modules is loaded as it is unpacked */
        library_begin_task(&state->library);
        return state_apply_paths(state);
    }
    enum outcome outcome = state_build(state);
    return outcome == OUTCOME_OK ? finish_preparing(state, 0) : outcome;
}

enum outcome state_prepare(struct state *state, bool *has_function)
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
            return outcome == OUTCOME_OK ? finish_preparing(state, 0) : outcome;
        }
    }
    struct image *own = images_find(&state->images, &request->needs, request->submitted_at);
    return own && own->saved ? start_own_image(state, own, has_function)
                             : prepare_slowly(state, own, has_function);
}
