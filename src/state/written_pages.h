/* Puts large stretches of memory back as they were, by copying only the pages that were written.
 *
 * The stretches become private mappings of a file in memory. The kernel copies a page when it is
 * first written, and says which it has copied. Those stay copies, so a task that writes only where
 * earlier ones did causes no page fault, and then nothing need even be asked. One thread uses it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* Whole pages. */
struct stretch {
    char *start;
    size_t size;
};

struct page_watch;

/* Of the present contents. NULL if the system cannot do it. */
struct page_watch *page_watch_begin(const struct stretch *stretches, size_t count);

/* False, with the memory left as it is, once this has kept costing more than copying it all. */
bool page_watch_restore(struct page_watch *watch);

/* The memory becomes ordinary again, and keeps its contents. */
void page_watch_end(struct page_watch *watch);
