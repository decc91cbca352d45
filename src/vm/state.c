/* Builds a state, saves it as an image, and starts each task from a copy.
 *
 * Finalizers always run, through lua_close. Lua calls them newest first, and the oldest that
 * matters is our sentinel: it jumps out of lua_close, which spares freeing object by object. So
 * nothing has to know whether a task left finalizers. */
#include "vm/state.h"

#include "guard/commands.h"
#include "stdlib/late_files.h"
#include "value/paths.h"
#include "value/transfer_cache.h"
#include "vm/inspect.h"

#include <stdlib.h>

/* Beneath every call, where not even the debug library reaches. */
enum { SENTINEL_SLOT = 1, HANDLER_SLOT, PRELOADED_SLOT };

/* Percent. A task that allocates little then never pays for marking the libraries. */
enum { FIRST_PAUSE = 1000, SMALL_IMAGE = 512 << 10 };

/* Loading a function costs more than restoring it, so one that keeps coming joins the image. */
enum { PRELOAD_AFTER = 32 };

static struct state *current_state(void)
{
    return CONTAINER_OF(guard_current, struct state, library.guard);
}

static int finalize_sentinel(lua_State *L)
{
    struct state *state = current_state();
    late_files_close(L);
    if (state->library.guard.has_commands) {
        commands_forget(&state->library.guard);
        state->library.guard.has_commands = false;
    }
    transfer_cache_close(L);
    if (state->library.guard.closing && arena_frees_in_bulk) {
        longjmp(state->finalized, 1);
    }
    return 0;
}

static void show_warning(void *data, const char *piece, int to_be_continued)
{
    struct state *state = data;
    if (!state->is_mid_warning && !to_be_continued && *piece == '@') {
        state->shows_warnings =
            strcmp(piece, "@on") == 0 || (state->shows_warnings && strcmp(piece, "@off") != 0);
        return;
    }
    if (state->shows_warnings) {
        fprintf(stderr, "%s%s%s", state->is_mid_warning ? "" : "Lua warning: ", piece,
                to_be_continued ? "" : "\n");
    }
    state->is_mid_warning = to_be_continued;
}

static int open_libraries(lua_State *L)
{
    struct state *state = current_state();
    library_open(L);
    if (state->config->sandbox) {
        sandbox_prepare(L);
    }
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    lua_pushcfunction(L, state->config->host.open_tidepool);
    lua_setfield(L, -2, "tidepool");

    lua_newtable(L);
    lua_createtable(L, 0, 1);
    lua_pushcfunction(L, finalize_sentinel);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    return 1;
}

static bool build(struct state *state)
{
    lua_State *L = lua_newstate(arena_allocate, state->arena);
    if (!L) {
        return false;
    }
    lua_setwarnf(L, show_warning, state);
    int pause = lua_gc(L, LUA_GCSETPAUSE, FIRST_PAUSE);
    lua_pushcfunction(L, open_libraries);
    if (lua_pcall(L, 0, 1, 0) != LUA_OK) {
        lua_close(L);
        return false;
    }
    lua_gc(L, LUA_GCSETPAUSE, pause);
    lua_pushcfunction(L, failure_note_traceback);
    lua_pushnil(L);
    state->L = L;
    state->stage = STAGE_LIBRARIES;
    state->shows_warnings = state->config->host.shows_warnings;
    return true;
}

static bool save_image(struct state *state)
{
    lua_State *L = state->L;
    if (!arena_frees_in_bulk) {
        return false;
    }
    bool small = state->library.guard.meter->used < SMALL_IMAGE && lua_gc(L, LUA_GCISRUNNING);
    int pause = small ? lua_gc(L, LUA_GCSETPAUSE, FIRST_PAUSE) : 0;
    lua_gc(L, LUA_GCCOLLECT);
    if (small) {
        lua_gc(L, LUA_GCSETPAUSE, pause);
    }
    if (!arena_save(state->arena)) {
        return false;
    }
    state->image = state->stage;
    state->image_shows_warnings = state->shows_warnings;
    return true;
}

static void restore_image(struct state *state)
{
    if (state->stage == STAGE_NONE && state->image != STAGE_NONE) {
        arena_restore(state->arena);
        state->stage = state->image;
        state->shows_warnings = state->image_shows_warnings;
    }
}

