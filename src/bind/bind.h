/* What Lua sees. Shared by the files of src/bind, and by the host and the C API above them. */
#pragma once

#include "pool/domain.h"
#include "state/job.h"
#include "state/recipe.h"

struct message;

extern const struct handle_type pool_type, future_type;

/* anchor.c: what ties a host state's pools to it. Its finalizer finishes their work. */
struct anchor {
    struct domain *domain;
    struct setup setup;
    void (*finished)(struct domain *domain); /* may be NULL */
};
bool is_task_state(lua_State *L);
struct anchor *anchor_ensure(lua_State *L); /* NULL in a task's state, which has none */

/* Where a pool made in L belongs: to L if that is a host state, else with the current task's. */
struct domain *anchor_domain(lua_State *L, struct setup *setup);

/* module.c */
int module_now(lua_State *L);

/* checks.c */

/* Raises a plain error at the script's own line. Formats as lua_pushfstring does. */
_Noreturn void complain(lua_State *L, const char *format, ...);
int64_t check_span(lua_State *L, int index, const char *what);
int64_t check_deadline(lua_State *L, int index); /* from an optional timeout */
void check_task_function(lua_State *L, int index);
void check_not_sandboxed(lua_State *L, const char *what);
_Noreturn void raise_inherited(lua_State *L);

/* Ends a round of `do result = wait(...) while (wait_goes_on(L, result, NULL))`. Raises if the task
 * was stopped, or if a hook that a signal set does; `owned` is then destroyed first. */
bool wait_goes_on(lua_State *L, enum wait_result result, struct message *owned);

/* scripted.c: calls `function` of a module in lua/tidepool with the whole stack. */
int call_scripted(lua_State *L, const char *module, const char *function);
#define SCRIPTED(module, function)                                                                 \
    static int scripted_##function(lua_State *L)                                                   \
    {                                                                                              \
        return call_scripted(L, #module, #function);                                               \
    }

/* pool.c */
struct pool *check_pool(lua_State *L, int index);

/* settings.c */
int core_create(lua_State *L);
int core_configure(lua_State *L);
int core_capacity(lua_State *L);
int core_request(lua_State *L);
int pool_options(lua_State *L);
const struct task_request *to_request(lua_State *L, int index);

/* submit.c */
int core_submit(lua_State *L);
int core_after(lua_State *L);
int core_every(lua_State *L);
int pool_submit_plain(lua_State *L);

/* Packs the top `count` values for a task of `pool`. With `origin`, the first is the function, and
 * its label is put there. */
void pack_for_task(lua_State *L, struct pool *pool, int count, const char *role,
                   struct parcel *parcel, struct blob **origin);
enum admission submit_job(lua_State *L, struct pool *pool, struct job *job,
                          const struct task_request *request);
void push_refusal(lua_State *L, struct pool *pool, enum admission admission);

/* future.c: pushes true and the results, or false and the error. Returns how many. */
int push_outcome(lua_State *L, struct job *job);
int core_mark_read(lua_State *L);

/* channel.c */
int channel_new(lua_State *L);
int channel_select(lua_State *L);

/* inbox.c */
int core_inbox(lua_State *L);
int core_batch(lua_State *L);
