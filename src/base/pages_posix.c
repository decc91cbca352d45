/* POSIX has no way to tell which pages were written, so none of the others is ever called. */
#include "base/platform.h"

int platform_open_page_map(void)
{
    return -1;
}

// NOLINTBEGIN(readability-non-const-parameter)
bool platform_find_copied_pages(int map, const char *start, size_t size, unsigned char *flags)
{
    (void)map, (void)start, (void)size, (void)flags;
    return false;
}

bool platform_map_privately(char *start, size_t size, int file, size_t offset)
{
    (void)start, (void)size, (void)file, (void)offset;
    return false;
}

bool platform_drop_copied_pages(char *start, size_t size)
{
    (void)start, (void)size;
    return false;
}

void platform_make_anonymous(char *start, size_t size)
{
    (void)start, (void)size;
}
// NOLINTEND(readability-non-const-parameter)

long platform_page_faults(void)
{
    return 0;
}
