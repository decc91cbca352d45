/* What a task raised, kept outside any state. */
#pragma once

#include "os/outcome.h"
#include "transfer/parcel.h"

#include <stdatomic.h>

/* Immutable once it is made. */
struct failure {
    atomic_uint references;
    bool is_stop; /* its message only says why the task was stopped */
    enum outcome kind;
    struct parcel value; /* empty if it could not travel */
    const char *traceback;
    size_t message_size;
    char message[];
};

/* `text` has a NUL after its size. NULL when out of memory. */
struct failure *failure_create(enum outcome kind, const char *text, size_t size,
                               const char *traceback);

/* The message handler of a task. */
int failure_note_traceback(lua_State *L);

/* Records the error on top of the stack. `failure` stays NULL when out of memory. */
enum outcome failure_capture(lua_State *L, int status, struct failure **failure);

/* These accept NULL. */
struct failure *failure_retain(struct failure *failure);
void failure_release(struct failure *failure);
