#include "value/code.h"

#include "base/hash.h"
#include "base/process.h"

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
    process_lock(LOCK_BYTECODE);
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
    process_unlock(LOCK_BYTECODE);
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
    process_unlock(LOCK_BYTECODE);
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
