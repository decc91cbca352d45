/* Hands a map's items to its pool. */
#include "bind/map.h"

#include "value/error.h"

#include <limits.h>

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

enum addition map_add_item(lua_State *L, struct map *map, lua_Integer index,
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
