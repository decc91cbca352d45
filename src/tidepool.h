/* tidepool: an elastic thread pool for C functions and isolated Lua tasks.
 *
 * Unless a declaration says otherwise, a function may be called from any thread, copies what it
 * needs from its arguments, and answers TIDEPOOL_INVALID to a NULL where it needs an object.
 * Times are seconds on the monotonic clock, and a wait's timeout below 0 is 0. Nothing here aborts
 * or exits the process. */
#ifndef TIDEPOOL_H
#define TIDEPOOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TIDEPOOL_VERSION "0.4.0"
#define TIDEPOOL_API __attribute__((visibility("default")))

#define TIDEPOOL_UNLIMITED SIZE_MAX /* as a count or a size */
#define TIDEPOOL_FOREVER 1e300      /* as a time; so is infinity */

struct lua_State;
typedef struct tidepool_pool tidepool_pool;
typedef struct tidepool_task tidepool_task;
typedef struct tidepool_inbox tidepool_inbox;
typedef struct tidepool_channel tidepool_channel;
typedef struct tidepool_array tidepool_array;
typedef struct tidepool_userdata tidepool_userdata;
typedef struct tidepool_actor tidepool_actor;

/* ---- Statuses ---- */

/* The result of a call, or the outcome of a task. But for INVALID, these are Lua's error kinds. */
typedef enum tidepool_status {
    TIDEPOOL_OK = 0,
    TIDEPOOL_ERROR = 1,       /* the task raised an error, or its C function did not return 0 */
    TIDEPOOL_TIMEOUT = 2,     /* the task ran past its timeout */
    TIDEPOOL_CANCELLED = 3,   /* the task was cancelled */
    TIDEPOOL_MEMORY = 4,      /* out of memory, or past the task's limit */
    TIDEPOOL_TRANSFER = 5,    /* a value could not travel */
    TIDEPOOL_REJECTED = 6,    /* the pool is full, shut down, or from before a fork */
    TIDEPOOL_CLOSED = 7,      /* a channel or an actor is closed, or the task failed on one */
    TIDEPOOL_PENDING = 8,     /* the caller's own wait ended first */
    TIDEPOOL_INVALID = 9,     /* a bad argument or option */
    TIDEPOOL_CRASHED = 10,    /* the task's worker process died */
    TIDEPOOL_UNAVAILABLE = 11 /* the task could not reach a Redis server */
} tidepool_status;

/* The version of the library, as TIDEPOOL_VERSION is of the header. Static. */
TIDEPOOL_API const char *tidepool_version(void);

/* What a status means. Static. */
TIDEPOOL_API const char *tidepool_strerror(tidepool_status status);

/* Which argument or option was wrong, or why the pool refused, in this thread's last call that
 * failed so. Static, but the reason why worker processes cannot work lasts only until the next. */
TIDEPOOL_API const char *tidepool_detail(void);

/* ---- Pools ---- */

typedef enum tidepool_growth {
    TIDEPOOL_IDLE_FIRST = 0,
    TIDEPOOL_SPAWN_FIRST = 1,
    TIDEPOOL_QUEUE_FIRST = 2
} tidepool_growth;

typedef enum tidepool_on_full {
    TIDEPOOL_BLOCK = 0,
    TIDEPOOL_REJECT = 1,
    TIDEPOOL_CALLER = 2,
    TIDEPOOL_DROP_OLDEST = 3,
    TIDEPOOL_DROP_NEW = 4
} tidepool_on_full;

typedef enum tidepool_isolation {
    TIDEPOOL_STATE = 0,  /* tasks run on threads */
    TIDEPOOL_PROCESS = 1 /* in worker processes, which take only Lua tasks, and no `setup` */
} tidepool_isolation;

