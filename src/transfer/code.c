#include "transfer/code.h"

#include "os/buffer.h"
#include "os/forks.h"
#include "os/hash.h"
#include "transfer/error.h"
#include "transfer/layout.h"
#include "transfer/lua_versions.h"
#include "transfer/transfer_cache.h"

#include <stdio.h>

/* ---- The cache ---- */

enum { SETS = 512, WAYS = 4 };

THREAD_LOCAL struct cached_code *recent_code;

static struct cached_code sets[SETS]
                              [WAYS]; /* under LOCK_BYTECODE; the latest used is first in its set */

/* A file's path, or a function's bytes. */
struct code_key {
    const char *bytes;
    size_t size;
    bool is_file;
};

static struct code_key code_key_of(const struct cached_code *entry)
{
    const struct blob *code = entry->code;
    return entry->is_file ? (struct code_key){code->label, strlen(code->label), true}
                          : (struct code_key){code->bytes, code->size, false};
}

static bool has_key(const struct cached_code *entry, struct code_key key)
{
    if (!entry->code || entry->is_file != key.is_file) {
        return false;
    }
    struct code_key own = code_key_of(entry);
    return own.size == key.size && memcmp(own.bytes, key.bytes, key.size) == 0;
}

/* Takes the lock, and moves the key's entry, or else the oldest, to the front of its set. */
static struct cached_code *lock_entry(struct code_key key, uint64_t hash)
{
    struct cached_code *set = sets[hash % SETS];
    global_lock(LOCK_BYTECODE);
    size_t way = 0;
    while (way < WAYS - 1 && !has_key(&set[way], key)) {
        way++;
    }
    struct cached_code chosen = set[way];
    memmove(set + 1, set, way * sizeof *set);
    *set = chosen;
    return set;
}

static bool is_current(const struct cached_code *entry, struct code_key key,
                       const struct file_version *version)
{
    return has_key(entry, key) && memcmp(&entry->version, version, sizeof *version) == 0;
}

static struct blob *find(struct code_key key, const struct file_version *version)
{
    uint64_t hash = hash_bytes(key.bytes, key.size);
    struct cached_code *recent = recent_code ? &recent_code[hash % RECENT_CODE] : NULL;
    if (recent && is_current(recent, key, version)) {
        return blob_retain(recent->code);
    }
    const struct cached_code *entry = lock_entry(key, hash);
    struct blob *code = is_current(entry, key, version) ? blob_retain(entry->code) : NULL;
    global_unlock(LOCK_BYTECODE);
    if (recent && code) {
        blob_release(recent->code);
        *recent = (struct cached_code){blob_retain(code), key.is_file, *version};
    }
    return code;
}

static void add(struct cached_code added)
{
    struct code_key key = code_key_of(&added);
    struct cached_code *entry = lock_entry(key, hash_bytes(key.bytes, key.size));
    struct blob *evicted = entry->code;
    *entry = added;
    global_unlock(LOCK_BYTECODE);
    blob_release(evicted);
}

struct blob *code_cache_find_file(const char *path, const struct file_version *version)
{
    return find((struct code_key){path, strlen(path), true}, version);
}

struct blob *code_cache_find_function(const char *bytes, size_t size)
{
    return size > LARGE_CODE ? NULL
                             : find((struct code_key){bytes, size}, &(struct file_version){0});
}

void code_cache_add_file(struct blob *code, const struct file_version *version)
{
    add((struct cached_code){blob_retain(code), true, *version});
}

void code_cache_add_function(struct blob *code)
{
    if (!code_is_large(code)) {
        add((struct cached_code){blob_retain(code)});
    }
}

/* ---- Code ---- */

enum { LABEL_SIZE = LUA_IDSIZE + 16 };

static int write_piece(lua_State *L, const void *piece, size_t size, void *buffer)
{
    (void)L;
    buffer_append(buffer, piece, size);
    return ((struct buffer *)buffer)->failed;
}

