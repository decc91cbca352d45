#include "state/guard.h"

#include "os/text.h"
#include "state/commands.h"
#include "state/profile.h"
#include "transfer/error.h"

#include <signal.h>

enum { CLEANUP_HOOK_COUNT = 1000, CLEANUP_MEMORY = 1 << 20, LIMIT_SLACK = 16 };

THREAD_LOCAL struct guard *guard_current;

static void hook(lua_State *L, lua_Debug *event);

static lua_State *running(const struct guard *guard)
{
    return atomic_load_explicit(&guard->running, memory_order_relaxed);
}

static void set_hook(lua_State *L, int count)
{
    lua_sethook(L, hook, LUA_MASKCOUNT, count);
}

static void kill_commands(struct guard *guard)
{
    if (guard->has_commands) {
        commands_signal(guard, SIGKILL);
    }
}

bool guard_borrow_hook(void)
{
    struct guard *guard = guard_current;
    lua_State *L = guard && guard->may_look ? running(guard) : NULL;
    return L && hook_borrow_to_look(&guard->displaced, L, hook);
}

/* Also for the tasks beneath this one, which cannot answer until it ends. */
static void answer_looks(bool only_borrows)
{
    for (const struct guard *guard = guard_current; guard; guard = guard->outer) {
        if (guard->look && guard->look->is_wanted && running(guard)) {
            if (only_borrows) {
                guard_borrow_hook();
            } else {
                char waiting_for[256];
                thread_describe_wait(thread_self(), waiting_for,
                                     guard == guard_current ? sizeof waiting_for : 1);
                look_answer(guard->look, sighting_of(running(guard), waiting_for));
            }
        }
    }
}

/* Where nothing can read a sleeper's stack from outside. */
static void answer_looks_in_wait(void)
{
    if (guard_current && guard_current->may_look) {
        answer_looks(false);
    }
}

void guard_interrupt(void)
{
    struct guard *guard = guard_current;
    answer_looks(true);
    if (!guard || !guard_is_stopping(guard)) {
        return;
    }
    if (running(guard)) {
        set_hook(running(guard), 1);
    }
    if (stop_is_due(guard->stop)) {
        kill_commands(guard);
        if (guard->wake) {
            guard->wake(guard->wake_data);
        }
    }
}

static void locate(struct buffer *text)
{
    lua_State *L = guard_current ? running(guard_current) : NULL;
    lua_Debug frame;
    for (int level = 0; L && lua_getstack(L, level, &frame); level++) {
        lua_getinfo(L, "Sl", &frame);
        if (frame.currentline > 0 && !is_built_in(frame.source)) {
            buffer_format(text, " at %s:%d", label_of(frame.short_src).text, frame.currentline);
            return;
        }
    }
}

void guard_enter(struct guard *guard, struct stop_token *stop)
{
    if (stop) {
        stop->locate = locate;
        stop->on_wake = answer_looks_in_wait;
        atomic_store_explicit(&stop->look.running, &guard->running, memory_order_relaxed);
    }
    guard->look = stop ? &stop->look : NULL;
    guard->stop = stop;
    guard->outer = guard_current;
    guard->memory_due = false;
    guard->displaced.owner = NULL;
    atomic_signal_fence(memory_order_seq_cst);
    guard_current = guard;
}

void guard_leave(struct guard *guard)
{
    guard_current = guard->outer;
    atomic_signal_fence(memory_order_seq_cst);
    guard->stop = NULL;
}

