/* Chooses the image that a task starts from, and makes images as they come to pay.
 *
 * The base image has the libraries and init. A module image adds the modules that a task's parcels
 * name, and a function image adds the function to that.
 *
 * Modules are first loaded under watch in the ordinary order, in a state that then serves the task,
 * so nothing is ever loaded for no task. If all are pure, that state is saved. If only some are, a
 * later task loads just those, which nobody can notice, and they are saved if each comes out as it
 * did in its proper place. */
#include "value/error.h"
#include "value/paths.h"
#include "vm/state.h"

enum {
    MODULES_AFTER = 2,   /* tasks with the same modules */
    FUNCTION_AFTER = 32, /* tasks with the same small function */
    FUNCTION_BYTES =
        16 << 10, /* of a map's function, that take as long to unpack as an image to make */
    LARGEST_FOR_CODE = 512 << 10,
    LARGEST_FOR_MODULES = 8 << 20 /* a larger base takes longer to copy than modules to load */
};

static bool is_running(const struct state *state)
{
    return state->stage != STAGE_NONE;
}

static bool may_be_saved(enum inspection inspection)
{
    return inspection == SELF_CONTAINED || inspection == HAS_KNOWN_OBJECTS;
}

static void end_watch(struct state *state, struct load_watch *watch)
{
    state->library.watch = NULL;
    load_watch_free(watch);
}

/* ---- The base image ---- */

static enum outcome make_base(struct state *state)
{
    struct state_config *config = state->config;
    bool has_init = state_config_has_init(config);
    /* Many workers of a burst run one task only. Without init, waiting to see costs little. */
    bool wants_image = state->was_used || state->request->only_prepares || has_init;
    state->was_used = true;
    enum outcome outcome = state_build(state);
    if (outcome != OUTCOME_OK || (config->init_per_task && state_save(state, &state->base))) {
        return outcome;
    }
    struct load_watch watch = {0};
    state->library.watch = has_init ? &watch : NULL;
    outcome = state_run_init(state);
    end_watch(state, &watch);
    if (outcome != OUTCOME_OK || !wants_image) {
        return outcome;
    }
    /* What init itself does is done once, by definition. But beside a known module's objects, a
     * module that is not pure is still loaded for each task, as it would be without that knowledge.
     */
    enum inspection inspection = has_init ? state_inspect(state) : SELF_CONTAINED;
    if (inspection == NOT_SELF_CONTAINED || (inspection == HAS_KNOWN_OBJECTS && watch.has_impure)) {
        config->init_per_task = true;
    } else if (may_be_saved(inspection) && state_save(state, &state->base)) {
        state->baseline = state->library.guard.meter->used;
    }
    return OUTCOME_OK;
}

/* ---- Module images ---- */

static int require_one(lua_State *L)
{
    paths_require(L, lua_touserdata(L, 1), NULL);
    return 0;
}

/* One that raises is left for the task to load, and to fail by. */
static int try_require(lua_State *L)
{
    lua_pushcfunction(L, require_one);
    lua_pushvalue(L, 1);
    if (!error_try_call(L, 1, 0)) {
        library_current()->watch->has_impure = true;
    }
    return 0;
}

static void add_verdict(struct state *state, const char *module, const char *reason)
{
    struct verdict verdict;
    snprintf(verdict.module, sizeof verdict.module, "%s", module);
    snprintf(verdict.reason, sizeof verdict.reason, "%s", reason);
    state_config_add_verdict(state->config, &verdict);
}

static bool save_with_files(struct state *state, struct image *image, struct load_watch *watch,
                            int64_t loaded_at)
{
    if (!state_save(state, image)) {
        image->is_hopeless = !guard_is_stopping(&state->library.guard);
        return false;
    }
    image->files = watch->files;
    image->files_checked_at = loaded_at;
    watch->files = (struct buffer){0};
    return true;
}

static void make_plan(struct state *state, struct image *image, const struct load_watch *watch)
{
    const struct load_record *records = (const void *)watch->records.data;
    for (size_t i = 0; i < watch->records.size / sizeof *records; i++) {
        if (*records[i].verdict.reason) {
            state_config_add_verdict(state->config, &records[i].verdict);
        } else if (watch->takes_digests) {
            buffer_append(&image->plan, &records[i], sizeof records[i]);
        }
    }
    image->needs_digests = true;
    image->is_hopeless = watch->takes_digests && image->plan.size == 0;
}

