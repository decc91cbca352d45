#define _GNU_SOURCE
#include "base/platform.h"

#include "base/clock.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

bool platform_sleep(atomic_uint *word, unsigned expected, int64_t deadline)
{
    /* Even FOREVER is passed as a time: a wait without one is restarted after a signal handler. */
    struct timespec until = {deadline / SECOND, deadline % SECOND};
    return syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, expected, &until, NULL,
                   FUTEX_BITSET_MATCH_ANY) == 0 ||
           errno != EINTR;
}

void platform_wake(atomic_uint *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

size_t platform_cores(void)
{
    cpu_set_t allowed[8];
    if (sched_getaffinity(0, sizeof allowed, allowed) != 0) {
        return 1;
    }
    return (size_t)CPU_COUNT_S(sizeof allowed, allowed);
}

/* A word that is not a number, as "max", reads as 0. */
static void read_numbers(const char *folder, const char *name, long *numbers, int count)
{
    char path[PATH_MAX + 32];
    char line[128];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) {
        return;
    }
    char *next = fgets(line, sizeof line, file);
    for (int i = 0; next && i < count; i++) {
        numbers[i] = strtol(next, &next, 10);
    }
    fclose(file);
}

/* A quota anywhere above the group binds it too. */
static size_t lowest_quota(char *folder, size_t mount_length, size_t lowest)
{
    for (;;) {
        long share[2] = {0, 0};
        read_numbers(folder, "cpu.max", share, 2);
        read_numbers(folder, "cpu.cfs_quota_us", &share[0], 1);
        read_numbers(folder, "cpu.cfs_period_us", &share[1], 1);
        if (share[0] > 0 && share[1] > 0) {
            size_t cpus = (size_t)((share[0] + share[1] - 1) / share[1]);
            lowest = cpus < lowest ? cpus : lowest;
        }
        char *parent = strrchr(folder + mount_length, '/');
        if (!parent) {
            return lowest;
        }
        *parent = '\0';
    }
}

size_t platform_cpu_quota(const char *membership, const char *mount)
{
    size_t lowest = SIZE_MAX;
    FILE *file = fopen(membership, "re");
    if (!file) {
        return lowest;
    }
    /* Lines read "id:controllers:/group"; version 2 names no controllers. */
    char line[PATH_MAX / 2];
    while (fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        const char *group = strsep(&rest, "\n");
        if (group && (!*controllers || strstr(controllers, "cpu"))) {
            char folder[PATH_MAX];
            snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group);
            lowest = lowest_quota(folder, strlen(mount) + 1, lowest);
        }
    }
    fclose(file);
    return lowest;
}

size_t platform_cpus(void)
{
    size_t cores = platform_cores();
    size_t quota = platform_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    return quota < cores ? quota : cores;
}

struct stack_range platform_stack(void)
{
    pthread_attr_t attributes;
    void *floor = NULL;
    size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &floor, &size);
        pthread_attr_destroy(&attributes);
    }
    return (struct stack_range){(uintptr_t)floor, size};
}

long platform_thread_number(void)
{
    return syscall(SYS_gettid);
}

/* The letter after the name in a stat file, or 0. */
static char read_state(const char *format, long number)
{
    char text[64]; /* "number (name) state ..." */
    snprintf(text, sizeof text, format, number);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return 0;
    }
    ssize_t size = read(file, text, sizeof text - 3);
    close(file);
    memset(text + (size > 0 ? size : 0), 0, 3);
    const char *name_end = strrchr(text, ')');
    return (char)(name_end ? name_end[2] : 0);
}

bool platform_thread_is_runnable(long number)
{
    return read_state("/proc/self/task/%ld/stat", number) == 'R';
}

long platform_thread_sleeps(void)
{
    struct rusage usage = {0};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

void platform_name_thread(const char *name)
{
    prctl(PR_SET_NAME, name);
}

uint64_t platform_entropy(void)
{
    uint64_t bits = 0;
    ssize_t count = getrandom(&bits, sizeof bits, GRND_NONBLOCK);
    return bits + (uint64_t)count + (uint64_t)clock_now();
}

static void *with_huge_pages(void *pages, size_t size)
{
    if (pages == MAP_FAILED) {
        return NULL;
    }
    if (size >= HUGE_PAGE) {
        madvise(pages, size, MADV_HUGEPAGE);
    }
    return pages;
}

/* malloc cannot give back address space that lies beneath a live block, so under a limit on that,
 * all the free memory may be malloc's. A block from there is told by not starting on a page. */
static void *map_from_heap(size_t size)
{
    char *block = size < SIZE_MAX / 2 ? calloc(1, size + 3 * CACHE_LINE) : NULL;
    if (!block) {
        return NULL;
    }
    char *start = block + 3 * CACHE_LINE - (uintptr_t)block % (2 * CACHE_LINE);
    memcpy(start - sizeof block, &block, sizeof block);
    return start;
}

static bool is_from_heap(const void *pages)
{
    return (uintptr_t)pages % (2 * CACHE_LINE) != 0;
}

void *platform_map(size_t size)
{
    void *pages = with_huge_pages(
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), size);
    return pages ? pages : map_from_heap(size);
}

