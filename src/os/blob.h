/* Immutable bytes with a label, shared between threads: bytecode and where it was defined, or
 * package.cpath and package.path. */
#pragma once

#include "os/refcount.h"

#include <stddef.h>

struct blob {
    atomic_uint references;
    char apart[60]; /* submitters count while workers read: keep them off one cache line */
    const char *label;
    struct blob *more; /* a reference that its maker may set, or NULL */
    size_t size;
    char bytes[]; /* followed by a NUL */
};

/* NULL when out of memory. */
struct blob *blob_create(const char *label, const void *bytes, size_t size);

/* These accept NULL. */
struct blob *blob_retain(struct blob *blob);
void blob_release(struct blob *blob);
