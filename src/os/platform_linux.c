/* Linux's own calls. platform_posix.c does without them. */
#define _GNU_SOURCE

#include "os/platform_inside.h"

#include "os/clock.h"
#include "os/platform.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

/* The kernel's numbers, which the headers of musl or of an older glibc lack. */
enum { FUTEX_WAKE_ONE = 1 | 128, FUTEX_WAIT_UNTIL = 9 | 128, POPULATE_FOR_WRITING = 23 };

bool platform_sleep(atomic_uint *word, unsigned expected, int64_t deadline)
{
    /* Even FOREVER is passed as a time: a wait without one is restarted after a signal handler.
     * The call takes two longs, however wide time_t is. */
    long until[2] = {(long)time_min(deadline / SECOND, LONG_MAX), (long)(deadline % SECOND)};
    return syscall(SYS_futex, word, FUTEX_WAIT_UNTIL, expected, until, NULL, UINT_MAX) == 0 ||
           errno != EINTR;
}

void platform_wake(atomic_uint *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_ONE, 1, NULL, NULL, 0);
}

/* The kernel compares the word itself. */
void platform_wake_self(void)
{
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
    /* Of the main thread's stack, musl tells only the part that has been used. */
    struct rlimit limit;
    if (floor && platform_thread_number() == getpid() && getrlimit(RLIMIT_STACK, &limit) == 0 &&
        size < limit.rlim_cur / 4 * 3 && size < USUAL_MAIN_STACK / 4 * 3) {
        size_t whole =
            limit.rlim_cur < USUAL_MAIN_STACK ? (size_t)limit.rlim_cur : USUAL_MAIN_STACK;
        size_t usable = whole / 4 * 3; /* arguments and the environment may take a quarter */
        return (struct stack_range){(uintptr_t)floor + size - usable, usable};
    }
    return (struct stack_range){(uintptr_t)floor, size};
}

long platform_thread_number(void)
{
    return syscall(SYS_gettid);
}

/* Zeroes the rest of `text`. It takes none of the C library's locks, unlike fopen. */
static void read_start(const char *path, char *text, size_t size)
{
    memset(text, 0, size);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        (void)!read(file, text, size - 1);
        close(file);
    }
}

/* The letter after the name in a stat file, or 0. */
static char read_state(const char *format, long number)
{
    char path[64];
    char text[64] = ""; /* "number (name) state ..." */
    snprintf(path, sizeof path, format, number);
    read_start(path, text, sizeof text - 2);
    const char *name_end = strrchr(text, ')');
    return (char)(name_end ? name_end[2] : 0);
}

bool platform_thread_is_runnable(long number)
{
    return read_state("/proc/self/task/%ld/stat", number) == 'R';
}

size_t platform_runnable_threads(void)
{
    char text[64]; /* "load load load runnable/all ..." */
    read_start("/proc/loadavg", text, sizeof text);
    text[strcspn(text, "/")] = '\0';
    const char *last_word = strrchr(text, ' ');
    return last_word ? strtoul(last_word, NULL, 10) : 0;
}

bool platform_thread_clock(pthread_t id, clockid_t *clock)
{
    return pthread_getcpuclockid(id, clock) == 0;
}

struct call_apart {
    bool (*function)(void *data);
    void *data;
    bool result;
};

static void leave_after_fault(int signal_number)
{
    (void)signal_number;
    syscall(SYS_exit, 0);
}

/* It has signal handlers of its own, and every signal but a fault stays blocked. */
static int run_apart(void *argument)
{
    struct call_apart *call = argument;
    sigset_t faults;
    sigemptyset(&faults);
    for (int i = 0; i < 2; i++) {
        sigaction(i ? SIGBUS : SIGSEGV, &(struct sigaction){.sa_handler = leave_after_fault}, NULL);
        sigaddset(&faults, i ? SIGBUS : SIGSEGV);
    }
    sigprocmask(SIG_UNBLOCK, &faults, NULL);
    call->result = call->function(call->data);
    return 0;
}

/* With no signal at its end, an application's own `wait` never sees it. Sanitizers keep state for
 * each thread, which it would share with the caller. */
