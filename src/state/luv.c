#include "state/replace.h"

#include "state/commands.h"
#include "state/library.h"
#include "transfer/error.h"

#include <dlfcn.h>

/* How uv_loop_t and uv_handle_t begin, which libuv 1.x may not change. */
struct uv_loop {
    void *data;
    unsigned active_handles;
    struct list handles;
    void *unused[2];
    unsigned stop_flag; /* from uv_stop until that uv_run returns */
};

struct uv_handle {
    void *data;
    struct uv_loop *loop;
    int type;
    void (*on_close)(void);
    struct list link;
};

enum { UV_ASYNC = 1, UV_RUN_NOWAIT = 2, CALLBACK_MAY_FAIL = 0x01 /* LUVF_CALLBACK_NOEXIT */ };

typedef int luv_call(lua_State *L, int arguments, int results, int flags);

/* In a userdata that the registry keeps. */
struct loop_control {
    struct uv_loop *loop;
    struct uv_handle *waker; /* the loop's own, for its thread pool */
    void (*stop)(struct uv_loop *loop);
    int (*is_alive)(const struct uv_loop *loop);
    int (*is_closing)(const struct uv_handle *handle);
    int (*run)(struct uv_loop *loop, int mode);
    int (*send)(struct uv_handle *async);
    luv_call *call;  /* luv's own */
    bool has_failed; /* a callback of this round has */
};

static const char control_key;

/* Safe in a signal handler. A loop that is not alive cannot be asleep, and may have been closed. */
static void stop_loop(void *data)
{
    const struct loop_control *control = data;
    if (control->is_alive(control->loop)) {
        control->stop(control->loop);
        control->send(control->waker);
    }
}

static struct loop_control *control_of(lua_State *L)
{
    lua_rawgetp(L, LUA_REGISTRYINDEX, &control_key);
    struct loop_control *control = lua_touserdata(L, -1);
    lua_pop(L, 1);
    return control;
}

static int call_back(lua_State *L, int arguments, int results, int flags)
{
    struct guard *guard = guard_current;
    struct loop_control *control = control_of(L);
    /* A stopped loop still finishes its round, and luv runs it to the end as the state closes. No
     * hook would stop those callbacks, which may make the next request. Those of <close> handlers
     * run. */
    control->has_failed = control->has_failed && control->loop->stop_flag;
    bool is_too_late = guard->closing || control->has_failed ||
                       (control->loop->stop_flag && !guard_is_cleaning_up(guard));
    if (is_too_late && guard_is_stopping(guard)) {
        lua_pop(L, arguments + 1);
        return -LUA_ERRRUN;
    }
    if (flags & CALLBACK_MAY_FAIL || guard->closing || !guard->stop) {
        return control->call(L, arguments, results, flags | CALLBACK_MAY_FAIL);
    }
    int base = lua_gettop(L) - arguments;
    lua_pushcfunction(L, guard_fail_later);
    lua_insert(L, base);
    /* luv runs callbacks on the main thread, whichever coroutine runs the loop. */
    lua_State *running = guard_switch(guard, L);
    int status = lua_pcall(L, arguments, results, base);
    lua_remove(L, base);
    if (status != LUA_OK) {
        lua_pop(L, 1);
        guard->stop->source->request(guard->stop,
                                     status == LUA_ERRMEM ? OUTCOME_MEMORY : OUTCOME_ERROR);
        control->has_failed = true;
        control->stop(control->loop); /* also one that is no longer alive has callbacks left */
    }
    guard_switch(guard, running);
    return status == LUA_OK ? lua_gettop(L) - base + 1 : -status;
}

/* A stop that came while the loop did not run is still noted in it, and is not meant for a <close>
 * handler. The end of the handlers' time is, and may come at any moment. */
int luv_run(lua_State *L)
{
    const struct guard *guard = guard_current;
    if (guard->wake && guard_is_cleaning_up(guard)) {
        control_of(L)->loop->stop_flag = 0;
        if (stop_is_due(guard->stop)) {
            stop_loop(control_of(L));
        }
    }
    return control_call_catching(L);
}

