/* src/shared: data that lives outside every state: shared tables (frozen.h), stores, arrays, an
 * application's userdata, the lines of files, and moved files.
 *
 * Who owns what: each has a count of references, and each handle in a state holds one. A moved file
 * has one owner at a time.
 *
 * Invariants:
 * - A shared table never changes once it is built, so it is read without a lock.
 * - No Lua runs under a store's lock.
 * - An array's size is fixed. Tasks order their writes to it themselves.
 *
 * A *region* is memory that threads and worker processes use in place, or a file that they all
 * read. Either one crosses to another process as a descriptor. */
#pragma once

#include "os/hash_table.h"
#include "transfer/handle.h"

/* Memory is named for the numbers in it. */
enum region_kind {
    REGION_F64,
    REGION_F32,
    REGION_I64,
    REGION_I32,
    REGION_U16,
    REGION_U8,
    REGION_FILE
};

/* What must cross beside the descriptor. */
struct region_form {
    uint64_t identity; /* the same in every process, so that one region never becomes two */
    uint64_t kind;
    uint64_t size; /* in bytes; for a file, as it was when it was opened */
};

struct region {
    atomic_uint references;
    int descriptor; /* -1 for memory that cannot cross, since descriptors were short */
    char *bytes;    /* NULL for a file */
    bool is_mapped;
    struct region_form form;
    struct hash_node node; /* under LOCK_REGIONS, if it has a descriptor */
};

/* Zeroed. NULL when out of memory. */
struct region *region_create(enum region_kind kind, size_t size);

/* These two take the descriptor over, even if they give NULL for lack of memory or a bad form. */
struct region *region_of_file(int descriptor, uint64_t size);
struct region *region_adopt(int descriptor, struct region_form form);

void region_drop_descriptor(struct region *region); /* for memory that need not cross again */

void region_retain(void *region);
void region_release(void *object); /* NULL is harmless */

/* array.c: tidepool.array. */
extern const struct handle_type array_type;
struct region *array_create(enum region_kind kind, uint64_t length); /* NULL when out of memory */
size_t array_length(const struct region *region);
int array_new(lua_State *L);

/* line_reader.c: the handle of a file whose lines workers read. */
extern const struct handle_type text_file_type;
