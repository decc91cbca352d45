/* Every option that Lua takes, and the way between option tables and the pool's structs. */
#include "bind/bind.h"

#include "base/words.h"
#include "value/shared.h"

#include <math.h>

enum rule {
    /* Those of exec/options.h. */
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
    RULE_ON_FULL,
    /* Those that are read where they are used. */
    RULE_POSITIVE_COUNT,
    RULE_NAME,
    RULE_FLAG,
    RULE_REUSE,
    RULE_ISOLATION,
    RULE_KEY,
    RULE_TEXT,
    RULE_TABLE,
    RULE_FUNCTION,
    RULE_CALLABLE,
    RULE_FLAG_OR_FUNCTION
};

/* The calls that take an option. */
enum { POOL_NEW = 1, CONFIGURE = 2, WITH = 4, RUN = 8, DEFAULTS = 16, NEW = POOL_NEW | DEFAULTS };
static const char *const callers[] = {"tidepool.new", "pool:configure",    "pool:with",
                                      "tidepool.run", "tidepool.defaults", NULL};

const char *const isolation_names[] = {"state", "process", "none", NULL};

struct option {
    const char *name;
    enum rule rule;
    unsigned callers;
    size_t offset; /* in struct pool_settings */
    unsigned bit;  /* in `given`, for a task's */
};

