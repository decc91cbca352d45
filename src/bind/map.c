#include "bind/map.h"

#include "transfer/error.h"

#include <limits.h>
#include <stdlib.h>

/* ---- Handing items to the pool ---- */

enum { DEFAULT_WINDOW = 512 };

void map_let_go(struct map *map)
{
    if (map->held) {
        task_release(&map->held->task);
        map->held = NULL;
    }
}

/* Never more than the pool can hold, so that a map does not overflow it by itself. */
size_t map_default_window(struct pool *pool)
{
    struct limits limits = pool_settings(pool).limits;
    if (limits.max_workers > INT_MAX) {
        return DEFAULT_WINDOW;
    }
    size_t ample =
        2 * limits.max_workers > DEFAULT_WINDOW ? 2 * limits.max_workers : DEFAULT_WINDOW;
    return limits.queue_limit < ample - limits.max_workers ? limits.max_workers + limits.queue_limit
                                                           : ample;
}

struct job *map_create_job(lua_State *L, const struct map *map, struct job **owner)
{
    struct job *job = *owner = job_create();
    if (!job) {
        error_raise_memory(L);
    }
    job_use_function(job, map->function);
    job->seed = map->seed;
    task_mark_read(&job->task); /* the map answers for its items */
    return job;
}

/* (map, item, parcel) What its items keep bringing is added to the map's reach. */
static int pack_item(lua_State *L)
{
    enum { REACH = 2 };
    struct map *map = handle_object(handle_at(L, MAP));
    struct parcel *parcel = lua_touserdata(L, 3);
    lua_getiuservalue(L, MAP, MAP_REACH);
    lua_replace(L, 3);
    lua_insert(L, REACH);
    const struct reach *before = lua_touserdata(L, REACH);
    struct hand_over hand_over = {.reach = REACH, .history = &map->history};
    pack_for_task(L, map->pool, 1,
                  (struct sending){"item", .route = AS_MAP_ITEM, .hand_over = &hand_over}, parcel,
                  NULL);
    const struct reach *reach = lua_touserdata(L, REACH);
    if (reach != before) {
        description_release(map->description);
        map->description = description_retain(reach->description);
        reach_push_pins(L, REACH);
        lua_setiuservalue(L, MAP, MAP_PINS);
        lua_setiuservalue(L, MAP, MAP_REACH);
    }
    return 0;
}

bool map_pack_item(lua_State *L, struct parcel *parcel)
{
    if (parcel_pack_plain(L, 1, parcel)) {
        return true;
    }
    lua_pushcfunction(L, pack_item);
    lua_pushvalue(L, MAP);
    lua_rotate(L, -3, -1);
    lua_pushlightuserdata(L, parcel);
    if (lua_pcall(L, 3, 0, 0) == LUA_OK) {
        return true;
    }
    return error_kind(L, -1) == OUTCOME_TRANSFER ? false : lua_error(L);
}

static void watch(lua_State *L, struct map *map, struct job *job, lua_Integer index)
{
    if (!inbox_add(&map->inbox, map->pool, &job->task, index)) {
        error_raise_memory(L);
    }
}

enum admission map_submit(lua_State *L, struct map *map, struct job *job, lua_Integer index,
                          const struct task_request *request)
{
    job->index = index;
    job->description = description_retain(map->description);
    map->may_write |= job->batch || !job->input.scalar;
    if (map->may_write && !(job->output = output_create(map->order, index))) {
        error_raise_memory(L);
    }
    watch(L, map, job, index);
    enum admission admission = submit_job(L, map->pool, job, request);
    if (admission == ADMITTED) {
        map->in_flight++;
    } else {
        inbox_retract(&map->inbox, &job->task);
        map_end_output(job);
    }
    return admission;
}

enum addition map_refuse(lua_State *L, const struct map *map, enum admission admission)
{
    push_refusal(L, map->pool, admission);
    /* In the command's grace, the items that are in flight still arrive. */
    if (admission == REFUSED_SHUT_DOWN && group_is_in_grace(pool_config(map->pool)->group)) {
        return MAP_CUT_OFF;
    }
    return admission == REFUSED_FULL ? ITEM_REFUSED : (error_throw(L), ITEM_REFUSED);
}

