#include "stdlib/left_behind.h"

#include "base/blob.h"
#include "base/clock.h"
#include "base/hash.h"
#include "base/process.h"
#include "base/text.h"
#include "names/load_order.h"
#include "names/module_index.h"
#include "stdlib/globals.h"
#include "value/weak_table.h"
#include "wire/frame.h"

#include <lauxlib.h>
#include <stdlib.h>

enum { MOST_GLOBALS = 64, MOST_MODULES = 256 };

struct module_note {
    uint64_t pool, name_hash;
    struct blob *loaded;   /* its fields as `require` left them, labelled with its name */
    struct blob *prepared; /* as tasks find them; NULL until their state is prepared */
    bool is_new;
    int64_t made_at; /* a module that the script has loaded again since may be another version */
};

/* Under LOCK_LEFT_BEHIND. */
struct left_behind {
    atomic_uint references;
    atomic_bool has_news;
    size_t global_count;
    char globals[MOST_GLOBALS][GLOBAL_NAME_SIZE];
    atomic_size_t modules_noted; /* the oldest makes room */
    struct module_note modules[MOST_MODULES];
};

static const char warned_key;

struct left_behind *left_behind_create(void)
{
    struct left_behind *notes = calloc(1, sizeof *notes);
    return notes ? left_behind_retain(notes) : NULL;
}

struct left_behind *left_behind_retain(struct left_behind *notes)
{
    refcount_add(&notes->references);
    return notes;
}

static size_t module_count(const struct left_behind *notes)
{
    return notes->modules_noted < MOST_MODULES ? notes->modules_noted : MOST_MODULES;
}

static void clear_note(struct module_note *note)
{
    blob_release(note->loaded);
    blob_release(note->prepared);
}

void left_behind_release(struct left_behind *notes)
{
    if (notes && refcount_drop(&notes->references)) {
        for (size_t i = 0; i < module_count(notes); i++) {
            clear_note(&notes->modules[i]);
        }
        free(notes);
    }
}

bool left_behind_has_news(const struct left_behind *notes)
{
    return atomic_load_explicit(&notes->has_news, memory_order_relaxed);
}

void left_behind_note_global(struct left_behind *notes, const char *name)
{
    process_lock(LOCK_LEFT_BEHIND);
    size_t i = 0;
    while (i < notes->global_count && strcmp(notes->globals[i], name) != 0) {
        i++;
    }
    if (i == notes->global_count && i < MOST_GLOBALS) {
        memcpy(notes->globals[notes->global_count++], name, strlen(name) + 1);
        notes->has_news = true;
    }
    process_unlock(LOCK_LEFT_BEHIND);
}

/* Of the module on top of the stack. One that is too large to compare gets no fields. */
static struct blob *describe(lua_State *L, const char *name)
{
    char storage[2048];
    struct buffer fields = BUFFER_OVER(storage);
    bool described = module_fields_describe(L, &fields);
    struct blob *blob = blob_create(name, fields.data, described ? fields.size : 0);
    buffer_free(&fields);
    return blob;
}

/* NULL if there is none. */
static struct module_note *find_note(struct left_behind *notes, const char *name, uint64_t pool)
{
    uint64_t hash = hash_bytes(name, strlen(name));
    for (struct module_note *note = notes->modules; note < notes->modules + module_count(notes);
         note++) {
        if (note->name_hash == hash && note->pool == pool) {
            return note;
        }
    }
    return NULL;
}

static struct module_note *add_note(struct left_behind *notes, struct blob *loaded, uint64_t pool)
{
    struct module_note *note = &notes->modules[notes->modules_noted++ % MOST_MODULES];
    clear_note(note);
    *note = (struct module_note){pool, hash_bytes(loaded->label, strlen(loaded->label)), loaded,
                                 .made_at = clock_now()};
    return note;
}

static void note_module(struct left_behind *notes, lua_State *L, const char *name, uint64_t pool,
                        enum load_moment moment)
{
    struct module_note *note = find_note(notes, name, pool);
    if (!note) {
        struct blob *loaded = moment == PREPARING_IS_OVER ? NULL : describe(L, name);
        if (!loaded) {
            return;
        }
        note = add_note(notes, loaded, pool);
    }
    if (!note->prepared && moment != LOADED_IN_PREPARING) {
        note->prepared =
            moment == PREPARING_IS_OVER ? describe(L, name) : blob_retain(note->loaded);
        notes->has_news = note->is_new = true;
    }
}

