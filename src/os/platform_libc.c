/* What only some C libraries offer, and what is done without it. */
#define _GNU_SOURCE
#include "os/platform_inside.h"

#include <fcntl.h>

#ifdef __linux__
#include <stdio_ext.h>
#endif

#if GLIBC_MINOR > 0

#include <malloc.h>

size_t free_heap_bytes(void)
{
#if GLIBC_MINOR >= 33
    return mallinfo2().fordblks;
#else
    return (unsigned)mallinfo().fordblks;
#endif
}

void use_one_heap(void)
{
    mallopt(M_ARENA_MAX, 1);
}

void platform_trim_heap(void)
{
    malloc_trim(0);
}

void platform_keep_heap(void)
{
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
}

// NOLINTBEGIN(bugprone-reserved-identifier): glibc exports these, and declares them nowhere
void _IO_list_lock(void);
void _IO_list_unlock(void);
FILE *_IO_iter_begin(void);
FILE *_IO_iter_next(FILE *stream);
// NOLINTEND(bugprone-reserved-identifier)

bool platform_each_idle_stream(void (*visit)(FILE *stream))
{
    _IO_list_lock();
    for (FILE *stream = _IO_iter_begin(); stream; stream = _IO_iter_next(stream)) {
        if (ftrylockfile(stream) == 0) {
            visit(stream);
            funlockfile(stream);
        }
    }
    _IO_list_unlock();
    return true;
}

#else

size_t free_heap_bytes(void)
{
    return 0;
}

void use_one_heap(void)
{
}

void platform_trim_heap(void)
{
}

void platform_keep_heap(void)
{
}

bool platform_each_idle_stream(void (*visit)(FILE *stream))
{
    (void)visit;
    return false;
}

#endif

bool platform_may_need_flush(FILE *stream)
{
#if defined(__linux__) && !defined(TIDEPOOL_POSIX)
    return __fpending(stream) > 0;
#else
    return (fcntl(fileno(stream), F_GETFL) & O_ACCMODE) != O_RDONLY;
#endif
}
