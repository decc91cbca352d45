#include "names/names.h"

#include "base/hash.h"
#include "base/platform.h"
#include "base/text.h"
#include "names/module_index.h"
#include "names/paths.h"
#include "value/code.h"
#include "value/error.h"
#include "value/transfer_cache.h"

#include <lauxlib.h>

enum { MAX_NAMES = 8, FINGERPRINT_SIZE = sizeof(uint64_t) };

struct name {
    const char *bytes;
    size_t size;
    int length;
    const char *parts[MAX_NAME_PARTS];
};

/* `for (struct name name = {bytes}; next_name(&name, end);)` */
static bool next_name(struct name *name, const char *end)
{
    const char *next = name->bytes += name->size;
    if (next == end) {
        return false;
    }
    name->length = (unsigned char)*next++;
    int part = 0;
    do {
        name->parts[part] = next;
        next += strlen(next) + 1;
    } while (++part < name->length);
    name->size = (size_t)(next - name->bytes);
    return true;
}

/* Its place in its library, which is the same in a worker process. Looking that up is slow, so each
 * word of the cache holds an address and the low bits of its page there. */
static uint64_t fingerprint_of_c(lua_CFunction function)
{
    enum { SLOTS = 256, PAGE_BITS = 12, KEPT_BITS = 16, KEPT = (1 << KEPT_BITS) - 1 };
    static _Atomic uint64_t cache[SLOTS];
    uint64_t address = (uintptr_t)function;
    _Atomic uint64_t *slot = &cache[hash_mix(address) % SLOTS];
    uint64_t word = atomic_load_explicit(slot, memory_order_relaxed);
    if (word >> KEPT_BITS != address) {
        uintptr_t offset;
        platform_file_of((const void *)function, &offset);
        word = address << KEPT_BITS | (offset >> PAGE_BITS & KEPT);
        atomic_store_explicit(slot, word, memory_order_relaxed);
    }
    return (word & KEPT) << PAGE_BITS | address % (1 << PAGE_BITS);
}

static const char stand_in_marker;

void names_wrap_as_stand_in(lua_State *L, lua_CFunction stand_in)
{
    lua_pushlightuserdata(L, (void *)&stand_in_marker);
    lua_pushcclosure(L, stand_in, 2);
}

/* Of the C function on top of the stack, or of the one that it stands in for. */
static lua_CFunction real_function(lua_State *L)
{
    int function = lua_gettop(L);
    bool stands_in = lua_getupvalue(L, function, 2) && lua_touserdata(L, -1) == &stand_in_marker &&
                     lua_getupvalue(L, function, 1);
    lua_CFunction real = lua_tocfunction(L, stands_in ? -1 : function);
    lua_settop(L, function);
    return real;
}

/* Of the value on top of the stack: a function's code, and of anything else only its type. */
static uint64_t fingerprint(lua_State *L)
{
    if (lua_iscfunction(L, -1)) {
        return fingerprint_of_c(real_function(L));
    }
    return lua_isfunction(L, -1) ? code_hash(L, true) : (uint64_t)lua_type(L, -1);
}

bool names_include_a_module(lua_State *L)
{
    size_t size;
    const char *names = lua_tolstring(L, -1, &size);
    for (struct name name = {names}; next_name(&name, names + size);) {
        if (name.length == 1) {
            return true;
        }
    }
    return false;
}

/* Of several names for one value, the one likeliest to be its own ranks lowest. */
static size_t rank(const struct name *name)
{
    static const char *const base_functions[] = {
        "assert",   "collectgarbage", "dofile",  "error",  "getmetatable", "ipairs",   "load",
        "loadfile", "next",           "pairs",   "pcall",  "print",        "rawequal", "rawget",
        "rawlen",   "rawset",         "require", "select", "setmetatable", "tonumber", "tostring",
        "type",     "warn",           "xpcall",  NULL};
    size_t depth = (size_t)name->length;
    if (strcmp(name->parts[0], LUA_GNAME) == 0) {
        return depth == 2 && is_among(name->parts[1], base_functions) ? MAX_NAME_PARTS + 1
                                                                      : SIZE_MAX;
    }
    return module_is_standard(name->parts[0]) ? depth : (depth << 16) + strlen(name->parts[0]);
}

