/* src/bind: what Lua sees. What runs for each task or item is here in C. The rest is in
 * lua/tidepool, which built_in.c loads when a state first needs it.
 *
 * Who owns what: a handle (transfer/handle.h) holds a reference to its object. A host state owns
 * its group of pools, and its finalizer finishes their work.
 *
 * Invariants:
 * - Any call of Lua may raise, so a handle exists before the object that it is to own.
 * - No lock is held across a call of Lua.
 * - Every wait loops on must_wait_again, which lets stops and Ctrl-C through.
 * - An error that a script can cause names the script's line, and not ours. */
#pragma once

#include "job/backend.h"
#include "job/callbacks.h"
#include "process/codec.h"
#include "transfer/key.h"
#include "transfer/reach.h"

extern const struct wire_types bind_wire_types;

struct channel;
struct message;

/* host_context.c: what ties a host state's pools to it. Its finalizer finishes their work. */
struct host_context {
    struct pool_group *group;
    struct host_config config;
    bool hides_long_wait;                       /* for the tasks that are left when it closes */
    void (*finished)(struct pool_group *group); /* may be NULL */
    int (*conclude)(lua_State *L, int status);  /* for os.exit; may be NULL */
    struct buffer signal_channels;              /* references, to be closed at the end */
};
void host_context_keep_signals(struct host_context *context,
                               struct channel *channel); /* has room */

/* Closes a host state, and so finishes its work, after cancelling that if it `cancels`. Gives the
 * status to exit with. */
int host_conclude(lua_State *L, int status, bool cancels, bool says_so);
bool is_task_state(lua_State *L);
struct host_context *host_context_get(lua_State *L); /* NULL in a task's state, which has none */

/* Where a pool made in L belongs: to L if that is a host state, else with the current task's. */
struct pool_group *group_for_state(lua_State *L, struct host_config *config);

bool is_foreign_state(lua_State *L); /* never raises; false if nothing tells */
int refuse_foreign_state(lua_State *L);
extern const char foreign_state_problem[];

/* checks.c */
extern const char pool_type_name[], future_type_name[];

/* Raises a plain error at the script's own line. Formats as lua_pushfstring does. */
_Noreturn void raise_at_caller(lua_State *L, const char *format, ...);
void push_caller_position(lua_State *L);
int64_t check_span(lua_State *L, int index, const char *what); /* one that has passed is 0 */
int64_t check_deadline(lua_State *L, int index);               /* from an optional timeout */
bool is_callable(lua_State *L, int index);
void check_task_function(lua_State *L, int index);
void check_not_sandboxed(lua_State *L, const char *what);
void check_reachable(lua_State *L, bool is_remote); /* for a channel or a store */
struct pool *check_pool(lua_State *L, int index);
void push_refusal(lua_State *L, struct pool *pool, enum admission admission);
_Noreturn void raise_inherited(lua_State *L);

/* The one message for what an executor cannot do. */
_Noreturn void raise_unsupported(lua_State *L, const char *what, const char *where,
                                 const char *reason, const char *instead);

/* Ends a round of `do result = wait(...) while (must_wait_again(L, result, NULL))`. Raises if the
 * task was stopped, or if a hook that a signal set does; `owned` is then destroyed first. */
bool must_wait_again(lua_State *L, enum wait_result result, struct message *owned);

/* For a thread's `wait_long` to return, in an inline task: must_wait_again then raises. */
enum park_result give_up_wait(void);

/* hand_over.c: functions and values on their way to a task. */

/* The pool's handle is at the absolute `pool`. Pushes its init, or nil. */
struct hand_over hand_over_to(lua_State *L, int pool);

/* Draws one number. A sandbox must learn nothing from it, and gets 0. */
uint64_t hand_over_seed(lua_State *L, struct transfer_cache *cache, const struct pool *pool);

/* Packs the top `count` values for a task of `pool`. With `origin`, the first is the function, and
 * its label is put there. Of `sending`, only the role, the route and the hand-over need be filled
 * in.
 */
void pack_for_task(lua_State *L, struct pool *pool, int count, struct sending sending,
                   struct parcel *parcel, struct blob **origin);

/* Replaces a function with a handle that keeps it as a callback. Gives NULL for nil, and leaves it.
 */
struct failure_handler *pack_callback(lua_State *L, enum callback_role role);

/* option_tables.c. The table of checked options is at `index`. */
void read_settings(lua_State *L, int index, struct pool_settings *settings, bool is_new);
bool read_flag(lua_State *L, int index, const char *name);
extern const char *const isolation_names[];
int core_choices(lua_State *L);
int core_settings(lua_State *L);
int core_configure(lua_State *L);
int pool_options(lua_State *L);

