/* - cjson keeps its settings in a userdata, with a buffer from malloc that encode_keep_buffer makes
 *   and frees. An image is saved without the buffer, and each task gets its own.
 * - lpeg compiles a pattern at its first match, into memory from the state's allocator.
 * - The others leave only functions. LuaSocket also ignores SIGPIPE, which once is enough for. */
#include "stdlib/modules.h"

#include "base/text.h"

#include <lauxlib.h>
#include <stdatomic.h>
#include <string.h>

/* From the first copy of each library that the process loads. */
static _Atomic lua_CFunction json_finalizer, json_keep_buffer, pattern_finalizer, pattern_match;

static lua_CFunction finalizer_of(lua_State *L, int index)
{
    int top = lua_gettop(L);
    lua_CFunction finalizer = luaL_getmetafield(L, index, "__gc") ? lua_tocfunction(L, -1) : NULL;
    lua_settop(L, top);
    return finalizer;
}

static bool learn(_Atomic lua_CFunction *slot, lua_CFunction function)
{
    lua_CFunction earlier = NULL;
    return function &&
           (atomic_compare_exchange_strong(slot, &earlier, function) || earlier == function);
}

static bool learn_cjson(lua_State *L)
{
    if (lua_getfield(L, -1, "encode_indent") != LUA_TNIL) {
        return false; /* a later fork, whose settings own more memory */
    }
    lua_getfield(L, -2, "encode_keep_buffer");
    return learn(&json_keep_buffer, lua_tocfunction(L, -1)) && lua_getupvalue(L, -1, 1) &&
           learn(&json_finalizer, finalizer_of(L, -1));
}

static bool learn_lpeg(lua_State *L)
{
    lua_getfield(L, -1, "match");
    if (!learn(&pattern_match, lua_tocfunction(L, -1)) ||
        luaL_getmetatable(L, "lpeg-pattern") != LUA_TTABLE) {
        return false;
    }
    purity_set_all(L, PURE);
    lua_getfield(L, -1, "__gc");
    return learn(&pattern_finalizer, lua_tocfunction(L, -1));
}

/* In OpenResty's cjson, up to 2.1.0.16. */
#define WRITES_A_STATIC "encode_escape_forward_slash"

static const struct known_module {
    const char *name;
    const char *version_field;
    const char *versions[3]; /* how they start */
    bool is_pure;            /* whether its functions are, */
    const char *others[3];   /* but for these */
    bool (*learn)(lua_State *L);
} known_modules[] = {{"cjson", "_VERSION", {"2.1.0"}, true, {WRITES_A_STATIC}, learn_cjson},
                     {"cjson.safe", "_VERSION", {"2.1.0"}, true, {WRITES_A_STATIC}, learn_cjson},
                     {"lpeg", "version", {"1.0.", "LPeg 1.1."}, true, .learn = learn_lpeg},
                     {"lfs", "_VERSION", {"LuaFileSystem 1.8.", "LuaFileSystem 1.9."}},
                     {"socket.core", "_VERSION", {"LuaSocket 3."}, false, {"newtry", "protect"}},
                     {"mime.core", "_VERSION", {"MIME 1.0."}, true},
                     {NULL}};

static const struct known_module *find(const char *name)
{
    const struct known_module *module = known_modules;
    while (module->name && strcmp(module->name, name) != 0) {
        module++;
    }
    return module;
}

bool known_modules_include(const char *name)
{
    return find(name)->name != NULL;
}

static bool has_known_version(lua_State *L, const struct known_module *module)
{
    lua_getfield(L, -1, module->version_field);
    if (lua_iscfunction(L, -1)) {
        purity_set(lua_tocfunction(L, -1), PURE);
        lua_call(L, 0, 1);
    }
    const char *version = lua_isstring(L, -1) ? lua_tostring(L, -1) : "";
    const char *const *start = module->versions;
    while (*start && strncmp(version, *start, strlen(*start)) != 0) {
        start++;
    }
    lua_pop(L, 1);
    return *start != NULL;
}

bool known_modules_accept(lua_State *L, const char *name)
{
    const struct known_module *module = find(name);
    int top = lua_gettop(L);
    bool accepted =
        lua_istable(L, top) && has_known_version(L, module) && (!module->learn || module->learn(L));
    lua_settop(L, top);
    for (lua_pushnil(L); accepted && lua_next(L, top); lua_pop(L, 1)) {
        const char *field = lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : "";
        if (module->is_pure != is_among(field, module->others)) {
            purity_set(lua_tocfunction(L, -1), PURE);
        }
    }
    lua_settop(L, top);
    return accepted;
}

bool known_modules_own(lua_State *L, int object)
{
    lua_CFunction finalizer = lua_type(L, object) == LUA_TUSERDATA ? finalizer_of(L, object) : NULL;
    return finalizer && (finalizer == json_finalizer || finalizer == pattern_finalizer);
}

/* The result maps each cjson instance's encode_keep_buffer to its setting. */
void known_modules_prepare(lua_State *L)
{
    int list = lua_gettop(L);
    lua_newtable(L);
    for (lua_Integer i = 1; lua_rawgeti(L, list, i) != LUA_TNIL; i++, lua_settop(L, list + 1)) {
        if (finalizer_of(L, -1) == pattern_finalizer) {
            /* It is compiled before the subject is missed, and then not again in each task. */
            lua_pushcfunction(L, pattern_match);
            lua_insert(L, -2);
            lua_pcall(L, 1, 0, 0);
        } else {
            lua_pushcclosure(L, json_keep_buffer, 1);
            lua_pushvalue(L, -1);
            lua_call(L, 0, 1);
            lua_rawset(L, list + 1);
        }
    }
    lua_pop(L, 1);
}

void known_modules_attach(lua_State *L, int prepared, bool attach)
{
    for (lua_pushnil(L); lua_next(L, prepared); lua_pop(L, 1)) {
        lua_pushvalue(L, -2);
        lua_pushboolean(L, attach && lua_toboolean(L, -2));
        lua_call(L, 1, 0);
    }
}
