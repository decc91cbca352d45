/* What only some C libraries offer, and what is done without it. */
#define _GNU_SOURCE
#include "base/platform_inside.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __linux__
#include <stdio_ext.h>
#endif

#if defined(__GLIBC__) && !defined(TIDEPOOL_POSIX)
#define GLIBC_MINOR __GLIBC_MINOR__
#else
#define GLIBC_MINOR 0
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

int platform_spawn_close_from(posix_spawn_file_actions_t *actions, int first)
{
#if GLIBC_MINOR >= 34
    return posix_spawn_file_actions_addclosefrom_np(actions, first);
#else
    /* Other threads may open more meanwhile, and those take the lowest free numbers. */
    enum { MARGIN = 256 };
    long highest = first;
    DIR *folder = opendir("/dev/fd");
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        long number = strtol(entry->d_name, NULL, 10);
        highest = number > highest ? number : highest;
    }
    if (folder) {
        closedir(folder);
    }
    long limit = sysconf(_SC_OPEN_MAX);
    int error = 0;
    for (int next = first; next <= highest + MARGIN && next < limit && !error; next++) {
        error = posix_spawn_file_actions_addclose(actions, next);
    }
    return error;
#endif
}

int platform_spawn(pid_t *id, const char *path, posix_spawn_file_actions_t *actions,
                   const posix_spawnattr_t *attributes, char *const *arguments,
                   char *const *environment, const char *folder)
{
    if (!folder) {
        return posix_spawn(id, path, actions, attributes, arguments, environment);
    }
#if GLIBC_MINOR >= 29 || !defined(__GLIBC__)
    int error = posix_spawn_file_actions_addchdir_np(actions, folder);
    return error ? error : posix_spawn(id, path, actions, attributes, arguments, environment);
#else
    /* A shell changes the folder, and there "/proc/self" would mean the shell. */
    char resolved[PATH_MAX];
    if ((strncmp(path, "/proc/self/", 11) == 0 && !(path = realpath(path, resolved))) ||
        access(folder, X_OK) != 0 || (*path == '/' && access(path, X_OK) != 0)) {
        return errno;
    }
    const char *start[] = {"sh", "-c", "CDPATH= cd -P -- \"$0\" && exec \"$@\"", folder, path};
    size_t count = 1;
    while (arguments[count]) {
        count++;
    }
    char **all = malloc(sizeof start + count * sizeof *all);
    if (!all) {
        return ENOMEM;
    }
    memcpy(all, start, sizeof start);
    memcpy((char *)all + sizeof start, arguments + 1, count * sizeof *all);
    int error = posix_spawn(id, "/bin/sh", actions, attributes, all, environment);
    free(all);
    return error;
#endif
}
