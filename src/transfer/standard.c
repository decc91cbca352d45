#include "transfer/standard.h"

#include "os/assertions.h"
#include "os/text.h"
#include "transfer/error.h"
#include "transfer/identity.h"
#include "transfer/layout.h"

#include <lualib.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* Written out, since a worker process may have a Lua that was built with other options. */
static const struct {
    const char *name, *fields;
} libraries[] = {
    [STD_STRING_METATABLE] = {"", "__add __div __idiv __index __mod __mul __pow __sub __unm"},
    [STD_STRING] = {LUA_STRLIBNAME, "byte char dump find format gmatch gsub len lower match pack "
                                    "packsize rep reverse sub unpack upper"},
    [STD_GLOBALS] = {LUA_GNAME,
                     "_G _VERSION assert collectgarbage coroutine debug dofile error getmetatable "
                     "io ipairs load loadfile math next os package pairs pcall print rawequal "
                     "rawget rawlen rawset require select setmetatable string table tonumber "
                     "tostring type utf8 warn xpcall"},
    [STD_TABLE] = {LUA_TABLIBNAME, "concat create insert move pack remove sort unpack"},
    [STD_MATH] = {LUA_MATHLIBNAME,
                  "abs acos asin atan atan2 ceil cos cosh deg exp floor fmod frexp huge ldexp log "
                  "log10 max maxinteger min mininteger modf pi pow rad random randomseed sin sinh "
                  "sqrt tan tanh tointeger type ult"},
    [STD_OS] = {LUA_OSLIBNAME,
                "clock date difftime execute exit getenv remove rename setlocale time tmpname"},
    [STD_COROUTINE] = {LUA_COLIBNAME, "close create isyieldable resume running status wrap yield"},
    [STD_UTF8] = {LUA_UTF8LIBNAME, "char charpattern codepoint codes len offset"},
    [STD_IO] = {LUA_IOLIBNAME, "close flush input lines open output popen read stderr stdin stdout "
                               "tmpfile type write"},
    [STD_DEBUG] = {LUA_DBLIBNAME,
                   "debug gethook getinfo getlocal getmetatable getregistry getupvalue "
                   "getuservalue setcstacklimit sethook setlocal setmetatable setupvalue "
                   "setuservalue traceback upvalueid upvaluejoin"},
    [STD_FILE_METATABLE] = {"", "__close __gc __index __name __tostring"},
    [STD_FILE_METHODS] = {"", "close flush lines read seek setvbuf write"},
    [STD_PACKAGE] = {LUA_LOADLIBNAME, "config loaded loadlib preload searchers searchpath"},
    [STD_SEARCHERS] = {"", "1 2 3 4"}};

/* A state's list has its values by number, and then a digest of each library. */
enum { NUMBERS_END = 204, NAME_SIZE = 16 };

static char names[NUMBERS_END][NAME_SIZE]; /* each library's are in order */
static int first_field[STD_LIBRARIES + 2];
static _Atomic lua_CFunction stock_functions[NUMBERS_END];

static void number_fields(void)
{
    int number = STD_FIRST_FIELD;
    for (int library = 1; library <= STD_LIBRARIES; library++) {
        first_field[library] = number;
        for (const char *next = libraries[library].fields; *next; next += *next == ' ') {
            size_t size = strcspn(next, " ");
            ASSERT(number < NUMBERS_END && size < NAME_SIZE);
            memcpy(names[number++], next, size);
            next += size;
        }
    }
    first_field[STD_LIBRARIES + 1] = number;
}

static int compare_names(const void *one, const void *other)
{
    return strcmp(one, other);
}

int standard_field(int library, const char *name)
{
    size_t count = (size_t)(first_field[library + 1] - first_field[library]);
    char(*found)[NAME_SIZE] =
        bsearch(name, names + first_field[library], count, NAME_SIZE, compare_names);
    return found ? (int)(found - names) : 0;
}

int standard_field_at(lua_State *L, int library, int key)
{
    if (library == STD_SEARCHERS) {
        lua_Integer place = lua_isinteger(L, key) ? lua_tointeger(L, key) : 0;
        return place >= 1 && place <= 4 ? first_field[library] + (int)place - 1 : 0;
    }
    return lua_type(L, key) == LUA_TSTRING ? standard_field(library, lua_tostring(L, key)) : 0;
}

bool standard_next_field(lua_State *L, int library, int *field)
{
    *field = *field ? *field + 1 : first_field[library];
    if (*field < first_field[library + 1] && library == STD_SEARCHERS) {
        lua_pushinteger(L, *field - first_field[library] + 1);
    } else if (*field < first_field[library + 1]) {
        lua_pushstring(L, names[*field]);
    }
    return *field < first_field[library + 1];
}

const char *standard_name(int number)
{
    return number <= STD_LIBRARIES ? libraries[number].name
           : number < NUMBERS_END  ? names[number]
                                   : "";
}