#define LIMIT_ROW(name, rule, initial)                                                             \
    {#name, RULE_##rule, NEW | CONFIGURE, offsetof(struct pool_settings, limits.name)},
#define TASK_ROW(name, rule, initial)                                                              \
    {#name, RULE_##rule, NEW | CONFIGURE | WITH, offsetof(struct pool_settings, defaults.name),    \
     1U << OPTION_##name},

// clang-format off
static const struct option options[] = {
    {"name", RULE_NAME, NEW | WITH},
    {"init", RULE_FUNCTION, NEW},
    {"reuse_state", RULE_REUSE, NEW},
    {"sandbox", RULE_FLAG, NEW},
    {"isolation", RULE_ISOLATION, NEW},
    {"on_error", RULE_CALLABLE, NEW},
    {"retry_if", RULE_CALLABLE, NEW | WITH},
    {"key", RULE_KEY, WITH},
    {"keep_going", RULE_FLAG, WITH},
    {"ordered", RULE_FLAG, WITH},
    {"window", RULE_POSITIVE_COUNT, WITH},
    {"progress", RULE_FLAG_OR_FUNCTION, WITH},
    {"fixed_delay", RULE_FLAG, WITH},
    {"input", RULE_TEXT, RUN},
    {"cwd", RULE_NAME, RUN},
    {"env", RULE_TABLE, RUN},
    LIMIT_OPTIONS(LIMIT_ROW)
    TASK_OPTIONS(TASK_ROW)
    {NULL}};
// clang-format on

static bool is_a_setting(const struct option *option)
{
    return option->rule < RULE_POSITIVE_COUNT;
}

static const char *const *choices_of(enum rule rule)
{
    static const char *const growth[] = {"idle_first", "spawn_first", "queue_first", NULL};
    static const char *const on_full[] = {"block",       "reject",   "caller",
                                          "drop_oldest", "drop_new", NULL};
    return rule == RULE_GROWTH ? growth : rule == RULE_ON_FULL ? on_full : isolation_names;
}

static const char *check_choice(lua_State *L, int index, const char *const *choices)
{
    lua_pushliteral(L, "one of ");
    for (int i = 0; choices[i]; i++) {
        lua_pushstring(L, choices[i]);
        if (lua_rawequal(L, -1, index)) {
            return NULL;
        }
        lua_pop(L, 1);
        lua_pushfstring(L, "%s\"%s\"", i > 0 ? ", " : "", choices[i]);
        lua_concat(L, 2);
    }
    return lua_tostring(L, -1);
}

/* NULL if the value follows the rule, and otherwise what it must be. */
static const char *check_value(lua_State *L, int index, enum rule rule)
{
    int type = lua_type(L, index);
    lua_Number number = type == LUA_TNUMBER ? lua_tonumber(L, index) : NAN;
    int is_whole = false;
    if (type == LUA_TNUMBER) {
        lua_tointegerx(L, index, &is_whole);
    }
    bool is_limit = is_whole || number == HUGE_VAL;
    switch (rule) {
    case RULE_COUNT:
        return is_whole && number >= 0 ? NULL : "a whole number, 0 or more";
    case RULE_POSITIVE_COUNT:
        return is_whole && number >= 1 ? NULL : "a whole number, 1 or more";
    case RULE_LIMIT:
    case RULE_REPEATS:
        return is_limit && number >= 0 ? NULL : "a whole number, 0 or more, or math.huge";
    case RULE_POSITIVE_LIMIT:
        return is_limit && number >= 1 ? NULL : "a whole number, 1 or more, or math.huge";
    case RULE_SPAN:
        return number >= 0 ? NULL : "a number of seconds, 0 or more";
    case RULE_POSITIVE_SPAN:
        return number > 0 ? NULL : "a number of seconds, more than 0";
    case RULE_RATE:
        return number > 0 ? NULL : "a number of starts in a second, more than 0";
    case RULE_FRACTION:
        return number >= 0 && number <= 1 ? NULL : "a number from 0 to 1";
    case RULE_KEY:
        return type == LUA_TSTRING || type == LUA_TFUNCTION || !isnan(number)
                   ? NULL
                   : "a string or a number, or for a map a function";
    case RULE_TEXT:
        return type == LUA_TSTRING ? NULL : "a string";
    case RULE_TABLE:
        return type == LUA_TTABLE || shared_is(L, index) ? NULL : "a table";
    case RULE_CALLABLE:
        return type == LUA_TFUNCTION || luaL_getmetafield(L, index, "__call") ? NULL : "a function";
    case RULE_INTEGER:
        return is_whole ? NULL : "a whole number";
    case RULE_NAME:
        return type == LUA_TSTRING && strlen(lua_tostring(L, index)) == lua_rawlen(L, index)
                   ? NULL
                   : "a string with no zero byte";
    case RULE_FLAG:
        return type == LUA_TBOOLEAN ? NULL : "true or false";
    case RULE_REUSE:
        return type == LUA_TBOOLEAN ||
                       !check_choice(L, index, (const char *[]){"until_error", NULL})
                   ? NULL
                   : "true or false, or \"until_error\"";
    case RULE_FUNCTION:
        return type == LUA_TFUNCTION ? NULL : "a function";
    case RULE_FLAG_OR_FUNCTION:
        return type == LUA_TBOOLEAN || type == LUA_TFUNCTION ? NULL : "true, false or a function";
    default:
        return check_choice(L, index, choices_of(rule));
    }
}

static unsigned check_caller(lua_State *L)
{
    return 1U << luaL_checkoption(L, 1, NULL, callers);
}

/* (caller, name, value) Returns nothing, or "unknown", or "place" and the call that takes it, or
 * "value" and what that must be. */
int core_check_option(lua_State *L)
{
    unsigned caller = check_caller(L);
    const char *name = check_value(L, 2, RULE_NAME) ? "" : lua_tostring(L, 2);
    const struct option *option = options;
    while (option->name && strcmp(option->name, name) != 0) {
        option++;
    }
    if (!option->name) {
        lua_pushliteral(L, "unknown");
        return 1;
    }
    bool is_in_place = option->callers & caller;
    const char *detail =
        is_in_place ? check_value(L, 3, option->rule) : callers[__builtin_ctz(option->callers)];
    lua_pushstring(L, is_in_place ? "value" : "place");
    lua_pushstring(L, detail);
    return detail ? 2 : 0;
}

int core_option_names(lua_State *L)
{
    unsigned caller = check_caller(L);
    lua_newtable(L);
    for (const struct option *option = options; option->name; option++) {
        if (option->callers & caller) {
            lua_pushstring(L, option->name);
            lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
        }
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
    for (const struct option *option = options; option->name; option++, lua_pop(L, 1)) {
        if (lua_getfield(L, index, option->name) != LUA_TNIL && is_a_setting(option)) {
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

/* Programs compare the whole table, so an option that 0.1.0 lacked is listed only if it is not at
 * its default. It can be read all the same. Pops the value; the table is beneath its __index. */
static void set_option(lua_State *L, const char *name, bool is_default)
{
    static const char *const later[] = {"rate",         "max_tasks", "max_retry_delay",
                                        "retry_jitter", "isolation", NULL};
    lua_setfield(L, is_default && is_among(name, later) ? -2 : -3, name);
}

int pool_options(lua_State *L)
{
    struct pool *pool = check_pool(L, 1);
    const struct state_config *config = state_config_of(pool);
    struct pool_settings settings = pool_settings(pool);
    const struct pool_settings defaults = {{LIMIT_OPTIONS(OPTION_DEFAULT)}, PLAIN_SETTINGS};
    lua_newtable(L);
    lua_newtable(L);
    for (const struct option *option = options; option->name; option++) {
        if (is_a_setting(option)) {
            push_value(L, option->rule, (const char *)&settings + option->offset);
            push_value(L, option->rule, (const char *)&defaults + option->offset);
            bool is_default = lua_rawequal(L, -1, -2);
            lua_pop(L, 1);
            set_option(L, option->name, is_default);
        }
    }
    lua_pushstring(L, isolation_names[backend_of(pool)->isolation]);
    set_option(L, "isolation", backend_of(pool)->isolation == ISOLATION_STATE);
    lua_createtable(L, 0, 1);
    lua_insert(L, -2);
    lua_setfield(L, -2, "__index");
    lua_setmetatable(L, -2);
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
