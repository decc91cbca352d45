/* The way between option tables, which lua/tidepool/options.lua has checked, and a pool's structs.
 */
#include "bind/bind.h"

#include <math.h>

/* How those of pool/options.h are kept. read_value and push_value go by this order. */
enum rule {
    RULE_COUNT,
    RULE_LIMIT,
    RULE_POSITIVE_LIMIT,
    RULE_SPAN,
    RULE_POSITIVE_SPAN,
    RULE_INTEGER,
    RULE_REPEATS,
    RULE_RATE,
    RULE_FRACTION,
    RULE_GROWTH,
    RULE_ON_FULL
};

const char *const isolation_names[] = {"state", "process", "none", NULL};
static const char *const growth_names[] = {"idle_first", "spawn_first", "queue_first", NULL};
static const char *const on_full_names[] = {"block",       "reject",   "caller",
                                            "drop_oldest", "drop_new", NULL};

struct option {
    const char *name, *rule_name;
    enum rule rule;
    unsigned offset; /* in struct pool_settings */
    unsigned bit;    /* in `given`, for a task's */
};

#define LIMIT_ROW(name, rule, initial)                                                             \
    {#name, #rule, RULE_##rule, offsetof(struct pool_settings, limits.name)},
#define TASK_ROW(name, rule, initial)                                                              \
    {#name, #rule, RULE_##rule, offsetof(struct pool_settings, defaults.name), 1U << OPTION_##name},

static const struct option options[] = {LIMIT_OPTIONS(LIMIT_ROW) TASK_OPTIONS(TASK_ROW){NULL}};

static const char *const *choices_of(enum rule rule)
{
    return rule == RULE_GROWTH ? growth_names : on_full_names;
}

int core_choices(lua_State *L)
{
    static const char *const *const lists[] = {growth_names, on_full_names, isolation_names};
    const char *const *choices = lists[luaL_checkoption(
        L, 1, NULL, (const char *[]){"growth", "on_full", "isolation", NULL})];
    lua_newtable(L);
    for (int i = 0; choices[i]; i++) {
        lua_pushstring(L, choices[i]);
        lua_rawseti(L, -2, i + 1);
    }
    return 1;
}

int core_settings(lua_State *L)
{
    lua_newtable(L);
    for (const struct option *option = options; option->name; option++) {
        lua_createtable(L, 0, 3);
        lua_pushstring(L, option->name);
        lua_setfield(L, -2, "name");
        lua_pushstring(L, option->rule_name);
        lua_setfield(L, -2, "rule");
        lua_pushboolean(L, option->bit != 0);
        lua_setfield(L, -2, "is_for_tasks");
        lua_rawseti(L, -2, option - options + 1);
    }
    return 1;
}

/* From the top of the stack. */
static void read_value(lua_State *L, enum rule rule, void *field)
{
    int is_integer;
    lua_Integer integer = lua_tointegerx(L, -1, &is_integer);
    if (rule <= RULE_POSITIVE_LIMIT) {
        *(size_t *)field =
            is_integer && (lua_Unsigned)integer < UNLIMITED ? (size_t)integer : UNLIMITED;
    } else if (rule <= RULE_POSITIVE_SPAN) {
        *(int64_t *)field = span_from_seconds(lua_tonumber(L, -1));
    } else if (rule <= RULE_REPEATS) {
        *(int64_t *)field = is_integer ? integer : INT64_MAX;
    } else if (rule <= RULE_FRACTION) {
        *(double *)field = lua_tonumber(L, -1);
    } else {
        *(unsigned *)field = (unsigned)luaL_checkoption(L, -1, NULL, choices_of(rule));
    }
}

static void push_count(lua_State *L, lua_Integer count, bool is_endless)
{
    if (is_endless) {
        lua_pushnumber(L, HUGE_VAL);
    } else {
        lua_pushinteger(L, count);
    }
}

static void push_value(lua_State *L, enum rule rule, const void *field)
{
    const size_t *count = field;
    const int64_t *integer = field;
    if (rule <= RULE_POSITIVE_LIMIT) {
        push_count(L, (lua_Integer)*count, *count == UNLIMITED);
    } else if (rule <= RULE_POSITIVE_SPAN && *integer % SECOND == 0) {
        lua_pushinteger(L, *integer / SECOND);
    } else if (rule <= RULE_POSITIVE_SPAN) {
        lua_pushnumber(L, span_to_seconds(*integer));
    } else if (rule <= RULE_REPEATS) {
        push_count(L, *integer, rule == RULE_REPEATS && *integer == INT64_MAX);
    } else if (rule <= RULE_FRACTION) {
        int is_whole;
        lua_pushnumber(L, *(const double *)field);
        lua_Integer whole = lua_tointegerx(L, -1, &is_whole);
        if (is_whole) {
            lua_pop(L, 1);
            lua_pushinteger(L, whole);
        }
    } else {
        lua_pushstring(L, choices_of(rule)[*(const unsigned *)field]);
    }
}

bool read_flag(lua_State *L, int index, const char *name)
{
    lua_getfield(L, index, name);
    bool value = lua_toboolean(L, -1);
    lua_pop(L, 1);
    return value;
}

void read_settings(lua_State *L, int index, struct pool_settings *settings, bool is_new)
{
    NOTE_STACK(L);
    for (const struct option *option = options; option->name; option++, lua_pop(L, 1)) {
        if (lua_getfield(L, index, option->name) != LUA_TNIL) {
            read_value(L, option->rule, (char *)settings + option->offset);
            settings->defaults.given |= option->bit;
        }
    }
    struct limits *limits = &settings->limits;
    /* A script must not work or fail by the number of processors. */
    if (limits->min_workers > limits->max_workers && is_new &&
        !read_flag(L, index, "max_workers")) {
        limits->max_workers = limits->min_workers;
    }
    if (limits->min_workers > limits->max_workers) {
        raise_at_caller(L, "option 'min_workers' (%I) must not be above 'max_workers' (%I)",
                        (lua_Integer)limits->min_workers, (lua_Integer)limits->max_workers);
    }
    ASSERT_STACK(L, 0);
}

int core_configure(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    struct pool_settings settings;
    enum admission admission;
    do {
        settings = pool_settings(pool);
        read_settings(L, 2, &settings, false);
    } while (!pool_configure(pool, &settings, &admission));
    if (admission != ADMITTED) {
        push_refusal(L, pool, admission);
        return lua_error(L);
    }
    return 0;
}

int pool_options(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    const struct state_config *config = state_config_of(pool);
    struct pool_settings settings = pool_settings(pool);
    lua_createtable(L, 0, sizeof options / sizeof *options + 6);
    for (const struct option *option = options; option->name; option++) {
        push_value(L, option->rule, (const char *)&settings + option->offset);
        lua_setfield(L, -2, option->name);
    }
    lua_pushstring(L, isolation_names[backend_of(pool)->isolation]);
    lua_setfield(L, -2, "isolation");
    lua_pushstring(L, pool_config(pool)->name);
    lua_setfield(L, -2, "name");
    if (config->discards_on_error) {
        lua_pushliteral(L, "until_error");
    } else {
        lua_pushboolean(L, config->reuse_state);
    }
    lua_setfield(L, -2, "reuse_state");
    lua_pushboolean(L, config->sandbox);
    lua_setfield(L, -2, "sandbox");
    struct failure_handler *handlers[] = {backend_of(pool)->on_error, backend_of(pool)->retry_if};
    for (int role = 0; role < 2; role++) {
        if (handlers[role]) {
            parcel_unpack(L, &callback_of(handlers[role])->function->function, false);
            lua_setfield(L, -2, callback_role_names[role]);
        }
    }
    if (parcel_unpack(L, &config->init, false) > 0) {
        lua_setfield(L, -2, "init");
    }
    return 1;
}
