/* What a pool's worker processes are started with, as it was when the pool was made. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

struct launch {
    char *program; /* NULL if it was not found */
    int folder;    /* a descriptor of the directory, or -1 if that cannot be entered */
    char **environment;
    const struct wire_types *types;
    atomic_uint failures; /* starts that have failed since the last that worked */
};

/* `program` may be NULL. Gives NULL when out of memory. */
struct launch *launch_create(const char *program, const struct wire_types *types);
/* NULL is harmless to both. */
void launch_close_folder(struct launch *launch);
void launch_free(struct launch *launch);

/* Called by the tidepool command, which is its own worker program. `script` may be NULL; it is the
 * command's file, if the process is an interpreter that runs that. */
void launch_own_program(const char *script);

/* The file that this code was loaded from, or that script, or "". */
const char *launch_own_file(void);

/* In the command: a path that starts it again. */
const char *launch_self(void);
