/* - cjson keeps its settings in a userdata, with a buffer from malloc that encode_keep_buffer makes
 *   and frees. An image is saved without the buffer, and each task gets its own.
 * - lpeg compiles a pattern at its first match, into memory from the state's allocator.
 * - The others leave only functions. LuaSocket also ignores SIGPIPE, which once is enough for. */
#include "state/modules.h"

#include "os/text.h"
#include "state/library.h"
#include "state/replace.h"
#include "transfer/module_index.h"

#include <lauxlib.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/stat.h>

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

enum { NAME = 2, MODULE };

/* ---- LuaFileSystem formats permissions in a static buffer ---- */

static void push_permissions(lua_State *L, mode_t mode)
{
    char text[] = "rwxrwxrwx";
    for (int bit = 0; bit < 9; bit++) {
        text[bit] = (char)(mode & (mode_t)S_IRUSR >> bit ? text[bit] : '-');
    }
    lua_pushstring(L, text);
}

static const char *kind_of(mode_t mode)
{
    return S_ISREG(mode)    ? "file"
           : S_ISDIR(mode)  ? "directory"
           : S_ISLNK(mode)  ? "link"
           : S_ISSOCK(mode) ? "socket"
           : S_ISFIFO(mode) ? "named pipe"
           : S_ISCHR(mode)  ? "char device"
           : S_ISBLK(mode)  ? "block device"
                            : "other";
}

static void fill_attributes(lua_State *L, const struct stat *file)
{
    const struct {
        const char *name;
        lua_Integer value;
    } numbers[] = {{"dev", (lua_Integer)file->st_dev},
                   {"ino", (lua_Integer)file->st_ino},
                   {"nlink", (lua_Integer)file->st_nlink},
                   {"uid", file->st_uid},
                   {"gid", file->st_gid},
                   {"rdev", (lua_Integer)file->st_rdev},
                   {"access", file->st_atime},
                   {"modification", file->st_mtime},
                   {"change", file->st_ctime},
                   {"size", file->st_size},
                   {"blocks", file->st_blocks},
                   {"blksize", file->st_blksize}};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        lua_pushstring(L, numbers[i].name);
        lua_pushinteger(L, numbers[i].value);
        lua_rawset(L, -3);
    }
    lua_pushliteral(L, "mode");
    lua_pushstring(L, kind_of(file->st_mode));
    lua_rawset(L, -3);
    lua_pushliteral(L, "permissions");
    push_permissions(L, file->st_mode);
    lua_rawset(L, -3);
}

/* A lock would not do: a script that loaded lfs before tidepool calls it without one. So tasks
 * never write that buffer. */
static int attributes_by(lua_State *L, int (*look)(const char *, struct stat *))
{
    const char *path = luaL_checkstring(L, 1);
    const char *field = lua_tostring(L, 2);
    struct stat file;
    if ((field && strcmp(field, "permissions") != 0) || look(path, &file) != 0) {
        return library_call_replaced(L);
    }
    if (field) {
        push_permissions(L, file.st_mode);
        return 1;
    }
    lua_settop(L, 2);
    if (!lua_istable(L, 2)) {
        lua_createtable(L, 0, 15);
    }
    fill_attributes(L, &file);
    if (S_ISLNK(file.st_mode)) {
        lua_pushvalue(L, lua_upvalueindex(1));
        lua_pushvalue(L, 1);
        lua_pushliteral(L, "target");
        lua_call(L, 2, 1);
        lua_setfield(L, -2, "target");
    }
    return 1;
}

static int lfs_attributes(lua_State *L)
{
    return attributes_by(L, stat);
}

static int lfs_link_attributes(lua_State *L)
{
    return attributes_by(L, lstat);
}

/* ---- LuaSocket's dns.toip and dns.tohostname read gethostbyname's static answer ---- */

static int resolve_alone(lua_State *L)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    luaL_checkstring(L, 1);
    lua_pushvalue(L, lua_upvalueindex(1));
    lua_insert(L, 1);
    /* A hook or a finalizer could call this again while the lock is held. */
    static THREAD_LOCAL bool is_held;
    bool locks = !is_held;
    if (locks) {
        pthread_mutex_lock(&lock);
        is_held = true;
    }
    int status = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
    if (locks) {
        is_held = false;
        pthread_mutex_unlock(&lock);
    }
    return status == LUA_OK ? lua_gettop(L) : lua_error(L);
}

/* ---- The directory and the environment are the whole process's ---- */

static int change_process(lua_State *L)
{
    lua_Debug frame = {0};
    if (library_current()->owns_process) {
        return library_call_replaced(L);
    }
    lua_getstack(L, 0, &frame);
    lua_getinfo(L, "n", &frame);
    return luaL_error(L,
                      "%s on a thread would change the directory or the environment of the script "
                      "and of every task: use isolation = \"process\", where it lasts for one task",
                      frame.name ? frame.name : "this call");
}

/* In the table on top of the stack. */
static void stand_in_for(lua_State *L, const char *field, lua_CFunction function)
{
    lua_pushstring(L, field);
    lua_pushvalue(L, -1);
    lua_rawget(L, -3);
    if (lua_iscfunction(L, -1) && lua_tocfunction(L, -1) != function) {
        stand_in_wrap(L, function);
        lua_rawset(L, -3);
    } else {
        lua_pop(L, 2);
    }
}

static bool has_version(lua_State *L, const char *start)
{
    lua_pushliteral(L, "_VERSION");
    bool has = lua_rawget(L, MODULE) == LUA_TSTRING &&
               strncmp(lua_tostring(L, -1), start, strlen(start)) == 0;
    lua_pop(L, 1);
    return has;
}

int thread_safety_adapt(lua_State *L)
{
    if (lua_type(L, NAME) != LUA_TSTRING || !lua_istable(L, MODULE)) {
        return 0;
    }
    const char *name = lua_tostring(L, NAME);
    bool is_in_task = lua_getallocf(L, NULL) == arena_allocate;
    static const char *const changers[] = {"chdir", "setenv", "unsetenv", "os_setenv",
                                           "os_unsetenv"};
    for (size_t i = 0; is_in_task && i < sizeof changers / sizeof *changers; i++) {
        stand_in_for(L, changers[i], change_process);
    }
    if (is_in_task && strcmp(name, "lfs") == 0 && has_version(L, "LuaFileSystem 1.")) {
        stand_in_for(L, "attributes", lfs_attributes);
        stand_in_for(L, "symlinkattributes", lfs_link_attributes);
    } else if (is_in_task && strcmp(name, "luv") == 0) {
        stand_in_for(L, "spawn", luv_spawn);
        stand_in_for(L, "run", luv_run);
    } else if (strcmp(name, "socket.core") == 0 && lua_getfield(L, MODULE, "dns") == LUA_TTABLE) {
        stand_in_for(L, "toip", resolve_alone);
        stand_in_for(L, "tohostname", resolve_alone);
    }
    return 0;
}