/* Start from tidepool_options_init. Later versions add fields only at the end. */
typedef struct tidepool_options {
    size_t size; /* of this struct, as the caller was compiled */

    /* As in Lua. tidepool_configure changes these. In a new pool, a max_workers that is left at its
     * default rises to min_workers. */
    size_t min_workers;
    size_t max_workers;
    size_t queue_limit;
    double keep_alive;
    tidepool_growth growth;
    tidepool_on_full on_full;
    double timeout;
    size_t memory_limit;
    int64_t priority;
    int64_t retries;
    double retry_delay;

    /* From here to warn_data, they are fixed at creation. */
    const char *name;
    bool sandbox;
    bool reuse_state;
    int interrupt_signal; /* 0 for SIGURG. A handler installed earlier still gets its own signals */
    size_t stack_size;    /* of a worker; 0 for 2 MiB, else at least 1 MiB */

    /* Prepares a task's state, before init and before the sandbox closes. It runs in protected mode
     * on many threads at once, and either once for a worker or once for each task. */
    void (*setup)(struct lua_State *L, void *setup_data);
    void *setup_data;

    /* Gets what would go to stderr, on any thread, for as long as the pool or one of its tasks
     * exists. It must not wait for the pool. */
    void (*warn)(void *warn_data, const char *message);
    void *warn_data;

    /* As in Lua, and tidepool_configure changes these too. */
    double rate; /* TIDEPOOL_FOREVER for no limit */
    double max_retry_delay;
    double retry_jitter;
    size_t max_tasks;

    /* These two are fixed at creation. */
    tidepool_isolation isolation;
    const char *worker_program; /* the tidepool command; NULL to look for it */
} tidepool_options;

/* Durations, with percentiles at most an eighth too high. */
typedef struct tidepool_latency {
    double p50, p99, max;
} tidepool_latency;

/* As pool:stats() in Lua. Later versions add fields only at the end. */
typedef struct tidepool_stats {
    uint64_t workers, idle, active, stuck, queued, scheduled, peak_workers;
    uint64_t spawned, retired, submitted, completed, failed, cancelled, rejected;
    tidepool_latency wait, run;
} tidepool_stats;

/* Fills in the defaults. Pass `sizeof *options`. */
TIDEPOOL_API tidepool_status tidepool_options_init(tidepool_options *options, size_t size);

/* `options` may be NULL. The caller owns *pool, and ends it with tidepool_destroy. */
TIDEPOOL_API tidepool_status tidepool_create(tidepool_pool **pool, const tidepool_options *options);

/* The settings in force. Pass `sizeof *options`. `name` lasts as long as the pool. */
TIDEPOOL_API tidepool_status tidepool_get_options(tidepool_pool *pool, tidepool_options *options,
                                                  size_t size);

/* Resizes a running pool and sets its task defaults, all or nothing. Ignores the fixed fields, but
 * refuses a `sandbox` that the pool does not have. */
TIDEPOOL_API tidepool_status tidepool_configure(tidepool_pool *pool,
                                                const tidepool_options *options);

/* One consistent snapshot. Pass `sizeof *stats`. */
TIDEPOOL_API tidepool_status tidepool_get_stats(tidepool_pool *pool, tidepool_stats *stats,
                                                size_t size);

/* Waits until nothing is queued or running, or answers PENDING. Not from the pool's own tasks. */
TIDEPOOL_API tidepool_status tidepool_wait_idle(tidepool_pool *pool, double timeout);

/* Refuses new work, and finishes accepted work or, with `cancel`, cancels it. Does not block. */
TIDEPOOL_API tidepool_status tidepool_shutdown(tidepool_pool *pool, bool cancel);

/* Waits until the pool is shut down and every callback and thread has ended, stuck ones too, or
 * answers PENDING. Not from the pool's own tasks, nor from a callback. */
TIDEPOOL_API tidepool_status tidepool_join(tidepool_pool *pool, double timeout);

/* Shuts down, waits for accepted work and its callbacks but not for stuck workers, and frees the
 * handle, which no other thread may be using. Task handles stay valid. NULL is harmless. From the
 * pool's own tasks, and from callbacks, it answers INVALID and does nothing. */
TIDEPOOL_API tidepool_status tidepool_destroy(tidepool_pool *pool);

/* ---- Values ---- */

