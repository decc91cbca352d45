/* pool:tasks and tidepool.current. */
#include "bind/bind.h"

#include "backend/listing.h"
#include "value/error.h"

enum { USUAL_LIMIT = 100 };

static void set_text(lua_State *L, const char *field, const char *text)
{
    if (text && *text) {
        lua_pushstring(L, text);
        lua_setfield(L, -2, field);
    }
}

static void push_description(lua_State *L, const struct task *task, int64_t attempt, int64_t index)
{
    lua_createtable(L, 0, 7);
    lua_pushstring(L, task_name(task));
    lua_setfield(L, -2, "name");
    lua_pushinteger(L, attempt);
    lua_setfield(L, -2, "attempt");
    if (index > 0) {
        lua_pushinteger(L, index);
        lua_setfield(L, -2, "index");
    }
}

/* (list, status) */
static int push_list(lua_State *L)
{
    const struct buffer *list = lua_touserdata(L, 1);
    const struct listed_task *entries = (const struct listed_task *)list->data;
    int64_t now = clock_now();
    if (list->failed) {
        error_raise_memory(L);
    }
    lua_newtable(L);
    for (size_t i = 0; i < list->size / sizeof *entries; i++) {
        const struct listed_task *entry = &entries[i];
        push_description(L, entry->task, entry->attempt, entry->index);
        set_text(L, "status", lua_tostring(L, 2));
        lua_pushnumber(L, span_to_seconds(time_max(now - entry->since, 0)));
        lua_setfield(L, -2, "elapsed");
        set_text(L, "traceback", entry->sighting ? entry->sighting->traceback : NULL);
        set_text(L, "waiting_for", listed_wait(entry));
        lua_rawseti(L, -2, (lua_Integer)i + 1);
    }
    return 1;
}

int pool_method_tasks(lua_State *L)
{
    static const char *const names[] = {"running", "queued",    "scheduled", "done",
                                        "failed",  "cancelled", NULL};
    static const enum task_status statuses[] = {TASK_RUNNING, TASK_QUEUED, TASK_SCHEDULED};
    struct pool *pool = check_pool(L, 1);
    int choice = luaL_checkoption(L, 2, "running", names);
    lua_Number limit = luaL_optnumber(L, 3, USUAL_LIMIT);
    luaL_argcheck(L, limit >= 0, 3, "the limit must be 0 or more");
    size_t most = limit < 1e9 ? (size_t)limit : 1000000000;
    if (choice >= (int)(sizeof statuses / sizeof *statuses)) {
        raise_unsupported(L, "listing tasks that have ended", "on a pool", "it keeps none",
                          "their futures, or on_error,");
    }
    struct buffer list = {0};
    lua_pushcfunction(L, push_list);
    lua_pushlightuserdata(L, &list);
    lua_pushstring(L, names[choice]);
    if (is_inline(pool) && statuses[choice] != TASK_QUEUED) {
        /* To the scheduler, a task that runs inline only waits. */
        listing_make(pool, TASK_SCHEDULED, statuses[choice] == TASK_RUNNING ? most : 0, &list);
    } else {
        listing_make(pool, statuses[choice], most, &list);
    }
    int status = lua_pcall(L, 2, 1, 0);
    listing_free(&list);
    return status == LUA_OK ? 1 : lua_error(L);
}

int module_current(lua_State *L)
{
    const struct job *job = inline_running();
    struct task *task = current_task();
    if (!job && task && task->kind->runs_lua) {
        job = job_of(task);
    }
    if (!job) {
        lua_pushnil(L);
        return 1;
    }
    push_description(L, &job->task, task_attempt(&job->task), job_index(job));
    if (job->id) {
        lua_pushlstring(L, job->id->bytes, job->id->size);
        lua_setfield(L, -2, "id");
    }
    return 1;
}
