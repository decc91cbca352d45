#include "state/load_watch.h"

#include "state/library.h"
#include "state/module_search.h"
#include "state/modules.h"

#include <unistd.h>

void load_watch_note_impurity(struct load_watch *watch, const char *format, const char *name)
{
    watch->impurities++;
    watch->latest = verdict_of("", CURE_BY_INIT, format, name);
}

/* A call of a C function, as the hook sees it. */
struct call {
    lua_State *L;
    lua_Debug *event;
    int function; /* its stack index */
    struct load_watch *watch;
};

/* Pushes it, and gives its type. */
static int push_argument(const struct call *call, int number)
{
    if (number > call->event->ntransfer || !lua_getlocal(call->L, call->event, number)) {
        lua_pushnil(call->L);
    }
    return lua_type(call->L, -1);
}

static const char *text_argument(const struct call *call, int number, const char *otherwise)
{
    push_argument(call, number);
    return lua_isstring(call->L, -1) ? lua_tostring(call->L, -1) : otherwise;
}

/* Devices, pipes and the files of /proc and /sys change without a new version. The last two kinds
 * are told by taking no space. */
static bool note_data_file(const struct call *call)
{
    const char *path = text_argument(call, 1, NULL);
    struct stat file;
    if (!path || (stat(path, &file) == 0 && (!S_ISREG(file.st_mode) || file.st_blocks == 0))) {
        return false;
    }
    inputs_note_file(&call->watch->inputs, path);
    return true;
}

static bool note_candidate(const char *path, void *inputs)
{
    inputs_note_file(inputs, path);
    return access(path, R_OK) == 0;
}

static bool note_search(const struct call *call, const char *name, const char *templates,
                        const char *separator, const char *replacement)
{
    if (name && templates) {
        search_each_file(call->L, name, templates, separator, replacement, note_candidate,
                         &call->watch->inputs);
    }
    return true;
}

/* Lua's searchers for C modules have the package table as their upvalue. */
static bool note_c_search(const struct call *call, bool takes_root)
{
    lua_State *L = call->L;
    const char *name = text_argument(call, 1, "");
    if (takes_root && !strchr(name, '.')) {
        return true;
    }
    name = takes_root ? lua_pushlstring(L, name, strcspn(name, ".")) : name;
    lua_getupvalue(L, call->function, 1);
    lua_getfield(L, -1, "cpath");
    return note_search(call, name, lua_tostring(L, -1), ".", LUA_DIRSEP);
}

/* Any other file that a pure module can reach is one that it has opened for reading. */
static bool is_own_file(lua_State *L)
{
    const luaL_Stream *stream = luaL_testudata(L, -1, LUA_FILEHANDLE);
    return stream && stream->f != stdin && stream->f != stdout && stream->f != stderr;
}

/* Lua calls it for any buffer that outgrew the stack. */
static bool frees_a_buffer(lua_State *L, lua_CFunction function)
{
    return luaL_getmetatable(L, "_UBOX*") == LUA_TTABLE && lua_getfield(L, -1, "__close") &&
           lua_tocfunction(L, -1) == function;
}

/* Notes what the call is going to read. False if it is not pure. */
static bool note_inputs(const struct call *call, enum purity purity)
{
    lua_State *L = call->L;
    switch (purity) {
    case READS_VARIABLE:
        inputs_note_variable(&call->watch->inputs, text_argument(call, 1, ""));
        return true;
    case OPENS_FILE:
        return strpbrk(text_argument(call, 2, "r"), "wa+") == NULL && note_data_file(call);
    case READS_FILE:
        return note_data_file(call);
    case USES_FILE:
        return push_argument(call, 1) && is_own_file(L);
    case READS_LINE:
        return lua_getupvalue(L, call->function, 1) && is_own_file(L);
    case SEARCHES_PATH:
        return note_search(call, text_argument(call, 1, NULL), text_argument(call, 2, NULL),
                           text_argument(call, 3, "."), text_argument(call, 4, LUA_DIRSEP));
    case SEARCHES_C:
    case SEARCHES_C_ROOT:
        return note_c_search(call, purity == SEARCHES_C_ROOT);
    case SETS_METATABLE: /* no hook sees what a finalizer does */
        return push_argument(call, 2) != LUA_TTABLE ||
               (lua_pushliteral(L, "__gc"), lua_rawget(L, -2) == LUA_TNIL);
    default:
        return frees_a_buffer(L, lua_tocfunction(L, call->function));
    }
}

/* The module's name if the function is a searcher or a loader that `require` calls, or NULL. */
static const char *module_being_opened(const struct call *call)
{
    lua_Debug caller;
    bool is_from_c = lua_getstack(call->L, 1, &caller) && lua_getinfo(call->L, "S", &caller) &&
                     *caller.what == 'C';
    bool is_by_require =
        modules_is_require_at(call->L, 1) ||
        (is_from_c && modules_is_require_at(call->L, 2)); /* by way of our searcher */
    return is_by_require ? text_argument(call, 1, NULL) : NULL;
}