static int hash_piece(lua_State *L, const void *piece, size_t size, void *hash)
{
    (void)L;
    *(uint64_t *)hash = hash_mix(*(uint64_t *)hash ^ hash_bytes(piece, size));
    return 0;
}

uint64_t code_hash(lua_State *L)
{
    uint64_t hash = LUA_TFUNCTION;
    lua_dump(L, hash_piece, &hash, true);
    return hash;
}

static const char *describe(lua_State *L, int index, char label[LABEL_SIZE])
{
    lua_Debug info;
    if (!lua_isfunction(L, index)) {
        return "callable";
    }
    lua_pushvalue(L, index);
    lua_getinfo(L, ">S", &info);
    if (*info.what == 'C') {
        return "C function";
    }
    snprintf(label, LABEL_SIZE, "%s:%d", info.short_src, info.linedefined);
    return label;
}

struct blob *code_label_only(lua_State *L, int index)
{
    char label[LABEL_SIZE];
    return blob_create(describe(L, index, label), "", 0);
}

/* With no label, it is a function that is handed over, and goes through the cache. */
static struct blob *dump(lua_State *L, const char *label)
{
    char storage[1024];
    char own_label[LABEL_SIZE];
    struct buffer bytes = BUFFER_OVER(storage);
    bool dumped = dump_function(L, write_piece, &bytes);
    struct blob *code = dumped && !label ? code_cache_find_function(bytes.data, bytes.size) : NULL;
    if (dumped && !code) {
        code = blob_create(label ? label : describe(L, -1, own_label), bytes.data, bytes.size);
        if (code && !label) {
            code_cache_add_function(code);
        }
    }
    buffer_free(&bytes);
    return code;
}

struct blob *code_dump(lua_State *L, const char *label)
{
    return dump(L, label);
}

/* The cache keeps one closure of each function, weakly. While that lives, so does its prototype,
 * whose address can then stand for no other. */
static int slot_of(const void *closure)
{
    return (int)(hash_mix((uintptr_t)prototype_of(closure)) % CODE_SLOTS);
}

struct blob *code_recall(lua_State *L, const struct transfer_cache *cache, int index)
{
    if (!cache->numbers[CACHE_CLOSURES] || !lua_isfunction(L, index) || lua_iscfunction(L, index)) {
        return NULL;
    }
    const void *closure = lua_topointer(L, index);
    int slot = slot_of(closure);
    transfer_cache_push(L, cache, CACHE_CLOSURES);
    const void *kept = lua_rawgeti(L, -1, slot + 1) == LUA_TFUNCTION ? lua_topointer(L, -1) : NULL;
    bool is_known = kept == closure || (kept && !lua_iscfunction(L, -1) &&
                                        prototype_of(kept) == prototype_of(closure));
    lua_pop(L, 2);
    return is_known ? cache->code_by_closure[slot] : NULL;
}

struct blob *code_of(lua_State *L, int index)
{
    NOTE_STACK(L);
    struct transfer_cache *cache = transfer_cache_get(L);
    struct blob *code = code_recall(L, cache, index);
    if (code) {
        return code;
    }
    int slot = slot_of(lua_topointer(L, index));
    transfer_cache_push_weak(L, cache, CACHE_CLOSURES, "v");
    lua_pushboolean(L, false); /* so that storing the closure below cannot fail */
    lua_rawseti(L, -2, slot + 1);
    lua_pushvalue(L, index);
    code = dump(L, NULL);
    if (!code) {
        error_raise_memory(L);
    }
    if (code_is_large(code)) {
        slot = CODE_SLOTS; /* one place for all of them, where code_recall does not look */
        lua_pop(L, 1);
    } else {
        lua_rawseti(L, -2, slot + 1);
    }
    lua_pop(L, 1);
    blob_release(cache->code_by_closure[slot]);
    ASSERT_STACK(L, 0);
    return cache->code_by_closure[slot] = code;
}
