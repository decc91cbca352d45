/* Finalizers always run, through lua_close. Lua calls them newest first, and the oldest that
 * matters is our sentinel: it jumps out of lua_close, which spares freeing object by object. So
 * nothing has to know whether a task left finalizers. */
#include "state/state.h"

#include "os/assertions.h"
#include "state/commands.h"
#include "state/load_watch.h"
#include "state/lost_writes.h"
#include "state/modules.h"
#include "state/replace.h"
#include "transfer/lua_versions.h"
#include "transfer/overlay.h"
#include "transfer/transfer_cache.h"

/* Percent. A task that allocates little then never pays for marking the libraries. */
enum { FIRST_PAUSE = 1000, SMALL_IMAGE = 512 << 10 };
enum { SPARE_STRINGS = 32 };

static struct state *current_state(void)
{
    return CONTAINER_OF(guard_current, struct state, library.guard);
}

static int finalize_sentinel(lua_State *L)
{
    struct state *state = current_state();
    if (state->has_known_objects) {
        known_modules_attach(L, 1, false);
    }
    late_files_close(L);
    if (state->library.guard.has_commands) {
        state->library.has_written_files = true;
        commands_forget(&state->library.guard);
        state->library.guard.has_commands = false;
    }
    transfer_cache_close(L);
    /* Only freeing object by object calls the deallocators of a C module's external strings. */
    if (state->library.guard.closing && arena_frees_in_bulk &&
        !(HAS_EXTERNAL_STRINGS && modules_pin_if_unknown(L))) {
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
    if (state->shows_warnings && state->library.watch) {
        load_watch_note_impurity(state->library.watch, "it calls '%s' as it loads", "warn");
    }
    if (state->shows_warnings) {
        fprintf(stderr, "%s%s%s", state->is_mid_warning ? "" : "Lua warning: ", piece,
                to_be_continued ? "" : "\n");
    }
    state->is_mid_warning = to_be_continued;
}

/* Makes the table on top of the stack the sentinel. Nothing may raise after this. */
static void arm_sentinel(lua_State *L)
{
    lua_createtable(L, 0, 1);
    lua_pushcfunction(L, finalize_sentinel);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
}

static int open_libraries(lua_State *L)
{
    const struct state_config *config = current_state()->config;
    library_open(L, config->host.open_tidepool, config->sandbox);
    state_slot_set_flag(L, HAS_SETUP, config->host.setup.function != NULL);
    state_slot_set_flag(L, IS_LASTING, current_state()->library.is_kept);
    lua_newtable(L);
    arm_sentinel(L);
    return 1;
}

enum outcome state_build(struct state *state)
{
    ASSERT(state->stage == STAGE_NONE && arena_meter(state->arena)->used == 0);
    lua_State *L = create_lua_state(arena_allocate, state->arena);
    state->has_known_objects = false;
    if (L) {
        lua_setwarnf(L, show_warning, state);
        int pause = set_collector_pause(L, FIRST_PAUSE);
        lua_pushcfunction(L, open_libraries);
        if (lua_pcall(L, 0, 1, 0) == LUA_OK) {
            set_collector_pause(L, pause);
            lua_pushcfunction(L, failure_note_traceback);
            lua_pushnil(L);
            state->L = L;
            state->stage = STAGE_LIBRARIES;
            state->shows_warnings = state->config->host.shows_warnings;
            return OUTCOME_OK;
        }
        lua_close(L);
    }
    arena_reset(state->arena);
    return OUTCOME_MEMORY;
}

void state_close(struct state *state)
{
    struct guard *guard = &state->library.guard;
    ASSERT(state->stage != STAGE_NONE && !guard->closing && !state->untouched);
    guard->closing = true;
    if (guard->wake) {
        guard_on_interrupt(guard, NULL, NULL);
        lua_pushcfunction(state->L, luv_finish_closing);
        lua_pcall(state->L, 0, 0, 0);
    }
    if (setjmp(state->finalized) == 0) {
        lua_close(state->L);
    }
    guard->closing = false;
    state->stage = STAGE_NONE;
    arena_reset(state->arena);
}

enum outcome state_call(struct state *state, lua_CFunction function, void *argument, int slot,
                        bool returns)
{
    lua_State *L = state->L;
    struct guard *guard = &state->library.guard;
    ASSERT(state->stage != STAGE_NONE && guard == guard_current && !state->untouched);
    ASSERT(lua_gettop(L) == FUNCTION_SLOT);
    lua_pushcfunction(L, function);
    lua_pushlightuserdata(L, argument);
    if (slot) {
        lua_pushvalue(L, slot);
    }
    guard_switch(guard, L);
    int status = lua_pcall(L, slot ? 2 : 1, returns, HANDLER_SLOT);
    enum outcome outcome = OUTCOME_OK;
    if (status != LUA_OK) {
        guard_limit_memory(guard, guard->meter->used, guard->allowance);
        outcome = failure_capture(L, status, state->failure);
        lua_settop(L, FUNCTION_SLOT);
    } else if (returns) {
        lua_replace(L, slot);
    }
    guard_switch(guard, NULL);
    return outcome;
}

void state_limit_memory(struct state *state, bool limits)
{
    guard_limit_memory(&state->library.guard, state->baseline,
                       limits ? state->request->memory_limit : SIZE_MAX);
}

void state_begin_task(struct state *state)
{
    const struct run_request *request = state->request;
    library_begin_task(&state->library, request->seed, request->index, request->attempt);
}

/* The pool outlives its states, so they borrow what init came with. */
static int run_init(lua_State *L)
{
    struct state *state = current_state();
    const struct state_config *config = state->config;
    library_begin_task(&state->library, seed_from_entropy(), 0, 0);
    overlay_apply(L, config->package, UNPACK_BORROWING);
    lua_settop(L, 0);
    if (config->host.setup.function) {
        config->host.setup.function(L, config->host.setup.data);
        lua_settop(L, 0);
    }
    if (parcel_unpack(L, &config->init, config->sandbox | UNPACK_BORROWING | UNPACK_AS_INPUT) > 0) {
        writes_call(L, 0, 0, NULL, NULL);
        overlay_adopt_own_modules(L);
        overlay_accept_changes(L);
        state_slot_push(L, ANCHORS);
        lua_rawsetp(L, LUA_REGISTRYINDEX, config); /* a kept state drops those of each task */
        lua_pushnil(L);
        state_slot_set(L, ANCHORS);
    }
    if (config->sandbox) {
        sandbox_seal(L);
    }
    if (config->after_init) {
        config->after_init();
    }
    return 0;
}

enum outcome state_run_init(struct state *state)
{
    struct library *library = &state->library;
    ASSERT(state->stage == STAGE_LIBRARIES);
    library->guard.sandboxed = false;
    library->phase = IN_INIT;
    enum outcome outcome = state_call(state, run_init, NULL, 0, false);
    library->phase = BEFORE_TASK;
    if (outcome == OUTCOME_OK) {
        state->stage = STAGE_READY;
        library->guard.sandboxed = state->config->sandbox;
        if (state->request->memory_limit != SIZE_MAX || state->library.is_kept) {
            lua_gc(state->L, LUA_GCCOLLECT);
        }
        state->baseline = library->guard.meter->used;
        state_begin_task(state);
    }
    return outcome;
}

/* Returns nothing, true, or a new sentinel. That is younger than the objects of known modules,
 * whose finalizers would cost each task more than the image saves, and it lists those that need
 * care. */
static int inspect(lua_State *L)
{
    /* Were the table of strings nearly full, each task would rehash it. These make it grow now. */
    for (int i = 0; i < SPARE_STRINGS; i++, lua_pop(L, 1)) {
        lua_pushfstring(L, "%d", i);
    }
    if (!inspect_is_self_contained(L)) {
        return 0;
    }
    if (lua_rawlen(L, -1) == 0) {
        lua_pushboolean(L, true);
    } else {
        known_modules_prepare(L);
        arm_sentinel(L);
    }
    return 1;
}

enum inspection state_inspect(struct state *state)
{
    lua_State *L = state->L;
    /* Garbage goes first, finalizers and all: in an image, they would run again in every task. */
    lua_gc(L, LUA_GCCOLLECT);
    lua_gc(L, LUA_GCCOLLECT);
    lua_pushcfunction(L, inspect);
    if (guard_is_stopping(&state->library.guard) || lua_pcall(L, 0, 1, 0) != LUA_OK) {
        lua_pop(L, 1);
        return NOT_INSPECTED;
    }
    if (!lua_istable(L, -1)) {
        bool is_self_contained = lua_toboolean(L, -1);
        lua_pop(L, 1);
        return is_self_contained ? SELF_CONTAINED : NOT_SELF_CONTAINED;
    }
    lua_pushnil(L);
    lua_setmetatable(L, SENTINEL_SLOT);
    lua_replace(L, SENTINEL_SLOT);
    state->has_known_objects = true;
    return HAS_KNOWN_OBJECTS;
}

static int attach(lua_State *L)
{
    known_modules_attach(L, 1, lua_toboolean(L, 2));
    return 0;
}

static bool attach_known_objects(struct state *state, bool attaches)
{
    lua_State *L = state->L;
    if (!state->has_known_objects) {
        return true;
    }
    lua_pushcfunction(L, attach);
    lua_pushvalue(L, SENTINEL_SLOT);
    lua_pushboolean(L, attaches);
    bool done = lua_pcall(L, 2, 0, 0) == LUA_OK;
    lua_settop(L, FUNCTION_SLOT);
    return done;
}

bool state_save(struct state *state, struct image *image)
{
    lua_State *L = state->L;
    const struct guard *guard = &state->library.guard;
    ASSERT(!image->saved && lua_gettop(L) == FUNCTION_SLOT);
    /* A stop or a memory check may have set a hook, which the image must not keep. */
    if (guard_is_stopping(guard) || guard->memory_due) {
        return false;
    }
    if (attach_known_objects(state, false)) {
        bool small = guard->meter->used < SMALL_IMAGE && lua_gc(L, LUA_GCISRUNNING);
        int pause = small ? set_collector_pause(L, FIRST_PAUSE) : 0;
        lua_gc(L, LUA_GCCOLLECT);
        if (small) {
            set_collector_pause(L, pause);
        }
        size_t size = image == &state->base
                          ? SIZE_MAX
                          : images_make_room(&state->images, 3 * guard->meter->used);
        image->saved = arena_save(state->arena, &size);
        image->size = image->saved ? size : 0;
    }
    if (!image->saved) {
        attach_known_objects(state, true);
        return false;
    }
    image->stage = state->stage;
    image->shows_warnings = state->shows_warnings;
    image->has_known_objects = state->has_known_objects;
    state->untouched = image->saved;
    state->stage = STAGE_NONE;
    return true;
}

void state_restore(struct state *state, struct image *image)
{
    ASSERT(state->stage == STAGE_NONE && image->saved);
    if (state->untouched != image->saved) {
        arena_restore(state->arena, image->saved);
        state->untouched = image->saved;
    }
}

enum outcome state_start(struct state *state, struct image *image)
{
    state_restore(state, image);
    state->untouched = NULL;
    state->stage = image->stage;
    state->shows_warnings = image->shows_warnings;
    state->has_known_objects = image->has_known_objects;
    state_begin_task(state);
    return attach_known_objects(state, true) ? OUTCOME_OK : OUTCOME_MEMORY;
}
