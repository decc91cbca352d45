#include "state/guard.h"

#include "state/child.h"
#include "value/error.h"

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

void guard_interrupt(void)
{
    struct guard *guard = guard_current;
    if (!guard || !guard_is_stopping(guard)) {
        return;
    }
    if (running(guard)) {
        set_hook(running(guard), 1);
    }
    if (task_must_stop(guard->task)) {
        children_kill(guard);
    }
}

void guard_enter(struct guard *guard, struct task *task)
{
    guard->task = task;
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
    guard->task = NULL;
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
    if (L && lua_gethook(L) != hook) {
        guard->displaced.owner = L;
        guard->displaced.function = lua_gethook(L);
        guard->displaced.mask = lua_gethookmask(L);
        guard->displaced.count = lua_gethookcount(L);
        set_hook(L, 1);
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
        task_stop_self(guard->task, OUTCOME_MEMORY);
        return;
    }
    /* A task that lives just under its limit must not collect at every allocation. */
    size_t next = sum(meter->used, (meter->ceiling - guard->allowance) / LIMIT_SLACK);
    meter->threshold = next > guard->allowance ? next : guard->allowance;
}

static void hook(lua_State *L, lua_Debug *event)
{
    (void)event;
    struct guard *guard = guard_current;
    guard_settle_memory(L);
    if (guard->displaced.owner == L) {
        guard->displaced.owner = NULL;
        lua_sethook(L, guard->displaced.function, guard->displaced.mask, guard->displaced.count);
    } else {
        lua_sethook(L, NULL, 0, 0);
    }
    /* Looked at last: a signal may have set the hook that was just taken off. */
    atomic_signal_fence(memory_order_seq_cst);
    if (guard_is_stopping(guard)) {
        set_hook(L, CLEANUP_HOOK_COUNT);
        if (task_must_stop(guard->task)) {
            guard_raise(L);
        }
    }
}

static void remember_raised(lua_State *L, enum outcome kind)
{
    error_wrap(L, kind);
    error_set_stop(L);
}

void guard_push_explanation(lua_State *L, const struct task *task, enum outcome outcome)
{
    char storage[512];
    struct buffer text = BUFFER_OVER(storage);
    task_explain(task, outcome, &text);
    size_t size = text.size < sizeof storage ? text.size : sizeof storage;
    memmove(storage, text.data, size);
    buffer_free(&text); /* before anything can raise */
    lua_pushlstring(L, storage, size);
}

void guard_raise(lua_State *L)
{
    struct guard *guard = guard_current;
    struct task *task = thread_task();
    bool is_guarded = guard && guard->task == task; /* not so for a C task's own lua_State */
    /* An error ends with the finalizer that raised it, and lua_gc answers -1 in one. */
    bool begins_cleanup = !task_is_cleaning_up(task) && lua_gc(L, LUA_GCISRUNNING) != -1;
    if (is_guarded && begins_cleanup) {
        children_kill(guard);
        guard->meter->threshold = guard->meter->ceiling =
            sum(guard->meter->ceiling, CLEANUP_MEMORY);
    }
    if (begins_cleanup) {
        task_begin_cleanup(task);
    }
    if (is_guarded) {
        set_hook(L, task_must_stop(task) ? 1 : CLEANUP_HOOK_COUNT);
    }
    if (!is_guarded || error_push_stop(L) == LUA_TNIL) {
        enum outcome outcome = task_stop_reason(task);
        guard_push_explanation(L, task, outcome);
        remember_raised(L, outcome);
    }
    error_throw(L);
}

void guard_fail(lua_State *L)
{
    struct task *task = guard_current->task;
    if (!task) {
        error_throw(L);
    }
    if (task_stop_reason(task) == OUTCOME_OK) {
        remember_raised(L, OUTCOME_ERROR);
        task_stop_self(task, OUTCOME_ERROR);
    }
    guard_raise(L);
}