bool platform_call_apart(bool (*function)(void *data), void *data)
{
    enum { STACK_SIZE = 128 << 10 };
    struct call_apart call = {function, data};
#ifdef TIDEPOOL_ASSERTIONS
    char *stack = NULL;
#else
    char *stack = platform_map(STACK_SIZE);
#endif
    if (!stack) {
        return false;
    }
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pid_t id = clone(run_apart, stack + STACK_SIZE, CLONE_VM | CLONE_VFORK, &call);
    if (id > 0) {
        waitpid(id, NULL, __WALL);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    platform_unmap(stack, STACK_SIZE);
    return call.result;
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

void *with_huge_pages(void *pages, size_t size)
{
    if (size >= HUGE_PAGE) {
        madvise(pages, size, MADV_HUGEPAGE);
    }
    return pages;
}

void *move_pages(void *pages, size_t old_size, size_t new_size)
{
    void *moved = MAP_FAILED;
#ifdef TIDEPOOL_THREAD_SANITIZER /* it does not see mremap, and would blame the next owner */
    (void)pages;
    (void)old_size;
#else
    moved = mremap(pages, old_size, new_size, MREMAP_MAYMOVE);
#endif
    return moved == MAP_FAILED ? NULL : with_huge_pages(moved, new_size);
}

void platform_prefault(void *pages, size_t size)
{
    madvise(pages, size, POPULATE_FOR_WRITING);
}

bool platform_make_room(size_t size)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) {
        return true;
    }
    /* malloc would reserve up to eight 64 MiB heaps for each core, whatever that left. */
    if (limit.rlim_cur < (rlim_t)platform_cores() << 30) {
        use_one_heap();
    }
    /* Read, not probed with a mapping, which would starve other threads while it lasted. */
    long pages = 0;
    read_numbers("/proc/self", "statm", &pages, 1);
    return (rlim_t)pages * (rlim_t)sysconf(_SC_PAGESIZE) + size <= limit.rlim_cur;
}

int platform_open_folder(const char *path)
{
    return platform_open(path, O_PATH | O_DIRECTORY);
}

