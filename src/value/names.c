#include "value/names.h"

#include "base/words.h"
#include "value/depot.h"
#include "value/error.h"
#include "value/paths.h"

#include <lauxlib.h>

enum { MAX_PARTS = 3, MAX_NAMES = 4 };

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
    int members; /* stack index of a set that gets every Lua function met, or 0 */
    struct name current;
    struct name best[MAX_NAMES + 1]; /* in order; the last is only room for sorting */
    int found;
};

static bool name_is_standard(const char *name)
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

/* Of several names for one value, the one likeliest to be its own ranks lowest. The standard
 * modules are written in C, so a Lua function in one was put there. */
static size_t rank(const struct search *search, const struct name *name)
{
    static const char *const base_functions[] = {
        "assert",   "collectgarbage", "dofile",  "error",  "getmetatable", "ipairs",   "load",
        "loadfile", "next",           "pairs",   "pcall",  "print",        "rawequal", "rawget",
        "rawlen",   "rawset",         "require", "select", "setmetatable", "tonumber", "tostring",
        "type",     "warn",           "xpcall",  NULL};
    size_t depth = (size_t)name->length;
    if (is_globals(name->parts[0])) {
        return depth == 2 && is_among(name->parts[1], base_functions) ? MAX_PARTS + 1 : SIZE_MAX;
    }
    if (name_is_standard(name->parts[0])) {
        return search->is_c_function || depth == 1 ? depth : SIZE_MAX - 1;
    }
    return (depth << 16) + strlen(name->parts[0]);
}

static bool is_better(const struct search *search, const struct name *one, const struct name *other)
{
    if (rank(search, one) != rank(search, other)) {
        return rank(search, one) < rank(search, other);
    }
    int order = 0;
    for (int i = 0; order == 0 && i < one->length && i < other->length; i++) {
        order = strcmp(one->parts[i], other->parts[i]);
    }
    return order < 0;
}

static void note_name(struct search *search)
{
    int place = search->found;
    for (; place > 0 && is_better(search, &search->current, &search->best[place - 1]); place--) {
        search->best[place] = search->best[place - 1];
    }
    search->best[place] = search->current;
    search->found += search->found < MAX_NAMES;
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
    depot_push(L);
    lua_getiuservalue(L, -1, DEPOT_INDEX_KEY); /* pushing a new string could run the collector */
    bool is_class = lua_rawget(L, -3) != LUA_TNIL;
    lua_pop(L, 2);
    return is_class || search->is_c_function;
}

/* Nothing here runs the collector, so the keys stay where they are. */
static void search_table(struct search *search)
{
    lua_State *L = search->L;
    struct name *current = &search->current;
    current->length++;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        if (search->members && lua_isfunction(L, -1) && !lua_iscfunction(L, -1)) {
            lua_pushvalue(L, -1);
            lua_pushboolean(L, true);
            lua_rawset(L, search->members);
        }
        bool found = lua_topointer(L, -1) == search->address && lua_rawequal(L, -1, search->target);
        bool may_enter = current->length < search->max_length && lua_istable(L, -1);
        if ((!found && !may_enter) || lua_type(L, -2) != LUA_TSTRING) {
            continue;
        }
        current->parts[current->length - 1] = lua_tostring(L, -2);
        if (found) {
            note_name(search);
        } else if (is_worth_entering(search)) {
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
    if (search.found == 0) {
        return false;
    }
    luaL_Buffer names;
    luaL_buffinit(L, &names);
    for (const struct name *name = search.best; name < search.best + search.found; name++) {
        luaL_addchar(&names, (char)name->length);
        for (int i = 0; i < name->length; i++) {
            luaL_addlstring(&names, name->parts[i], strlen(name->parts[i]) + 1);
        }
    }
    luaL_pushresult(&names);
    depot_push(L);
    lua_getiuservalue(L, -1, DEPOT_NAMES);
    lua_pushvalue(L, index);
    lua_pushvalue(L, -4);
    lua_rawset(L, -3);
    lua_pop(L, 2);
    return true;
}

bool name_is_possible(lua_State *L, int index)
{
    error_need_stack(L, LUA_MINSTACK);
    struct depot *depot = depot_push(L);
    lua_getiuservalue(L, -1, DEPOT_NAMES);
    int members = lua_gettop(L);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    uint64_t digest = 0;
    for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
        digest += hash_mix((uintptr_t)lua_topointer(L, -1));
    }
    if (digest != depot->modules_indexed) {
        search_table(&(struct search){L, index, .max_length = MAX_PARTS, .members = members});
        depot->modules_indexed = digest;
    }
    lua_pushvalue(L, index);
    bool possible = lua_rawget(L, members) != LUA_TNIL;
    lua_pop(L, 4);
    return possible;
}

/* Returns where the next one starts. */
static const char *read_name(const char *bytes, struct name *name)
{
    *name = (struct name){{bytes + 1}, (unsigned char)*bytes};
    bytes++;
    for (int i = 0; i < name->length; i++, bytes += strlen(bytes) + 1) {
        name->parts[i] = bytes;
    }
    return bytes;
}

bool names_need_paths(const char *names, size_t size)
{
    struct name name;
    for (const char *next = names; next < names + size;) {
        next = read_name(next, &name);
        if (!name_is_standard(name.parts[0])) {
            return true;
        }
    }
    return false;
}

struct lookup {
    struct name name;
    const struct blob *paths;
};

static int look_up(lua_State *L)
{
    const struct lookup *lookup = lua_touserdata(L, 1);
    const char *module = lookup->name.parts[0];
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_getfield(L, -1, module);
    if (!lua_toboolean(L, -1)) {
        paths_require(L, module, lookup->paths);
    }
    for (int i = 1; i < lookup->name.length; i++) {
        const char *key = lookup->name.parts[i];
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

void name_resolve(lua_State *L, const char *names, size_t size, const struct blob *paths)
{
    int first = lua_gettop(L) + 1;
    struct lookup lookup = {.paths = paths};
    for (const char *next = names; next < names + size; lua_settop(L, first)) {
        next = read_name(next, &lookup.name);
        lua_pushcfunction(L, look_up);
        lua_pushlightuserdata(L, &lookup);
        if (error_try_call(L, 1, 1)) {
            lua_copy(L, -1, first);
            lua_settop(L, first);
            return;
        }
    }
    const char *reason = error_push_text(L, first);
    read_name(names, &lookup.name);
    lua_pushstring(L, lookup.name.parts[0]);
    for (int i = 1; i < lookup.name.length; i++) {
        lua_pushfstring(L, ".%s", lookup.name.parts[i]);
        lua_concat(L, 2);
    }
    error_raise(L, OUTCOME_TRANSFER, "'%s' travels by name, and the other side lacks it: %s",
                lua_tostring(L, -1), reason);
}
