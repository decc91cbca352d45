#include "transfer/error.h"

#include "os/text.h"
#include "transfer/lua_versions.h"

#include <ctype.h>
#include <lauxlib.h>

enum { DEEP_STACK = 2000, SHOWN_FIELDS = 5, CONSIDERED_FIELDS = 100 };

static const char metatable_key, stop_key;

static int to_string(lua_State *L)
{
    enum outcome kind = error_kind(L, 1);
    luaL_argexpected(L, kind != OUTCOME_OK, 1, "tidepool.error");
    lua_getfield(L, 1, "message");
    luaL_tolstring(L, -1, NULL);
    if (kind != OUTCOME_ERROR) {
        lua_pushfstring(L, "%s: ", outcome_name(kind));
        lua_insert(L, -2);
        lua_concat(L, 2);
    }
    return 1;
}

static int concatenate(lua_State *L)
{
    luaL_tolstring(L, 1, NULL);
    luaL_tolstring(L, 2, NULL);
    lua_concat(L, 2);
    return 1;
}

static int call_on_text(lua_State *L)
{
    luaL_tolstring(L, 1, NULL);
    lua_replace(L, 1);
    lua_pushvalue(L, lua_upvalueindex(1));
    lua_insert(L, 1);
    lua_call(L, lua_gettop(L) - 1, LUA_MULTRET);
    return lua_gettop(L);
}

/* Much Lua code takes every error for a string, and calls err:match or err:find. */
static int find_string_method(lua_State *L)
{
    lua_settop(L, 2);
    lua_pushliteral(L, "");
    if (luaL_getmetafield(L, -1, "__index") != LUA_TTABLE) {
        return 0;
    }
    lua_pushvalue(L, 2);
    if (lua_rawget(L, -2) != LUA_TFUNCTION || !lua_iscfunction(L, -1)) {
        return 0; /* what a library adds to strings could hide that a field is absent */
    }
    lua_pushcclosure(L, call_on_text, 1);
    return 1;
}

void error_push_metatable(lua_State *L)
{
    static const luaL_Reg metamethods[] = {{"__tostring", to_string},
                                           {"__concat", concatenate},
                                           {"__index", find_string_method},
                                           {NULL, NULL}};
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &metatable_key) == LUA_TTABLE) {
        return;
    }
    lua_pop(L, 1);
    luaL_newlibtable(L, metamethods);
    luaL_setfuncs(L, metamethods, 0);
    lua_pushliteral(L, "tidepool.error");
    lua_setfield(L, -2, "__metatable"); /* or a sandboxed task could give it a __gc */
    lua_pushvalue(L, -1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &metatable_key);
}

bool error_is_metatable(lua_State *L, int index)
{
    const void *table = lua_topointer(L, index);
    lua_rawgetp(L, LUA_REGISTRYINDEX, &metatable_key);
    bool is_ours = lua_topointer(L, -1) == table;
    lua_pop(L, 1);
    return is_ours;
}

void error_need_stack(lua_State *L, int slots)
{
    if (lua_checkstack(L, slots)) {
        return;
    }
    lua_Debug frame;
    bool overflows =
        lua_gettop(L) + slots > MOST_STACK_SLOTS / 2 || lua_getstack(L, DEEP_STACK, &frame);
    lua_pushstring(L, overflows ? "stack overflow (too many values)" : "not enough memory");
    error_throw(L);
}

void error_wrap(lua_State *L, enum outcome kind)
{
    error_need_stack(L, 8);
    lua_createtable(L, 0, 4);
    lua_insert(L, -2);
    lua_setfield(L, -2, "message");
    lua_pushstring(L, outcome_name(kind));
    lua_setfield(L, -2, "kind");
    error_push_traceback(L, 0);
    lua_setfield(L, -2, "traceback");
    error_push_metatable(L);
    lua_setmetatable(L, -2);
}

void error_throw(lua_State *L)
{
    lua_error(L);
    __builtin_unreachable();
}

