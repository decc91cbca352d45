#include "bind/bind.h"

#include "state/arena.h"
#include "value/depot.h"
#include "value/error.h"
#include "value/module_index.h"

static const char anchor_key;

/* Older than every handle, so it runs after theirs. */
static int finalize(lua_State *L)
{
    struct anchor *anchor = lua_touserdata(L, 1);
    depot_close(L);
    if (anchor->domain) {
        domain_finish(anchor->domain);
        domain_report_unread(anchor->domain);
        if (anchor->finished) {
            anchor->finished(anchor->domain);
        }
        domain_dissolve(anchor->domain);
        anchor->domain = NULL;
    }
    return 0;
}

static struct anchor *find(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &anchor_key);
    struct anchor *anchor = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return anchor;
}

static struct anchor *create(lua_State *L)
{
    module_index_push(L);
    lua_pop(L, 1);
    struct anchor *anchor = lua_newuserdatauv(L, sizeof *anchor, 0);
    *anchor = (struct anchor){0};
    lua_createtable(L, 0, 1);
    lua_pushcfunction(L, finalize);
    lua_setfield(L, -2, "__gc");
    lua_setmetatable(L, -2);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &anchor_key);
    return anchor;
}

bool is_task_state(lua_State *L)
{
    return lua_getallocf(L, NULL) == arena_allocate;
}

struct anchor *anchor_ensure(lua_State *L)
{
    if (is_task_state(L)) {
        return NULL;
    }
    luaL_checkversion(L);
    depot_get(L);
    struct anchor *anchor = find(L);
    anchor = anchor ? anchor : create(L);
    if (anchor->domain && !domain_inherited(anchor->domain)) {
        return anchor;
    }
    struct domain *domain = domain_create();
    if (!domain) {
        error_raise_memory(L);
    }
    if (anchor->domain) {
        *domain_environment(domain) = *domain_environment(anchor->domain);
        domain_dissolve(anchor->domain);
    }
    anchor->domain = domain;
    return anchor;
}

struct domain *anchor_domain(lua_State *L, struct setup *setup)
{
    const struct anchor *anchor = anchor_ensure(L);
    if (anchor) {
        *setup = anchor->setup;
        return anchor->domain;
    }
    const struct task *task = thread_task();
    if (!task) {
        error_raise(L, OUTCOME_CLOSED, "tidepool cannot be used: this Lua state is closing");
    }
    *setup = recipe_of(task->pool)->setup;
    return pool_domain(task->pool);
}
