#include "stdlib/load_watch.h"

#include "base/text.h"
#include "stdlib/inspect.h"
#include "stdlib/known_modules.h"
#include "stdlib/library.h"
#include "stdlib/pure_functions.h"

#include <sys/stat.h>

/* A file that changes twice within one tick of its clock looks the same. Some tick only every 2 s.
 */
bool read_file_version(const char *path, struct file_version *version)
{
    struct stat file;
    if (stat(path, &file) != 0) {
        return false;
    }
    *version = (struct file_version){file.st_dev, file.st_ino, (uint64_t)file.st_size,
                                     file.st_ctim.tv_sec, file.st_ctim.tv_nsec};
    int64_t age = clock_read(CLOCK_REALTIME) - file.st_ctim.tv_sec * SECOND - file.st_ctim.tv_nsec;
    return age > (file.st_ctim.tv_nsec ? 20 * MILLISECOND : 2 * SECOND);
}

void load_watch_note_file(struct load_watch *watch, const char *path,
                          const struct file_version *version)
{
    if (version) {
        buffer_append(&watch->files, version, sizeof *version);
        buffer_append(&watch->files, path, strlen(path) + 1);
    }
    watch->is_unreliable |= !version || watch->files.failed;
}

bool files_are_unchanged(const struct buffer *files)
{
    struct file_version now;
    for (size_t at = 0; at < files->size; at += strlen(files->data + at) + 1) {
        const char *then = files->data + at;
        at += sizeof now;
        if (!read_file_version(files->data + at, &now) || memcmp(&now, then, sizeof now) != 0) {
            return false;
        }
    }
    return true;
}

void load_watch_free(struct load_watch *watch)
{
    buffer_free(&watch->records);
    buffer_free(&watch->files);
}

static void note_impurity(struct load_watch *watch, const char *format, const char *name)
{
    watch->impurities++;
    snprintf(watch->latest_reason, sizeof watch->latest_reason, format, label_of(name).text);
}

/* Lua calls it for any buffer that outgrew the stack. */
static bool frees_a_buffer(lua_State *L, lua_CFunction function)
{
    return luaL_getmetatable(L, "_UBOX*") == LUA_TTABLE && lua_getfield(L, -1, "__close") &&
           lua_tocfunction(L, -1) == function;
}

/* The module's name if the function is a loader that `require` calls, or NULL. */
static const char *module_being_opened(lua_State *L, const lua_Debug *event)
{
    lua_Debug caller;
    if (!lua_getstack(L, 1, &caller) || !lua_getinfo(L, "f", &caller) ||
        lua_tocfunction(L, -1) != library_current()->require || !lua_getlocal(L, event, 1)) {
        return NULL;
    }
    return lua_tostring(L, -1);
}

static void on_call(lua_State *L, lua_Debug *event)
{
    struct load_watch *watch = library_current()->watch;
    if (!watch) {
        lua_sethook(L, NULL, 0, 0); /* a coroutine inherited it */
        return;
    }
    lua_getinfo(L, "f", event);
    lua_CFunction function = lua_tocfunction(L, -1);
    if (!function || pure_functions_include(function) || frees_a_buffer(L, function)) {
        return;
    }
    const char *module = module_being_opened(L, event);
    if (!module) {
        lua_getinfo(L, "n", event);
        note_impurity(watch, "it calls '%s' as it loads",
                      event->name ? event->name : "a C function");
    } else if (!known_modules_include(module)) {
        note_impurity(watch, "'%s' is a C module that tidepool does not know", module);
    }
}

static bool was_impure(const struct load_watch *watch, const char *module)
{
    const struct load_record *records = (const void *)watch->records.data;
    for (size_t i = 0; watch->has_impure && i < watch->records.size / sizeof *records; i++) {
        if (*records[i].verdict.reason && strcmp(records[i].verdict.module, module) == 0) {
            return true;
        }
    }
    return false;
}

/* The module is on top of the stack. */
static void add_record(lua_State *L, struct load_watch *watch, const char *name,
                       unsigned impurities_before)
{
    struct load_record record = {0};
    if (known_modules_include(name) && !known_modules_accept(L, name)) {
        note_impurity(watch, "tidepool does not know this version of '%s'", name);
    }
    if (strlen(name) >= sizeof record.verdict.module) {
        note_impurity(watch, "the name '%s' is too long", name);
    }
    snprintf(record.verdict.module, sizeof record.verdict.module, "%s", name);
    if (watch->impurities != impurities_before) {
        memcpy(record.verdict.reason, watch->latest_reason, sizeof record.verdict.reason);
        watch->has_impure = true;
    } else if (watch->takes_digests) {
        record.digest = inspect_digest(L);
    }
    buffer_append(&watch->records, &record, sizeof record);
    watch->is_unreliable |= watch->records.failed;
}

int load_watch_require(lua_State *L, struct load_watch *watch, lua_CFunction require,
                       bool is_outermost)
{
    const char *name = luaL_checkstring(L, 1);
    unsigned impurities_before = watch->impurities;
    if (!lua_gethook(L)) {
        lua_sethook(L, on_call, LUA_MASKCALL, 0);
        guard_interrupt(); /* the stop's hook may just have been replaced */
    } else if (lua_gethook(L) != on_call) {
        note_impurity(watch, "'%s' was loaded under a debug hook", name);
    }
    int results = require(L);
    if (is_outermost && lua_gethook(L) == on_call) {
        lua_sethook(L, NULL, 0, 0);
        guard_interrupt();
    }
    if (results > 1) {
        lua_pushvalue(L, -2);
        add_record(L, watch, name, impurities_before);
        lua_pop(L, 1);
    } else if (was_impure(watch, name)) {
        note_impurity(watch, "it needs '%s', which is loaded for each task", name);
    }
    return results;
}
