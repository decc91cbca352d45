#include "shared/region.h"

#include "os/external.h"
#include "os/forks.h"
#include "os/list.h"
#include "os/refcount.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

static struct hash_table by_identity; /* under LOCK_REGIONS */

/* An empty mapping is an error. */
static size_t mapped_size(const struct region *region)
{
    return region->form.size > 0 ? (size_t)region->form.size : 1;
}

static struct region *open_region(int descriptor, struct region_form form)
{
    struct region *region = malloc(sizeof *region);
    if (region) {
        *region = (struct region){1, descriptor, .form = form};
    }
    if (region && form.kind != REGION_FILE && descriptor < 0) {
        region->bytes = calloc(1, mapped_size(region));
    } else if (region && form.kind != REGION_FILE) {
        void *bytes =
            mmap(NULL, mapped_size(region), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
        region->bytes = bytes == MAP_FAILED ? NULL : bytes;
        region->is_mapped = true;
    }
    if (!region || (form.kind != REGION_FILE && !region->bytes)) {
        free(region);
        if (descriptor >= 0) {
            close(descriptor);
        }
        return NULL;
    }
    external_add(region->bytes ? (ptrdiff_t)form.size : 0);
    if (descriptor >= 0) {
        external_add_descriptors(1);
        region->node.key = key_of(0, &region->form.identity, sizeof form.identity);
        global_lock(LOCK_REGIONS);
        hash_table_add(&by_identity, &region->node);
        global_unlock(LOCK_REGIONS);
    }
    return region;
}

/* Many small arrays must not leave the program without descriptors for its files. */
static bool may_take_descriptor(size_t size)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur <= (rlim_t)size) {
        return false; /* SIGXFSZ would end the process */
    }
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
           (rlim_t)external_descriptors < limit.rlim_cur / 2;
}

struct region *region_create(enum region_kind kind, size_t size)
{
    /* Shared pages are not reserved, so the system would kill the program only once they are used.
     */
    if (size / (size_t)sysconf(_SC_PAGESIZE) >= (size_t)sysconf(_SC_PHYS_PAGES)) {
        return NULL;
    }
    int descriptor = may_take_descriptor(size) ? platform_open_memory(size > 0 ? size : 1) : -1;
    return open_region(descriptor, (struct region_form){platform_entropy(), kind, size});
}

struct region *region_of_file(int descriptor, uint64_t size)
{
    return open_region(descriptor, (struct region_form){platform_entropy(), REGION_FILE, size});
}

struct region *region_adopt(int descriptor, struct region_form form)
{
    struct key key = key_of(0, &form.identity, sizeof form.identity);
    global_lock(LOCK_REGIONS);
    struct hash_node *node = hash_table_find(&by_identity, &key);
    struct region *known = node ? CONTAINER_OF(node, struct region, node) : NULL;
    known = known && refcount_add_if_alive(&known->references) ? known : NULL;
    global_unlock(LOCK_REGIONS);
    if (known || form.kind > REGION_FILE || (form.kind != REGION_FILE && form.size > PTRDIFF_MAX)) {
        close(descriptor);
        return known;
    }
    return open_region(descriptor, form);
}

void region_drop_descriptor(struct region *region)
{
    if (region->descriptor >= 0) {
        global_lock(LOCK_REGIONS);
        hash_table_remove(&by_identity, &region->node);
        global_unlock(LOCK_REGIONS);
        close(region->descriptor);
        region->descriptor = -1;
        external_add_descriptors(-1);
    }
}

void region_retain(void *region)
{
    refcount_add(&((struct region *)region)->references);
}

void region_release(void *object)
{
    struct region *region = object;
    if (!region || !refcount_drop(&region->references)) {
        return;
    }
    external_add(region->bytes ? -(ptrdiff_t)region->form.size : 0);
    region_drop_descriptor(region);
    if (region->is_mapped) {
        munmap(region->bytes, mapped_size(region));
    } else {
        free(region->bytes);
    }
    free(region);
}