static enum addition run_item_inline(lua_State *L, struct map *map, lua_Integer index)
{
    int pool = lua_gettop(L);
    for (int value = MAP_POOL; value <= MAP_FUNCTION; value++) {
        lua_getiuservalue(L, MAP, value);
    }
    lua_getiuservalue(L, MAP, MAP_REQUEST);
    lua_insert(L, -2);
    lua_rotate(L, pool, -1);
    watch(L, map, inline_submit(L, pool, (struct inline_task){.index = index, .seed = map->seed}),
          index);
    lua_settop(L, pool - 1);
    map->in_flight++;
    return ITEM_ADDED;
}

/* Pops the item, and makes it a task. */
static enum addition map_add_item(lua_State *L, struct map *map, lua_Integer index,
                                  const struct task_request *request)
{
    if (map->is_inline) {
        return run_item_inline(L, map, index);
    }
    if (index == map->length) {
        map->function->ticket->is_spent = true;
    }
    map_let_go(map);
    struct job *job = map_create_job(L, map, &map->held);
    if (!map_pack_item(L, &job->input)) {
        return ITEM_REFUSED;
    }
    enum admission admission = map_submit(L, map, job, index, request);
    if (admission != ADMITTED) {
        parcel_recall(&job->input);
        return map_refuse(L, map, admission);
    }
    map_let_go(map);
    return ITEM_ADDED;
}

/* ---- The map ---- */

static const struct handle_type map_type;

static void destroy(void *object)
{
    struct map *map = object;
    if (map->order) {
        order_find_delay(map->order, false);
    }
    inbox_destroy(&map->inbox, true);
    if (map->order) {
        order_finish(map->order);
        order_release(map->order);
    }
    map_let_go(map);
    if (map->batches.size) {
        batches_close(map);
    }
    if (map->function) {
        map->function->ticket->is_spent = true;
    }
    map_function_release(map->function);
    description_release(map->description);
    pool_disown(map->pool);
    free(map);
}

static lua_Integer read_integer(lua_State *L, int table, const char *name, lua_Integer absent)
{
    lua_Integer value = lua_getfield(L, table, name) == LUA_TNIL ? absent : lua_tointeger(L, -1);
    lua_pop(L, 1);
    return value;
}

static void choose_window(struct map *map, lua_Integer asked)
{
    size_t window = map_default_window(map->pool);
    map->workers = pool_settings(map->pool).limits.max_workers;
    /* Inline, adding an item runs it, which must wait until its result is asked for. */
    map->window = map->is_inline ? 1 : asked ? asked : (lua_Integer)window;
    /* Only a queue that is long in any case may be topped up in steps. */
    bool is_ample = !map->is_inline && !asked && window / 4 > map->workers;
    map->grain = is_ample ? map->window / 16 : 1;
}

/* The map's handle is on top of the stack. */
static void pack_function(lua_State *L, struct map *map, int pool, int index)
{
    NOTE_STACK(L);
    struct map_function *function = map->function = map_function_create();
    if (!function) {
        error_raise_memory(L);
    }
    int handle = lua_gettop(L);
    struct hand_over hand_over = hand_over_to(L, pool);
    lua_pushnil(L);
    hand_over.reach = lua_gettop(L);
    hand_over.description = &map->description;
    lua_pushvalue(L, index);
    pack_for_task(L, map->pool, 1,
                  (struct sending){"argument", .route = AS_MAP_FUNCTION, .hand_over = &hand_over},
                  &function->function, &function->origin);
    const struct reach *reach = lua_touserdata(L, hand_over.reach);
    const struct description *all = reach ? reach->description : NULL;
    map->may_write = !reach || reach->flags & REACHES_GLOBALS ||
                     function->function.attachments > 1 ||
                     (all && (all->has_handles || all->has_homes));
    reach_push_pins(L, hand_over.reach);
    lua_setiuservalue(L, handle, MAP_PINS);
    lua_setiuservalue(L, handle, MAP_REACH);
    lua_pop(L, 1);
    ASSERT_STACK(L, 0);
}

BUILT_IN(reduce, run_inline)

