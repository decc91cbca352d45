#include "parcel/locate.h"

#include "value/error.h"

#include <ctype.h>

enum { SHOWN_AT_EACH_END = 8, SHOWN_OF_A_KEY = 40 };

enum step { STEP_ROOT, STEP_FIELD, STEP_KEY, STEP_METATABLE, STEP_UPVALUE, STEP_REBUILD };

/* A breadth-first search. `trail` is the set of objects reached, and `visits` has four entries
 * for each, in order. */
enum { VISIT_OBJECT = 1, VISIT_PARENT, VISIT_STEP, VISIT_LABEL, VISIT_SIZE = VISIT_LABEL };

struct search {
    lua_State *L;
    const struct walk *walk;
    int target, trail, visits;
    lua_Integer count, current, found;
};

static bool was_entered(const struct search *search, int index)
{
    const void *address = lua_topointer(search->L, index);
    const struct seen *described = search->walk->described;
    return seen_mark(search->walk->seen, address) >= MARK_COPIED ||
           (described && seen_mark(described, address) >= MARK_COPIED);
}

/* Pops a value and, above it, the label of the step that leads to it. */
static void visit(struct search *search, enum step step)
{
    lua_State *L = search->L;
    bool is_target = lua_rawequal(L, -2, search->target);
    lua_pushvalue(L, -2);
    if (search->found || !(is_target || was_entered(search, -1))) {
        lua_pop(L, 3);
        return;
    }
    if (lua_rawget(L, search->trail) != LUA_TNIL) {
        lua_pop(L, 3);
        return;
    }
    lua_Integer base = search->count++ * VISIT_SIZE;
    lua_copy(L, -3, -1);
    lua_pushboolean(L, true);
    lua_rawset(L, search->trail);
    lua_rawseti(L, search->visits, base + VISIT_LABEL);
    lua_rawseti(L, search->visits, base + VISIT_OBJECT);
    lua_pushinteger(L, search->current);
    lua_rawseti(L, search->visits, base + VISIT_PARENT);
    lua_pushinteger(L, step);
    lua_rawseti(L, search->visits, base + VISIT_STEP);
    search->found = is_target ? search->count : 0;
}

static int push_of_visit(const struct search *search, lua_Integer number, int what)
{
    return lua_rawgeti(search->L, search->visits, (number - 1) * VISIT_SIZE + what);
}

static lua_Integer integer_of_visit(const struct search *search, lua_Integer number, int what)
{
    push_of_visit(search, number, what);
    lua_Integer integer = lua_tointeger(search->L, -1);
    lua_pop(search->L, 1);
    return integer;
}

static void visit_table(struct search *search, int table)
{
    lua_State *L = search->L;
    for (lua_pushnil(L); lua_next(L, table);) {
        lua_pushvalue(L, -2);
        visit(search, STEP_FIELD);
        lua_pushvalue(L, -1);
        lua_pushboolean(L, true);
        visit(search, STEP_KEY);
    }
    if (lua_getmetatable(L, table)) {
        lua_pushboolean(L, true);
        visit(search, STEP_METATABLE);
    }
}

static void visit_parts(struct search *search)
{
    lua_State *L = search->L;
    int type = push_of_visit(search, search->current, VISIT_OBJECT);
    int object = lua_gettop(L);
    lua_pushvalue(L, object);
    if (search->walk->rebuilt && lua_rawget(L, search->walk->rebuilt) == LUA_TTABLE) {
        lua_pushboolean(L, true);
        for (lua_pushnil(L); lua_next(L, object + 1);) {
            lua_pushvalue(L, -2);
            visit(search, STEP_REBUILD);
        }
    } else if (type == LUA_TTABLE) {
        visit_table(search, object);
    } else if (type == LUA_TFUNCTION) {
        const char *name;
        for (int i = 1; (name = lua_getupvalue(L, object, i)); i++) {
            lua_pushstring(L, name);
            visit(search, STEP_UPVALUE);
        }
    }
    lua_settop(L, object - 1);
}

static void push_field_step(lua_State *L, int key)
{
    if (lua_type(L, key) == LUA_TSTRING) {
        size_t size;
        const char *text = lua_tolstring(L, key, &size);
        size_t plain = 0;
        while (isalnum((unsigned char)text[plain]) || text[plain] == '_') {
            plain++;
        }
        bool is_name = size > 0 && plain == size && !isdigit((unsigned char)*text);
        const char *shown = lua_pushlstring(L, text, size < SHOWN_OF_A_KEY ? size : SHOWN_OF_A_KEY);
        lua_pushfstring(L, is_name ? ".%s%s" : "[\"%s%s\"]", shown,
                        size > SHOWN_OF_A_KEY ? "..." : "");
    } else if (lua_type(L, key) == LUA_TNUMBER || lua_isboolean(L, key)) {
        lua_pushfstring(L, "[%s]", luaL_tolstring(L, key, NULL));
    } else {
        lua_pushfstring(L, "[a %s]", luaL_typename(L, key));
    }
}

static void push_step(const struct search *search, lua_Integer number)
{
    lua_State *L = search->L;
    enum step step = (enum step)integer_of_visit(search, number, VISIT_STEP);
    push_of_visit(search, number, VISIT_LABEL);
    int label = lua_gettop(L);
    if (step == STEP_FIELD) {
        push_field_step(L, label);
    } else if (step == STEP_UPVALUE) {
        lua_pushfstring(L, ", upvalue '%s'", lua_tostring(L, label));
    } else if (step == STEP_REBUILD) {
        lua_pushfstring(L, ", result %I of __transfer", lua_tointeger(L, label));
    } else if (step != STEP_ROOT) {
        lua_pushstring(L, step == STEP_KEY ? ", a key" : ", its metatable");
    }
    lua_copy(L, -1, label);
    lua_settop(L, label);
}

