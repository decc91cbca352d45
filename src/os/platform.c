/* The part that is the same on every system. */
#define _GNU_SOURCE /* glibc declares dladdr only so */

#include "os/platform_inside.h"

#include "os/text.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WATCHER_STACK = 256 << 10, LOOK_MILLISECONDS = 20 };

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
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? map_from_heap(size) : with_huge_pages(pages, size);
}

void *platform_remap(void *pages, size_t old_size, size_t new_size)
{
    void *moved = is_from_heap(pages) ? NULL : move_pages(pages, old_size, new_size);
    if (!moved && (moved = platform_map(new_size))) {
        memcpy(moved, pages, old_size < new_size ? old_size : new_size);
        platform_unmap(pages, old_size);
    }
    return moved;
}

void platform_unmap(void *pages, size_t size)
{
    if (is_from_heap(pages)) {
        free(((void **)pages)[-1]);
    } else {
        munmap(pages, size);
    }
}

void *platform_stack_from_heap(size_t size, size_t spare)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *block =
        free_heap_bytes() >= size + spare ? aligned_alloc(page, (size / page + 2) * page) : NULL;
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

int above_standard_streams(int descriptor)
{
    if (descriptor < 0 || descriptor > STDERR_FILENO) {
        return descriptor;
    }
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(descriptor);
    return moved;
}

int descriptors_end(void)
{
    enum { MARGIN = 256 }; /* what other threads open takes the lowest free numbers */
    long highest = 0;
    DIR *folder = opendir("/dev/fd");
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        long number = strtol(entry->d_name, NULL, 10);
        highest = number > highest ? number : highest;
    }
    if (folder) {
        closedir(folder);
    }
    long limit = sysconf(_SC_OPEN_MAX);
    return (int)(highest + MARGIN < limit ? highest + MARGIN : limit);
}

int platform_open(const char *path, int flags)
{
    return above_standard_streams(open(path, flags | O_CLOEXEC, 0666));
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
    return open_pipe(ends) && both_above_standard_streams(ends);
}

bool platform_socket_pair(int ends[2])
{
    return open_socket_pair(ends) && both_above_standard_streams(ends);
}

void platform_flag_close(struct flag flag)
{
    if (flag.readable >= 0) {
        close(flag.readable);
    }
    if (flag.writable >= 0 && flag.writable != flag.readable) {
        close(flag.writable);
    }
}

/* A thread that nobody joins. */
static bool start_watcher(void *(*body)(void *), void *argument)
{
    pthread_t id;
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    bool started = pthread_attr_init(&attributes) == 0;
    if (started) {
        pthread_attr_setstacksize(&attributes, WATCHER_STACK);
        started = pthread_create(&id, &attributes, body, argument) == 0;
        pthread_attr_destroy(&attributes);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return started && pthread_detach(id) == 0;
}

static struct {
    pid_t id;
    int link;
} parent;

/* A parent that lives closes the link too, and then gives its worker time to end. A sandbox may
 * signal only itself, which `raise` does. */
static void *watch_parent(void *unused)
{
    while (getppid() == parent.id) {
        await_hang_up(parent.link);
        poll(NULL, 0, LOOK_MILLISECONDS);
    }
    raise(SIGKILL);
    return unused;
}

/* The kernel forgets its own promise when the process changes its user, so a thread watches too. */
void platform_die_with_parent(int link)
{
    parent.id = getppid();
    parent.link = link;
    ask_to_die_with_parent();
    start_watcher(watch_parent, NULL);
}

static void *close_when_ended(void *argument)
{
    int link = (int)(intptr_t)argument;
    pid_t id;
    if (read(link, &id, sizeof id) == sizeof id) {
        waitid(P_PID, (id_t)id, &(siginfo_t){0}, WEXITED | WNOWAIT);
    }
    close(link);
    return NULL;
}

int platform_open_process(pid_t id)
{
    int descriptor = above_standard_streams(open_process(id));
    int ends[2];
    if (descriptor >= 0 || !platform_socket_pair(ends)) {
        return descriptor;
    }
    /* The number goes by the socket, so that a watcher which starts late holds no memory. */
    void *link = (void *)(intptr_t)ends[1]; // NOLINT(performance-no-int-to-ptr)
    if (write(ends[0], &id, sizeof id) == sizeof id && start_watcher(close_when_ended, link)) {
        return ends[0];
    }
    close(ends[0]);
    close(ends[1]);
    return -1;
}

const char *platform_file_of(const void *address, uintptr_t *offset)
{
    Dl_info info = {0};
    bool found = dladdr(address, &info) != 0;
    *offset = (uintptr_t)address - (uintptr_t)info.dli_fbase;
    return found ? info.dli_fname : NULL;
}

/* ---- Names of signals ---- */

#define NAMED(signal) [signal] = #signal
static const char *const names[] = {
    NAMED(SIGHUP),  NAMED(SIGINT),   NAMED(SIGQUIT), NAMED(SIGILL),  NAMED(SIGTRAP),
    NAMED(SIGABRT), NAMED(SIGBUS),   NAMED(SIGFPE),  NAMED(SIGKILL), NAMED(SIGUSR1),
    NAMED(SIGSEGV), NAMED(SIGUSR2),  NAMED(SIGPIPE), NAMED(SIGALRM), NAMED(SIGTERM),
    NAMED(SIGXCPU), NAMED(SIGXFSZ),  NAMED(SIGSYS),  NAMED(SIGURG),  NAMED(SIGWINCH),
    NAMED(SIGPROF), NAMED(SIGVTALRM)};
enum { NAME_COUNT = sizeof names / sizeof *names };

const char *signal_name(int number)
{
    return number > 0 && number < NAME_COUNT ? names[number] : NULL;
}

int signal_named(const char *name)
{
    name += strncmp(name, "SIG", 3) == 0 ? 3 : 0;
    for (int number = 1; number < NAME_COUNT; number++) {
        if (names[number] && strcmp(names[number] + 3, name) == 0) {
            return number;
        }
    }
    int base = 0;
#ifdef SIGRTMIN
    if (strncmp(name, "RTMIN", 5) == 0) {
        base = SIGRTMIN;
        name += 5;
    }
#endif
    char *end;
    long number = strtol(name, &end, 10);
    return *end == '\0' && number >= 0 && number < 128 ? base + (int)number : 0;
}