typedef enum tidepool_type {
    TIDEPOOL_NIL = 0,
    TIDEPOOL_BOOLEAN = 1,
    TIDEPOOL_INTEGER = 2,
    TIDEPOOL_NUMBER = 3,
    TIDEPOOL_STRING = 4,   /* `length` bytes at `string` */
    TIDEPOOL_C_STRING = 5, /* only from C: `string` up to its NUL */
    TIDEPOOL_POINTER = 6,  /* light userdata */
    TIDEPOOL_OTHER = 7,    /* only from Lua: what C cannot hold, such as a function */
    TIDEPOOL_LIST = 8,     /* a table with the keys 1 to `length`, or an empty one: `items` */
    TIDEPOOL_TABLE = 9,    /* any other table: `length` `fields`, in no order */
    TIDEPOOL_CHANNEL =
        10, /* this and the next two, from Lua, are lent for as long as the value lasts */
    TIDEPOOL_ARRAY = 11,
    TIDEPOOL_USERDATA = 12 /* shared userdata */
} tidepool_type;

/* A Lua value. Tables nest at most 200 deep. One from Lua comes without its metatable, and is safe
 * to walk by recursion. TIDEPOOL_OTHER stands in for a table inside itself, for one that lies too
 * deep, and for one that is met again after 10,000,000 values have been repeated in that way. A
 * table that is reached by several ways is read once, and cut as it was where it was first met. */
typedef struct tidepool_value {
    tidepool_type type;
    union {
        bool boolean;
        int64_t integer;
        double number;
        const char *string; /* one from Lua is followed by a NUL */
        void *pointer;
        const struct tidepool_value *items;
        const struct tidepool_field *fields;
        tidepool_channel *channel;
        tidepool_array *array;
        tidepool_userdata *userdata;
    };
    size_t length;
} tidepool_value;

typedef struct tidepool_field {
    tidepool_value key, value;
} tidepool_field;

/* `table[name]`, by a search of its fields. Never NULL: it gives a nil if there is no such field,
 * or if `table` is not a table. */
TIDEPOOL_API const tidepool_value *tidepool_get_field(const tidepool_value *table,
                                                      const char *name);

/* Frees what tidepool_channel_receive gave. NULL is harmless. */
TIDEPOOL_API void tidepool_value_free(tidepool_value *value);

/* ---- Tasks ---- */

/* Start from tidepool_task_options_init. Later versions add fields only at the end. */
typedef struct tidepool_task_options {
    size_t size;

    /* As pool:with in Lua. memory_limit binds only Lua tasks. */
    const char *name;
    double timeout;
    size_t memory_limit;
    int64_t priority;
    int64_t retries;
    double retry_delay;

    double delay; /* as pool:after */

    /* Called exactly once for an accepted task, on the thread that ended it, perhaps before the
     * submit returns or after a wait does. It borrows `task`, and must not block. */
    void (*done)(tidepool_task *task, tidepool_status outcome, void *data);
    void *data; /* the caller's; also given by tidepool_task_data */

    /* As pool:with in Lua. */
    double max_retry_delay;
    double retry_jitter;
    const char *key; /* NULL for none */

    /* More than 0 makes it a repeating task, as pool:every does, which takes no `delay`. It ends
     * when it is cancelled, when its pool shuts down, or when a run fails without `keep_going`. */
    double period;
    bool fixed_delay;
    bool keep_going;
} tidepool_task_options;

/* Fills in the pool's present defaults. Pass `sizeof *options`. */
TIDEPOOL_API tidepool_status tidepool_task_options_init(tidepool_pool *pool,
                                                        tidepool_task_options *options,
                                                        size_t size);

/* The next three functions submit a task. `options` and `task` may be NULL. The caller owns *task,
 * and ends it with tidepool_release. They block while the pool is full under TIDEPOOL_BLOCK. */

/* Runs `function(argument)`, with no Lua state. It returns 0 for success. It is never interrupted:
 * after a cancel or timeout its task ends when it returns, so `argument` is safe to free then.
 *
 * A worker blocks nearly every signal, and a program that `function` starts inherits that, so it
 * would ignore SIGTERM. Start it with posix_spawn, POSIX_SPAWN_SETSIGMASK and an empty set. */
TIDEPOOL_API tidepool_status tidepool_submit(tidepool_pool *pool, int (*function)(void *),
                                             void *argument, const tidepool_task_options *options,
                                             tidepool_task **task);