/* Loads what the task would. Leaves the state running, unless it is saved. */
static enum outcome load_under_watch(struct state *state, struct image *image)
{
    bool has_init_left = state->base.stage != STAGE_READY;
    struct load_watch watch = {.takes_digests = image->needs_digests || has_init_left};
    int64_t began = clock_now();
    enum outcome outcome = state_start(state, &state->base);
    state->library.watch = &watch;
    if (outcome == OUTCOME_OK) {
        outcome = has_init_left ? state_run_init(state) : state_apply_paths(state);
    }
    const struct image_key *key = &image->key;
    state_limit_memory(state, true);
    for (size_t at = 0; at < key->modules_size && outcome == OUTCOME_OK;
         at += strlen(key->modules + at) + 1) {
        outcome = state_call(state, try_require, (void *)(key->modules + at), 0, false);
    }
    state_limit_memory(state, false);
    state->library.watch = NULL;
    if (outcome == OUTCOME_OK && !watch.is_unreliable) {
        if (!has_init_left && !watch.has_impure && may_be_saved(state_inspect(state))) {
            image->has_all_modules = save_with_files(state, image, &watch, began);
        } else {
            make_plan(state, image, &watch);
        }
    }
    load_watch_free(&watch);
    return outcome;
}

/* Why the planned module, just required, cannot be in the image after all; or NULL. */
static const char *objection(struct state *state, const struct load_watch *watch,
                             const struct load_record *planned, bool inspects)
{
    const struct load_record *records = (const void *)watch->records.data;
    bool is_alike = false;
    for (size_t i = 0; i < watch->records.size / sizeof *records; i++) {
        is_alike |= strcmp(records[i].verdict.module, planned->verdict.module) == 0 &&
                    records[i].digest == planned->digest;
    }
    if (watch->has_impure || !is_alike) {
        return "it depends on init, or on a module that is loaded for each task";
    }
    return inspects && state_inspect(state) == NOT_SELF_CONTAINED
               ? "it leaves a userdata, a coroutine or a finalizer"
               : NULL;
}

/* One try. It ends with the image saved or hopeless, with a shorter plan, or with `inspects_each`
 * set. */
static enum outcome try_plan(struct state *state, struct image *image, bool *inspects_each)
{
    struct load_watch watch = {.takes_digests = true};
    struct load_record *plan = (void *)image->plan.data;
    size_t count = image->plan.size / sizeof *plan;
    size_t next = 0;
    const char *reason = NULL;
    int64_t began = clock_now();
    enum outcome outcome = state_start(state, &state->base);
    state->library.watch = &watch;
    state->library.guard.sandboxed &= state->stage == STAGE_READY;
    if (outcome == OUTCOME_OK) {
        outcome = state_apply_paths(state);
    }
    for (; next < count && outcome == OUTCOME_OK && !reason; next++) {
        outcome = state_call(state, try_require, plan[next].verdict.module, 0, false);
        reason =
            outcome == OUTCOME_OK ? objection(state, &watch, &plan[next], *inspects_each) : NULL;
    }
    state->library.watch = NULL;
    if (outcome != OUTCOME_OK || watch.is_unreliable) {
        buffer_free(&image->plan);
    } else if (reason) {
        add_verdict(state, plan[next - 1].verdict.module, reason);
        memmove(plan + next - 1, plan + next, (count - next) * sizeof *plan);
        image->plan.size -= sizeof *plan;
        image->is_hopeless = count == 1;
    } else if (may_be_saved(state_inspect(state))) {
        save_with_files(state, image, &watch, began);
        buffer_free(&image->plan);
    } else {
        image->is_hopeless = *inspects_each;
        *inspects_each = true;
    }
    load_watch_free(&watch);
    if (is_running(state) && outcome == OUTCOME_OK) {
        state_close(state);
    }
    return outcome;
}

static enum outcome make_module_image(struct state *state, struct image *image)
{
    if (image->plan.size == 0) {
        return load_under_watch(state, image);
    }
    enum outcome outcome = OUTCOME_OK;
    for (bool inspects_each = false;
         outcome == OUTCOME_OK && image->plan.size > 0 && !image->is_hopeless;) {
        outcome = try_plan(state, image, &inspects_each);
    }
    return outcome;
}

/* ---- Function images ---- */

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

/* 0 if it cannot have one. */
static unsigned tasks_before_function_image(const struct run_request *request)
{
    if (!request->needs.map) {
        return request->needs.code ? FUNCTION_AFTER : 0;
    }
    size_t size = parcel_size(request->map_function);
    size_t tasks = 1 + FUNCTION_BYTES / size;
    return request->map_function->has_effects ? 0
           : tasks < FUNCTION_AFTER           ? (unsigned)tasks
                                              : FUNCTION_AFTER;
}