void left_behind_note_modules(struct left_behind *notes, lua_State *L, uint64_t pool,
                              enum load_moment moment)
{
    int top = lua_gettop(L);
    if (lua_checkstack(L, 16) &&
        lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE) == LUA_TTABLE) {
        for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
            const char *name = lua_type(L, -2) == LUA_TSTRING ? lua_tostring(L, -2) : NULL;
            if (name && lua_istable(L, -1) && !module_is_standard(name)) {
                process_lock(LOCK_LEFT_BEHIND);
                note_module(notes, L, name, pool, moment);
                process_unlock(LOCK_LEFT_BEHIND);
            }
        }
    }
    lua_settop(L, top);
}

/* ---- From a worker process to its parent ---- */

enum { NO_MORE_NOTES, NOTE_OF_GLOBAL, NOTE_OF_MODULE };

void left_behind_put(struct left_behind *notes, struct frame *frame)
{
    if (left_behind_has_news(notes)) {
        process_lock(LOCK_LEFT_BEHIND);
        notes->has_news = false;
        while (notes->global_count > 0) {
            frame_put(frame, NOTE_OF_GLOBAL);
            frame_put_text(frame, notes->globals[--notes->global_count]);
        }
        for (struct module_note *note = notes->modules; note < notes->modules + module_count(notes);
             note++) {
            if (note->is_new) {
                frame_put(frame, NOTE_OF_MODULE);
                frame_put_text(frame, note->loaded->label);
                frame_put_bytes(frame, note->loaded->bytes, note->loaded->size);
                frame_put_bytes(frame, note->prepared ? note->prepared->bytes : "",
                                note->prepared ? note->prepared->size : 0);
                note->is_new = false;
            }
        }
        process_unlock(LOCK_LEFT_BEHIND);
    }
    frame_put(frame, NO_MORE_NOTES);
}

/* NULL unless each key has a value, and both have their ends. */
static struct blob *take_fields(struct frame *frame, const char *name)
{
    size_t size;
    size_t ends = 0;
    const char *bytes = frame_take_bytes(frame, &size);
    for (size_t i = 0; i < size; i++) {
        ends += bytes[i] == '\0';
    }
    return ends % 2 == 0 && (size == 0 || bytes[size - 1] == '\0') ? blob_create(name, bytes, size)
                                                                   : NULL;
}

void left_behind_take(struct left_behind *notes, struct frame *frame, uint64_t pool,
                      bool is_trusted)
{
    for (uint64_t kind; (kind = frame_take_below(frame, NOTE_OF_MODULE + 1)) != NO_MORE_NOTES;) {
        const char *name = frame_take_text(frame);
        if (kind == NOTE_OF_GLOBAL) {
            if (strlen(name) < GLOBAL_NAME_SIZE) {
                left_behind_note_global(notes, name);
            }
            continue;
        }
        struct blob *loaded = take_fields(frame, name);
        struct blob *prepared = take_fields(frame, name);
        process_lock(LOCK_LEFT_BEHIND);
        if (is_trusted && loaded && prepared && !find_note(notes, name, pool)) {
            struct module_note *note = add_note(notes, blob_retain(loaded), pool);
            note->prepared = blob_retain(prepared);
            notes->has_news = note->is_new = true;
        }
        process_unlock(LOCK_LEFT_BEHIND);
        blob_release(loaded);
        blob_release(prepared);
    }
}

/* ---- The script's side. WARNINGS and WARNED are stack indices in compare_all. ---- */

enum { WARNINGS = 3, WARNED };

static bool was_warned(lua_State *L, int subject)
{
    lua_pushvalue(L, subject);
    bool warned = lua_rawget(L, WARNED) != LUA_TNIL;
    lua_pop(L, 1);
    return warned;
}

/* Pops the message. */
static void add_warning(lua_State *L, int subject)
{
    lua_rawseti(L, WARNINGS, (lua_Integer)lua_rawlen(L, WARNINGS) + 1);
    lua_pushvalue(L, subject);
    lua_pushboolean(L, true);
    lua_rawset(L, WARNED);
}

static bool take_global(struct left_behind *notes, char name[GLOBAL_NAME_SIZE])
{
    process_lock(LOCK_LEFT_BEHIND);
    bool found = notes->global_count > 0;
    if (found) {
        memcpy(name, notes->globals[--notes->global_count], GLOBAL_NAME_SIZE);
    }
    process_unlock(LOCK_LEFT_BEHIND);
    return found;
}

