#include "stdlib/replace.h"

#include "names/module_index.h"
#include "stdlib/library.h"

#include <pthread.h>
#include <string.h>
#include <sys/stat.h>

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
        stand_in_for(L, "run", control_call_catching);
    } else if (strcmp(name, "socket.core") == 0 && lua_getfield(L, MODULE, "dns") == LUA_TTABLE) {
        stand_in_for(L, "toip", resolve_alone);
        stand_in_for(L, "tohostname", resolve_alone);
    }
    return 0;
}