static bool is_better(const struct name *one, const struct name *other)
{
    if (rank(one) != rank(other)) {
        return rank(one) < rank(other);
    }
    return memcmp(one->bytes, other->bytes, one->size < other->size ? one->size : other->size) < 0;
}

static bool is_loaded(lua_State *L, const char *module)
{
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_pushstring(L, module);
    bool loaded = lua_rawget(L, -2) != LUA_TNIL && lua_toboolean(L, -1);
    lua_pop(L, 2);
    return loaded;
}

/* Pushes what is sent, from the names on top of the stack. False if no loaded module has one. */
static bool push_best_names(lua_State *L, int index)
{
    struct name best[MAX_NAMES + 1]; /* the last is only room for sorting */
    int count = 0;
    size_t size;
    const char *names = lua_tolstring(L, -1, &size);
    for (struct name name = {names}; next_name(&name, names + size);) {
        if (is_loaded(L, name.parts[0])) {
            int place = count;
            for (; place > 0 && is_better(&name, &best[place - 1]); place--) {
                best[place] = best[place - 1];
            }
            best[place] = name;
            count += count < MAX_NAMES;
        }
    }
    if (count == 0) {
        return false;
    }
    lua_pushvalue(L, index);
    uint64_t print = fingerprint(L);
    lua_pop(L, 1);
    luaL_Buffer sent;
    luaL_buffinit(L, &sent);
    luaL_addlstring(&sent, (const char *)&print, sizeof print);
    for (int i = 0; i < count; i++) {
        luaL_addlstring(&sent, best[i].bytes, best[i].size);
    }
    luaL_pushresult(&sent);
    return true;
}

/* A function of Lua's own should go by that name, whichever module has borrowed it. */
static bool push_new(lua_State *L, int index, int indexed)
{
    if (!lua_iscfunction(L, index) && !lua_isnil(L, indexed)) {
        lua_pushvalue(L, indexed);
        return push_best_names(L, index);
    }
    module_index_search(L, index, false);
    if (!lua_isnil(L, indexed)) {
        lua_pushvalue(L, indexed);
        lua_concat(L, 2);
    }
    if (push_best_names(L, index)) {
        return true;
    }
    module_index_search(L, index, true);
    return push_best_names(L, index);
}

bool names_prepare(lua_State *L, int index)
{
    int indexed = lua_gettop(L);
    error_need_stack(L, LUA_MINSTACK);
    transfer_cache_push_weak(L, transfer_cache_get(L), CACHE_NAMES, "k");
    int prepared = indexed + 1;
    lua_pushvalue(L, index);
    bool found =
        lua_rawget(L, prepared) == LUA_TSTRING && is_loaded(L, names_module(lua_tostring(L, -1)));
    if (!found && (found = push_new(L, index, indexed))) {
        lua_pushvalue(L, index);
        lua_pushvalue(L, -2);
        lua_rawset(L, prepared);
    }
    lua_replace(L, indexed);
    lua_settop(L, found ? indexed : indexed - 1);
    return found;
}

const char *names_module(const char *sent)
{
    return sent + FINGERPRINT_SIZE + 1;
}

bool names_push_field(lua_State *L, int index)
{
    module_index_push(L);
    lua_pushvalue(L, index);
    bool is_indexed = lua_rawget(L, -2) != LUA_TNIL;
    if (!(is_indexed || lua_iscfunction(L, index)) || !names_prepare(L, index)) {
        return false;
    }
    size_t size;
    const char *sent = lua_tolstring(L, -1, &size);
    for (struct name name = {sent + FINGERPRINT_SIZE}; next_name(&name, sent + size);) {
        if (name.length == 2) {
            lua_pushstring(L, name.parts[0]);
            lua_pushstring(L, name.parts[1]);
            return true;
        }
    }
    return false;
}

bool names_are_well_formed(const char *sent, size_t size)
{
    const char *end = sent + size;
    if (size <= FINGERPRINT_SIZE) {
        return false;
    }
    for (const char *next = sent + FINGERPRINT_SIZE; next < end;) {
        int parts = (unsigned char)*next++;
        if (parts < 1 || parts > MAX_NAME_PARTS) {
            return false;
        }
        for (; parts > 0; parts--, next++) {
            if (!(next = memchr(next, '\0', (size_t)(end - next)))) {
                return false;
            }
        }
    }
    return true;
}

