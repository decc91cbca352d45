/* What a pool's worker processes are started with, and what each of their tasks starts in. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* The process's directory, environment and locale at one moment. Immutable, but for `folder`. */
struct surroundings {
    atomic_uint references;
    uint64_t serial;
    int folder;       /* a descriptor, which outlasts a rename; or -1 */
    const char *path; /* in its place, if too many are open; otherwise empty */
    const char *locale;
    dev_t device;
    ino_t inode;
    char *variables; /* each ended by a NUL */
    size_t size;
    char *environment[];
};

void surroundings_release(struct surroundings *surroundings); /* NULL is harmless */

struct launch {
    char *program;               /* NULL if it was not found */
    struct surroundings *first;  /* as the pool was made, which is what `init` sees */
    struct surroundings *latest; /* under LOCK_SURROUNDINGS; NULL once the pool has ended */
    const struct wire_types *types;
    atomic_uint failures; /* starts that have failed since the last that worked */
};

/* A reference to those of this moment. NULL when out of memory or of descriptors. */
struct surroundings *launch_surroundings(struct launch *launch);

/* `program` may be NULL. Gives NULL when out of memory. */
struct launch *launch_create(const char *program, const struct wire_types *types);
/* NULL is harmless to both. */
void launch_forget_surroundings(struct launch *launch);
void launch_free(struct launch *launch);

/* Called by the tidepool command, which is its own worker program. `script` may be NULL; it is the
 * command's file, if the process is an interpreter that runs that. */
void launch_own_program(const char *script);

/* The file that this code was loaded from, or that script, or "". */
const char *launch_own_file(void);

/* In the command: a path that starts it again. */
const char *launch_self(void);
