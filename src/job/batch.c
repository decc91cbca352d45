#include "job/batch.h"

#include "os/forks.h"
#include "state/library.h"
#include "state/lost_writes.h"
#include "transfer/error.h"

#include <stdlib.h>

struct batch *batch_reserve(struct batch *batch, size_t capacity)
{
    bool is_sane = capacity < PTRDIFF_MAX / 2 / sizeof *batch->slots;
    struct batch *larger =
        is_sane ? realloc(batch, sizeof *batch + capacity * sizeof *batch->slots) : NULL;
    if (larger && !batch) {
        *larger = (struct batch){{.time_limit = FOREVER}};
    }
    if (larger) {
        larger->capacity = capacity;
    }
    return larger;
}

void batch_free(struct batch *batch)
{
    for (size_t i = 0; batch && i < batch->terms.count; i++) {
        if (!batch_is_number(&batch->slots[i].value)) {
            parcel_clear(&batch->slots[i].value);
        }
        if (batch->slots[i].failure) {
            failure_release(batch->slots[i].failure);
        }
    }
    free(batch);
}

struct batch_loop {
    struct job *job;
    void (*after_item)(struct batch_slot *slot);
    int64_t deadline; /* on the coarse clock */
    bool is_over;
    bool may_lose_writes; /* while no item has returned anything */
};

/* Neither a task that is to stop nor the child of its fork may answer for an item. */
static bool may_answer(const struct guard *guard)
{
    return !guard_is_stopping(guard) && !is_from_before_fork(guard->generation);
}

static inline void finish_item(struct batch_loop *loop, struct batch *batch, size_t place)
{
    if (loop->after_item) {
        loop->after_item(&batch->slots[place]);
    }
    atomic_store_explicit(&batch->finished, place + 1, memory_order_release);
}

static inline bool is_last(const struct batch_loop *loop, const struct batch *batch, size_t place)
{
    return place + 1 == batch->terms.count ||
           (loop->deadline != FOREVER && clock_coarse() >= loop->deadline);
}

/* (function, watch) The first item stands for all in what is only warned of. The function's locals
 * are looked at once, after the last. */
static void call_watched(lua_State *L, struct batch_loop *loop, size_t place)
{
    enum { FUNCTION = 1, WATCH, RESULT };
    if (place == 0) {
        writes_watch(L, FUNCTION, 1, "its item");
        lua_insert(L, RESULT);
    }
    lua_call(L, 1, LUA_MULTRET);
    loop->may_lose_writes = lua_gettop(L) == WATCH + (place == 0);
    loop->is_over = is_last(loop, loop->job->batch, place);
    if (loop->may_lose_writes && (place == 0 || loop->is_over)) {
        writes_check(L, place == 0 ? RESULT : WATCH, job_warn_of_write);
    }
    if (place == 0) {
        lua_remove(L, RESULT);
    }
    lua_settop(L, RESULT + 1);
}

/* (function, watch, loop) Runs items until one raises, since a pcall for each would cost more than
 * most.
 */
static int run_items(lua_State *L)
{
    struct batch_loop *loop = lua_touserdata(L, 3);
    struct batch *batch = loop->job->batch;
    const struct library *library = library_current();
    const struct guard *guard = &library->guard;
    struct writer *writer = writer_current;
    const struct sending sending = job_sending_results(loop->job);
    for (size_t place = batch->finished; !loop->is_over; place++) {
        struct parcel *value = &batch->slots[place].value;
        struct parcel result = {0};
        lua_settop(L, 2);
        lua_pushvalue(L, 1);
        bool was_number = batch_push_number(L, value);
        if (!was_number) {
            parcel_unpack(L, value, input_flags());
        }
        writer->item = loop->job->index + (int64_t)place;
        library_seed_item(library, writer->item);
        if (loop->may_lose_writes) {
            call_watched(L, loop, place);
        } else {
            lua_call(L, 1, 2);
            loop->is_over = is_last(loop, batch, place);
        }
        if (lua_isnil(L, 3) && !lua_isnil(L, 4)) {
            return lua_error(L);
        }
        lua_settop(L, 3);
        if (guard->memory_due) {
            guard_settle_memory(L);
        }
        if (!may_answer(guard)) {
            loop->is_over = true;
            break;
        }
        if (!batch_put_number(L, &result)) {
            parcel_pack(L, 1, &sending, &result);
        }
        if (!was_number) {
            parcel_clear(value);
        }
        *value = result;
        finish_item(loop, batch, place);
    }
    return 0;
}

/* The error is on top of the stack. It ends the whole batch if it is not the item's own. */
static void fail_item(lua_State *L, struct batch_loop *loop, int status)
{
    struct batch *batch = loop->job->batch;
    size_t place = batch->finished;
    struct failure **failure = &batch->slots[place].failure;
    if (status == LUA_ERRMEM || !may_answer(guard_current)) {
        lua_error(L);
    }
    if (failure_capture(L, status, failure), !*failure) {
        error_raise_memory(L);
    }
    bool spoils_state = state_config_of(loop->job->task.pool)->discards_on_error;
    library_current()->is_spoiled |= spoils_state || (*failure)->kind == OUTCOME_MEMORY;
    loop->is_over = batch->terms.ends_at_failure || library_current()->is_spoiled ||
                    is_last(loop, batch, place);
    finish_item(loop, batch, place);
}

int batch_run(lua_State *L, struct job *job)
{
    struct batch *batch = job->batch;
    job_begin_call(job);
    int64_t began = clock_now();
    int64_t limit = batch->terms.time_limit;
    struct batch_loop loop = {job, backend_of(job->task.pool)->after_item,
                              limit == FOREVER ? FOREVER : clock_coarse() + limit,
                              .may_lose_writes = job->map_function != NULL};
    lua_settop(L, 1);
    if (loop.may_lose_writes) {
        writes_watch(L, 1, 0, "its item");
    }
    lua_settop(L, 2);
    lua_pushcfunction(L, failure_note_traceback);
    while (!loop.is_over) {
        lua_settop(L, 3);
        lua_pushcfunction(L, run_items);
        lua_pushvalue(L, 1);
        lua_pushvalue(L, 2);
        lua_pushlightuserdata(L, &loop);
        int status = lua_pcall(L, 3, 0, 3);
        if (status != LUA_OK) {
            fail_item(L, &loop, status);
        }
    }
    batch->preparing = began - batch->began;
    batch->busy = clock_now() - began;
    if (state_config_of(job->task.pool)->host.measures) {
        state_config_of(job->task.pool)->loads.own_time += batch->busy;
    }
    return 0;
}