/* hand_over.c: a view's task options. */
struct keyed_request {
    struct task_request request;
    struct key key;
    union key_bytes key_bytes;
};
int core_request(lua_State *L);
const struct task_request *to_request(lua_State *L, int index);       /* NULL for nil */
int push_request_option(lua_State *L, int request, const char *name); /* gives its type */

/* A copy of the request in `keyed`, with a key that core_check_key has passed. */
const struct task_request *request_with_key(lua_State *L, const struct task_request *request,
                                            int key, struct keyed_request *keyed);
int core_check_key(lua_State *L);

/* future_methods.c */
extern const struct handle_type future_type;
int push_outcome(lua_State *L, struct job *job); /* true and the results, or false and the error */
void push_results(lua_State *L, const struct parcel *results); /* likewise */
int core_note_wait(lua_State *L);

/* A wait that could never end, because of actors, raises if told to, and otherwise does not begin.
 */
void wait_for_task(lua_State *L, struct task *task, int64_t deadline, bool raises);
int core_mark_read(lua_State *L);

/* channel_methods.c */
extern const struct handle_type channel_type;
int channel_new(lua_State *L);
int channel_select(lua_State *L);
int core_channel_of(lua_State *L);

/* store_methods.c, channel_methods.c and run_command.c */
extern const struct handle_type store_type;
int store_new(lua_State *L);
int signals_new(lua_State *L);
int core_run(lua_State *L);

/* actor_methods.c */
int core_actor(lua_State *L);

/* pool_methods.c */
int module_current(lua_State *L);

/* lines.c */
int core_open_lines(lua_State *L);
int core_poll_lines(lua_State *L);
int core_describe_lines(lua_State *L);
int core_skip_lines_to(lua_State *L);
int core_line_of_record(lua_State *L);

/* For a map, which then needs no Lua for each line. They give NULL and false for all but a line
 * that is there; an ordinary call finds out what else there is. */
struct lines *lines_if_begun(lua_State *L, int index);
bool lines_take(struct lines *lines, const char **line, size_t *size);

/* hand_over.c */
int core_submit(lua_State *L);
int core_after(lua_State *L);
int core_every(lua_State *L);
int core_when(lua_State *L);
int pool_method_prestart(lua_State *L);

/* Gives the future's job to the pool, or raises. `futures` is the index
 * of a list that check_futures has passed, or 0. */
void submit_future(lua_State *L, struct handle *future, struct pool *pool,
                   const struct task_request *request, int futures);
int pool_method_submit(lua_State *L);
enum admission submit_job(lua_State *L, struct pool *pool, struct job *job,
                          const struct task_request *request);

/* inline.c */
#define WITH_NO_ISOLATION "with isolation = \"none\""
static inline bool is_inline(const struct pool *pool)
{
    return backend_of(pool)->isolation == ISOLATION_NONE;
}
const struct job *inline_running(void); /* on this thread, or NULL */
int core_note_position(lua_State *L);
void inline_adopt(lua_State *L, int pool, int options);

struct inline_task {
    int function;      /* its stack index, if that is not just above the request */
    int futures;       /* the index of the list of a `when`, or 0 */
    lua_Integer index; /* of a map's item, or 0 */
    uint64_t seed;     /* of its map, or 0 */
};

/* Runs a task. Above the pool lie a request or nil, the function, and its arguments. The future
 * replaces the last two. */
struct job *inline_submit(lua_State *L, int pool, struct inline_task task);

/* remote.c */
#define MORE_METRICS "tidepool.metrics" /* in the registry: a function that gives them */
extern const luaL_Reg remote_functions[];

/* future_methods.c and map.c */
int core_inbox(lua_State *L);
int core_open_map(lua_State *L);

/* pool_methods.c */
extern const struct handle_type pool_type;
int core_create(lua_State *L);
int core_remote_pool(lua_State *L);
int core_leave_scope(lua_State *L);

/* built_in.c: calls `function` of a module in lua/tidepool with the whole stack. */
int call_built_in(lua_State *L, const char *module, const char *function);
#define BUILT_IN(module, function)                                                                 \
    static int built_in_##function(lua_State *L)                                                   \
    {                                                                                              \
        return call_built_in(L, #module, #function);                                               \
    }
int core_open(lua_State *L); /* gives the `core` table */
int module_now(lua_State *L);

/* module.c: set only in a worker process, where it asks the parent. */
extern void (*module_write_metrics)(struct buffer *text);