static bool has_closing_handle(const struct loop_control *control)
{
    bool found = false;
    LIST_EACH(link, &control->loop->handles) {
        found |= control->is_closing(CONTAINER_OF(link, struct uv_handle, link)) != 0;
    }
    return found;
}

int luv_finish_closing(lua_State *L)
{
    const struct loop_control *control = control_of(L);
    while (control->is_alive(control->loop) && has_closing_handle(control)) {
        control->run(control->loop, UV_RUN_NOWAIT);
    }
    return 0;
}

static bool find(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    memcpy(function, &address, sizeof address);
    return address != NULL;
}

void luv_adopt(lua_State *L)
{
    struct loop_control *control = lua_newuserdatauv(L, sizeof *control, 1);
    lua_pushvalue(L, -3);
    lua_setiuservalue(L, -2, 1); /* the module keeps the loop */
    guard_on_interrupt(guard_current, NULL, NULL);
    lua_rawsetp(L, LUA_REGISTRYINDEX, &control_key);
    void *library =
        lua_isstring(L, -1) ? dlopen(lua_tostring(L, -1), RTLD_NOW | RTLD_NOLOAD) : NULL;
    if (!library) {
        return;
    }
    void (*set_callback)(lua_State *, luv_call *);
    struct uv_loop *(*loop_of)(lua_State *);
    if (find(library, "luv_set_callback", &set_callback) && find(library, "luv_loop", &loop_of) &&
        find(library, "luv_cfpcall", &control->call) && find(library, "uv_stop", &control->stop) &&
        find(library, "uv_loop_alive", &control->is_alive) &&
        find(library, "uv_is_closing", &control->is_closing) &&
        find(library, "uv_run", &control->run) && find(library, "uv_async_send", &control->send)) {
        control->loop = loop_of(L);
        control->waker = NULL;
        control->has_failed = false;
        LIST_EACH(link, &control->loop->handles) {
            struct uv_handle *handle = CONTAINER_OF(link, struct uv_handle, link);
            control->waker = !control->waker && handle->type == UV_ASYNC ? handle : control->waker;
        }
        set_callback(L, call_back);
        guard_on_interrupt(guard_current, stop_loop, control);
    }
    dlclose(library);
}

/* Its upvalues are the command and the user's callback. libuv has reaped the process by now, so its
 * number may be given to another. */
static int on_exit_of_command(lua_State *L)
{
    struct command *command = lua_touserdata(L, lua_upvalueindex(1));
    if (command && guard_current->has_commands) {
        command_disown(command);
    }
    if (!lua_isnil(L, lua_upvalueindex(2))) {
        lua_pushvalue(L, lua_upvalueindex(2));
        lua_insert(L, 1);
        lua_call(L, lua_gettop(L) - 1, 0);
    }
    return 0;
}

int luv_spawn(lua_State *L)
{
    enum { OPTIONS = 2, ON_EXIT };
    luaL_checktype(L, OPTIONS, LUA_TTABLE);
    lua_settop(L, ON_EXIT);
    lua_getfield(L, OPTIONS, "detached");
    bool is_ours = !lua_toboolean(L, -1) && (lua_isnil(L, ON_EXIT) || lua_isfunction(L, ON_EXIT) ||
                                             luaL_getmetafield(L, ON_EXIT, "__call"));
    lua_settop(L, ON_EXIT);
    if (!is_ours) {
        return library_call_replaced(L);
    }
    lua_pushnil(L);
    lua_insert(L, ON_EXIT);
    lua_pushcclosure(L, on_exit_of_command, 2);
    lua_pushvalue(L, lua_upvalueindex(1));
    for (int argument = 1; argument <= ON_EXIT; argument++) {
        lua_pushvalue(L, argument);
    }
    lua_call(L, ON_EXIT, LUA_MULTRET);
    if (lua_isuserdata(L, ON_EXIT + 1) && lua_isinteger(L, ON_EXIT + 2)) {
        guard_current->has_commands = true;
        lua_pushlightuserdata(L,
                              command_adopt((pid_t)lua_tointeger(L, ON_EXIT + 2), guard_current));
        lua_setupvalue(L, ON_EXIT, 1);
        guard_interrupt(); /* the signal may have come before the command was listed */
    }
    return lua_gettop(L) - ON_EXIT;
}