void error_raise(lua_State *L, enum outcome kind, const char *format, ...)
{
    error_need_stack(L, 4);
    va_list arguments;
    va_start(arguments, format);
    lua_pushvfstring(L, format, arguments);
    va_end(arguments);
    error_wrap(L, kind);
    error_throw(L);
}

void error_raise_memory(lua_State *L)
{
    error_raise(L, OUTCOME_MEMORY, "not enough memory");
}

void error_set_stop(lua_State *L)
{
    lua_pushvalue(L, -1);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &stop_key);
}

int error_push_stop(lua_State *L)
{
    return lua_rawgetp(L, LUA_REGISTRYINDEX, &stop_key);
}

void error_pass_on_stop(lua_State *L)
{
    if (error_push_stop(L) != LUA_TNIL && lua_rawequal(L, -1, -2)) {
        error_throw(L);
    }
    lua_pop(L, 1);
}

bool error_try_call(lua_State *L, int arguments, int results)
{
    int status = lua_pcall(L, arguments, results, 0);
    if (status == LUA_ERRMEM) {
        error_throw(L);
    }
    if (status != LUA_OK) {
        error_pass_on_stop(L);
    }
    return status == LUA_OK;
}

enum outcome error_kind(lua_State *L, int index)
{
    index = lua_absindex(L, index);
    if (!lua_istable(L, index) || !lua_getmetatable(L, index)) {
        return OUTCOME_OK;
    }
    bool ours = error_is_metatable(L, -1);
    lua_pop(L, 1);
    if (!ours) {
        return OUTCOME_OK;
    }
    const char *name = lua_getfield(L, index, "kind") == LUA_TSTRING ? lua_tostring(L, -1) : "";
    enum outcome kind = OUTCOME_COUNT - 1;
    while (kind > OUTCOME_ERROR && (!*name || strcmp(name, outcome_name(kind)) != 0)) {
        kind--;
    }
    lua_pop(L, 1);
    return kind;
}

static bool push_message_field(lua_State *L, int index)
{
    if (lua_istable(L, index)) {
        lua_pushliteral(L, "message");
        if (lua_rawget(L, index) == LUA_TSTRING) {
            return true;
        }
        lua_pop(L, 1);
    }
    return false;
}

static void push_brief(lua_State *L, int index, bool is_key)
{
    int type = lua_type(L, index);
    if (type == LUA_TSTRING) {
        lua_pushfstring(L, is_key ? "%s" : "\"%s\"", label_of(lua_tostring(L, index)).text);
    } else if (type == LUA_TNUMBER) {
        lua_pushvalue(L, index);
        lua_tostring(L, -1);
    } else if (type == LUA_TBOOLEAN) {
        lua_pushstring(L, lua_toboolean(L, index) ? "true" : "false");
    } else {
        lua_pushstring(L, luaL_typename(L, index));
    }
}

/* Pushes its first fields, in the order of their text, since that of `next` varies. */
static void push_fields(lua_State *L, int table)
{
    error_need_stack(L, SHOWN_FIELDS + 8);
    int first = lua_gettop(L) + 1;
    int count = 0;
    lua_pushnil(L);
    for (; count < CONSIDERED_FIELDS && lua_next(L, table); count++) {
        int key = lua_gettop(L) - 1;
        push_brief(L, key, true);
        lua_pushliteral(L, " = ");
        push_brief(L, key + 1, false);
        lua_concat(L, 3);
        lua_remove(L, key + 1);
        int place = first;
        while (place < key && strcmp(lua_tostring(L, place), lua_tostring(L, -1)) < 0) {
            place++;
        }
        lua_insert(L, place);
        if (count >= SHOWN_FIELDS) {
            lua_remove(L, -2);
        }
    }
    int shown = count < SHOWN_FIELDS ? count : SHOWN_FIELDS;
    lua_settop(L, first + shown - 1);
    lua_pushliteral(L, "");
    for (int i = 0; i < shown; i++) {
        lua_pushfstring(L, "%s%s", i > 0 ? ", " : ": ", lua_tostring(L, first + i));
        lua_concat(L, 2);
    }
    lua_pushfstring(L, "(error object is a table value%s%s)", lua_tostring(L, -1),
                    count > shown ? ", ..." : "");
    lua_replace(L, first);
    lua_settop(L, first);
}