int core_open_map(lua_State *L)
{
    enum { POOL = 1, REQUEST, FUNCTION, SHAPE };
    struct pool *pool = check_pool(L, POOL);
    check_task_function(L, FUNCTION);
    bool is_reduce = read_flag(L, SHAPE, "is_reduce");
    if (is_reduce && is_inline(pool)) {
        lua_pushcfunction(L, built_in_run_inline);
        lua_pushvalue(L, FUNCTION);
        lua_call(L, 1, 1);
        lua_replace(L, FUNCTION);
    }
    struct handle *handle = handle_new(L, &map_type);
    struct map *map = handle_hold(L, handle, calloc(1, sizeof *map));
    inbox_init(&map->inbox, DECIDED_BY_NONE);
    pool_own(pool);
    map->pool = pool;
    map->inbox.decider = read_flag(L, SHAPE, "fails_fast") ? DECIDED_BY_FAILURE : DECIDED_BY_NONE;
    map->inbox.always_helps = true;
    map->request = to_request(L, REQUEST);
    map->is_inline = is_inline(pool);
    map->seed = hand_over_seed(L, transfer_cache_get(L), pool);
    map->length = read_integer(L, SHAPE, "length", LUA_MAXINTEGER);
    choose_window(map, read_integer(L, SHAPE, "window", 0));
    static const int kept[][2] = {
        {POOL, MAP_POOL}, {REQUEST, MAP_REQUEST}, {FUNCTION, MAP_FUNCTION}};
    for (size_t i = 0; i < sizeof kept / sizeof *kept; i++) {
        lua_pushvalue(L, kept[i][0]);
        lua_setiuservalue(L, -2, kept[i][1]);
    }
    if (!map->is_inline) {
        pack_function(L, map, POOL, FUNCTION);
        map->function->is_step = is_reduce;
        map->ordering = read_flag(L, SHAPE, "is_unordered")  ? AS_WRITTEN
                        : read_flag(L, SHAPE, "takes_turns") ? BY_TURN
                                                             : BY_ITEM;
        if (!(map->order = order_create(map->ordering, inbox_interrupt, &map->inbox))) {
            error_raise_memory(L);
        }
    }
    if (!map->is_inline && read_flag(L, SHAPE, "batch")) {
        batches_open(map, read_integer(L, SHAPE, "batch", 0), read_integer(L, SHAPE, "window", 0),
                     map->inbox.decider == DECIDED_BY_FAILURE);
    }
    return 1;
}

/* ---- Adding ---- */

static enum addition add_item(lua_State *L, struct map *map, lua_Integer index,
                              const struct task_request *request)
{
    return map->batches.size ? batches_add(L, map, index, NULL, 0)
                             : map_add_item(L, map, index, request);
}

/* Above the error, if there is one. */
static int push_addition(lua_State *L, enum addition addition)
{
    lua_pushboolean(L, addition == MAP_CUT_OFF);
    lua_pop(L, addition == ITEM_ADDED);
    return addition == ITEM_ADDED ? 0 : 2;
}

static int add(lua_State *L, struct map *map)
{
    enum { INDEX = 2, ITEM, KEY };
    struct keyed_request keyed;
    const struct task_request *request =
        lua_isnoneornil(L, KEY) ? map->request : request_with_key(L, map->request, KEY, &keyed);
    lua_pushvalue(L, ITEM);
    return push_addition(L, add_item(L, map, lua_tointeger(L, INDEX), request));
}

static int add_list(lua_State *L, struct map *map)
{
    enum { LIST = 2, FIRST, LAST };
    lua_Integer index = lua_tointeger(L, FIRST) - 1;
    enum addition addition = ITEM_ADDED;
    for (lua_Integer last = lua_tointeger(L, LAST);
         index < last && addition == ITEM_ADDED && !batches_are_full(map);) {
        lua_geti(L, LIST, ++index);
        addition = add_item(L, map, index, map->request);
    }
    int count = push_addition(L, addition);
    lua_pushinteger(L, index);
    lua_insert(L, -1 - count);
    return 1 + count;
}

static int add_lines(lua_State *L, struct map *map)
{
    enum { LINES = 2, FIRST, LAST };
    struct lines *lines = map->batches.size ? lines_if_begun(L, LINES) : NULL;
    lua_Integer index = lua_tointeger(L, FIRST) - 1;
    const char *line;
    size_t size;
    for (lua_Integer last = lua_tointeger(L, LAST);
         lines && index < last && !batches_are_full(map) && !map->batches.is_cut_off &&
         lines_take(lines, &line, &size);) {
        batches_add(L, map, ++index, line, size);
    }
    lua_pushinteger(L, index);
    return 1;
}