/* Runs Lua source text, which gets the arguments as `...`. */
TIDEPOOL_API tidepool_status tidepool_submit_source(tidepool_pool *pool, const char *source,
                                                    const tidepool_value *arguments, size_t count,
                                                    const tidepool_task_options *options,
                                                    tidepool_task **task);

/* Runs that function of `require(module)` with the arguments. */
TIDEPOOL_API tidepool_status tidepool_submit_call(tidepool_pool *pool, const char *module,
                                                  const char *function,
                                                  const tidepool_value *arguments, size_t count,
                                                  const tidepool_task_options *options,
                                                  tidepool_task **task);

/* The task's outcome, or PENDING if the timeout passed or the calling task was stopped. A failure
 * that neither this nor a `done` callback sees is reported as a warning. */
TIDEPOOL_API tidepool_status tidepool_wait(tidepool_task *task, double timeout);

/* True if this call cancelled the task. Only Lua can cancel a job of a Redis queue. */
TIDEPOOL_API bool tidepool_cancel(tidepool_task *task);

/* True in a task that was cancelled or is past its timeout: long C code should then return. */
TIDEPOOL_API bool tidepool_stopping(void);

/* Lends a Lua task's results, for as long as the task's handle lasts. `count` may be NULL. It never
 * blocks: without results it gives the task's outcome, or PENDING, or MEMORY. A channel among them
 * counts as held by C until the task has no handle left, and no future in Lua. */
TIDEPOOL_API tidepool_status tidepool_get_results(tidepool_task *task,
                                                  const tidepool_value **results, size_t *count);

/* As tidepool_get_results, for a program that takes only scalars and strings: any other value is
 * TIDEPOOL_OTHER, and costs no copy. NULL if there are no results, or not yet. */
TIDEPOOL_API const tidepool_value *tidepool_results(tidepool_task *task, size_t *count);

/* Lends the text of a task's failure. NULL if it has not failed or been cancelled. */
TIDEPOOL_API const char *tidepool_message(tidepool_task *task);

/* Lends the Lua traceback of a task's failure. NULL if there is none. */
TIDEPOOL_API const char *tidepool_traceback(tidepool_task *task);

/* Lends the value that a failed Lua task raised, as `err.value` is in Lua. NULL if it raised none,
 * if that could not travel, or when out of memory. */
TIDEPOOL_API const tidepool_value *tidepool_raised(tidepool_task *task);

/* The `data` of the task's options, or NULL. */
TIDEPOOL_API void *tidepool_task_data(tidepool_task *task);

/* Gives up a handle. The task goes on. NULL is harmless. */
TIDEPOOL_API void tidepool_release(tidepool_task *task);

/* ---- Actors ---- */

/* As pool:actor in Lua, for the object that this function of `require(module)` returns. `options`
 * may be NULL; they are for the task that makes the object, and their `name` is the actor's. The
 * caller owns *actor, and ends it with tidepool_actor_release. If that task fails, every call ends
 * as CLOSED, with the cause in its message. */
TIDEPOOL_API tidepool_status tidepool_actor_create(tidepool_pool *pool, const char *module,
                                                   const char *function,
                                                   const tidepool_value *arguments, size_t count,
                                                   const tidepool_task_options *options,
                                                   tidepool_actor **actor);

/* Submits `object:method(arguments)`, as tidepool_submit_call does a function. Calls run one at a
 * time, in the order of arrival, so neither function takes a `key` or a `period`. CLOSED once the
 * actor's pool has ended. */
TIDEPOOL_API tidepool_status tidepool_actor_call(tidepool_actor *actor, const char *method,
                                                 const tidepool_value *arguments, size_t count,
                                                 const tidepool_task_options *options,
                                                 tidepool_task **task);

/* Accepted calls go on, and then the state is closed; with none, that happens in this call. It may
 * come after the pool is destroyed. NULL is harmless. */
TIDEPOOL_API void tidepool_actor_release(tidepool_actor *actor);

/* ---- Arrays ---- */

