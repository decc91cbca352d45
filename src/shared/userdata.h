/* An application's own memory, which any number of states hold as a handle. */
#pragma once

#include "transfer/handle.h"

struct userdata {
    atomic_uint references;
    void (*destroy)(void *memory); /* may be NULL */
    const char *type;
    size_t size;
    _Alignas(max_align_t) char memory[];
};

extern const struct handle_type userdata_type;

/* Zeroed. NULL when out of memory. */
struct userdata *userdata_create(const char *type, size_t size, void (*destroy)(void *memory));