lua_State *guard_switch(struct guard *guard, lua_State *L)
{
    lua_State *previous = running(guard);
    atomic_store_explicit(&guard->running, L, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (L && guard_is_stopping(guard)) {
        set_hook(L, 1);
    }
    return previous;
}

static size_t sum(size_t one, size_t other)
{
    return one > SIZE_MAX - other ? SIZE_MAX : one + other;
}

/* Called by the allocator, where the collector cannot run. Refusing instead would count garbage:
 * luaL_Buffer gives up without collecting. */
static void on_pressure(void)
{
    struct guard *guard = guard_current;
    lua_State *L = running(guard);
    guard->memory_due = true;
    if (L) {
        hook_borrow(&guard->displaced, L, hook);
    }
}

void guard_limit_memory(struct guard *guard, size_t baseline, size_t limit)
{
    guard->allowance = sum(baseline, limit);
    guard->meter->threshold = guard->allowance;
    guard->meter->ceiling = sum(guard->allowance, limit);
    guard->meter->on_pressure = on_pressure;
}

void guard_settle_memory(lua_State *L)
{
    struct guard *guard = guard_current;
    struct meter *meter = guard->meter;
    if (!guard->memory_due) {
        return;
    }
    /* Objects with finalizers take two collections to go. */
    for (int i = 0; i < 2 && meter->used > guard->allowance && !guard_is_stopping(guard); i++) {
        lua_gc(L, LUA_GCCOLLECT);
    }
    guard->memory_due = false;
    if (meter->used > guard->allowance) {
        guard->stop->source->request(guard->stop, OUTCOME_MEMORY);
        return;
    }
    /* A task that lives just under its limit must not collect at every allocation. */
    size_t next = sum(meter->used, (meter->ceiling - guard->allowance) / LIMIT_SLACK);
    meter->threshold = next > guard->allowance ? next : guard->allowance;
}

static void hook(lua_State *L, lua_Debug *event)
{
    struct guard *guard = guard_current;
    struct borrowed_hook was = guard->displaced;
    if (event->event == LUA_HOOKCOUNT) {
        guard_settle_memory(L);
    }
    profile_record(L, guard->pool_name);
    answer_looks(false);
    if (event->event == LUA_HOOKCOUNT || !guard->memory_due) {
        hook_give_back(&guard->displaced, L);
    }
    hook_pass_on(&was, L, event);
    /* Looked at last: a signal may have set the hook that was just taken off. */
    atomic_signal_fence(memory_order_seq_cst);
    if (guard_is_stopping(guard) && event->event != LUA_HOOKCOUNT) {
        set_hook(L, 1);
    } else if (guard_is_stopping(guard)) {
        set_hook(L, CLEANUP_HOOK_COUNT);
        if (stop_is_due(guard->stop)) {
            guard_raise(L);
        }
    }
}

static void remember_raised(lua_State *L, enum outcome kind)
{
    error_wrap(L, kind);
    error_set_stop(L);
}

static void push_explanation(lua_State *L, const struct stop_token *stop)
{
    char storage[EXPLANATION_SIZE];
    struct buffer text = BUFFER_OVER(storage);
    stop->source->explain(stop, &text);
    lua_pushlstring(L, text.data, text.size);
}

void guard_raise(lua_State *L)
{
    struct guard *guard = guard_current;
    struct stop_token *stop = stop_current();
    bool is_guarded = guard && guard->stop == stop; /* not so for a C task's own lua_State */
    /* An error ends with the finalizer that raised it, and lua_gc answers -1 in one. */
    bool begins_cleanup = !stop_is_cleaning_up(stop) && lua_gc(L, LUA_GCISRUNNING) != -1;
    if (is_guarded && begins_cleanup) {
        kill_commands(guard);
        guard->meter->threshold = guard->meter->ceiling =
            sum(guard->meter->ceiling, CLEANUP_MEMORY);
    }
    if (begins_cleanup) {
        stop_begin_cleanup(stop);
    }
    if (is_guarded) {
        set_hook(L, stop_is_due(stop) ? 1 : CLEANUP_HOOK_COUNT);
    }
    if (!is_guarded || error_push_stop(L) == LUA_TNIL) {
        push_explanation(L, stop);
        remember_raised(L, stop_reason(stop));
    }
    error_throw(L);
}

void guard_fail(lua_State *L, enum outcome kind)
{
    struct stop_token *stop = guard_current->stop;
    lua_insert(L, -2);
    if (!stop) {
        error_throw(L);
    }
    if (stop_reason(stop) == OUTCOME_OK) {
        remember_raised(L, kind);
        lua_insert(L, -2);
        lua_setfield(L, -2, "value");
        stop->source->request(stop, kind);
    }
    guard_raise(L);
}

int guard_fail_later(lua_State *L)
{
    if (!guard_is_stopping(guard_current)) {
        error_push_text(L, 1);
        remember_raised(L, OUTCOME_ERROR);
        lua_pushvalue(L, 1);
        lua_setfield(L, -2, "value");
    }
    return 1;
}
