/* Between option tables and the pool's structs. lua/tidepool/options.lua has checked each value. */
#include "bind/bind.h"

#include "tidepool.h"
#include "value/error.h"

#include <math.h>

static const char *const growth_names[] = {"idle_first", "spawn_first", "queue_first", NULL};
static const char *const on_full_names[] = {"block",       "reject",   "caller",
                                            "drop_oldest", "drop_new", NULL};

/* The options are on top of the stack. Each reader leaves `value` alone if the field is absent. */
static bool has_field(lua_State *L, const char *name)
{
    if (lua_getfield(L, -1, name) != LUA_TNIL) {
        return true;
    }
    lua_pop(L, 1);
    return false;
}

static bool read_count(lua_State *L, const char *name, size_t *value)
{
    bool present = has_field(L, name);
    if (present) {
        int is_integer;
        lua_Integer count = lua_tointegerx(L, -1, &is_integer);
        *value = is_integer ? (size_t)count : UNLIMITED;
        lua_pop(L, 1);
    }
    return present;
}

static bool read_integer(lua_State *L, const char *name, int64_t *value)
{
    bool present = has_field(L, name);
    if (present) {
        int is_integer;
        lua_Integer integer = lua_tointegerx(L, -1, &is_integer);
        *value = is_integer ? integer : INT64_MAX;
        lua_pop(L, 1);
    }
    return present;
}

static bool read_span(lua_State *L, const char *name, int64_t *value)
{
    bool present = has_field(L, name);
    if (present) {
        *value = span_from_seconds(lua_tonumber(L, -1));
        lua_pop(L, 1);
    }
    return present;
}

static unsigned read_choice(lua_State *L, const char *name, const char *const *names,
                            unsigned value)
{
    if (has_field(L, name)) {
        value = (unsigned)luaL_checkoption(L, -1, NULL, names);
        lua_pop(L, 1);
    }
    return value;
}

static bool read_flag(lua_State *L, const char *name)
{
    lua_getfield(L, -1, name);
    bool value = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return value;
}

static void read_task_settings(lua_State *L, struct task_settings *settings)
{
    settings->given =
        (read_span(L, "timeout", &settings->timeout) ? SETTING_TIMEOUT : 0U) |
        (read_count(L, "memory_limit", &settings->memory_limit) ? SETTING_MEMORY_LIMIT : 0U) |
        (read_integer(L, "priority", &settings->priority) ? SETTING_PRIORITY : 0U) |
        (read_integer(L, "retries", &settings->retries) ? SETTING_RETRIES : 0U) |
        (read_span(L, "retry_delay", &settings->retry_delay) ? SETTING_RETRY_DELAY : 0U);
}

static void read_settings(lua_State *L, struct pool_settings *settings, bool is_new)
{
    struct limits *limits = &settings->limits;
    read_count(L, "min_workers", &limits->min_workers);
    bool has_cap = read_count(L, "max_workers", &limits->max_workers);
    read_count(L, "queue_limit", &limits->queue_limit);
    read_span(L, "keep_alive", &limits->keep_alive);
    limits->growth = read_choice(L, "growth", growth_names, limits->growth);
    limits->on_full = read_choice(L, "on_full", on_full_names, limits->on_full);
    read_task_settings(L, &settings->defaults);
    if (limits->min_workers <= limits->max_workers) {
        return;
    }
    /* A script must not work or fail by the number of processors. */
    if (is_new && !has_cap) {
        limits->max_workers = limits->min_workers;
        return;
    }
    complain(L, "option 'min_workers' (%I) must not be above 'max_workers' (%I)",
             (lua_Integer)limits->min_workers, (lua_Integer)limits->max_workers);
}

static void release_recipe(void *recipe)
{
    recipe_destroy(recipe);
}

