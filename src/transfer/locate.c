#include "transfer/locate.h"

#include "transfer/error.h"
#include "transfer/identity.h"
#include "transfer/parts.h"

#include <ctype.h>

enum { SHOWN_AT_EACH_END = 8, SHOWN_OF_A_KEY = 40 };

/* A breadth-first search. `parents` has, for each object that it has reached, the one that holds
 * it, or the words for a root. */
struct search {
    lua_State *L;
    const struct walk *walk;
    int target, parents, queue;
    int object; /* whose parts are being visited */
    lua_Integer queued;
    int step; /* to the target, once visit_parts has stopped there */
};

static bool was_entered(const struct search *search, int index)
{
    const void *address = lua_topointer(search->L, index);
    const struct seen *described = search->walk->described;
    return seen_mark(search->walk->seen, address) >= MARK_COPIED ||
           (described && seen_mark(described, address) >= MARK_COPIED);
}

static bool enqueue(void *data, int step)
{
    (void)step;
    struct search *search = data;
    lua_State *L = search->L;
    int part = lua_gettop(L);
    bool is_target = lua_rawequal(L, part, search->target);
    if ((is_target || was_entered(search, part)) &&
        raw_lookup(L, search->parents, part) == LUA_TNIL) {
        lua_pushvalue(L, search->object);
        raw_store(L, search->parents, part);
        lua_pushvalue(L, part);
        lua_rawseti(L, search->queue, ++search->queued);
    }
    lua_settop(L, part - 1);
    return !is_target;
}

static bool stop_at_target(void *data, int step)
{
    struct search *search = data;
    bool is_target = lua_rawequal(search->L, -1, search->target);
    search->step = step;
    lua_pop(search->L, 1);
    return !is_target;
}

/* An object with __transfer has the results of that for its parts. */
static bool push_parts_holder(const struct search *search, int object)
{
    int rebuilt = search->walk->rebuilt;
    bool is_rebuilt = rebuilt && raw_lookup(search->L, rebuilt, object) == LUA_TTABLE;
    if (!is_rebuilt) {
        lua_pushvalue(search->L, object);
    }
    return is_rebuilt;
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

/* From the search's object to its target. */
static void push_step(struct search *search)
{
    lua_State *L = search->L;
    int result = lua_gettop(L) + 1;
    bool is_rebuilt = push_parts_holder(search, search->object);
    visit_parts(L, lua_gettop(L), stop_at_target, search);
    if (is_rebuilt) {
        lua_pushfstring(L, ", result %I of __transfer", lua_tointeger(L, -1));
    } else if (search->step == PART_VALUE) {
        push_field_step(L, lua_gettop(L));
    } else if (search->step > PART_VALUE) {
        lua_pushfstring(L, ", upvalue '%s'", lua_getupvalue(L, search->object, search->step));
    } else {
        lua_pushstring(L, search->step == PART_KEY ? ", a key" : ", its metatable");
    }
    lua_copy(L, -1, result);
    lua_settop(L, result);
}

/* Pushes the chain from the target up to the words for its root, and then the path. */
static const char *push_path(struct search search)
{
    lua_State *L = search.L;
    lua_newtable(L);
    int chain = lua_gettop(L);
    lua_Integer length = 0;
    lua_pushvalue(L, search.target);
    do {
        raw_lookup(L, search.parents, chain + 1);
        lua_insert(L, -2);
        lua_rawseti(L, chain, ++length);
    } while (lua_type(L, -1) != LUA_TSTRING);
    search.object = chain + 2;
    search.target = chain + 3;
    for (lua_Integer at = length - 1; at > 0; at--, lua_settop(L, chain + 1)) {
        lua_rawgeti(L, chain, at + 1);
        lua_rawgeti(L, chain, at);
        lua_pushvalue(L, chain + 1);
        if (at <= SHOWN_AT_EACH_END || length - at < SHOWN_AT_EACH_END) {
            push_step(&search);
        } else {
            lua_pushstring(L, at == SHOWN_AT_EACH_END + 1 ? " ... " : "");
        }
        lua_concat(L, 2);
        lua_replace(L, chain + 1);
    }
    const char *path = lua_tostring(L, -1);
    return *path == ',' ? path + 2 : *path ? path : "the function";
}

static bool find_target(struct search *search)
{
    lua_State *L = search->L;
    const struct sending *sending = search->walk->sending;
    bool is_found = false;
    for (int i = 0; i < search->walk->count && !is_found; i++, lua_settop(L, search->queue)) {
        int number = i + !sending->leads_with_function;
        lua_pushfstring(L,
                        number == 0         ? ""
                        : sending->numbered ? "%s %d"
                                            : "%s",
                        sending->role, number);
        lua_pushvalue(L, search->walk->first + i);
        is_found = !enqueue(search, PART_VALUE);
    }
    for (lua_Integer i = 1; i <= search->queued && !is_found; i++, lua_settop(L, search->queue)) {
        lua_rawgeti(L, search->queue, i);
        push_parts_holder(search, search->object);
        is_found = !visit_parts(L, lua_gettop(L), enqueue, search);
    }
    return is_found;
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
    return !sending ? "make it in the pool's `init`, and assign the new one in its place"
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
    int queue = lua_gettop(L);
    struct search search = {L, walk, index, queue - 1, queue, queue + 1};
    const char *path = find_target(&search) ? push_path(search) : walk->sending->role;
    what = !what && hint && *hint && lua_isfunction(L, index) ? "a function" : what;
    hint = hint && *hint ? hint : lua_pushfstring(L, "; %s", refusal_cure(L, index, walk->sending));
    error_raise(L, OUTCOME_TRANSFER, "%s: %s cannot be %s%s", path,
                what ? what : refusal_push_kind(L, index), walk->sending->destination, hint);
}