int platform_open_memory(size_t size)
{
    int memory = above_standard_streams(memfd_create("tidepool", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (memory >= 0 &&
        (ftruncate(memory, (off_t)size) != 0 ||
         fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)) {
        close(memory);
        return -1;
    }
    return memory;
}

struct flag platform_flag_open(void)
{
    int counter = above_standard_streams(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    return (struct flag){counter, counter};
}

void platform_flag_raise(struct flag flag)
{
    eventfd_write(flag.writable, 1);
}

void platform_flag_lower(struct flag flag)
{
    eventfd_t count;
    eventfd_read(flag.readable, &count);
}

bool platform_event_open(struct event *event)
{
    event->is_posted = false;
    return true;
}

void platform_event_post(struct event *event)
{
    event->is_posted = true;
    platform_wake(&event->is_posted);
}

void platform_event_wait(struct event *event)
{
    while (!atomic_exchange(&event->is_posted, false)) {
        platform_sleep(&event->is_posted, false, FOREVER);
    }
}

bool open_pipe(int ends[2])
{
    return pipe2(ends, O_CLOEXEC) == 0;
}

bool open_socket_pair(int ends[2])
{
    return socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0;
}

void await_hang_up(int socket)
{
    poll(&(struct pollfd){socket, 0, 0}, 1, -1);
}

int open_process(pid_t id)
{
#ifdef SYS_pidfd_open
    return (int)syscall(SYS_pidfd_open, id, 0);
#else
    (void)id;
    return -1;
#endif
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

void ask_to_die_with_parent(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

void platform_outlive_starting_thread(void)
{
    prctl(PR_SET_PDEATHSIG, 0);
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

static char *put_digits(char *end, pid_t number)
{
    end = number >= 10 ? put_digits(end, number / 10) : end;
    *end = (char)('0' + number % 10);
    return end + 1;
}

/* Stopped, it can start no more, and nor can it reap one whose number we are about to use. */
void platform_kill_descendants(pid_t id)
{
    char text[64];
    stpcpy(put_digits(stpcpy(put_digits(stpcpy(text, "/proc/"), id), "/task/"), id), "/children");
    kill(id, SIGSTOP);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return;
    }
    pid_t child = 0;
    for (ssize_t size; (size = read(file, text, sizeof text)) > 0;) {
        for (const char *next = text; next < text + size; next++) {
            if (*next == ' ' && child > 0) {
                platform_kill_descendants(child);
                kill(child, SIGKILL);
            }
            child = *next == ' ' ? 0 : 10 * child + (*next - '0');
        }
    }
    close(file);
}

const char *platform_own_program(void)
{
    return access("/proc/self/exe", F_OK) == 0 ? "/proc/self/exe" : NULL;
}

/* ---- Starting a program by posix_spawn, which is quick however large this process is ---- */

static int add_closes_from(posix_spawn_file_actions_t *actions, int first)
{
#if GLIBC_MINOR >= 34
    return posix_spawn_file_actions_addclosefrom_np(actions, first);
#else
    int error = 0;
    for (int next = first, end = descriptors_end(); next < end && !error; next++) {
        error = posix_spawn_file_actions_addclose(actions, next);
    }
    return error;
#endif
}

static int add_descriptors(posix_spawn_file_actions_t *actions, const struct spawn *spawn)
{
    int error = 0;
    for (size_t i = 0; i < sizeof spawn->copies / sizeof *spawn->copies && !error; i++) {
        if (spawn->copies[i].from >= 0) {
            error = posix_spawn_file_actions_adddup2(actions, spawn->copies[i].from,
                                                     spawn->copies[i].to);
        }
    }
    for (int next = STDERR_FILENO + 1; next < spawn->asked_below && !error; next++) {
        error = spawn->is_kept(next) ? 0 : posix_spawn_file_actions_addclose(actions, next);
    }
    return error ? error : add_closes_from(actions, spawn->closed_from);
}

static int spawn_in_folder(pid_t *id, const struct spawn *spawn,
                           posix_spawn_file_actions_t *actions, const posix_spawnattr_t *attributes)
{
    const char *path = spawn->path;
#if GLIBC_MINOR >= 29 || !defined(__GLIBC__)
    int error = posix_spawn_file_actions_addchdir_np(actions, spawn->folder);
    return error ? error
                 : posix_spawn(id, path, actions, attributes, spawn->arguments, spawn->environment);
#else
    /* A shell changes the folder, and there "/proc/self" would mean the shell. */
    char resolved[PATH_MAX];
    if ((strncmp(path, "/proc/self/", 11) == 0 && !(path = realpath(path, resolved))) ||
        access(spawn->folder, X_OK) != 0 || (*path == '/' && access(path, X_OK) != 0)) {
        return errno;
    }
    const char *start[] = {"sh", "-c", "CDPATH= cd -P -- \"$0\" && exec \"$@\"", spawn->folder,
                           path};
    size_t count = 1;
    while (spawn->arguments[count]) {
        count++;
    }
    char **all = malloc(sizeof start + count * sizeof *all);
    if (!all) {
        return ENOMEM;
    }
    memcpy(all, start, sizeof start);
    memcpy((char *)all + sizeof start, spawn->arguments + 1, count * sizeof *all);
    int error = posix_spawn(id, "/bin/sh", actions, attributes, all, spawn->environment);
    free(all);
    return error;
#endif
}

int platform_spawn(pid_t *id, const struct spawn *spawn)
{
    static const short groupings[] = {0, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP,
                                      POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID};
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    int error = posix_spawnattr_init(&attributes);
    if (error) {
        return error;
    }
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &spawn->default_signals);
    posix_spawnattr_setflags(&attributes,
                             (short)(groupings[spawn->grouping] | POSIX_SPAWN_SETSIGDEF));
    if ((error = posix_spawn_file_actions_init(&actions)) == 0) {
        if ((error = add_descriptors(&actions, spawn)) == 0) {
            error = spawn->folder ? spawn_in_folder(id, spawn, &actions, &attributes)
                                  : posix_spawn(id, spawn->path, &actions, &attributes,
                                                spawn->arguments, spawn->environment);
        }
        posix_spawn_file_actions_destroy(&actions);
    }
    posix_spawnattr_destroy(&attributes);
    return error;
}

/* ---- Written pages ---- */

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
