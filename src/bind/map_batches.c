/* A map with the option `batch`: gathers items into batches, chooses their size, and takes each
 * item's outcome out of them again. */
#include "bind/map.h"

#include "job/batch.h"
#include "state/guard.h"
#include "transfer/error.h"

/* For batch = true. A batch should take long enough to hide its own cost. One that takes much
 * longer has met costlier items, and hands the rest back to be shared out. */
#define SHORTEST_BATCH (2 * MILLISECOND)
enum { WORK_PER_PREPARATION = 20, OVERRUN = 5, GROWTH = 4 };
enum { MOST_ITEMS = 4096, MOST_BYTES = 256 << 10 };

static void release_job(struct job **job)
{
    if (*job) {
        task_release(&(*job)->task);
        *job = NULL;
    }
}

/* Enough to keep every worker busy while the script takes results. */
static void choose_window(struct map *map)
{
    struct batches *batches = &map->batches;
    lua_Integer most = batches->asked_window ? batches->asked_window : LUA_MAXINTEGER;
    lua_Integer in_flight = (lua_Integer)batches->most_in_flight;
    if (batches->is_adaptive) {
        most = most / in_flight > 1 ? most / in_flight : 1;
    }
    map->grain = batches->size < most ? batches->size : most;
    map->window = batches->asked_window                         ? batches->asked_window
                  : map->grain < LUA_MAXINTEGER / 2 / in_flight ? map->grain * in_flight
                                                                : LUA_MAXINTEGER / 2;
}

void batches_open(struct map *map, lua_Integer size, lua_Integer asked_window, bool fails_fast)
{
    struct batches *batches = &map->batches;
    struct task_settings settings = pool_settings(map->pool).defaults;
    if (map->request && map->request->settings.given >> OPTION_retries & 1) {
        settings = map->request->settings;
    }
    size_t holds = map_default_window(map->pool);
    size_t ample = map->workers < holds / 3 ? 3 * map->workers : holds;
    *batches = (struct batches){
        .size = size ? size : 1,
        .is_adaptive = size == 0,
        .asked_window = asked_window,
        .most_in_flight = ample,
        .target = SHORTEST_BATCH,
        .has_second_chances = settings.retries > 0 || pool_config(map->pool)->on_error,
        .ends_at_failure = fails_fast && settings.retries == 0,
        .request = map->request ? *map->request : (struct task_request){.name = NULL}};
    list_init(&batches->refused);
    batches->request.settings.retries = 0;
    batches->request.settings.given |= 1U << OPTION_retries;
    batches->request.skips_on_error = true;
    choose_window(map);
}

void batches_close(struct map *map)
{
    release_job(&map->batches.filling);
    release_job(&map->batches.draining);
    for (struct list *link; (link = list_pop(&map->batches.refused));) {
        task_release(CONTAINER_OF(link, struct task, link));
    }
}

/* ---- On the way out ---- */

static struct job *create_batch_job(lua_State *L, struct map *map, struct job **owner,
                                    lua_Integer first, lua_Integer size)
{
    struct job *job = map_create_job(L, map, owner);
    job->index = first;
    if (!(job->batch = batch_reserve(NULL, (size_t)(size < MOST_ITEMS ? size : MOST_ITEMS)))) {
        release_job(owner);
        error_raise_memory(L);
    }
    return job;
}

/* Takes the job from its owner, unless it raises. */
static void submit_batch(lua_State *L, struct map *map, struct job **owner, bool is_handed_back)
{
    struct batches *batches = &map->batches;
    struct job *job = *owner;
    struct batch *batch = job->batch;
    bool may_hand_back = true;
    for (size_t i = 0; i < batch->terms.count && batches->has_objects; i++) {
        may_hand_back &= !batch->slots[i].value.has_effects; /* a moved file crosses only once */
    }
    batch->terms.time_limit =
        may_hand_back && batches->is_adaptive ? OVERRUN * batches->target : FOREVER;
    /* A failed item becomes a task of its own, which writes before the next item does. */
    batch->terms.ends_at_failure =
        batches->ends_at_failure ||
        (batches->has_second_chances && may_hand_back && map->ordering != AS_WRITTEN);
    /* Its items were accepted before, or its room has gone to items that are being retried. */
    batches->request.is_from_inside =
        is_handed_back || (!batches->asked_window && map->in_flight >= batches->most_in_flight);
    enum admission admission = map_submit(L, map, job, job->index, &batches->request);
    if (admission == ADMITTED) {
        release_job(owner);
        return;
    }
    for (size_t i = 0; i < batch->terms.count; i++) {
        parcel_recall(&batch->slots[i].value);
    }
    batches->is_cut_off |= map_refuse(L, map, admission) == MAP_CUT_OFF;
    lua_pop(L, 1);
    job->task.outcome = (uint8_t)admission; /* kept there, since no pool has the task */
    list_append(&batches->refused, &job->task.link);
    *owner = NULL;
}

