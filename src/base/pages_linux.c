#define _GNU_SOURCE
#include "base/platform.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

int platform_open_page_map(void)
{
    return platform_open("/proc/self/pagemap", O_RDONLY);
}

bool platform_find_copied_pages(int map, const char *start, size_t size, unsigned char *flags)
{
    enum { AT_ONCE = 1024, OF_FILE = 1, SWAPPED = 2, PRESENT = 4, FIRST_FLAG = 61 };
    size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    uint64_t entries[AT_ONCE];
    for (size_t done = 0, count; done < size / page_size; done += count) {
        count = size / page_size - done < AT_ONCE ? size / page_size - done : AT_ONCE;
        off_t offset = (off_t)(((uintptr_t)start / page_size + done) * sizeof *entries);
        if (pread(map, entries, count * sizeof *entries, offset) !=
            (ssize_t)(count * sizeof *entries)) {
            return false;
        }
        for (size_t i = 0; i < count; i++) {
            uint64_t state = entries[i] >> FIRST_FLAG;
            flags[done + i] = state & (PRESENT | SWAPPED) && !(state & OF_FILE);
        }
    }
    return true;
}

/* One fault maps several pages, so this spares the tasks many. */
static void read_each_page(const volatile char *start, size_t size)
{
    for (size_t at = 0, step = (size_t)sysconf(_SC_PAGESIZE); at < size; at += step) {
        (void)start[at];
    }
}

bool platform_map_privately(char *start, size_t size, int file, size_t offset)
{
    bool is_mapped = mmap(start, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, file,
                          (off_t)offset) != MAP_FAILED;
    read_each_page(start, is_mapped ? size : 0);
    return is_mapped;
}

bool platform_drop_copied_pages(char *start, size_t size)
{
    bool is_done = madvise(start, size, MADV_DONTNEED) == 0;
    read_each_page(start, size);
    return is_done;
}

/* If it fails, the private mapping serves as well. */
void platform_make_anonymous(char *start, size_t size)
{
    char *copy = platform_map(size);
    if (copy && mremap(memcpy(copy, start, size), size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                       start) == MAP_FAILED) {
        platform_unmap(copy, size);
    }
}

long platform_page_faults(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}
