/* A Lua function's bytecode, with debug information, labelled with its file:line. */
#pragma once

#include "os/blob.h"
#include "os/platform.h"
#include "transfer/transfer_cache.h"

#include <lua.h>
#include <stdint.h>

/* A new blob of the Lua function on top of the stack, or NULL when out of memory. */
struct blob *code_dump(lua_State *L, const char *label);

/* Of the Lua function on top of the stack, without its chunk's name and lines. */
uint64_t code_hash(lua_State *L);

/* The code of the Lua function at the absolute `index`, borrowed until Lua next runs. */
struct blob *code_of(lua_State *L, int index);

/* Only the cached code, if a closure of the same function was sent lately. It raises nothing. */
struct blob *code_recall(lua_State *L, const struct transfer_cache *cache, int index);

/* A blob that only says where the function at `index` was defined. NULL when out of memory. */
struct blob *code_label_only(lua_State *L, int index);

/* The process's one cache of bytecode: compiled modules, and functions that were
 * handed over. Equal code is then one blob, so a worker can tell by its address that a function
 * keeps coming. */
enum { LARGE_CODE = 32 << 10 };

/* A function like this is not kept beyond its use. */
static inline bool code_is_large(const struct blob *code)
{
    return code->size > LARGE_CODE;
}

/* Tells one content of a file from another. Zeroed for what is not a file. */
struct file_version {
    uint64_t device, inode, size;
    int64_t changed_seconds, changed_nanoseconds;
};

/* What a worker has found there lately. Each of its tasks starts with nothing cached in its state,
 * and would otherwise take the process's lock for every function that it hands over. */
enum { RECENT_CODE = 16 };
struct cached_code {
    struct blob *code;
    bool is_file;
    struct file_version version;
};
extern THREAD_LOCAL struct cached_code *recent_code; /* RECENT_CODE of them, or NULL */

/* These give a reference, or NULL if it is not cached. */
struct blob *code_cache_find_file(const char *path, const struct file_version *version);
struct blob *code_cache_find_function(const char *bytes, size_t size);

/* These take a reference of their own. A file's code is labelled with its path. */
void code_cache_add_file(struct blob *code, const struct file_version *version);
void code_cache_add_function(struct blob *code);
