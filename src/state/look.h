/* Seeing where running Lua code is, without disturbing it.
 *
 * Code that runs is asked by a signal, whose handler borrows the hook for one instruction. A signal
 * would cut a sleeper's system call short, so a thread that sleeps is read from outside instead. */
#pragma once

#include "os/buffer.h"
#include "os/stop.h"

#include <lua.h>

enum { TRACEBACK_SIZE = 4096 };

/* A debugger's hook, while one of ours stands in for it. */
struct borrowed_hook {
    lua_State *owner;
    lua_Hook function;
    int mask, count;
};

/* Has `hook` called at the next instruction or return. Safe in a signal handler on L's thread. */
void hook_borrow(struct borrowed_hook *borrowed, lua_State *L, lua_Hook hook);

/* For that hook. It passes on an event that was the debugger's, which may raise. */
/* Refuses a hook that counts instructions, whose count would start again. */
bool hook_borrow_to_look(struct borrowed_hook *borrowed, lua_State *L, lua_Hook hook);
void hook_give_back(struct borrowed_hook *borrowed, lua_State *L);
void hook_pass_on(const struct borrowed_hook *was, lua_State *L, lua_Debug *event);

/* What another thread needs to look at one that may end meanwhile. */
struct subject {
    lua_State *_Atomic const *running;
    const struct thread *thread;
    long thread_number;
    bool has_clock;
    clockid_t clock;
    int64_t processor_time; /* at the last look, or 0 */
};

/* While the thread is known to live. */
struct subject subject_of(const struct thread *thread, lua_State *_Atomic const *running);

/* Whether a signal would find it running. */
bool subject_is_running(struct subject *subject);

/* NULL, unless what was read is known to be whole. The caller frees it. `is_busy` is for a thread
 * that runs C code, and so no hook. */
struct sighting *subject_read(const struct subject *subject, bool is_busy);

/* For a hook. NULL when out of memory. */
struct sighting *sighting_of(lua_State *L, const char *waiting_for);
struct sighting *sighting_create(const char *traceback, const char *waiting_for);

/* Gives it to whoever wants it. */
void look_answer(struct look *look, struct sighting *sighting);
