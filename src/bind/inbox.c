/* The inbox of futures that lua/tidepool builds on. */
#include "monitor/inbox.h"
#include "bind/bind.h"

#include "value/error.h"

#include <errno.h>
#include <stdlib.h>

static const struct handle_type inbox_type;

static void destroy(void *inbox)
{
    inbox_destroy(inbox, false);
    free(inbox);
}

/* (decider) */
int core_inbox(lua_State *L)
{
    static const char *const deciders[] = {"none", "success", "failure", NULL};
    enum decider decider = (enum decider)luaL_checkoption(L, 1, "none", deciders);
    struct handle *handle = handle_new(L, &inbox_type);
    inbox_init(handle_hold(L, handle, malloc(sizeof(struct inbox))), decider);
    return 1;
}

/* (future, tag) */
static int method_add(lua_State *L)
{
    struct inbox *inbox = handle_check(L, 1, inbox_type.name);
    struct job *job = handle_check(L, 2, future_type_name);
    if (!inbox_may_add(inbox, &job->task)) {
        raise_inherited(L);
    }
    if (!inbox_add(inbox, job->task.pool, &job->task, lua_tointeger(L, 3))) {
        error_raise_memory(L);
    }
    return 0;
}

/* (deadline) Returns a tag, or nothing. */
static int method_take(lua_State *L)
{
    struct task *task;
    int64_t tag;
    enum wait_result result;
    do { /* a signal's hook may close it between two waits */
        struct inbox *inbox = handle_check(L, 1, inbox_type.name);
        result = inbox_take(inbox, lua_tointeger(L, 2), 1, &task, &tag);
    } while (must_wait_again(L, result, NULL));
    if (result != WAIT_DONE) {
        return 0;
    }
    task_release(task);
    lua_pushinteger(L, tag);
    return 1;
}

static int method_descriptor(lua_State *L)
{
    struct inbox *inbox = handle_check(L, 1, inbox_type.name);
    check_not_sandboxed(L, "opening a descriptor");
    int descriptor = inbox_descriptor(inbox);
    if (descriptor < 0) {
        raise_at_caller(L, "cannot open a descriptor for the inbox: %s", strerror(errno));
    }
    lua_pushinteger(L, descriptor);
    return 1;
}

static const struct handle_type inbox_type = {
    .name = "tidepool.collector",
    .methods = (const luaL_Reg[]){{"add", method_add},
                                  {"take", method_take},
                                  {"descriptor", method_descriptor},
                                  {"close", handle_close},
                                  {NULL, NULL}},
    .release = destroy};