static void on_call(lua_State *L, lua_Debug *event)
{
    struct load_watch *watch = library_current()->watch;
    if (!watch) {
        lua_sethook(L, NULL, 0, 0); /* a coroutine inherited it */
        return;
    }
    lua_getinfo(L, "fr", event);
    lua_CFunction function = lua_tocfunction(L, -1);
    enum purity purity = function ? purity_of(function) : PURE;
    /* A `require` that raised has left the hook on, and what init itself does is not watched. */
    if (purity == PURE || !(modules_are_loading(L) || modules_are_loading(watch->main))) {
        return;
    }
    struct call call = {L, event, lua_gettop(L), watch};
    if (note_inputs(&call, purity)) {
        return;
    }
    const char *module = module_being_opened(&call);
    watch->draws += purity == DRAWS_A_NUMBER;
    if (purity == SETS_METATABLE) {
        load_watch_note_impurity(watch, "it leaves a %s", "finalizer");
    } else if (!module) {
        lua_getinfo(L, "n", event);
        load_watch_note_impurity(watch, "it calls '%s' as it loads",
                                 event->name ? event->name : "a C function");
    } else if (call.event->ntransfer < 2) { /* a loader also gets where it was found */
        load_watch_note_impurity(watch,
                                 "a searcher in C is asked for '%s'; leave that to the script, or "
                                 "put the chunk in package.preload",
                                 module);
    } else if (!known_modules_include(module) &&
               strcmp(text_argument(&call, 2, ""), ":preload:") == 0) {
        load_watch_note_impurity(
            watch,
            "package.preload has a C function for '%s'; if that only runs Lua, put the chunk there",
            module);
    } else if (!known_modules_include(module)) {
        load_watch_note_impurity(watch, "'%s' is a C module that tidepool does not know", module);
    }
}

static void remove_hook(lua_State *L)
{
    if (lua_gethook(L) == on_call) {
        lua_sethook(L, NULL, 0, 0);
        guard_interrupt(); /* the stop's hook may just have been replaced */
    }
}

void load_watch_begin(struct load_watch *watch, lua_State *L)
{
    *watch = (struct load_watch){L};
    inputs_begin(&watch->inputs);
    library_current()->watch = watch;
}

void load_watch_end(struct load_watch *watch)
{
    library_current()->watch = NULL;
    if (watch->main) {
        remove_hook(watch->main);
    }
}

void load_watch_free(struct load_watch *watch)
{
    inputs_free(&watch->inputs);
    buffer_free(&watch->verdicts);
}

static bool was_impure(const struct load_watch *watch, const char *module)
{
    const struct verdict *verdicts = (const void *)watch->verdicts.data;
    for (size_t i = 0; i < watch->verdicts.size / sizeof *verdicts; i++) {
        if (strcmp(verdicts[i].module, module) == 0) {
            return true;
        }
    }
    return false;
}

int load_watch_require(lua_State *L, struct load_watch *watch, lua_CFunction require,
                       bool is_outermost)
{
    const char *name = luaL_checkstring(L, 1);
    unsigned impurities_before = watch->impurities;
    unsigned draws_before = watch->draws;
    if (!lua_gethook(L)) {
        lua_sethook(L, on_call, LUA_MASKCALL, 0);
        guard_interrupt();
    } else if (lua_gethook(L) != on_call) {
        load_watch_note_impurity(watch, "'%s' was loaded under a debug hook", name);
    }
    int results = require(L);
    if (is_outermost) {
        remove_hook(L);
    }
    if (results == 1) {
        if (was_impure(watch, name)) {
            load_watch_note_impurity(watch, "it needs '%s'", name);
        }
        return results;
    }
    lua_pushvalue(L, -2);
    if (known_modules_include(name) && !known_modules_accept(L, name)) {
        load_watch_note_impurity(watch, "tidepool does not know this version of '%s'", name);
    }
    lua_pop(L, 1);
    if (watch->impurities != impurities_before) {
        snprintf(watch->latest.module, sizeof watch->latest.module, "%s", name);
        watch->latest.cure = watch->draws != draws_before ? CURE_UNKNOWN : CURE_BY_INIT;
        buffer_append(&watch->verdicts, &watch->latest, sizeof watch->latest);
    }
    return results;
}

void load_watch_report(const struct load_watch *watch, struct load_report *report, enum cure cure)
{
    struct verdict *verdicts = (void *)watch->verdicts.data;
    for (size_t i = 0; i < watch->verdicts.size / sizeof *verdicts; i++) {
        verdicts[i].cure = verdicts[i].cure == CURE_UNKNOWN ? CURE_UNKNOWN : cure;
        load_report_add(report, &verdicts[i]);
    }
}