int core_create(lua_State *L)
{
    static const struct handle_type recipe_type = {"tidepool.recipe", .release = release_recipe};
    check_not_sandboxed(L, "making a pool");
    struct pool_settings settings = pool_default_settings();
    read_settings(L, &settings, true);
    bool reuse_state = read_flag(L, "reuse_state");
    bool sandbox = read_flag(L, "sandbox");
    lua_getfield(L, 1, "name");
    const char *name = lua_tostring(L, -1);

    struct setup setup;
    struct domain *domain = anchor_domain(L, &setup);
    struct handle *unfinished = handle_new(L, &recipe_type);
    struct recipe *recipe = handle_hold(L, unfinished, recipe_create(luaopen_tidepool, setup));
    recipe->reuse_state = reuse_state;
    recipe->sandbox = sandbox;
    if (lua_getfield(L, 1, "init") != LUA_TNIL) {
        struct sending sending = {"init", "sent to a task", .to_sandbox = sandbox};
        parcel_pack(L, 1, &sending, &recipe->init);
    }
    struct handle *handle = handle_new(L, &pool_type);
    handle_hold(L, handle, pool_create(domain, name, &settings, &recipe->keeper));
    unfinished->claim->object = NULL; /* it is the pool's now */
    return 1;
}

int core_configure(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    struct pool_settings settings;
    do {
        settings = pool_settings(pool);
        read_settings(L, &settings, false);
    } while (!pool_configure(pool, &settings));
    return 0;
}

int core_request(lua_State *L)
{
    struct task_request request = {.fixed_delay = read_flag(L, "fixed_delay")};
    read_task_settings(L, &request.settings);
    if (!request.settings.given && !request.fixed_delay && !read_flag(L, "name")) {
        return 0;
    }
    struct task_request *kept = lua_newuserdatauv(L, sizeof request, 1);
    lua_getfield(L, 1, "name");
    request.name = lua_tostring(L, -1);
    lua_setiuservalue(L, -2, 1);
    *kept = request;
    return 1;
}

const struct task_request *to_request(lua_State *L, int index)
{
    return lua_touserdata(L, index);
}

static void push_count(lua_State *L, size_t count)
{
    if (count == UNLIMITED) {
        lua_pushnumber(L, HUGE_VAL);
    } else {
        lua_pushinteger(L, (lua_Integer)count);
    }
}

int core_capacity(lua_State *L)
{
    struct limits limits = pool_settings(check_pool(L, 1)).limits;
    push_count(L, limits.max_workers);
    push_count(L, limits.queue_limit);
    return 2;
}

static void write_count(lua_State *L, const char *name, size_t count)
{
    push_count(L, count);
    lua_setfield(L, -2, name);
}

static void write_span(lua_State *L, const char *name, int64_t span)
{
    if (span % SECOND == 0) {
        lua_pushinteger(L, span / SECOND);
    } else {
        lua_pushnumber(L, span_to_seconds(span));
    }
    lua_setfield(L, -2, name);
}

static void write_string(lua_State *L, const char *name, const char *text)
{
    lua_pushstring(L, text);
    lua_setfield(L, -2, name);
}

static void write_flag(lua_State *L, const char *name, bool flag)
{
    lua_pushboolean(L, flag);
    lua_setfield(L, -2, name);
}

int pool_options(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    const struct recipe *recipe = recipe_of(pool);
    struct pool_settings settings = pool_settings(pool);
    const struct limits *limits = &settings.limits;
    const struct task_settings *defaults = &settings.defaults;
    lua_createtable(L, 0, 16);
    write_string(L, "name", pool_name(pool));
    write_count(L, "min_workers", limits->min_workers);
    write_count(L, "max_workers", limits->max_workers);
    write_count(L, "queue_limit", limits->queue_limit);
    write_span(L, "keep_alive", limits->keep_alive);
    write_string(L, "growth", growth_names[limits->growth]);
    write_string(L, "on_full", on_full_names[limits->on_full]);
    write_flag(L, "reuse_state", recipe->reuse_state);
    write_flag(L, "sandbox", recipe->sandbox);
    write_span(L, "timeout", defaults->timeout);
    write_count(L, "memory_limit", defaults->memory_limit);
    write_count(L, "retries",
                defaults->retries == INT64_MAX ? UNLIMITED : (size_t)defaults->retries);
    write_span(L, "retry_delay", defaults->retry_delay);
    lua_pushinteger(L, defaults->priority);
    lua_setfield(L, -2, "priority");
    if (parcel_unpack(L, &recipe->init, false) > 0) {
        lua_setfield(L, -2, "init");
    }
    return 1;
}
