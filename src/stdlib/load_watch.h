/* Watches modules as they load, to find those that an image may hold: the *pure* ones, which come
 * out the same each time, and have no effect outside the state. A call hook sees every C function
 * that a module calls, and any that is not known to be pure counts against it. */
#pragma once

#include "base/buffer.h"
#include "value/code_cache.h"

#include <lua.h>

struct verdict {
    char module[96];
    char reason[160]; /* why it is not pure; empty if it is */
};

struct load_record {
    struct verdict verdict;
    uint64_t digest; /* see inspect.h */
};

/* Zeroed but for `takes_digests`, and then put in the library. */
struct load_watch {
    bool takes_digests;
    struct buffer records; /* one for each module, in the order in which they were complete */
    struct buffer files;   /* for each, a struct file_version and its path */
    bool has_impure;
    bool is_unreliable; /* a file was too new to tell a change by, or memory ran out */
    unsigned impurities;
    char latest_reason[160];
};

void load_watch_free(struct load_watch *watch);

/* Calls `require`, whose argument is on the stack, in this frame. */
int load_watch_require(lua_State *L, struct load_watch *watch, lua_CFunction require,
                       bool is_outermost);

void load_watch_note_file(struct load_watch *watch, const char *path,
                          const struct file_version *version);

/* False if the file has changed too lately for its version to show another change. */
bool read_file_version(const char *path, struct file_version *version);

/* `files` is as a watch left it. */
bool files_are_unchanged(const struct buffer *files);