/* ---- Taking ---- */

static void check_output(lua_State *L, int error)
{
    if (error) {
        error_raise(L, OUTCOME_ERROR, "a map's output could not be written: %s",
                    write_problem(error));
    }
}

#define HOLD_WARNED_AFTER (10 * SECOND)

/* Gives the time to look again. A wait has no deadline unless it needs one, since only then can a
 * wait that nothing will end be found. */
static int64_t watch_held_output(struct map *map)
{
    int64_t now = clock_coarse();
    if (!map->order || map->ordering == AS_WRITTEN || map->delaying_item < 0) {
        return FOREVER;
    }
    if (now < map->looks_at) {
        return map->looks_at;
    }
    int64_t item = order_find_delay(map->order, true);
    if (item != map->delaying_item) {
        map->delaying_item = item;
        map->delayed_since = now;
    } else if (item && now - map->delayed_since >= HOLD_WARNED_AFTER) {
        char text[200];
        snprintf(text, sizeof text,
                 "a map's output has been held for ten seconds behind %s %lld: to have it as it "
                 "is written, use pool:with { ordered = false }",
                 map->function->is_step ? "run" : "item", (long long)item);
        pool_warn(map->pool, text);
        map->delaying_item = -1;
    }
    return map->looks_at = item ? now + SECOND / 2 : FOREVER;
}

/* False at the deadline. */
static bool take_task(lua_State *L, struct map *map, int64_t deadline, size_t wake_after,
                      struct task **task, int64_t *index)
{
    for (;;) {
        int64_t until = deadline == 0 ? 0 : time_min(deadline, watch_held_output(map));
        enum wait_result result = inbox_take(&map->inbox, until, wake_after, task, index);
        if (result == WAIT_TIMED_OUT && deadline != 0 && clock_now() < deadline) {
            map->looks_at = map->looks_at == FOREVER ? clock_coarse() + SECOND / 2 : 0;
        } else if (!must_wait_again(L, result, NULL) || map->must_close) {
            return result == WAIT_DONE;
        }
    }
}

/* Pushes an item's index, whether it succeeded, and its result or error. False at the deadline. */
static bool push_finished(lua_State *L, struct map *map, int64_t deadline, size_t wake_after)
{
    while (!map->batches.size || !batches_push_next(L, map)) {
        struct task *task;
        int64_t index;
        check_output(L, map->order ? order_error(map->order) : 0);
        if (map->batches.filling && deadline != 0) {
            batches_flush(L, map);
            continue;
        }
        map_let_go(map);
        if (!take_task(L, map, deadline, wake_after, &task, &index)) {
            return false;
        }
        map->in_flight--;
        if (job_of(task)->batch) {
            batches_begin_draining(L, map, job_of(task));
            continue;
        }
        map_end_output(map->held = job_of(task));
        lua_pushinteger(L, index);
        push_outcome(L, map->held);
        map_let_go(map);
        break;
    }
    return true;
}

static int take(lua_State *L, struct map *map)
{
    bool only_looks = lua_isinteger(L, 2) && lua_tointeger(L, 2) == 0;
    return push_finished(L, map, only_looks ? 0 : check_deadline(L, 2), 1) ? 3 : 0;
}

static int take_into(lua_State *L, struct map *map)
{
    enum { RESULTS = 2, INDEX, SUCCEEDED, MOST_AT_FIRST = 1 << 26 };
    /* Sleeping until the queue is half empty leaves the processors to the workers. */
    size_t half = map->in_flight > map->workers && !map->batches.size
                      ? (map->in_flight - map->workers) / 2
                      : 0;
    lua_Integer count = 0;
    while (push_finished(L, map, count > 0 ? 0 : FOREVER, half > 1 ? half : 1)) {
        if (!lua_toboolean(L, SUCCEEDED)) {
            lua_copy(L, INDEX, SUCCEEDED);
            return 4;
        }
        if (!lua_isnil(L, -1) && lua_isnil(L, RESULTS)) {
            lua_createtable(L, map->length < MOST_AT_FIRST ? (int)map->length : 0, 0);
            lua_replace(L, RESULTS);
        }
        if (!lua_isnil(L, -1)) {
            lua_rawseti(L, RESULTS, lua_tointeger(L, INDEX));
        }
        lua_settop(L, RESULTS);
        count += 1 + (map->batches.size && lua_istable(L, RESULTS)
                          ? batches_take_numbers(L, map, RESULTS)
                          : 0);
    }
    lua_pushinteger(L, count);
    return 2;
}