/* The state is running, from `parent`, and still is afterwards unless it is saved. */
static enum outcome add_function(struct state *state, struct image *image,
                                 const struct image *parent)
{
    struct load_watch watch = {0};
    state->library.watch = &watch;
    state_limit_memory(state, true);
    enum outcome outcome =
        state_call(state, load_function, (void *)state->request, FUNCTION_SLOT, true);
    state_limit_memory(state, false);
    state->library.watch = NULL;
    buffer_append(&watch.files, parent->files.data, parent->files.size);
    image->is_hopeless = outcome == OUTCOME_OK;
    if (outcome == OUTCOME_OK && watch.records.size == 0 && !watch.files.failed &&
        (image->key.code || may_be_saved(state_inspect(state)))) {
        save_with_files(state, image, &watch, parent->files_checked_at);
    }
    load_watch_free(&watch);
    return outcome;
}

/* ---- The choice ---- */

static enum outcome start_from(struct state *state, struct image *image)
{
    enum outcome outcome = state_start(state, image);
    if (outcome != OUTCOME_OK) {
        return outcome;
    }
    if (state->stage != STAGE_READY) {
        return state_run_init(state);
    }
    return image == &state->base ? state_apply_paths(state) : OUTCOME_OK;
}

static struct image *find_or_add(struct state *state, const struct image_key *key,
                                 unsigned threshold)
{
    struct image *image = images_find(&state->images, key, state->request->submitted_at);
    return image ? image : images_add_if_frequent(&state->images, key, threshold);
}

/* `function` is the request's own entry, if it has a function and an entry. */
static enum outcome prepare_slowly(struct state *state, struct image *function, bool *has_function)
{
    const struct run_request *request = state->request;
    bool is_ready = state->base.stage == STAGE_READY;
    unsigned threshold = is_ready ? tasks_before_function_image(request) : 0;
    if (!function && threshold > 0) {
        function = images_add_if_frequent(&state->images, &request->needs, threshold);
    }
    bool wants_function = function && !function->is_hopeless;

    /* A sandbox has only the modules that init loaded. */
    struct image_key key = {request->needs.modules,
                            state->config->sandbox ? 0 : request->needs.modules_size,
                            request->needs.paths};
    bool wants_modules =
        (key.modules_size > 0 || !is_ready) && state->base.size < 2 * (size_t)LARGEST_FOR_MODULES;
    struct image *modules =
        wants_modules ? find_or_add(state, &key, wants_function ? 1 : MODULES_AFTER) : NULL;
    if (modules && !modules->saved && !modules->is_hopeless) {
        enum outcome outcome = make_module_image(state, modules);
        if (outcome != OUTCOME_OK || is_running(state)) {
            return outcome;
        }
    }
    struct image *parent = modules && modules->saved ? modules : &state->base;
    enum outcome outcome = start_from(state, parent);
    if (outcome != OUTCOME_OK || !wants_function) {
        return outcome;
    }
    if (request->needs.code ? parent->size > 2 * (size_t)LARGEST_FOR_CODE
                            : wants_modules && !parent->has_all_modules) {
        function->is_hopeless = true;
        return OUTCOME_OK;
    }
    *has_function = true;
    outcome = add_function(state, function, parent);
    return outcome == OUTCOME_OK && function->saved ? state_start(state, function) : outcome;
}

enum outcome state_prepare(struct state *state, bool *has_function)
{
    const struct run_request *request = state->request;
    enum outcome outcome = OUTCOME_OK;
    if (state->config->reuse_state || !arena_frees_in_bulk) {
        if (!is_running(state) && (outcome = state_build(state)) == OUTCOME_OK) {
            return state_run_init(state);
        }
        if (outcome != OUTCOME_OK) {
            return outcome;
        }
        library_begin_task(&state->library);
        return state_apply_paths(state);
    }
    state->images.clock++;
    if (!state->base.saved && ((outcome = make_base(state)) != OUTCOME_OK || is_running(state))) {
        return outcome;
    }
    bool names_a_function = request->needs.code || request->needs.map;
    struct image *function =
        names_a_function ? images_find(&state->images, &request->needs, request->submitted_at)
                         : NULL;
    if (function && function->saved) {
        *has_function = true;
        return state_start(state, function);
    }
    return prepare_slowly(state, function, has_function);
}
