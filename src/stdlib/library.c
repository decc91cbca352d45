#include "stdlib/library.h"

#include "base/hash.h"
#include "base/process.h"
#include "guard/guard.h"
#include "names/module_index.h"
#include "names/paths.h"
#include "stdlib/load_inputs.h"
#include "stdlib/load_report.h"
#include "stdlib/module_search.h"
#include "stdlib/modules.h"
#include "stdlib/replace.h"

#include <locale.h>
#include <lualib.h>
#include <unistd.h>

static uint64_t random_word(void)
{
    static THREAD_LOCAL uint64_t counter;
    counter = (counter ? counter : platform_entropy()) + GOLDEN_RATIO;
    return hash_mix(hash_mix(counter) ^ counter);
}

static struct generator find_generator(lua_State *L)
{
    lua_getglobal(L, LUA_MATHLIBNAME);
    lua_getfield(L, -1, "random");
    lua_getupvalue(L, -1, 1);
    struct generator generator = {lua_touserdata(L, -1), (size_t)lua_rawlen(L, -1)};
    lua_rawsetp(L, LUA_REGISTRYINDEX, generator.bytes); /* even if `math` goes */
    lua_pop(L, 2);
    return generator;
}

/* Any bits are a state of xoshiro256**, and writing them costs a tenth of math.randomseed. */
void library_begin_task(struct library *library)
{
    struct generator generator = library->generator;
    library->missing_globals.count = library->missing_globals.reads = 0;
    library->saw_broken_pipe = false;
    for (size_t done = 0; done + sizeof(uint64_t) <= generator.size; done += sizeof(uint64_t)) {
        memcpy((char *)generator.bytes + done, &(uint64_t){random_word()}, sizeof(uint64_t));
    }
}

void library_end_task(struct library *library)
{
    if (library->load_time > 0) {
        library->report->time += library->load_time;
        library->load_time = 0;
    }
    if (library->has_written_files) {
        library->has_written_files = false;
        inputs_note_writer();
    }
}

/* Lua's own choice of seed, the time and the state's address, is the same for many tasks. */
static int math_randomseed(lua_State *L)
{
    if (lua_isnone(L, 1)) {
        lua_pushinteger(L, (lua_Integer)random_word());
        lua_pushinteger(L, (lua_Integer)random_word());
    }
    return lua_tocfunction(L, lua_upvalueindex(2))(L);
}

/* Lua's runs in our frame, and looks for the generator in its first upvalue. */
static void replace_randomseed(lua_State *L)
{
    lua_getglobal(L, LUA_MATHLIBNAME);
    lua_getfield(L, -1, "randomseed");
    lua_getupvalue(L, -1, 1);
    lua_insert(L, -2);
    lua_pushcclosure(L, math_randomseed, 2);
    lua_setfield(L, -2, "randomseed");
    lua_pop(L, 1);
}

static int os_exit(lua_State *L)
{
    int status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, 0);
    if (process_inherited(guard_current->generation)) { /* in the child of the task's own fork */
        fflush(stdout);
        _exit(status);
    }
    luaL_where(L, 1);
    lua_pushfstring(L, "os.exit cannot end the process from a task; return or raise instead");
    lua_concat(L, 2);
    lua_pushinteger(L, status);
    guard_fail(L);
}

static int change_files(lua_State *L)
{
    library_current()->has_written_files = true;
    return library_call_replaced(L);
}

static int os_setlocale(lua_State *L)
{
    if (library_current()->owns_process) {
        return library_call_replaced(L);
    }
    const char *wanted = luaL_optstring(L, 1, NULL);
    lua_settop(L, 2);
    lua_pushvalue(L, 1);
    lua_pushnil(L);
    lua_replace(L, 1);
    library_call_replaced(L);
    if (wanted && !lua_rawequal(L, -1, 3)) {
        return luaL_error(L, "os.setlocale cannot change the locale from a task: the whole process "
                             "shares it");
    }
    return 1;
}

static int debug_sethook(lua_State *L)
{
    library_call_replaced(L);
    guard_interrupt();
    return 0;
}

static void learn_pure_functions(lua_State *L)
{
    static atomic_bool has_learned;
    if (!has_learned) {
        search_load_built_in(L, "pure");
        lua_call(L, 0, 1);
        for (enum purity purity = PURE; lua_rawgeti(L, -1, purity) == LUA_TTABLE; purity++) {
            purity_set_all(L, purity);
            lua_pop(L, 1);
        }
        lua_pop(L, 2);
        has_learned = true;
    }
}

void library_open(lua_State *L, lua_CFunction open_tidepool)
{
    static const luaL_Reg os[] = {{"exit", os_exit},
                                  {"setlocale", os_setlocale},
                                  {"remove", change_files},
                                  {"rename", change_files},
                                  {NULL, NULL}};
    static const luaL_Reg debug[] = {{"sethook", debug_sethook}, {NULL, NULL}};
    luaL_openlibs(L);
    replace_randomseed(L);
    library_replace(L, LUA_OSLIBNAME, os, true);
    library_replace(L, LUA_DBLIBNAME, debug, true);
    control_install(L);
    output_install(L, library_replace);
    modules_install(L);
    shell_install(L, library_replace);
    late_files_install(L);
    globals_install(L);
    library_current()->generator = find_generator(L);
    lua_getglobal(L, "require");
    paths_set_require(L);
    module_index_adapt_with(L, thread_safety_adapt);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    lua_pushcfunction(L, open_tidepool);
    lua_setfield(L, -2, "tidepool");
    lua_pop(L, 1);
    learn_pure_functions(L);
}