void *platform_remap(void *pages, size_t old_size, size_t new_size)
{
    void *moved = NULL;
#ifndef TIDEPOOL_THREAD_SANITIZER /* it does not see mremap, and would blame the next owner */
    if (!is_from_heap(pages)) {
        moved = with_huge_pages(mremap(pages, old_size, new_size, MREMAP_MAYMOVE), new_size);
    }
#endif
    if (!moved && (moved = platform_map(new_size))) {
        memcpy(moved, pages, old_size < new_size ? old_size : new_size);
        platform_unmap(pages, old_size);
    }
    return moved;
}

void platform_prefault(void *pages, size_t size)
{
    madvise(pages, size, MADV_POPULATE_WRITE);
}

void platform_unmap(void *pages, size_t size)
{
    if (is_from_heap(pages)) {
        free(((void **)pages)[-1]);
    } else {
        munmap(pages, size);
    }
}

bool platform_make_room(size_t size)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
        return true;
    }
    /* malloc would reserve up to eight 64 MiB heaps for each core, whatever that left. */
    if (limit.rlim_cur < platform_cores() << 30) {
        mallopt(M_ARENA_MAX, 1);
    }
    /* Read, not probed with a mapping, which would starve other threads while it lasted. */
    long pages = 0;
    read_numbers("/proc/self", "statm", &pages, 1);
    return (size_t)(pages * sysconf(_SC_PAGESIZE)) + size <= limit.rlim_cur;
}

void *platform_stack_from_heap(size_t size, size_t spare)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *block =
        mallinfo2().fordblks >= size + spare ? aligned_alloc(page, (size / page + 2) * page) : NULL;
    if (block && mprotect(block, page, PROT_NONE) != 0) {
        free(block);
        return NULL;
    }
    return block ? block + page : NULL;
}

void platform_free_stack(void *stack)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    if (stack && mprotect((char *)stack - page, page, PROT_READ | PROT_WRITE) == 0) {
        free((char *)stack - page);
    }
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

static int above_standard_streams(int descriptor)
{
    if (descriptor < 0 || descriptor > STDERR_FILENO) {
        return descriptor;
    }
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(descriptor);
    return moved;
}

int platform_open(const char *path, int flags)
{
    return above_standard_streams(open(path, flags | O_CLOEXEC, 0666));
}

int platform_flag_open(void)
{
    return above_standard_streams(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

void platform_flag_raise(int flag)
{
    eventfd_write(flag, 1);
}

void platform_flag_lower(int flag)
{
    eventfd_t count;
    eventfd_read(flag, &count);
}

static bool both_above_standard_streams(int ends[2])
{
    ends[0] = above_standard_streams(ends[0]);
    ends[1] = above_standard_streams(ends[1]);
    if (ends[0] < 0 || ends[1] < 0) {
        close(ends[ends[0] < 0]);
        errno = EMFILE;
        return false;
    }
    return true;
}

bool platform_pipe(int ends[2])
{
    return pipe2(ends, O_CLOEXEC) == 0 && both_above_standard_streams(ends);
}

bool platform_socket_pair(int ends[2])
{
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 &&
           both_above_standard_streams(ends);
}

// NOLINTBEGIN(bugprone-reserved-identifier): glibc exports these, and declares them nowhere
void _IO_list_lock(void);
void _IO_list_unlock(void);
FILE *_IO_iter_begin(void);
FILE *_IO_iter_next(FILE *stream);
// NOLINTEND(bugprone-reserved-identifier)

void platform_each_idle_stream(void (*visit)(FILE *stream))
{
    _IO_list_lock();
    for (FILE *stream = _IO_iter_begin(); stream; stream = _IO_iter_next(stream)) {
        if (ftrylockfile(stream) == 0) {
            visit(stream);
            funlockfile(stream);
        }
    }
    _IO_list_unlock();
}

int platform_open_process(pid_t id)
{
    return above_standard_streams((int)syscall(SYS_pidfd_open, id, 0));
}

struct process_memory platform_process_memory(pid_t id)
{
    char folder[32];
    long pages[6] = {0};
    snprintf(folder, sizeof folder, "/proc/%ld", (long)id);
    read_numbers(folder, "statm", pages, 6);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (struct process_memory){(size_t)pages[1] * page, (size_t)pages[5] * page};
}

void platform_die_with_parent(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

size_t platform_kill_session(void)
{
    size_t count = 0;
    pid_t session = getsid(0);
    DIR *processes = opendir("/proc");
    for (const struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);
        if (id > 0 && id != getpid() && id != session && getsid(id) == session) {
            count += read_state("/proc/%ld/stat", id) != 'Z' && kill(id, SIGKILL) == 0;
        }
    }
    if (processes) {
        closedir(processes);
    }
    return count;
}

const char platform_own_program[] = "/proc/self/exe";

const char *platform_file_of(const void *address, uintptr_t *offset)
{
    Dl_info info = {0};
    bool found = dladdr(address, &info) != 0;
    *offset = (uintptr_t)address - (uintptr_t)info.dli_fbase;
    return found ? info.dli_fname : NULL;
}

int platform_spawn_in_folder(posix_spawn_file_actions_t *actions, const char *folder)
{
    return posix_spawn_file_actions_addchdir_np(actions, folder);
}

int platform_spawn_close_from(posix_spawn_file_actions_t *actions, int first)
{
    return posix_spawn_file_actions_addclosefrom_np(actions, first);
}

const short platform_spawn_in_new_session = POSIX_SPAWN_SETSID;
