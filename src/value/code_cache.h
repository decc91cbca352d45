/* The process's one cache of bytecode: compiled modules, and functions that were handed over. Equal
 * code is then one blob, so a worker can tell by its address that a function keeps coming. */
#pragma once

#include "base/blob.h"

#include <stdint.h>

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

/* These give a reference, or NULL if it is not cached. */
struct blob *code_cache_find_file(const char *path, const struct file_version *version);
struct blob *code_cache_find_function(const char *bytes, size_t size);

/* These take a reference of their own. A file's code is labelled with its path. */
void code_cache_add_file(struct blob *code, const struct file_version *version);
void code_cache_add_function(struct blob *code);