/* ---- Capturing ---- */

static void set_table(lua_State *L, int list, int which)
{
    if (lua_istable(L, -1)) {
        lua_rawseti(L, list, which);
    }
    lua_settop(L, list);
}

static void set_field_of(lua_State *L, int list, int table, const char *field, int which)
{
    if (lua_rawgeti(L, list, table) == LUA_TTABLE) {
        raw_field(L, list + 1, field);
    }
    set_table(L, list, which);
}

/* Pushes a list of all as they are now. */
static int list_present(lua_State *L)
{
    lua_createtable(L, NUMBERS_END + STD_LIBRARIES, 0);
    int list = lua_gettop(L);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    set_table(L, list, STD_LOADED);
    for (int library = 1; library <= STD_LIBRARIES; library++) {
        set_field_of(L, list, STD_LOADED, libraries[library].name, library);
    }
    lua_pushglobaltable(L);
    set_table(L, list, STD_GLOBALS);
    lua_pushliteral(L, "");
    lua_getmetatable(L, -1);
    set_table(L, list, STD_STRING_METATABLE);
    luaL_getmetatable(L, LUA_FILEHANDLE);
    set_table(L, list, STD_FILE_METATABLE);
    set_field_of(L, list, STD_FILE_METATABLE, "__index", STD_FILE_METHODS);
    set_field_of(L, list, STD_PACKAGE, "searchers", STD_SEARCHERS);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_PRELOAD_TABLE);
    set_table(L, list, STD_PRELOAD);
    lua_pushvalue(L, LUA_REGISTRYINDEX);
    set_table(L, list, STD_REGISTRY);
    lua_rawgeti(L, LUA_REGISTRYINDEX, LUA_RIDX_MAINTHREAD);
    lua_rawseti(L, list, STD_MAIN_THREAD);
    for (int library = 1; library <= STD_LIBRARIES; library++, lua_settop(L, list)) {
        bool is_open = lua_rawgeti(L, list, library) == LUA_TTABLE;
        for (int field = 0; is_open && standard_next_field(L, library, &field);) {
            lua_rawget(L, list + 1);
            lua_rawseti(L, list, field);
        }
    }
    return 1;
}

static int list_stock(lua_State *L)
{
    luaL_openlibs(L);
    return list_present(L);
}

/* (list, a new state) A closure of Lua's that the script has replaced cannot be made again. */
static int keep_only_stock(lua_State *L)
{
    lua_State *stock = lua_touserdata(L, 2);
    for (int field = STD_FIRST_FIELD; field < NUMBERS_END; field++, lua_pop(stock, 1)) {
        int type = lua_rawgeti(stock, 1, field);
        lua_CFunction function = lua_tocfunction(stock, -1);
        stock_functions[field] = function;
        lua_settop(L, 2);
        lua_rawgeti(L, 1, field);
        if (function && function != lua_tocfunction(L, -1)) {
            if (lua_getupvalue(stock, -1, 1)) {
                lua_pop(stock, 1);
                lua_pushboolean(L, false);
            } else {
                lua_pushcfunction(L, function);
            }
        } else if (lua_isinteger(stock, -1)) {
            lua_pushinteger(L, lua_tointeger(stock, -1));
        } else if (type == LUA_TNUMBER) {
            lua_pushnumber(L, lua_tonumber(stock, -1));
        } else if (type == LUA_TSTRING) {
            lua_pushlstring(L, lua_tostring(stock, -1), (size_t)lua_rawlen(stock, -1));
        } else if (type == LUA_TTABLE) {
            size_t place = list_find_address(lua_topointer(stock, 1), lua_topointer(stock, -1),
                                             STD_FIRST_FIELD);
            lua_rawgeti(L, 1, (lua_Integer)place + 1);
        } else if (type == LUA_TNIL) {
            lua_pushnil(L);
        }
        lua_rawseti(L, 1, field);
    }
    return 0;
}

static void leave_to_script(lua_State *L, int list)
{
    lua_State *stock = luaL_newstate();
    int status = LUA_ERRMEM;
    if (stock && (lua_pushcfunction(stock, list_stock), lua_pcall(stock, 0, 1, 0) == LUA_OK)) {
        lua_pushcfunction(L, keep_only_stock);
        lua_pushvalue(L, list);
        lua_pushlightuserdata(L, stock);
        status = lua_pcall(L, 2, 0, 0);
    }
    if (stock) {
        lua_close(stock);
    }
    if (status != LUA_OK) {
        error_raise_memory(L);
    }
}