/* The state is just as restored. True if PRELOADED_SLOT holds a function of `code`. */
static bool preload(struct state *state, struct blob *code)
{
    state->streak = code == state->last_code ? state->streak + 1 : 0;
    state->last_code = code;
    if (!code || code == state->preloaded) {
        return code != NULL;
    }
    if (state->streak != PRELOAD_AFTER || state->image != STAGE_READY ||
        state->baseline > SMALL_IMAGE) {
        return false;
    }
    if (luaL_loadbufferx(state->L, code->bytes, code->size, code->label, "b") != LUA_OK) {
        lua_pop(state->L, 1);
        return false;
    }
    lua_replace(state->L, PRELOADED_SLOT);
    if (save_image(state)) {
        blob_release(state->preloaded);
        state->preloaded = blob_retain(code);
        state->baseline = state->library.guard.meter->used;
    }
    return true;
}

static void close_state(struct state *state)
{
    state->library.guard.closing = true;
    if (setjmp(state->finalized) == 0) {
        lua_close(state->L);
    }
    state->library.guard.closing = false;
    state->stage = STAGE_NONE;
    arena_reset(state->arena);
}

static enum outcome call(struct state *state, lua_CFunction function, void *argument,
                         bool with_preloaded, struct failure **failure)
{
    lua_State *L = state->L;
    lua_pushcfunction(L, function);
    lua_pushlightuserdata(L, argument);
    if (with_preloaded) {
        lua_pushvalue(L, PRELOADED_SLOT);
    }
    guard_switch(&state->library.guard, L);
    int status = lua_pcall(L, 1 + with_preloaded, 0, HANDLER_SLOT);
    enum outcome outcome = OUTCOME_OK;
    if (status != LUA_OK) {
        guard_limit_memory(&state->library.guard, state->library.guard.meter->used,
                           state->library.guard.allowance);
        outcome = failure_capture(L, status, failure);
        lua_settop(L, PRELOADED_SLOT);
    }
    guard_switch(&state->library.guard, NULL);
    return outcome;
}

static bool has_init(const struct state_config *config)
{
    return config->init.count > 0 || config->host.setup.function;
}

static int run_init(lua_State *L)
{
    struct state *state = current_state();
    const struct state_config *config = state->config;
    if (state->paths) {
        paths_apply(L, state->paths, NULL);
    }
    library_begin_task(&state->library);
    lua_settop(L, 0);
    if (config->host.setup.function) {
        config->host.setup.function(L, config->host.setup.data);
        lua_settop(L, 0);
    }
    if (parcel_unpack(L, &config->init, config->sandbox) > 0) {
        lua_call(L, 0, 0);
    }
    if (has_init(config)) {
        left_behind_note_modules(config->host.left_behind, L, config->serial, INIT_IS_OVER);
    }
    if (config->sandbox) {
        sandbox_seal(L);
    }
    return 0;
}

static bool may_become_image(struct state *state)
{
    lua_State *L = state->L;
    if (!has_init(state->config)) {
        return true;
    }
    /* Garbage goes first, finalizers and all: in an image, they would run again in every task. */
    lua_gc(L, LUA_GCCOLLECT);
    lua_gc(L, LUA_GCCOLLECT);
    lua_pushcfunction(L, inspect_is_self_contained);
    lua_pushlightuserdata(L, state->library.generator.bytes);
    bool inspected = lua_pcall(L, 1, 1, 0) == LUA_OK;
    bool self_contained = inspected && lua_toboolean(L, -1);
    lua_pop(L, 1);
    if (inspected && !self_contained) {
        state->config->init_per_task = true;
    }
    return self_contained;
}

static void keep_paths(struct state *state, struct blob *paths)
{
    if (paths != state->paths) {
        blob_release(state->paths);
        state->paths = blob_retain(paths);
    }
}