typedef enum tidepool_element {
    TIDEPOOL_F64 = 0, /* double */
    TIDEPOOL_F32 = 1, /* float */
    TIDEPOOL_I64 = 2, /* int64_t */
    TIDEPOOL_I32 = 3, /* int32_t */
    TIDEPOOL_U16 = 4, /* uint16_t */
    TIDEPOOL_U8 = 5   /* uint8_t */
} tidepool_element;

/* As tidepool.array in Lua: `length` zeros. The caller owns *array, and ends it with
 * tidepool_array_release. */
TIDEPOOL_API tidepool_status tidepool_array_create(tidepool_array **array, tidepool_element type,
                                                   size_t length);

/* The numbers themselves, which never move. What a task wrote there is seen once that task has
 * finished, or after a message from it. NULL for NULL. */
TIDEPOOL_API void *tidepool_array_data(tidepool_array *array);

/* What it was made with; 0 for NULL. */
TIDEPOOL_API tidepool_element tidepool_array_type(tidepool_array *array);

/* In numbers; 0 for NULL. */
TIDEPOOL_API size_t tidepool_array_length(tidepool_array *array);

/* Gives the caller a handle of its own, as to one that is only lent. NULL is harmless. */
TIDEPOOL_API tidepool_array *tidepool_array_retain(tidepool_array *array);

/* Gives up a handle. NULL is harmless. */
TIDEPOOL_API void tidepool_array_release(tidepool_array *array);

/* ---- Shared userdata ---- */

/* Memory outside any state, which travels between threads as a handle, but not to another process.
 * In each state it has the metatable that luaL_newmetatable made there under its type's name. That
 * needs no __gc. Tasks may use the memory at the same time: any locking is the application's. */

/* `size` zeroed bytes, aligned for any type. `destroy` may be NULL. It gets the memory once, on the
 * thread of the last holder, and must neither use a Lua state nor wait for a task. The caller owns
 * *userdata, and ends it with tidepool_userdata_release. */
TIDEPOOL_API tidepool_status tidepool_userdata_create(tidepool_userdata **userdata,
                                                      const char *type, size_t size,
                                                      void (*destroy)(void *memory));

/* Its memory, or NULL if `userdata` is NULL or of another type. */
TIDEPOOL_API void *tidepool_userdata_memory(tidepool_userdata *userdata, const char *type);

/* Gives the caller a handle of its own, as to one that is only lent. NULL is harmless. */
TIDEPOOL_API tidepool_userdata *tidepool_userdata_retain(tidepool_userdata *userdata);

/* Gives up a handle. NULL is harmless. */
TIDEPOOL_API void tidepool_userdata_release(tidepool_userdata *userdata);

/* ---- Channels ---- */

/* As tidepool.channel in Lua; `capacity` may be 0 or TIDEPOOL_UNLIMITED. The caller owns *channel,
 * and ends it with tidepool_channel_release. While C holds a channel, a task that waits on it is
 * never cancelled as one that cannot finish, so close it before you destroy that task's pool. */
TIDEPOOL_API tidepool_status tidepool_channel_create(tidepool_channel **channel, size_t capacity);

/* Sends a copy of `value`, which is not nil. CLOSED if the channel is, and PENDING if there was no
 * room within the timeout or the calling task was stopped. */
TIDEPOOL_API tidepool_status tidepool_channel_send(tidepool_channel *channel,
                                                   const tidepool_value *value, double timeout);

/* The caller owns *value, and ends it with tidepool_value_free. PENDING is as for a send. Once the
 * channel is closed and empty it gives CLOSED, or, if it was closed by an error, ERROR with the
 * error's text in *value. In every other case *value is NULL, and no message is lost. */
TIDEPOOL_API tidepool_status tidepool_channel_receive(tidepool_channel *channel,
                                                      tidepool_value **value, double timeout);

/* As channel:close in Lua. `error` may be NULL. */
TIDEPOOL_API tidepool_status tidepool_channel_close(tidepool_channel *channel, const char *error);

/* Readable while a receive would not block. The channel owns it: only poll it. -1 on failure. */
TIDEPOOL_API int tidepool_channel_fd(tidepool_channel *channel);

/* Gives up a handle, and does not close the channel. NULL is harmless. */
TIDEPOOL_API void tidepool_channel_release(tidepool_channel *channel);

