/* platform_linux.c in the calls that Linux, macOS and FreeBSD all have, so that Linux can test what
 * the other two run. docs/limits.md says what is lost. */
#define _GNU_SOURCE /* for getentropy */
#define _GNU_SOURCE /* for NSIG */

#include "os/platform_inside.h"

#include "os/clock.h"
#include "os/hash.h"
#include "os/list.h"
#include "os/platform.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BUCKETS = 256, MOST_KILLED = 4096 };

/* A signal does not end a wait on a condition, so a thread that takes signals waits on a pipe. */
struct pipe_sleeper {
    struct list link;
    const atomic_uint *word;
    struct flag flag;
};

/* Sleepers share these by the addresses of their words, so that a wake never touches a word. */
static struct bucket {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    struct list pipe_sleepers;
} buckets[BUCKETS];

static THREAD_LOCAL const struct pipe_sleeper *_Atomic own_sleeper;
static pthread_t first_thread;
static struct stack_range first_stack;

static void reset_buckets(void)
{
    for (int i = 0; i < BUCKETS; i++) {
        pthread_mutex_init(&buckets[i].mutex, NULL);
        pthread_cond_init(&buckets[i].condition, NULL);
        list_init(&buckets[i].pipe_sleepers);
    }
}

/* A program's main thread nearly always loads the library, and near the top of its stack. */
__attribute__((constructor(101))) static void prepare(void)
{
    reset_buckets();
    pthread_atfork(NULL, NULL, reset_buckets);
    struct rlimit limit = {0};
    getrlimit(RLIMIT_STACK, &limit);
    size_t whole = limit.rlim_cur < USUAL_MAIN_STACK ? (size_t)limit.rlim_cur : USUAL_MAIN_STACK;
    first_stack.size = whole / 4 * 3;
    first_stack.floor = (uintptr_t)__builtin_frame_address(0) - first_stack.size;
    first_thread = pthread_self();
}

static struct bucket *bucket_of(const atomic_uint *word)
{
    return &buckets[hash_mix((uintptr_t)word) % BUCKETS];
}

/* With the bucket's mutex. Without a descriptor to spare, it only naps. */
static bool sleep_on_pipe(struct bucket *bucket, const atomic_uint *word, unsigned expected,
                          int64_t span)
{
    struct pipe_sleeper self = {.word = word, .flag = platform_flag_open()};
    int milliseconds = self.flag.readable < 0 ? 1 : (int)((span + MILLISECOND - 1) / MILLISECOND);
    list_append(&bucket->pipe_sleepers, &self.link);
    pthread_mutex_unlock(&bucket->mutex);
    own_sleeper = &self;
    bool was_signalled =
        atomic_load(word) == expected &&
        poll(&(struct pollfd){self.flag.readable, POLLIN, 0}, 1, milliseconds) < 0 &&
        errno == EINTR;
    own_sleeper = NULL;
    pthread_mutex_lock(&bucket->mutex);
    list_remove(&self.link);
    platform_flag_close(self.flag);
    return !was_signalled;
}

bool platform_sleep(atomic_uint *word, unsigned expected, int64_t deadline)
{
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    int64_t span = time_min(deadline - clock_now(), 3600 * SECOND);
    int64_t end = clock_read(CLOCK_REALTIME) + span; /* macOS gives a condition no other clock */
    struct timespec until = {(time_t)(end / SECOND), (long)(end % SECOND)};
    struct bucket *bucket = bucket_of(word);
    bool was_quiet = true;
    pthread_mutex_lock(&bucket->mutex);
    bool sleeps = atomic_load(word) == expected && span > 0;
    if (sleeps && sigismember(&blocked, SIGINT)) { /* as in our own threads */
        pthread_cond_timedwait(&bucket->condition, &bucket->mutex, &until);
    } else if (sleeps) {
        was_quiet = sleep_on_pipe(bucket, word, expected, span);
    }
    pthread_mutex_unlock(&bucket->mutex);
    return was_quiet;
}

void platform_wake(atomic_uint *word)
{
    struct bucket *bucket = bucket_of(word);
    pthread_mutex_lock(&bucket->mutex);
    pthread_cond_broadcast(&bucket->condition);
    for (struct list *link = bucket->pipe_sleepers.next; link != &bucket->pipe_sleepers;
         link = link->next) {
        const struct pipe_sleeper *sleeper = CONTAINER_OF(link, struct pipe_sleeper, link);
        if (sleeper->word == word) {
            platform_flag_raise(sleeper->flag);
        }
    }
    pthread_mutex_unlock(&bucket->mutex);
}