void batches_flush(lua_State *L, struct map *map)
{
    struct job **filling = &map->batches.filling;
    if (*filling && (*filling)->batch->terms.count > 0) {
        submit_batch(L, map, filling, false);
    }
    release_job(filling);
}

/* Near a list's end they shrink, so that all workers finish together. */
static lua_Integer size_from(const struct map *map, lua_Integer index)
{
    lua_Integer share = (map->length - index) / (lua_Integer)map->batches.most_in_flight + 1;
    return map->batches.is_adaptive && share < map->grain ? share : map->grain;
}

static struct batch *batch_with_room(lua_State *L, struct map *map, lua_Integer index)
{
    struct batches *batches = &map->batches;
    if (!batches->filling) {
        batches->wanted = size_from(map, index);
        batches->bytes = 0;
        batches->filling_since = clock_coarse();
        batches->filling = create_batch_job(L, map, &batches->filling, index, batches->wanted);
    }
    struct batch *batch = batches->filling->batch;
    if (batch->terms.count == batch->capacity &&
        !(batch = batch_reserve(batch, 2 * batch->capacity))) {
        error_raise_memory(L);
    }
    return batches->filling->batch = batch;
}

static bool put_text(struct parcel *empty, const char *text, size_t size)
{
    char storage[512];
    struct buffer bytes = BUFFER_OVER(storage);
    put_string(&bytes, text, size);
    bool is_sealed = parcel_seal(empty, &bytes, 1, 0);
    empty->scalar = is_sealed;
    return is_sealed;
}

enum addition batches_add(lua_State *L, struct map *map, lua_Integer index, const char *text,
                          size_t size)
{
    struct batches *batches = &map->batches;
    if (batches->is_cut_off) {
        return map_refuse(L, map, REFUSED_SHUT_DOWN);
    }
    struct batch *batch = batch_with_room(L, map, index);
    struct batch_slot *slot = &batch->slots[batch->terms.count];
    *slot = (struct batch_slot){.failure = NULL};
    if (text) {
        if (!put_text(&slot->value, text, size)) {
            error_raise_memory(L);
        }
        batches->bytes += size;
    } else if (batch_put_number(L, &slot->value)) {
        lua_pop(L, 1);
    } else if (!map_pack_item(L, &slot->value)) {
        batches_flush(L, map); /* a batch's items are consecutive */
        return ITEM_REFUSED;
    } else {
        batches->bytes += parcel_size(&slot->value);
        batches->has_objects = true;
    }
    bool is_full = ++batch->terms.count >= (uint64_t)batches->wanted || index == map->length;
    if (batches->is_adaptive && !is_full) { /* an iterator may be slower than the function */
        is_full = batches->bytes >= MOST_BYTES ||
                  (map->length == LUA_MAXINTEGER &&
                   clock_coarse() - batches->filling_since > OVERRUN * batches->target);
    }
    if (is_full) {
        batches_flush(L, map);
    }
    return ITEM_ADDED;
}

/* ---- On the way back ---- */

static void learn_size(struct map *map, const struct batch *batch)
{
    struct batches *batches = &map->batches;
    /* The least so far, since a worker's first batches also make its images. */
    if (batches->preparing == 0 || batch->preparing < batches->preparing) {
        batches->preparing = time_max(batch->preparing, 1);
    }
    batches->target =
        time_max(SHORTEST_BATCH, WORK_PER_PREPARATION * time_min(batches->preparing, SECOND));
    double fitting =
        (double)batch->finished * (double)batches->target / (double)time_max(batch->busy, 1);
    lua_Integer most = GROWTH * (lua_Integer)batch->finished;
    most = most < batches->size ? batches->size : most < MOST_ITEMS ? most : MOST_ITEMS;
    batches->size = fitting < 1 ? 1 : fitting < (double)most ? (lua_Integer)fitting : most;
    choose_window(map);
}

/* Moves the items that were never begun into new batches, one share for each that may be in flight.
 */
static void hand_back(lua_State *L, struct map *map, struct job *job)
{
    struct batch *old = job->batch;
    size_t first = old->finished;
    size_t size = (size_t)(old->terms.count - first - 1) / map->batches.most_in_flight + 1;
    while (first < old->terms.count) {
        size_t count = old->terms.count - first < size ? (size_t)old->terms.count - first : size;
        map_let_go(map);
        struct job *piece =
            create_batch_job(L, map, &map->held, job->index + (lua_Integer)first, 1);
        struct batch *batch = batch_reserve(piece->batch, count);
        if (!batch) {
            error_raise_memory(L);
        }
        piece->batch = batch;
        memcpy(batch->slots, old->slots + first, count * sizeof *old->slots);
        memset(old->slots + first, 0, count * sizeof *old->slots);
        batch->terms.count = count;
        first += count;
        submit_batch(L, map, &map->held, true);
    }
}

