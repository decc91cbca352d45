#include "state/replace.h"

#include "state/guard.h"
#include "state/library.h"
#include "transfer/identity.h"
#include "transfer/output_file.h"

#include <lualib.h>
#include <string.h>

static const char files_key;

static void remember(lua_State *L, int file)
{
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &files_key) == LUA_TNIL) {
        lua_pop(L, 1);
        lua_newtable(L);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &files_key);
    }
    lua_pushvalue(L, file);
    lua_rawseti(L, -2, (lua_Integer)lua_rawlen(L, -2) + 1);
    lua_pop(L, 1);
}

/* Each of these returns the file that it opened last. */
static int note_result(lua_State *L, int results)
{
    if (guard_current->closing && luaL_testudata(L, -1, LUA_FILEHANDLE)) {
        luaL_checkstack(L, 3, NULL);
        remember(L, lua_gettop(L));
    }
    return results;
}

static int open_file(lua_State *L)
{
    return note_result(L, library_call_replaced(L));
}

/* Apart from open_file, since a load's watch tells C functions by their addresses. */
static int io_lines(lua_State *L)
{
    luaL_checkstack(L, 1, NULL);
    return open_file(L);
}

static int io_output(lua_State *L)
{
    library_current()->has_written_files |= lua_isstring(L, 1);
    if (lua_isnoneornil(L, 1)) {
        output_file_push_default(L);
        return 1;
    }
    bool is_other = handle_test(L, 1, output_file_type.name);
    lua_settop(L, 1);
    int results = is_other ? 1 : open_file(L);
    is_other ? lua_pushvalue(L, 1) : lua_pushnil(L);
    state_slot_set(L, DEFAULT_OUTPUT);
    return results;
}

static int io_close(lua_State *L)
{
    if (lua_isnone(L, 1)) {
        output_file_push_default(L);
    }
    return handle_test(L, 1, output_file_type.name) ? output_file_refuse(L)
                                                    : library_call_replaced(L);
}

static int io_open(lua_State *L)
{
    library_current()->has_written_files |=
        lua_isstring(L, 2) && strpbrk(lua_tostring(L, 2), "wa+");
    return note_result(L, output_open(L));
}

void late_files_install(lua_State *L)
{
    static const luaL_Reg io[] = {
        {"open", io_open},   {"popen", open_file}, {"input", open_file},   {"output", io_output},
        {"lines", io_lines}, {"close", io_close},  {"tmpfile", open_file}, {NULL, NULL}};
    library_replace(L, LUA_IOLIBNAME, io, true);
}

void late_files_close(lua_State *L)
{
    int files = lua_gettop(L) + 1;
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &files_key) == LUA_TTABLE) {
        for (lua_Integer i = (lua_Integer)lua_rawlen(L, files); i > 0; i--) {
            lua_rawgeti(L, files, i);
            if (luaL_getmetafield(L, -1, "__gc") != LUA_TNIL) {
                lua_insert(L, -2);
                lua_pcall(L, 1, 0, 0);
            }
            lua_settop(L, files);
        }
    }
    lua_pop(L, 1);
}
