#include "state/failure.h"

#include "os/refcount.h"
#include "state/guard.h"
#include "transfer/error.h"

#include <stdlib.h>

static const char traceback_key;

static bool is_stopping(void)
{
    return guard_current && guard_is_stopping(guard_current);
}

int failure_note_traceback(lua_State *L)
{
    if (!is_stopping()) {
        error_push_traceback(L, 1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &traceback_key);
    }
    return 1;
}

static const char *take_traceback(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &traceback_key);
    lua_pushnil(L);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &traceback_key);
    return lua_isstring(L, -1) ? lua_tostring(L, -1) : "";
}

/* A subtask's frames come first, and then those of the task that let its error through. */
static const char *join_tracebacks(lua_State *L, const char *own)
{
    lua_getfield(L, 1, "traceback");
    const char *inner = lua_tostring(L, -1);
    const char *frames = strchr(own, '\n');
    if (!inner || !frames || strcmp(inner, own) == 0) {
        return inner ? inner : own;
    }
    return lua_pushfstring(L, "%s\n\t(raised again at)%s", inner, frames);
}

struct failure *failure_create(enum outcome kind, const char *text, size_t size,
                               const char *traceback)
{
    struct failure *failure = malloc(sizeof *failure + size + strlen(traceback) + 2);
    if (!failure) {
        return NULL;
    }
    *failure = (struct failure){1, .kind = kind, .message_size = size};
    char *end = (char *)memcpy(failure->message, text, size + 1) + size + 1;
    failure->traceback = end;
    stpcpy(end, traceback);
    return failure;
}

/* To the message on top of the stack, since the `index` of the task's own error will be another. */
static void add_index(lua_State *L)
{
    if (lua_getfield(L, 1, "index") == LUA_TNUMBER && lua_isstring(L, -2)) {
        lua_pushfstring(L, " (item %I)", lua_tointeger(L, -1));
        lua_remove(L, -2);
        lua_concat(L, 2);
    } else {
        lua_pop(L, 1);
    }
}

/* Fills in the failure before it tries to pack the value, which may well raise. */
static int capture(lua_State *L)
{
    struct failure **failure = lua_touserdata(L, 2);
    enum outcome kind = error_kind(L, 1);
    const char *traceback = take_traceback(L);
    if (kind != OUTCOME_OK) {
        traceback = join_tracebacks(L, traceback);
        lua_getfield(L, 1, "value");
        lua_getfield(L, 1, "message");
        add_index(L);
    } else {
        lua_pushvalue(L, 1);
        lua_pushvalue(L, 1);
    }
    int value = lua_gettop(L) - 1;
    const char *text = error_push_text(L, -1);
    bool is_own = kind == OUTCOME_OK || kind == OUTCOME_PENDING;
    *failure =
        failure_create(is_own ? OUTCOME_ERROR : kind, text, (size_t)lua_rawlen(L, -1), traceback);
    if (*failure) {
        (*failure)->is_stop = is_stopping() && (*failure)->kind != OUTCOME_ERROR &&
                              (*failure)->kind != OUTCOME_TRANSFER;
        lua_pushvalue(L, value);
        parcel_pack(
            L, 1,
            &(struct sending){"value", "raised", .from_sandbox = in_sandbox(), .route = AS_RESULT},
            &(*failure)->value);
    }
    return 0;
}

enum outcome failure_capture(lua_State *L, int status, struct failure **failure)
{
    if (is_stopping()) {
        /* Whatever a <close> handler raised on top of it, the stop is what happened. */
        if (error_push_stop(L) == LUA_TNIL) {
            return stop_reason(guard_current->stop);
        }
    } else if (status == LUA_ERRMEM) {
        return OUTCOME_MEMORY;
    }
    lua_pushcfunction(L, capture);
    lua_insert(L, -2);
    lua_pushlightuserdata(L, failure);
    lua_pcall(L, 2, 0, 0);
    return *failure ? (*failure)->kind : OUTCOME_MEMORY;
}

struct failure *failure_retain(struct failure *failure)
{
    if (failure) {
        refcount_add(&failure->references);
    }
    return failure;
}

void failure_release(struct failure *failure)
{
    if (failure && refcount_drop(&failure->references)) {
        parcel_clear(&failure->value);
        free(failure);
    }
}
