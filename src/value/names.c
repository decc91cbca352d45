#include "value/names.h"

#include "value/depot.h"
#include "value/error.h"
#include "value/paths.h"

#include <lauxlib.h>

enum { MAX_PARTS = 3 };

struct name {
    const char *parts[MAX_PARTS];
    int length;
};

struct search {
    lua_State *L;
    int target;
    const void *address;
    bool is_c_function;
    int max_length;
    struct name current;
    struct name best;
};

static bool is_among(const char *word, const char *const *words)
{
    while (*words && strcmp(word, *words) != 0) {
        words++;
    }
    return *words != NULL;
}

bool name_is_standard(const char *name)
{
    static const char *const modules[] = {"_G",    "coroutine", "debug",    "io",
                                          "math",  "os",        "package",  "string",
                                          "table", "utf8",      "tidepool", NULL};
    return is_among(name, modules);
}

static bool is_globals(const char *module)
{
    return strcmp(module, LUA_GNAME) == 0;
}

static void mark(lua_State *L, struct seen *seen, enum mark how)
{
    struct sighting *sighting = seen_at(seen, lua_topointer(L, -1));
    if (!sighting) {
        error_raise_memory(L);
    }
    if (sighting->mark == MARK_NEW) {
        sighting->mark = how & 7U;
    }
}

void names_mark(lua_State *L, struct seen *seen, bool fields)
{
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        int type = lua_type(L, -1);
        if (!fields && (type == LUA_TTABLE || type == LUA_TUSERDATA)) {
            mark(L, seen, MARK_MODULE);
        } else if (fields && type == LUA_TTABLE) {
            for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
                if (lua_istable(L, -1)) {
                    mark(L, seen, MARK_FIELD);
                }
            }
        }
    }
    lua_pop(L, 1);
}

/* Of several names for one value, the one that the other side is surest to have ranks lowest. */
static size_t rank(const struct name *name)
{
    static const char *const base_functions[] = {
        "assert",   "collectgarbage", "dofile",  "error",  "getmetatable", "ipairs",   "load",
        "loadfile", "next",           "pairs",   "pcall",  "print",        "rawequal", "rawget",
        "rawlen",   "rawset",         "require", "select", "setmetatable", "tonumber", "tostring",
        "type",     "warn",           "xpcall",  NULL};
    if (is_globals(name->parts[0])) {
        return name->length == 2 && is_among(name->parts[1], base_functions) ? 0 : SIZE_MAX;
    }
    size_t depth = (size_t)name->length;
    return name_is_standard(name->parts[0]) ? depth : (depth << 16) + strlen(name->parts[0]);
}

static bool is_better(const struct name *one, const struct name *other)
{
    if (other->length == 0 || rank(one) != rank(other)) {
        return other->length == 0 || rank(one) < rank(other);
    }
    int order = 0;
    for (int i = 0; order == 0 && i < one->length && i < other->length; i++) {
        order = strcmp(one->parts[i], other->parts[i]);
    }
    return order < 0;
}

/* The table on top of the stack is the last part of `current`. */
static bool is_worth_entering(const struct search *search)
{
    lua_State *L = search->L;
    const struct name *name = &search->current;
    if (name->length == 1) {
        return search->is_c_function || !is_globals(name->parts[0]);
    }
    if (is_globals(name->parts[0]) || strcmp(name->parts[0], "package") == 0) {
        return false;
    }
    lua_pushliteral(L, "__index");
    bool is_class = lua_rawget(L, -2) != LUA_TNIL;
    lua_pop(L, 1);
    return is_class || search->is_c_function;
}

/* Nothing here runs the collector, so the keys stay where they are. */
static void search_table(struct search *search)
{
    lua_State *L = search->L;
    struct name *current = &search->current;
    current->length++;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        bool found = lua_topointer(L, -1) == search->address && lua_rawequal(L, -1, search->target);
        bool may_enter = current->length < search->max_length && lua_istable(L, -1);
        if ((!found && !may_enter) || lua_type(L, -2) != LUA_TSTRING) {
            continue;
        }
        current->parts[current->length - 1] = lua_tostring(L, -2);
        if (found && is_better(current, &search->best)) {
            search->best = *current;
        } else if (!found && is_worth_entering(search)) {
            search_table(search);
        }
    }
    current->length--;
}

bool name_recall(lua_State *L, int index)
{
    depot_push(L);
    lua_getiuservalue(L, -1, DEPOT_NAMES);
    lua_pushvalue(L, index);
    bool known = lua_rawget(L, -2) == LUA_TSTRING;
    lua_replace(L, -3);
    lua_pop(L, known ? 1 : 2);
    return known;
}

bool name_search(lua_State *L, int index)
{
    struct search search = {.L = L,
                            .target = index,
                            .address = lua_topointer(L, index),
                            .is_c_function = lua_iscfunction(L, index),
                            .max_length = lua_isfunction(L, index) ? MAX_PARTS : 2};
    error_need_stack(L, LUA_MINSTACK);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    search_table(&search);
    lua_pop(L, 1);
    if (search.best.length == 0) {
        return false;
    }
    luaL_Buffer name;
    luaL_buffinit(L, &name);
    for (int i = 0; i < search.best.length; i++) {
        luaL_addlstring(&name, search.best.parts[i], strlen(search.best.parts[i]) + 1);
    }
    luaL_pushresult(&name);
    depot_push(L);
    lua_getiuservalue(L, -1, DEPOT_NAMES);
    lua_pushvalue(L, index);
    lua_pushvalue(L, -4);
    lua_rawset(L, -3);
    lua_pop(L, 2);
    return true;
}

struct lookup {
    const char *name;
    size_t size;
    const struct blob *paths;
};

static int look_up(lua_State *L)
{
    const struct lookup *lookup = lua_touserdata(L, 1);
    const char *module = lookup->name;
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_getfield(L, -1, module);
    if (!lua_toboolean(L, -1)) {
        paths_require(L, module, lookup->paths);
    }
    const char *end = module + lookup->size;
    for (const char *key = module + strlen(module) + 1; key < end; key += strlen(key) + 1) {
        if (lua_isboolean(L, -1) || lua_getfield(L, -1, key) == LUA_TNIL) {
            lua_pushfstring(L,
                            "module '%s' has no '%s' there (a sandbox leaves some out, and what a "
                            "script adds to a module does not travel)",
                            module, key);
            return lua_error(L);
        }
    }
    return 1;
}

void name_resolve(lua_State *L, const char *name, size_t size, const struct blob *paths)
{
    struct lookup lookup = {name, size, paths};
    lua_pushcfunction(L, look_up);
    lua_pushlightuserdata(L, &lookup);
    int status = lua_pcall(L, 1, 1, 0);
    if (status == LUA_ERRMEM) {
        lua_error(L);
    }
    if (status != LUA_OK) {
        const char *reason = error_push_text(L, -1);
        luaL_Buffer dotted;
        luaL_buffinit(L, &dotted);
        for (size_t i = 0; i + 1 < size; i++) {
            luaL_addchar(&dotted, name[i] ? name[i] : '.');
        }
        luaL_pushresult(&dotted);
        error_raise(L, OUTCOME_TRANSFER, "'%s' travels by name, and the other side lacks it: %s",
                    lua_tostring(L, -1), reason);
    }
}