void platform_wake_self(void)
{
    if (own_sleeper) {
        platform_flag_raise(own_sleeper->flag);
    }
}

size_t platform_cores(void)
{
    long count = sysconf(_SC_NPROCESSORS_ONLN);
    return count > 1 ? (size_t)count : 1;
}

size_t platform_cpus(void)
{
    return platform_cores();
}

struct stack_range platform_stack(void)
{
    return pthread_equal(pthread_self(), first_thread) ? first_stack : (struct stack_range){0};
}

long platform_thread_number(void)
{
    return 0;
}

/* With these answers, a stopped task's time is counted by the clock. */
bool platform_thread_is_runnable(long number)
{
    (void)number;
    return false;
}

size_t platform_runnable_threads(void)
{
    return 0;
}

bool platform_thread_clock(pthread_t id, clockid_t *clock)
{
    (void)id;
    *clock = CLOCK_MONOTONIC;
    return false;
}

bool platform_call_apart(bool (*function)(void *data), void *data)
{
    (void)function;
    (void)data;
    return false;
}

long platform_thread_sleeps(void)
{
    return (long)(clock_now() / MILLISECOND % INT32_MAX);
}

void platform_name_thread(const char *name)
{
    (void)name;
}

uint64_t platform_entropy(void)
{
    uint64_t bits = 0;
    int status = getentropy(&bits, sizeof bits);
    return bits + (uint64_t)status + (uint64_t)clock_now();
}

void *with_huge_pages(void *pages, size_t size)
{
    (void)size;
    return pages;
}

void *move_pages(void *pages, size_t old_size, size_t new_size)
{
    (void)pages;
    (void)old_size;
    (void)new_size;
    return NULL;
}

void platform_prefault(void *pages, size_t size)
{
    (void)pages;
    (void)size;
}

bool platform_make_room(size_t size)
{
    (void)size;
    return true;
}

int platform_open_folder(const char *path)
{
    return platform_open(path, O_RDONLY | O_DIRECTORY);
}

int platform_open_memory(size_t size)
{
    char name[32];
    snprintf(name, sizeof name, "/tidepool-%llx", (unsigned long long)platform_entropy());
    int memory = above_standard_streams(shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600));
    shm_unlink(name);
    if (memory >= 0 && ftruncate(memory, (off_t)size) != 0) {
        close(memory);
        return -1;
    }
    return memory;
}

struct flag platform_flag_open(void)
{
    int ends[2];
    if (!platform_pipe(ends)) {
        return NO_FLAG;
    }
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    fcntl(ends[1], F_SETFL, O_NONBLOCK);
    return (struct flag){ends[0], ends[1]};
}

void platform_flag_raise(struct flag flag)
{
    ssize_t count = write(flag.writable, "", 1);
    (void)count; /* a full pipe is readable already */
}

void platform_flag_lower(struct flag flag)
{
    char bytes[64];
    while (read(flag.readable, bytes, sizeof bytes) == sizeof bytes) {
    }
}

bool platform_event_open(struct event *event)
{
    event->flag = platform_flag_open();
    return event->flag.readable >= 0;
}

void platform_event_post(struct event *event)
{
    platform_flag_raise(event->flag);
}

void platform_event_wait(struct event *event)
{
    while (poll(&(struct pollfd){event->flag.readable, POLLIN, 0}, 1, -1) < 1) {
    }
    platform_flag_lower(event->flag);
}

/* Only the application's own fork could come in between: our children close what is not theirs. */
static bool close_on_exec(const int ends[2])
{
    fcntl(ends[0], F_SETFD, FD_CLOEXEC);
    fcntl(ends[1], F_SETFD, FD_CLOEXEC);
    return true;
}

bool open_pipe(int ends[2])
{
    return pipe(ends) == 0 && close_on_exec(ends);
}

bool open_socket_pair(int ends[2])
{
    return socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && close_on_exec(ends);
}

/* On macOS, a poll for no event misses it. */
void await_hang_up(int socket)
{
    poll(&(struct pollfd){socket, 0, 0}, 1, 500);
}

