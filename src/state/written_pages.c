#include "state/written_pages.h"

#include "os/platform.h"
#include "shared/region.h"
#include "state/slabs.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Giving pages back costs as much as some whole copies, so it must stay rare. */
enum { CREDIT_AT_FIRST = 64, COST_OF_GIVING_BACK = 24 };

struct page_watch {
    struct region *clean; /* all the stretches, one after another */
    size_t page_size, pages;
    unsigned char *is_copied; /* for each page */
    long faults;
    pthread_t thread; /* that had so many */
    int credit;
    size_t count;
    struct stretch stretches[];
};

/* The copies are counted, or -1. */
static long find_copies(struct page_watch *watch)
{
    int map = platform_open_page_map();
    unsigned char *flags = watch->is_copied;
    bool is_known = map >= 0;
    for (size_t i = 0; is_known && i < watch->count;
         flags += watch->stretches[i++].size / watch->page_size) {
        is_known = platform_find_copied_pages(map, watch->stretches[i].start,
                                              watch->stretches[i].size, flags);
    }
    close(map);
    long copies = 0;
    for (size_t page = 0; page < watch->pages; page++) {
        copies += watch->is_copied[page];
    }
    return is_known ? copies : -1;
}

static bool map_all(struct page_watch *watch)
{
    size_t offset = 0;
    for (size_t i = 0; i < watch->count; offset += watch->stretches[i++].size) {
        const struct stretch *stretch = &watch->stretches[i];
        UNPOISON(stretch->start, stretch->size);
        memcpy(watch->clean->bytes + offset, stretch->start, stretch->size);
        if (!platform_map_privately(stretch->start, stretch->size, watch->clean->descriptor,
                                    offset)) {
            watch->count = i;
            return false;
        }
    }
    return true;
}

/* Some systems that pass for Linux count no faults, or show no pages. */
static bool sees_a_write(struct page_watch *watch)
{
    long faults = platform_page_faults();
    volatile char *first = watch->stretches->start;
    *first = *first;
    return platform_page_faults() > faults && find_copies(watch) == 1;
}

struct page_watch *page_watch_begin(const struct stretch *stretches, size_t count)
{
    int map = count > 0 ? platform_open_page_map() : -1;
    struct page_watch *watch =
        map >= 0 ? calloc(1, sizeof *watch + count * sizeof *stretches) : NULL;
    if (map >= 0) {
        close(map);
    }
    if (!watch) {
        return NULL;
    }
    watch->page_size = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < count; i++) {
        watch->stretches[i] = stretches[i];
        watch->pages += stretches[i].size / watch->page_size;
    }
    watch->credit = CREDIT_AT_FIRST;
    watch->faults = -1;
    watch->is_copied = calloc(watch->pages + 1, 1);
    watch->clean =
        watch->is_copied ? region_create(REGION_U8, watch->pages * watch->page_size) : NULL;
    watch->count = watch->clean && watch->clean->descriptor >= 0 ? count : 0;
    if (watch->count == 0 || !map_all(watch) || !sees_a_write(watch)) {
        page_watch_end(watch);
        return NULL;
    }
    region_drop_descriptor(watch->clean);
    return watch;
}

bool page_watch_restore(struct page_watch *watch)
{
    long faults = platform_page_faults();
    bool may_have_more = faults != watch->faults || !pthread_equal(watch->thread, pthread_self());
    long copies = may_have_more ? find_copies(watch) : 0;
    bool gives_back = (size_t)copies > watch->pages / 3; /* as after a collection */
    watch->credit += gives_back ? -COST_OF_GIVING_BACK : watch->credit < CREDIT_AT_FIRST;
    if (copies < 0 || watch->credit < 0) {
        return false;
    }
    size_t page = 0;
    for (const struct stretch *stretch = watch->stretches;
         stretch < watch->stretches + watch->count; stretch++) {
        size_t first = page;
        page += stretch->size / watch->page_size;
        UNPOISON(stretch->start, stretch->size);
        if (gives_back && platform_drop_copied_pages(stretch->start, stretch->size)) {
            memset(watch->is_copied + first, 0, page - first);
        }
        for (const unsigned char *next = watch->is_copied + first, *end = watch->is_copied + page;
             (next = memchr(next, 1, (size_t)(end - next))); next++) {
            size_t place = (size_t)(next - watch->is_copied);
            memcpy(stretch->start + (place - first) * watch->page_size,
                   watch->clean->bytes + place * watch->page_size, watch->page_size);
        }
    }
    watch->faults = faults;
    watch->thread = pthread_self();
    return true;
}

void page_watch_end(struct page_watch *watch)
{
    for (size_t i = 0; i < watch->count; i++) {
        UNPOISON(watch->stretches[i].start, watch->stretches[i].size);
        platform_make_anonymous(watch->stretches[i].start, watch->stretches[i].size);
    }
    region_release(watch->clean);
    free(watch->is_copied);
    free(watch);
}
