#include "state/library.h"

#include "os/forks.h"
#include "state/guard.h"
#include "state/load_inputs.h"
#include "state/load_report.h"
#include "state/module_search.h"
#include "state/modules.h"
#include "state/replace.h"
#include "transfer/identity.h"
#include "transfer/output_file.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

#include <locale.h>
#include <lualib.h>
#include <unistd.h>

void library_begin_task(struct library *library, uint64_t seed, int64_t index, int64_t attempt)
{
    library->saw_broken_pipe = library->is_seeded_by_module = false;
    library->seed = seed;
    library->attempt = attempt;
    generator_seed(library->generator, ~seed, index, attempt);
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

static int os_exit(lua_State *L)
{
    int status = lua_isboolean(L, 1) ? !lua_toboolean(L, 1) : (int)luaL_optinteger(L, 1, 0);
    if (is_from_before_fork(guard_current->generation)) { /* in the child of the task's own fork */
        fflush(stdout);
        _exit(status);
    }
    luaL_where(L, 1);
    lua_pushfstring(L, "os.exit cannot end the process from a task; return or raise instead");
    lua_concat(L, 2);
    lua_pushinteger(L, status);
    guard_fail(L, OUTCOME_ERROR);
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
                             "shares it. Use isolation = \"process\", where it lasts for one task");
    }
    return 1;
}

static int debug_sethook(lua_State *L)
{
    library_call_replaced(L);
    guard_interrupt();
    return 0;
}

static int base_type(lua_State *L)
{
    int type = lua_type(L, 1);
    const struct placeholder *placeholder = type == LUA_TUSERDATA ? placeholder_at(L, 1) : NULL;
    luaL_argcheck(L, type != LUA_TNONE, 1, "value expected");
    lua_pushstring(L, lua_typename(L, placeholder ? placeholder->type : type));
    return 1;
}

static int io_type(lua_State *L)
{
    if (placeholder_at(L, 1) && placeholder_at(L, 1)->type == LUA_TUSERDATA) {
        placeholder_fail(L, 1);
    }
    if (handle_test(L, 1, output_file_type.name)) {
        lua_pushliteral(L, "file");
        return 1;
    }
    return library_call_replaced(L);
}

static int fail_for_transfer(lua_State *L)
{
    lua_settop(L, 2);
    guard_fail(L, OUTCOME_TRANSFER);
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

void library_open(lua_State *L, lua_CFunction open_tidepool, bool is_sandboxed)
{
    static const luaL_Reg os[] = {{"exit", os_exit},
                                  {"setlocale", os_setlocale},
                                  {"remove", change_files},
                                  {"rename", change_files},
                                  {NULL, NULL}};
    static const luaL_Reg debug[] = {{"sethook", debug_sethook}, {NULL, NULL}};
    luaL_openlibs(L);
    library_replace(L, LUA_OSLIBNAME, os, true);
    library_replace(L, LUA_DBLIBNAME, debug, true);
    control_install(L);
    output_install(L);
    modules_install(L);
    shell_install(L);
    late_files_install(L);
    library_replace(L, LUA_GNAME, (const luaL_Reg[]){{"type", base_type}, {NULL, NULL}}, false);
    library_replace(L, LUA_IOLIBNAME, (const luaL_Reg[]){{"type", io_type}, {NULL, NULL}}, true);
    if (is_sandboxed) {
        sandbox_prepare(L);
    }
    lua_pushcfunction(L, fail_for_transfer);
    state_slot_set(L, FAIL_TASK);
    random_install(L);
    standard_capture(L, true);
    library_current()->generator = generator_find(L);
    lua_getglobal(L, LUA_MATHLIBNAME);
    lua_getfield(L, -1, "random");
    lua_rawsetp(L, LUA_REGISTRYINDEX,
                library_current()->generator); /* whatever becomes of the rest */
    lua_pop(L, 1);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    lua_pushcfunction(L, open_tidepool);
    lua_setfield(L, -2, "tidepool");
    lua_pop(L, 1);
    modules_watch(L);
    learn_pure_functions(L);
}