const char *error_push_text(lua_State *L, int index)
{
    index = lua_absindex(L, index);
    if (luaL_getmetafield(L, index, "__tostring") != LUA_TNIL) {
        lua_pushvalue(L, index);
        if (lua_pcall(L, 1, 1, 0) == LUA_OK && lua_type(L, -1) == LUA_TSTRING) {
            return lua_tostring(L, -1);
        }
        error_pass_on_stop(L);
        lua_pop(L, 1);
    }
    if (lua_isstring(L, index)) {
        lua_pushvalue(L, index);
    } else if (!lua_istable(L, index)) {
        lua_pushfstring(L, "(error object is a %s value)", luaL_typename(L, index));
    } else if (!push_message_field(L, index)) {
        push_fields(L, index);
    }
    return lua_tostring(L, -1);
}

static bool is_built_in_at(lua_State *L, int level)
{
    lua_Debug frame;
    return lua_getstack(L, level, &frame) && lua_getinfo(L, "S", &frame) &&
           is_built_in(frame.source);
}

bool error_is_in_built_in(lua_State *L)
{
    bool found = false;
    for (int level = 1; level < MAX_FRAMES; level++) {
        found |= is_built_in_at(L, level);
    }
    return found;
}

bool error_frame_is_shown(lua_State *L, int level, const lua_Debug *frame)
{
    return *frame->what == 'C' ? frame->name && !is_built_in_at(L, level + 1)
                               : !is_built_in(frame->source);
}

void error_describe_frame(lua_State *L, int level, const lua_Debug *frame, char line[FRAME_SIZE])
{
    const char *source = frame->short_src;
    int number = frame->currentline;
    *line = '\0';
    if (!error_frame_is_shown(L, level, frame)) {
        return;
    }
    if (*frame->what == 'C') {
        snprintf(line, FRAME_SIZE, "\n\t[C]: in function '%.200s'", frame->name);
    } else if (*frame->what == 'm') {
        snprintf(line, FRAME_SIZE, "\n\t%s:%d: in main chunk", source, number);
    } else if (frame->name) {
        snprintf(line, FRAME_SIZE, "\n\t%s:%d: in function '%.200s'", source, number, frame->name);
    } else {
        snprintf(line, FRAME_SIZE, "\n\t%s:%d: in function <%s:%d>", source, number, source,
                 frame->linedefined);
    }
}

/* Not luaL_traceback, which searches every loaded module for each frame's name. */
void error_push_traceback(lua_State *L, int level)
{
    lua_Debug frame;
    lua_pushliteral(L, "stack traceback:");
    for (int last = level + MAX_FRAMES; lua_getstack(L, level, &frame); level++) {
        if (level == last) {
            lua_pushliteral(L, "\n\t...");
            lua_concat(L, 2);
            return;
        }
        lua_getinfo(L, "Sln", &frame);
        char line[FRAME_SIZE];
        error_describe_frame(L, level, &frame, line);
        if (*line) {
            lua_pushstring(L, line);
            lua_concat(L, 2);
        }
    }
}

bool error_is_interruption(lua_State *L, int index)
{
    const char *text = lua_type(L, index) == LUA_TSTRING ? lua_tostring(L, index) : "";
    const char *word = strstr(text, "interrupted");
    /* Only a position, such as "job.lua:12: ", may come before it. */
    bool is_first = word == text || (word && word - text > 3 && isdigit((unsigned char)word[-3]) &&
                                     strncmp(word - 2, ": ", 2) == 0);
    /* A message handler may have added a traceback, in further lines. */
    char line[sizeof "interrupted by a signal" + 1];
    snprintf(line, sizeof line, "%.*s", is_first ? (int)strcspn(word, "\n") : 0,
             is_first ? word : "");
    return is_among(line, (const char *[]){"interrupted!", "interrupted by a signal", NULL});
}
