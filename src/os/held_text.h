/* Text that waits for its turn: in memory, and past a limit in a temporary file. */
#pragma once

#include "os/output.h"

/* What the held texts of one map share. Zeroed, it is empty. */
struct text_store {
    atomic_size_t in_memory;

    struct lock lock; /* guards the rest; nothing is locked under it */
    bool has_file;
    int file;
    size_t in_file; /* blocks */
    uint64_t file_end;
};

void text_store_free(struct text_store *store);

/* `held` is a list of blocks. These three give an error, or 0. */
int held_append(struct list *held, struct text_store *store, const struct text *text);
int held_join(struct list *held, struct text_store *store, struct list *later);

/* Takes out the texts of the items up to `last_item`. */
int held_release(struct list *held, struct text_store *store, int64_t last_item,
                 void (*pass_on)(void *data, const struct text *text), void *data);