/* ---- Event loops ---- */

/* An inbox collects finished tasks. One thread at a time uses it. */

/* The caller owns *inbox, and ends it with tidepool_inbox_destroy. */
TIDEPOOL_API tidepool_status tidepool_inbox_create(tidepool_inbox **inbox);

/* Readable while a finished task waits. The inbox owns it: only poll it. -1 for NULL. */
TIDEPOOL_API int tidepool_inbox_fd(tidepool_inbox *inbox);

/* Watches a task of any pool, with a handle of its own. */
TIDEPOOL_API tidepool_status tidepool_inbox_add(tidepool_inbox *inbox, tidepool_task *task);

/* A finished task, whose handle the caller now owns, or NULL. Never blocks. */
TIDEPOOL_API tidepool_task *tidepool_inbox_take(tidepool_inbox *inbox);

/* Its tasks go on. NULL is harmless. */
TIDEPOOL_API void tidepool_inbox_destroy(tidepool_inbox *inbox);

/* ---- The application's own Lua state ---- */

/* Call these only from the thread that is using L. None raises a Lua error but luaopen_tidepool.
 * A state of another copy of Lua than the library's is refused. */

/* Opens the module, as for luaL_requiref. Closing the state finishes the work of its pools. */
TIDEPOOL_API int luaopen_tidepool(struct lua_State *L);

/* Gives pools that scripts of L create the `setup`, `warn`, `interrupt_signal` and `stack_size`
 * of `options`. Call it before they create any. The other options are the scripts' to choose, and a
 * `sandbox` is refused rather than ignored. */
TIDEPOOL_API tidepool_status tidepool_configure_state(struct lua_State *L,
                                                      const tidepool_options *options);

/* Pushes the pool for scripts to use. It stays the caller's: closing L leaves it running. */
TIDEPOOL_API tidepool_status tidepool_push_pool(struct lua_State *L, tidepool_pool *pool);

/* Takes over the pool at `index`. The caller owns *pool, and closing L leaves it running. */
TIDEPOOL_API tidepool_status tidepool_take_pool(struct lua_State *L, int index,
                                                tidepool_pool **pool);

/* Pushes the future of a Lua task, whose `get` gives results of any type. */
TIDEPOOL_API tidepool_status tidepool_push_future(struct lua_State *L, tidepool_task *task);

/* Gives a handle to the task of the future at `index`, which the script keeps too. The caller owns
 * *task, and it stays valid after L is closed. */
TIDEPOOL_API tidepool_status tidepool_take_future(struct lua_State *L, int index,
                                                  tidepool_task **task);

/* Pushes the channel for scripts to use. The caller keeps its own handle. */
TIDEPOOL_API tidepool_status tidepool_push_channel(struct lua_State *L, tidepool_channel *channel);

/* Gives a handle to the script's channel at `index`. The caller owns *channel. */
TIDEPOOL_API tidepool_status tidepool_take_channel(struct lua_State *L, int index,
                                                   tidepool_channel **channel);

/* Pushes the array for scripts to use. The caller keeps its own handle. */
TIDEPOOL_API tidepool_status tidepool_push_array(struct lua_State *L, tidepool_array *array);

/* Gives a handle to the array at `index`. The caller owns *array. */
TIDEPOOL_API tidepool_status tidepool_take_array(struct lua_State *L, int index,
                                                 tidepool_array **array);

/* Pushes the shared userdata, in a task's state too. The caller keeps its own handle. */
TIDEPOOL_API tidepool_status tidepool_push_userdata(struct lua_State *L,
                                                    tidepool_userdata *userdata);

/* Gives a handle to the shared userdata at `index`. The caller owns *userdata. */
TIDEPOOL_API tidepool_status tidepool_take_userdata(struct lua_State *L, int index,
                                                    tidepool_userdata **userdata);

/* For its methods, in the place of luaL_testudata, which does not give its memory. NULL if the
 * value at `index` is not a shared userdata of that type. */
TIDEPOOL_API void *tidepool_test_userdata(struct lua_State *L, int index, const char *type);

#ifdef __cplusplus
}
#endif

#endif
