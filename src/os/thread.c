#include "os/thread.h"

#include "os/spin.h"
#include "os/text.h"

enum {
    LUA_STACK_NEED = 640 << 10, /* Lua's own limit on C calls takes up to 453 KiB */
    BORROWED_STACK = 1 << 20,   /* the most that we use of an application's */
    STACK_IN_USE_AT_START = 64 << 10,
    DEFERRED_WAKES = 8
};

THREAD_LOCAL struct thread *thread_current;

static THREAD_LOCAL struct thread adopted;
static THREAD_LOCAL struct stack_range estimated_stack;
static THREAD_LOCAL atomic_uint *deferred[DEFERRED_WAKES];
static THREAD_LOCAL int deferred_count;

void thread_attach(struct thread *self)
{
    self->id = pthread_self();
    self->number = platform_thread_number();
    thread_current = self;
}

struct thread *thread_adopt(void)
{
    thread_attach(&adopted);
    return &adopted;
}

void thread_note_stack(size_t size)
{
    size_t below = size - STACK_IN_USE_AT_START;
    estimated_stack = (struct stack_range){(uintptr_t)__builtin_frame_address(0) - below, below};
}

/* Few threads ever ask, and for the main one the answer is slow to get. */
static struct stack_range own_stack(void)
{
    static THREAD_LOCAL struct stack_range stack;
    if (stack.size == 0) {
        stack = platform_stack();
    }
    return stack.size > 0 ? stack : estimated_stack;
}

/* A small stack keeps half of itself in reserve, or no task could run on it at all. */
static uintptr_t lowest_safe_address(struct stack_range stack)
{
    return stack.floor + (stack.size / 2 < LUA_STACK_NEED ? stack.size / 2 : LUA_STACK_NEED);
}

void thread_borrow_stack(struct thread *self)
{
    uintptr_t here = (uintptr_t)__builtin_frame_address(0);
    struct stack_range stack = own_stack();
    bool is_on_it = here - stack.floor < stack.size; /* not so in an application's fiber */
    self->stack_limit = here - BORROWED_STACK + LUA_STACK_NEED;
    if (is_on_it && lowest_safe_address(stack) > self->stack_limit) {
        self->stack_limit = lowest_safe_address(stack);
    }
    self->number = platform_thread_number(); /* it changes in the child of a fork */
}

bool thread_has_stack_for_lua(void)
{
    struct thread *self = thread_self();
    if (!self->stack_limit && own_stack().size > 0) {
        self->stack_limit = own_stack().floor + LUA_STACK_NEED;
    }
    return self->stack_limit && (uintptr_t)__builtin_frame_address(0) > self->stack_limit;
}

void thread_send_wakes(void)
{
    while (deferred_count > 0) {
        platform_wake(deferred[--deferred_count]);
    }
}

void thread_wake(struct thread *thread)
{
    if (atomic_exchange(&thread->park, THREAD_WOKEN) != THREAD_ASLEEP) {
        return;
    }
    if (deferred_count == DEFERRED_WAKES) {
        thread_send_wakes();
    }
    deferred[deferred_count++] = &thread->park;
}

void thread_note_signal(struct thread *self)
{
    atomic_store(&self->signalled, true);
    atomic_store(&self->park, THREAD_WOKEN);
    platform_wake_self();
}

static enum park_result park_once(struct thread *self, int64_t deadline)
{
    enum park_result result = PARK_TIMED_OUT;
    unsigned awake = THREAD_AWAKE;
    atomic_fetch_add_explicit(&self->sleeps, 1, memory_order_relaxed);
    if (atomic_compare_exchange_strong(&self->park, &awake, THREAD_ASLEEP)) {
        while (atomic_load(&self->park) == THREAD_ASLEEP && clock_now() < deadline) {
            if (!platform_sleep(&self->park, THREAD_ASLEEP, deadline)) {
                result = PARK_SIGNALLED;
                break;
            }
        }
    }
    bool woken = atomic_exchange(&self->park, THREAD_AWAKE) == THREAD_WOKEN;
    return woken && result != PARK_SIGNALLED ? PARK_WOKEN : result;
}

enum park_result thread_park(struct thread *self, int64_t deadline)
{
    for (int64_t look; self->may_sleep_on && (look = deadline_after(SECOND / 10)) < deadline;) {
        enum park_result result = park_once(self, look);
        if (result != PARK_TIMED_OUT || !self->may_sleep_on()) {
            return result == PARK_TIMED_OUT ? PARK_WOKEN : result;
        }
    }
    return park_once(self, deadline);
}

bool thread_spin(struct thread *self, int64_t deadline)
{
    struct spinner spinner = {.deadline = deadline};
    while (atomic_load_explicit(&self->park, memory_order_relaxed) != THREAD_WOKEN) {
        if (!spinner_step(&spinner)) {
            return false;
        }
    }
    return true;
}

void thread_describe_wait(const struct thread *thread, char *text, size_t size)
{
    const char *what = thread->waiting_for;
    const char *name = what ? thread->awaited_name : NULL;
    snprintf(text, size, name ? "%s '%s'" : "%s", what ? what : "",
             name ? label_of(name).text : "");
}