static const char *push_path(const struct search *search)
{
    lua_State *L = search->L;
    lua_Integer length = 0;
    for (lua_Integer at = search->found; at; at = integer_of_visit(search, at, VISIT_PARENT)) {
        length++;
    }
    lua_pushliteral(L, "");
    lua_Integer taken = 0;
    for (lua_Integer at = search->found; at; at = integer_of_visit(search, at, VISIT_PARENT)) {
        if (taken < SHOWN_AT_EACH_END || length - taken <= SHOWN_AT_EACH_END) {
            push_step(search, at);
        } else {
            lua_pushstring(L, taken == SHOWN_AT_EACH_END ? " ... " : "");
        }
        lua_insert(L, -2);
        lua_concat(L, 2);
        taken++;
    }
    const char *path = lua_tostring(L, -1);
    return *path == ',' ? path + 2 : *path ? path : "the function";
}

static void visit_roots(struct search *search)
{
    const struct sending *sending = search->walk->sending;
    for (int i = 0; i < search->walk->count; i++) {
        int number = i + !sending->leads_with_function;
        lua_pushvalue(search->L, search->walk->first + i);
        if (number == 0) {
            lua_pushliteral(search->L, "");
        } else {
            lua_pushfstring(search->L, sending->numbered ? "%s %d" : "%s", sending->role, number);
        }
        visit(search, STEP_ROOT);
    }
}

const char *refusal_push_kind(lua_State *L, int index)
{
    if (luaL_testudata(L, index, LUA_FILEHANDLE)) {
        return "a file";
    }
    if (lua_isthread(L, index)) {
        return "a coroutine";
    }
    if (lua_iscfunction(L, index)) {
        return "a C function that is in no loaded module";
    }
    if (lua_istable(L, index)) {
        return "a table with __gc";
    }
    if (lua_islightuserdata(L, index)) {
        return "a light userdata";
    }
    if (lua_isuserdata(L, index) && luaL_getmetafield(L, index, "__name") == LUA_TSTRING) {
        return lua_pushfstring(L, handle_at(L, index) ? "a %s" : "a userdata (%s)",
                               lua_tostring(L, -1));
    }
    return lua_pushfstring(L, "a %s", luaL_typename(L, index));
}

static bool is_socket(lua_State *L, int index)
{
    const char *type =
        luaL_getmetafield(L, index, "__name") == LUA_TSTRING ? lua_tostring(L, -1) : "";
    return strncmp(type, "tcp{", 4) == 0 || strncmp(type, "unix", 4) == 0;
}

static const char *cure_for_file(const luaL_Stream *stream, size_t size,
                                 const struct sending *sending)
{
    return !stream->closef          ? "it has been closed, so open it again first"
           : size != sizeof *stream ? "send the command and run it there, or send what it has given"
           : !sending               ? "open it in the pool's `init`"
           : sending->route == AS_MAP_FUNCTION
               ? "send its path and open it there"
               : "send its path and open it there, or give tidepool.move(file) as an argument, a "
                 "result or a message";
}

const char *refusal_cure(lua_State *L, int index, const struct sending *sending)
{
    const luaL_Stream *stream = luaL_testudata(L, index, LUA_FILEHANDLE);
    if (sending && sending->to_sandbox) {
        return "use it in the script, and send the sandbox only plain data";
    }
    if (lua_iscfunction(L, index)) {
        return lua_getupvalue(L, index, 1)
                   ? "make it in the task; or if it is an iterator, give it to a map as the items"
                   : "an application gives tasks its C functions in `setup`, which "
                     "tidepool_configure_state sets";
    }
    if (handle_at(L, index)) {
        return handle_at(L, index)->type->retain ? CURE_FOR_HANDLE
                                                 : "keep it in the script, or make it in the task";
    }
    if (stream) {
        return cure_for_file(stream, (size_t)lua_rawlen(L, index), sending);
    }
    if (is_socket(L, index)) {
        return "give tidepool.move(socket) as an argument, a result or a message, or connect in "
               "the task";
    }
    return !sending ? "make it in the pool's `init`"
           : sending->route == AS_RESULT || sending->route == AS_MAP_RESULT
               ? "return the data that you read from it"
           : lua_istable(L, index)
               ? "make it in the task, or give its metatable a __transfer"
               : "make it in the task, or in a global in the pool's `init`, or keep it in an actor";
}

void refuse_value(lua_State *L, const struct walk *walk, int index, const char *what,
                  const char *hint)
{
    error_need_stack(L, 2 * LUA_MINSTACK);
    lua_newtable(L);
    lua_newtable(L);
    struct search search = {
        .L = L, .walk = walk, .target = index, .trail = lua_gettop(L) - 1, .visits = lua_gettop(L)};
    visit_roots(&search);
    while (!search.found && search.current < search.count) {
        search.current++;
        visit_parts(&search);
    }
    const char *path = search.found ? push_path(&search) : walk->sending->role;
    what = !what && hint && *hint && lua_isfunction(L, index) ? "a function" : what;
    hint = hint && *hint ? hint : lua_pushfstring(L, "; %s", refusal_cure(L, index, walk->sending));
    error_raise(L, OUTCOME_TRANSFER, "%s: %s cannot be %s%s", path,
                what ? what : refusal_push_kind(L, index), walk->sending->destination, hint);
}