static void compare_globals(struct left_behind *notes, lua_State *L)
{
    char name[GLOBAL_NAME_SIZE];
    for (int i = 0; i < MOST_GLOBALS && take_global(notes, name); i++, lua_settop(L, WARNED)) {
        lua_pushstring(L, name);
        lua_pushglobaltable(L);
        lua_pushvalue(L, -2);
        if (lua_rawget(L, -2) != LUA_TNIL && !was_warned(L, WARNED + 1)) {
            lua_pushfstring(L,
                            "a task read the global '%s' and got nil: the script's globals do not "
                            "travel to a task. Make it local, or set it in the pool's init",
                            label_of(name).text);
            add_warning(L, WARNED + 1);
        }
    }
}

/* A field that init or a later module changed is as its author wants. Of fields that tasks lack,
 * only a module's own plain values count: caches grow, and other modules add functions. */
static bool is_a_change(const struct module_note *note, const char *key, const char *own,
                        const char **theirs)
{
    *theirs = module_fields_find(note->loaded->bytes, note->loaded->size, key);
    bool is_plain = strncmp(own, "a ", 2) != 0 && strncmp(own, "the ", 4) != 0;
    return strcmp(own, *theirs) != 0 &&
           (strcmp(*theirs, "nil") != 0 || (is_plain && !strchr(key, '.'))) &&
           strcmp(*theirs, module_fields_find(note->prepared->bytes, note->prepared->size, key)) ==
               0;
}

/* The script's module is on top of the stack. Never raises. */
static void word_first_change(lua_State *L, const struct module_note *note, char *message,
                              size_t size)
{
    struct blob *own = describe(L, "");
    bool differs = own && !blob_holds(own, "", note->loaded->bytes, note->loaded->size);
    for (const char *key = differs ? own->bytes : NULL; key && key < own->bytes + own->size;) {
        const char *value = key + strlen(key) + 1;
        const char *theirs;
        if (is_a_change(note, key, value, &theirs)) {
            snprintf(
                message, size,
                "'%s' of module '%s' is %s in the script, but %s in a task: changes to a module "
                "do not travel. Make them in the pool's init",
                key, label_of(note->loaded->label).text, value, theirs);
            break;
        }
        key = value + strlen(value) + 1;
    }
    blob_release(own);
}

static void compare_module(struct left_behind *notes, lua_State *L, size_t index, uint64_t pool)
{
    char name[256] = "";
    char message[1024] = "";
    struct module_note *note = &notes->modules[index];
    process_lock(LOCK_LEFT_BEHIND);
    if (note->prepared && note->loaded->size > 0 && (note->is_new || note->pool == pool)) {
        snprintf(name, sizeof name, "%s", note->loaded->label);
    }
    uint64_t hash = note->name_hash;
    int64_t made_at = note->made_at;
    note->is_new = false;
    process_unlock(LOCK_LEFT_BEHIND);
    luaL_getsubtable(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
    lua_pushstring(L, name);
    if (!*name || lua_rawget(L, -2) != LUA_TTABLE || was_warned(L, -1) ||
        load_order_reloaded_at(L, name) > made_at) {
        return;
    }
    process_lock(LOCK_LEFT_BEHIND);
    if (note->name_hash == hash && note->prepared) {
        word_first_change(L, note, message, sizeof message);
    }
    process_unlock(LOCK_LEFT_BEHIND);
    if (*message) {
        lua_pushstring(L, message);
        add_warning(L, WARNED + 2);
    }
}

static int compare_all(lua_State *L)
{
    struct left_behind *notes = lua_touserdata(L, 1);
    notes->has_news = false;
    lua_newtable(L);
    if (lua_rawgetp(L, LUA_REGISTRYINDEX, &warned_key) != LUA_TTABLE) {
        lua_pop(L, 1);
        push_weak_table(L, "k", 0);
        lua_pushvalue(L, -1);
        lua_rawsetp(L, LUA_REGISTRYINDEX, &warned_key);
    }
    compare_globals(notes, L);
    for (size_t i = 0; i < module_count(notes); i++, lua_settop(L, WARNED)) {
        compare_module(notes, L, i, (uint64_t)lua_tointeger(L, 2));
    }
    lua_settop(L, WARNINGS);
    return 1;
}

void left_behind_compare(struct left_behind *notes, lua_State *L, uint64_t pool)
{
    lua_pushcfunction(L, compare_all);
    lua_pushlightuserdata(L, notes);
    lua_pushinteger(L, (lua_Integer)pool);
    lua_call(L, 2, 1);
}