static enum outcome prepare(struct state *state, const struct run_request *request,
                            struct failure **failure)
{
    struct state_config *config = state->config;
    restore_image(state);
    if (state->stage == STAGE_READY) {
        return OUTCOME_OK;
    }
    /* Many workers of a burst run one task only. Without init, waiting to see costs little. */
    bool wants_image = state->stage == STAGE_NONE && !config->reuse_state &&
                       (state->was_used || request->only_prepares || has_init(config));
    state->was_used = true;
    if (state->stage == STAGE_NONE && !build(state)) {
        arena_reset(state->arena);
        return OUTCOME_MEMORY;
    }
    if (wants_image && config->init_per_task) {
        save_image(state);
        wants_image = false;
    }
    keep_paths(state, request->paths);
    state->library.guard.sandboxed = false;
    state->library.is_in_init = true;
    enum outcome outcome = call(state, run_init, NULL, false, failure);
    state->library.is_in_init = false;
    if (outcome != OUTCOME_OK) {
        return outcome;
    }
    state->stage = STAGE_READY;
    state->library.guard.sandboxed = config->sandbox;
    if (wants_image && arena_frees_in_bulk && !guard_is_stopping(&state->library.guard) &&
        may_become_image(state)) {
        save_image(state);
    } else if (request->memory_limit != SIZE_MAX || config->reuse_state) {
        lua_gc(state->L, LUA_GCCOLLECT);
    }
    state->baseline = state->library.guard.meter->used;
    return OUTCOME_OK;
}

static int apply_paths(lua_State *L)
{
    struct state *state = current_state();
    struct blob *paths = lua_touserdata(L, 1);
    paths_apply(L, paths, state->paths);
    if (state->config->reuse_state) {
        keep_paths(state, paths);
    }
    return 0;
}

static enum outcome run_in(struct state *state, const struct run_request *request,
                           struct failure **failure)
{
    struct guard *guard = &state->library.guard;
    struct blob *paths = request->paths;
    guard_enter(guard, request->stop);
    enum outcome outcome = prepare(state, request, failure);
    bool preloaded = outcome == OUTCOME_OK && preload(state, request->code);
    if (outcome == OUTCOME_OK && paths && paths != state->paths &&
        !blob_holds(state->paths, paths->label, paths->bytes, paths->size)) {
        outcome = call(state, apply_paths, paths, false, failure);
    }
    if (outcome == OUTCOME_OK && !request->only_prepares) {
        library_begin_task(&state->library);
        guard_limit_memory(guard, state->baseline, request->memory_limit);
        outcome = call(state, request->body, request->argument, preloaded, failure);
    }
    bool is_sound =
        state->stage == STAGE_READY && outcome != OUTCOME_MEMORY && !guard_is_stopping(guard);
    if (state->stage != STAGE_NONE && !(state->config->reuse_state && is_sound)) {
        close_state(state);
    }
    guard_limit_memory(guard, 0, SIZE_MAX);
    guard_leave(guard);
    return outcome;
}

static struct state *create_state(struct state_config *config)
{
    struct state *state = calloc(1, sizeof *state);
    if (!state || !(state->arena = arena_create())) {
        free(state);
        return NULL;
    }
    state->config = config;
    state->library.left_behind = config->host.left_behind;
    state->library.pool_serial = config->serial;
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
    if (!*link && !(*link = create_state(request->config))) {
        return OUTCOME_MEMORY;
    }
    struct state *state = *link;
    state->busy = true;
    enum outcome outcome = run_in(state, request, failure);
    state->busy = false;
    states_destroy(borrowed);
    return outcome;
}

/* Now, so that the next task need not wait for it. */
void states_idle(void *chain)
{
    if (chain) {
        restore_image(chain);
    }
}

void states_rest(void *chain)
{
    struct state *state = chain;
    if (state && !state->config->reuse_state) {
        states_destroy(state->inner);
        state->inner = NULL;
    }
    for (; state; state = state->inner) {
        arena_trim(state->arena);
    }
}

void states_destroy(void *chain)
{
    for (struct state *state = chain, *inner; state; state = inner) {
        inner = state->inner;
        if (state->stage != STAGE_NONE && state->image == STAGE_NONE) {
            guard_enter(&state->library.guard, NULL);
            close_state(state);
            guard_leave(&state->library.guard);
        }
        arena_destroy(state->arena);
        blob_release(state->paths);
        blob_release(state->preloaded);
        free(state);
    }
}
