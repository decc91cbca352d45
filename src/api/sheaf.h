/* Memory for tasks that nobody keeps a handle to, many to one allocation. One thread makes such
 * tasks and another frees them, which has them queue for malloc's lock more than for the pool's.
 * They end roughly in order, so a sheaf does not outlive most of its tasks by long. */
#pragma once

#include "pool/thread.h"

struct sheaf;

/* Zeroed, it is ready. Any thread may take from it, always the same size. */
struct sheaves {
    struct lock lock;
    struct sheaf *current;
    size_t taken;
};

/* NULL when out of memory. Sets `owner`, which is to be given to sheaf_give_back. */
void *sheaves_take(struct sheaves *sheaves, size_t size, struct sheaf **owner);
void sheaf_give_back(struct sheaf *sheaf);
void sheaves_close(struct sheaves *sheaves);