int open_process(pid_t id)
{
    (void)id;
    return -1;
}

struct process_memory platform_process_memory(pid_t id)
{
    (void)id;
    return (struct process_memory){0};
}

void ask_to_die_with_parent(void)
{
}

void platform_outlive_starting_thread(void)
{
}

size_t platform_kill_session(void)
{
    pid_t found[MOST_KILLED];
    size_t count = 0;
    pid_t session = getsid(0);
    FILE *list = popen("command -p ps -A -o pid= -o stat=", "r");
    for (char line[64], *state; list && count < MOST_KILLED && fgets(line, sizeof line, list);) {
        pid_t id = (pid_t)strtol(line, &state, 10);
        found[count] = id;
        count += id > 0 && id != getpid() && id != session && !strchr(state, 'Z');
    }
    if (list) {
        pclose(list); /* first, since ps is in the session too */
    }
    size_t killed = 0;
    for (size_t i = 0; i < count; i++) {
        killed += getsid(found[i]) == session && kill(found[i], SIGKILL) == 0;
    }
    return killed;
}

void platform_kill_descendants(pid_t id)
{
    (void)id;
}

const char *platform_own_program(void)
{
    return NULL;
}

/* ---- Starting a program ---- */

/* Starts a program by fork. FreeBSD's posix_spawn cannot start a session, and that of macOS fails
 * if a descriptor that it is to close is not open. Other threads may hold any lock at the fork, so
 * the child makes only calls that are safe in a signal handler. */

static bool arrange_descriptors(const struct spawn *spawn, int report, int end)
{
    enum { LONGEST_GAP = 256 };
    for (size_t i = 0; i < sizeof spawn->copies / sizeof *spawn->copies; i++) {
        int from = spawn->copies[i].from;
        int to = spawn->copies[i].to;
        if (from >= 0 && (dup2(from, to) < 0 || fcntl(to, F_SETFD, 0) < 0)) {
            return false;
        }
    }
    /* FreeBSD's /dev/fd may list only the standard streams, so each open one moves the end on. */
    for (int next = STDERR_FILENO + 1; next < end; next++) {
        bool stays = next < spawn->asked_below ? spawn->is_kept(next) : next < spawn->closed_from;
        if ((stays || next == report || close(next) == 0) && next + LONGEST_GAP > end) {
            end = next + LONGEST_GAP;
        }
    }
    return true;
}

/* A handler of ours must not run in the child once its signal is unblocked. */
static void arrange_signals(const struct spawn *spawn, sigset_t mask)
{
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 &&
            (action.sa_handler != SIG_IGN || sigismember(&spawn->default_signals, number))) {
            sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        }
    }
    if (spawn->grouping != OUR_GROUP) {
        sigemptyset(&mask);
    }
    sigprocmask(SIG_SETMASK, &mask, NULL);
}

/* Writes errno to `report` if it fails. */
static _Noreturn void become_program(const struct spawn *spawn, int report, int end, sigset_t mask)
{
    int moved = fcntl(report, F_DUPFD_CLOEXEC, spawn->closed_from); /* out of the copies' way */
    report = moved < 0 ? report : moved;
    if (moved >= 0 && (spawn->grouping != OWN_GROUP || setpgid(0, 0) == 0) &&
        (spawn->grouping != OWN_SESSION || setsid() >= 0) &&
        arrange_descriptors(spawn, report, end) && (!spawn->folder || chdir(spawn->folder) == 0)) {
        arrange_signals(spawn, mask);
        execve(spawn->path, spawn->arguments, spawn->environment);
    }
    _exit(write(report, &errno, sizeof errno) > 0 ? 127 : 126);
}

int platform_spawn(pid_t *id, const struct spawn *spawn)
{
    int end = descriptors_end();
    int report[2];
    if (!platform_pipe(report)) {
        return errno;
    }
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pid_t child = fork();
    if (child == 0) {
        become_program(spawn, report[1], end, previous);
    }
    int error = child < 0 ? errno : 0;
    close(report[1]);
    if (child > 0 && read(report[0], &error, sizeof error) > 0) {
        waitpid(child, NULL, 0);
    }
    close(report[0]);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    *id = error ? 0 : child;
    return error;
}

/* ---- Written pages ---- */

/* POSIX has no way to tell which pages were written, so none of the others is ever called. */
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
