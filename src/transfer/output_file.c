#include "transfer/output_file.h"

#include "transfer/error.h"
#include "transfer/identity.h"
#include "transfer/lua_versions.h"
#include "transfer/placeholder.h"
#include "transfer/standard.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

/* ---- The owner's side ---- */

static struct sink *take_sink(lua_State *L, int index, luaL_Stream *stream)
{
    state_table_push(L, SINKS);
    raw_lookup(L, lua_gettop(L), index);
    struct sink *sink = lua_touserdata(L, -1);
    lua_pushnil(L);
    raw_store(L, lua_gettop(L) - 2, index);
    lua_pop(L, 2);
    stream->closef = (lua_CFunction)sink->owners_close;
    return sink;
}

/* A file that only tasks still hold is collected here, and must stay open for them. Others may
 * need this state to close, or have a reader that waits for their end. */
static int close_shared(lua_State *L)
{
    luaL_Stream *stream = lua_touserdata(L, 1);
    struct sink *sink = take_sink(L, 1, stream);
    lua_CFunction own_close = stream->closef;
    struct stat about;
    bool hands_over = lua_gc(L, LUA_GCISRUNNING) < 0 && lua_rawlen(L, 1) == sizeof *stream &&
                      fstat(fileno(stream->f), &about) == 0 && S_ISREG(about.st_mode) &&
                      fflush(stream->f) == 0;
    stream->closef = NULL;
    int error = sink_disown(sink, hands_over);
    int results = hands_over ? luaL_fileresult(L, true, NULL) : own_close(L);
    errno = error ? error : errno;
    return error && lua_toboolean(L, -results) ? luaL_fileresult(L, false, NULL) : results;
}

struct sink *output_file_share(lua_State *L, int index)
{
    luaL_Stream *stream = luaL_testudata(L, index, LUA_FILEHANDLE);
    if (stream && stream->closef == close_shared) {
        state_table_get(L, SINKS, index);
        struct sink *known = lua_touserdata(L, -1);
        lua_pop(L, 1);
        return known;
    }
    if (!stream || !stream->closef || (fcntl(fileno(stream->f), F_GETFL) & O_ACCMODE) == O_RDONLY) {
        return NULL;
    }
    state_table_push(L, SINKS);
    lua_pushboolean(L, true); /* so that storing the sink cannot fail */
    raw_store(L, lua_gettop(L) - 1, index);
    struct sink *sink = sink_create(stream->f);
    if (!sink) {
        error_raise_memory(L);
    }
    lua_pushlightuserdata(L, sink);
    raw_store(L, lua_gettop(L) - 1, index);
    lua_pop(L, 1);
    sink->owners_close = (void (*)(void))stream->closef;
    stream->closef = close_shared;
    return sink;
}

void output_file_unshare(lua_State *L, int index)
{
    luaL_Stream *stream = lua_touserdata(L, index);
    if (stream->closef == close_shared) {
        sink_disown(take_sink(L, index, stream), false);
    }
}

void output_file_push_default(lua_State *L)
{
    if (state_slot_push(L, DEFAULT_OUTPUT) == LUA_TNIL) {
        lua_pop(L, 1);
        lua_getfield(L, LUA_REGISTRYINDEX, "_IO_output");
    }
}

/* ---- A task's side ---- */

void join_written(lua_State *L, int first, struct joined *joined)
{
    int last = lua_gettop(L);
    luaL_Buffer *buffer = &joined->buffer;
    joined->bad_argument = 0;
    if (last == first && lua_type(L, first) == LUA_TSTRING) {
        joined->text = lua_tolstring(L, first, &joined->size);
        return;
    }
    luaL_buffinit(L, buffer);
    for (int i = first; i <= last && !joined->bad_argument; i++) {
        enum { MOST_DIGITS = 24 };
        if (lua_isinteger(L, i)) {
            char *room = luaL_prepbuffsize(buffer, MOST_DIGITS);
            luaL_addsize(buffer, (size_t)lua_integer2str(room, MOST_DIGITS, lua_tointeger(L, i)));
        } else if (lua_type(L, i) == LUA_TNUMBER) {
            push_float_as_written(L, i);
            luaL_addvalue(buffer);
        } else if (lua_type(L, i) == LUA_TSTRING) {
            luaL_addlstring(buffer, lua_tostring(L, i), (size_t)lua_rawlen(L, i));
        } else {
            joined->bad_argument = i;
        }
    }
    joined->size = luaL_bufflen(buffer);
    joined->text = luaL_buffaddr(buffer);
}

static struct sink *check_sink(lua_State *L)
{
    if (placeholder_at(L, 1)) {
        placeholder_fail(L, 1);
    }
    return handle_check(L, 1, output_file_type.name);
}

static int push_outcome(lua_State *L, int error)
{
    if (error == SINK_CLOSED) {
        return luaL_error(L, "cannot write to a file: %s", write_problem(error));
    }
    errno = error;
    return error ? push_write_failure(L, 0) : (lua_pushvalue(L, 1), 1);
}

int output_file_write(lua_State *L)
{
    struct sink *sink = check_sink(L);
    struct joined joined;
    join_written(L, 2, &joined);
    int error = sink_write(sink, joined.text, joined.size, false);
    check_joined(L, &joined);
    return push_outcome(L, error);
}

int output_file_flush(lua_State *L)
{
    return push_outcome(L, sink_write(check_sink(L), "", 0, true));
}

static int method_setvbuf(lua_State *L)
{
    static const char *const modes[] = {"full", "no", "line", NULL};
    check_sink(L)->always_flush = luaL_checkoption(L, 2, NULL, modes) != 0;
    lua_pushboolean(L, true);
    return 1;
}

int output_file_refuse(lua_State *L)
{
    luaL_where(L, 1);
    error_raise(L, OUTCOME_TRANSFER,
                "%sa task can only write to its submitter's file: to read, seek or close it, "
                "give tidepool.move(file) as an argument, map over tidepool.lines(file), or open "
                "it in the task or in `init`",
                lua_tostring(L, -1));
}

/* For the methods that the script has added to files. */
static int find_added_method(lua_State *L)
{
    return standard_push(L, STD_FILE_METHODS) == LUA_TTABLE && raw_lookup(L, 3, 2);
}

static int to_string(lua_State *L)
{
    lua_pushfstring(L, "file (%p)", check_sink(L));
    return 1;
}

const struct handle_type output_file_type = {
    .name = "tidepool.output",
    .methods = (const luaL_Reg[]){{"write", output_file_write},
                                  {"flush", output_file_flush},
                                  {"setvbuf", method_setvbuf},
                                  {"read", output_file_refuse},
                                  {"lines", output_file_refuse},
                                  {"seek", output_file_refuse},
                                  {"close", output_file_refuse},
                                  {NULL, NULL}},
    .metamethods = (const luaL_Reg[]){{"__close", output_file_refuse},
                                      {"__tostring", to_string},
                                      {NULL, NULL}},
    .unlisted = (const luaL_Reg[]){{"__index", find_added_method}, {NULL, NULL}},
    .retain = sink_retain,
    .release = sink_release,
    .crossing = CROSSES_AS_OUTPUT};