void batches_begin_draining(lua_State *L, struct map *map, struct job *job)
{
    struct batches *batches = &map->batches;
    const struct batch *batch = job->batch;
    batches->draining = job;
    batches->next = 0;
    batches->finished = atomic_load_explicit(&batch->finished, memory_order_acquire);
    batches->end = (size_t)batch->terms.count;
    if (!job->task.pool || task_status(&job->task) != TASK_DONE) {
        return;
    }
    batches->end = batches->finished;
    if (batches->is_adaptive && batches->finished > 0) {
        learn_size(map, batch);
    }
    bool map_has_failed = batches->ends_at_failure && batches->finished > 0 &&
                          batch->slots[batches->finished - 1].failure;
    if (batches->finished < batch->terms.count && !map_has_failed) {
        hand_back(L, map, job);
    }
}

/* The item becomes a task whose first attempt has failed, so that the scheduler does the rest as
 * for any other: retries, their delays, retry_if and on_error. False if the pool refuses it. */
static bool give_second_chance(lua_State *L, struct map *map, lua_Integer index,
                               struct batch_slot *slot, struct failure *failure,
                               enum outcome outcome)
{
    const struct task *source = &map->batches.draining->task;
    struct task_request request =
        map->request ? *map->request : (struct task_request){.name = NULL};
    request.failed_as = (uint8_t)outcome;
    request.is_from_inside = true;
    map_let_go(map);
    struct job *job = map_create_job(L, map, &map->held);
    job->failure = failure_retain(failure);
    if (source->cause == CAUSE_STUCK && !slot->failure) { /* its runner may yet go on to the item */
        request.settings.retries = 0;
        request.settings.given |= 1U << OPTION_retries;
    } else {
        job->input = slot->value;
        slot->value = (struct parcel){0};
    }
    return map_submit(L, map, job, index, &request) == ADMITTED;
}

/* Pushes whether it succeeded, and its result or error. Or nothing, if it has become a task. */
static bool push_item_outcome(lua_State *L, struct map *map, size_t place)
{
    struct job *job = map->batches.draining;
    struct batch_slot *slot = &job->batch->slots[place];
    bool has_run = place < map->batches.finished;
    if (has_run && !slot->failure) {
        push_results(L, &slot->value);
        return true;
    }
    lua_pushboolean(L, false);
    if (!job->task.pool) {
        push_refusal(L, map->pool, (enum admission)job->task.outcome);
        return true;
    }
    enum outcome outcome = has_run ? slot->failure->kind : job->task.outcome;
    struct failure *failure = has_run ? slot->failure : job_failure(&job->task, outcome);
    bool has_failed = has_run || task_status(&job->task) == TASK_FAILED;
    if (has_failed && map->batches.has_second_chances &&
        give_second_chance(L, map, job->index + (lua_Integer)place,
                           has_run || job->task.cause != CAUSE_STUCK
                               ? slot
                               : &(struct batch_slot){.failure = NULL},
                           failure, outcome)) {
        lua_pop(L, 1);
        return false;
    }
    job_push_error(L, &job->task, outcome, failure);
    return true;
}

bool batches_push_next(lua_State *L, struct map *map)
{
    struct batches *batches = &map->batches;
    for (;;) {
        while (batches->draining && batches->next < batches->end) {
            size_t place = batches->next++;
            lua_pushinteger(L, batches->draining->index + (lua_Integer)place);
            if (push_item_outcome(L, map, place)) {
                return true;
            }
            lua_pop(L, 1);
        }
        if (batches->draining) {
            map_end_output(batches->draining);
        }
        release_job(&batches->draining);
        struct list *refused = list_pop(&batches->refused);
        if (!refused) {
            return false;
        }
        batches_begin_draining(L, map, job_of(CONTAINER_OF(refused, struct task, link)));
    }
}

lua_Integer batches_take_numbers(lua_State *L, struct map *map, int results)
{
    struct batches *batches = &map->batches;
    const struct job *job = batches->draining;
    size_t place = batches->next;
    while (job && place < batches->finished && !job->batch->slots[place].failure &&
           batch_push_number(L, &job->batch->slots[place].value)) {
        lua_rawseti(L, results, job->index + (lua_Integer)place++);
    }
    size_t count = place - batches->next;
    batches->next = place;
    return (lua_Integer)count;
}