/* ---- Methods ---- */

struct map_call {
    int (*method)(lua_State *L, struct map *map);
    struct map *map;
};

static int call_method(lua_State *L)
{
    const struct map_call *call = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return call->method(L, call->map);
}

/* Each method may run a script's code: a __transfer, a finalizer, a hook, or an inline task. That
 * code may close the map or step it, so closing waits until the method is over. */
static int call_exclusively(lua_State *L, int (*method)(lua_State *L, struct map *map))
{
    struct handle *handle = handle_at(L, MAP);
    struct map_call call = {method, handle_test(L, MAP, map_type.name)};
    if (!call.map || call.map->is_in_use) {
        raise_at_caller(L, call.map ? "a map cannot be stepped from inside one of its own steps"
                                    : "the map was closed during one of its own steps");
    }
    call.map->is_in_use = true;
    lua_pushcfunction(L, call_method);
    lua_insert(L, 1);
    lua_pushvalue(L, 2); /* keeps the handle alive, whatever the method does with its stack */
    lua_insert(L, 1);
    lua_pushlightuserdata(L, &call);
    struct state_config *config = state_config_of(call.map->pool);
    int64_t began =
        config->host.measures && (method == add || method == add_list) ? clock_now() : 0;
    int status = lua_pcall(L, lua_gettop(L) - 2, LUA_MULTRET, 0);
    if (began) {
        config->loads.submit_time += clock_now() - began;
    }
    call.map->is_in_use = false;
    if (call.map->must_close) {
        handle_drop(handle);
    }
    return status == LUA_OK ? lua_gettop(L) - 1 : lua_error(L);
}

#define EXCLUSIVE(name, method)                                                                    \
    static int name(lua_State *L)                                                                  \
    {                                                                                              \
        return call_exclusively(L, method);                                                        \
    }
EXCLUSIVE(exclusive_add, add)
EXCLUSIVE(exclusive_add_list, add_list)
EXCLUSIVE(exclusive_add_lines, add_lines)
EXCLUSIVE(exclusive_take, take)
EXCLUSIVE(exclusive_take_into, take_into)

static int method_shape(lua_State *L)
{
    const struct map *map = handle_check(L, MAP, map_type.name);
    lua_pushinteger(L, batches_are_full(map) ? 0 : map->window);
    lua_pushinteger(L, map->grain);
    lua_pushboolean(L, map->batches.size > 0);
    return 3;
}

static int method_give_turn(lua_State *L)
{
    const struct map *map = handle_test(L, MAP, map_type.name);
    if (map && map->order) {
        order_give_turn(map->order, lua_tointeger(L, 2));
    }
    return 0;
}

static int method_finish(lua_State *L)
{
    const struct map *map = handle_test(L, MAP, map_type.name);
    check_output(L, map && map->order ? order_finish(map->order) : 0);
    return 0;
}

static int method_close(lua_State *L)
{
    struct map *map = handle_test(L, MAP, map_type.name);
    if (map && map->is_in_use) {
        map->must_close = true;
        return 0;
    }
    return handle_close(L);
}

static const struct handle_type map_type = {
    .name = "tidepool.map",
    .methods = (const luaL_Reg[]){{"shape", method_shape},
                                  {"add", exclusive_add},
                                  {"add_list", exclusive_add_list},
                                  {"add_lines", exclusive_add_lines},
                                  {"take", exclusive_take},
                                  {"take_into", exclusive_take_into},
                                  {"give_turn", method_give_turn},
                                  {"finish", method_finish},
                                  {"close", method_close},
                                  {NULL, NULL}},
    .release = destroy,
    .user_values = MAP_VALUES};