bool names_need_paths(const char *sent, size_t size)
{
    for (struct name name = {sent + FINGERPRINT_SIZE}; next_name(&name, sent + size);) {
        if (!module_is_standard(name.parts[0])) {
            return true;
        }
    }
    return false;
}

struct lookup {
    struct name name;
    const struct blob *paths;
    struct module_list modules;
    uint64_t fingerprint;
};

static int look_up(lua_State *L)
{
    const struct lookup *lookup = lua_touserdata(L, 1);
    const struct name *name = &lookup->name;
    const char *module = name->parts[0];
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_getfield(L, -1, module);
    if (!lua_toboolean(L, -1)) {
        if (!module_is_standard(module)) {
            paths_require_all(L, lookup->modules, lookup->paths);
        }
        paths_require(L, module, lookup->paths);
    }
    if (name->length == 1) {
        return 1;
    }
    bool is_standard = module_is_standard(module);
    if (is_standard || module_index_original(L, name->bytes, name->size) == LUA_TNIL) {
        lua_pop(L, is_standard ? 0 : 1);
        for (int i = 1; i < name->length; i++) {
            if (lua_isboolean(L, -1) || lua_getfield(L, -1, name->parts[i]) == LUA_TNIL) {
                lua_pushfstring(L, "module '%s' has no '%s' there (a sandbox leaves some out)",
                                module, name->parts[i]);
                return lua_error(L);
            }
        }
    }
    /* Tasks have their own versions of some standard functions, so those cannot be compared. */
    if (!is_standard && fingerprint(L) != lookup->fingerprint) {
        lua_pushfstring(L,
                        "module '%s' has a different one there (its file has changed, or the "
                        "script replaced it before it required tidepool)",
                        module);
        return lua_error(L);
    }
    return 1;
}

static const char *push_dotted(lua_State *L, const struct name *name)
{
    lua_pushstring(L, name->parts[0]);
    for (int i = 1; i < name->length; i++) {
        lua_pushfstring(L, ".%s", name->parts[i]);
        lua_concat(L, 2);
    }
    return lua_tostring(L, -1);
}

static bool try_look_up(lua_State *L, struct lookup *lookup)
{
    lua_pushcfunction(L, look_up);
    lua_pushlightuserdata(L, lookup);
    return error_try_call(L, 1, 1);
}

/* The value on top of the stack has the lookup's name. If another of its names in that module
 * means something else here, the sender changed one of them, and nothing tells which. */
static void check_aliases(lua_State *L, struct lookup lookup, const char *end)
{
    const struct name found = lookup.name;
    bool is_standard = module_is_standard(found.parts[0]);
    bool is_sure = is_standard && fingerprint(L) == lookup.fingerprint;
    while (!is_sure && next_name(&lookup.name, end)) {
        if (strcmp(lookup.name.parts[0], found.parts[0]) != 0) {
            continue;
        }
        if (try_look_up(L, &lookup) && !lua_rawequal(L, -1, -2)) {
            if (!is_standard) {
                const char *other = push_dotted(L, &lookup.name);
                error_raise(L, OUTCOME_TRANSFER,
                            "'%s' and '%s' are one value for the sender and two on the other side: "
                            "require tidepool before you change a module",
                            push_dotted(L, &found), other);
            }
            if (fingerprint(L) == lookup.fingerprint) {
                lua_copy(L, -1, -2);
            }
        }
        lua_pop(L, 1);
    }
}

void names_resolve(lua_State *L, const char *sent, size_t size, const struct blob *paths,
                   struct module_list modules)
{
    int first = lua_gettop(L) + 1;
    struct lookup lookup = {{sent + FINGERPRINT_SIZE}, paths, modules};
    struct name likeliest = lookup.name;
    memcpy(&lookup.fingerprint, sent, FINGERPRINT_SIZE);
    for (; next_name(&lookup.name, sent + size); lua_settop(L, first)) {
        if (try_look_up(L, &lookup)) {
            lua_copy(L, -1, first);
            lua_settop(L, first);
            if (lookup.name.bytes + lookup.name.size < sent + size) {
                check_aliases(L, lookup, sent + size);
            }
            return;
        }
    }
    const char *reason = error_push_text(L, first);
    next_name(&likeliest, sent + size);
    error_raise(L, OUTCOME_TRANSFER, "'%s' travels by name, and the other side lacks it: %s",
                push_dotted(L, &likeliest), reason);
}