void standard_capture(lua_State *L, bool is_for_a_task)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, number_fields);
    list_present(L);
    int list = lua_gettop(L);
    if (!is_for_a_task) {
        leave_to_script(L, list);
    }
    for (int library = 1; is_for_a_task && library <= STD_LIBRARIES;
         library++, lua_settop(L, list)) {
        if (library != STD_PACKAGE && lua_rawgeti(L, list, library) == LUA_TTABLE) {
            push_wide(L, digest_of(lua_topointer(L, -1)));
            lua_rawseti(L, list, NUMBERS_END + library);
        }
    }
    bool is_sealed = is_for_a_task && lua_rawgeti(L, list, STD_PACKAGE) == LUA_TNIL;
    for (int number = STD_IO; is_sealed && number < NUMBERS_END; number++) {
        if (number < STD_FIRST_FIELD || number >= first_field[STD_IO]) {
            lua_pushnil(L);
            lua_rawseti(L, list, number);
        }
    }
    lua_settop(L, list);
    state_slot_set(L, STANDARD);
}

/* ---- Looking up ---- */

int standard_push(lua_State *L, int number)
{
    if (state_slot_push(L, STANDARD) == LUA_TNIL) {
        return LUA_TNIL;
    }
    int type = lua_rawgeti(L, -1, number < NUMBERS_END ? number : 0);
    lua_replace(L, -2);
    return type;
}

static int number_of_stream(lua_State *L, int index)
{
    int first = lua_rawlen(L, index) == sizeof(luaL_Stream) ? standard_field(STD_IO, "stderr") : 0;
    for (int field = first; first && field < first + 3; field++) { /* then stdin, and stdout */
        bool is_it = standard_push(L, field) && lua_rawequal(L, -1, index);
        lua_pop(L, 1);
        if (is_it) {
            return field;
        }
    }
    return 0;
}

int standard_number_of(lua_State *L, int index)
{
    lua_CFunction function = lua_tocfunction(L, index);
    if (lua_type(L, index) == LUA_TUSERDATA) {
        return number_of_stream(L, index);
    }
    if (!function && !lua_istable(L, index) && !lua_isthread(L, index)) {
        return 0;
    }
    size_t count = function ? NUMBERS_END - 1 : STD_FIRST_FIELD - 1;
    size_t place = state_slot_push(L, STANDARD) == LUA_TTABLE
                       ? list_find_address(lua_topointer(L, -1), lua_topointer(L, index), count)
                       : count;
    lua_pop(L, 1);
    for (int field = STD_FIRST_FIELD; function && place == count && field < NUMBERS_END; field++) {
        if (standard_is_stock(field, function)) {
            return field;
        }
    }
    return place < count ? (int)place + 1 : 0;
}

int standard_place_of(lua_State *L, int index)
{
    int top = lua_gettop(L);
    int found = 0;
    for (int library = 1; library < STD_SEARCHERS; library++, lua_settop(L, top)) {
        bool is_open = standard_push(L, library) == LUA_TTABLE;
        for (int field = 0; is_open && standard_next_field(L, library, &field); lua_pop(L, 1)) {
            lua_rawget(L, top + 1);
            found = !found && lua_rawequal(L, -1, index) ? field : found;
        }
    }
    return found;
}

bool standard_is_stock(int field, lua_CFunction function)
{
    return function &&
           atomic_load_explicit(&stock_functions[field], memory_order_relaxed) == function;
}

void standard_set(lua_State *L, int field)
{
    state_slot_push(L, STANDARD);
    lua_insert(L, -2);
    lua_rawseti(L, -2, field);
    lua_pop(L, 1);
}

uint64_t standard_first_digest(lua_State *L, int library)
{
    state_slot_push(L, STANDARD);
    lua_rawgeti(L, -1, NUMBERS_END + library);
    uint64_t digest = (uint64_t)lua_tointeger(L, -1);
    lua_pop(L, 2);
    return digest;
}

bool standard_is_untouched(lua_State *L, int library)
{
    return standard_first_digest(L, library) == digest_of(lua_topointer(L, -1));
}

bool push_value_of_type(lua_State *L, int type)
{
    switch (type) {
    case LUA_TNIL:
        lua_pushnil(L);
        return true;
    case LUA_TBOOLEAN:
        lua_pushboolean(L, true);
        return true;
    case LUA_TLIGHTUSERDATA:
        lua_pushlightuserdata(L, NULL);
        return true;
    case LUA_TNUMBER:
        lua_pushinteger(L, 0);
        return true;
    case LUA_TSTRING:
        lua_pushliteral(L, "");
        return true;
    case LUA_TFUNCTION:
        lua_pushcfunction(L, list_stock);
        return true;
    case LUA_TTHREAD:
        lua_pushthread(L);
        return true;
    default:
        return false;
    }
}

bool module_is_ours(const char *name)
{
    return is_among(name, (const char *const[]){"tidepool", "tidepool.redis", NULL});
}

bool module_is_standard(const char *name)
{
    for (int library = 1; *name && library <= STD_LIBRARIES; library++) {
        if (strcmp(name, libraries[library].name) == 0) {
            return true;
        }
    }
    return strcmp(name, "tidepool") == 0;
}
