/* src/os: what a pool needs of C and of the system: containers, time, locks, threads, waits,
 * channels and ordered output. It knows neither Lua nor pools.
 *
 * Who owns what: an object that threads share has a count of references (refcount.h). Containers
 * are intrusive, and own none of their members.
 *
 * Invariants:
 * - Every block of a thread is a wait of wait.h, which has a deadline and sees a stop.
 * - An object with threads or a lock notes its fork_generation, and is left alone in a fork's
 * child.
 * - Nothing aborts. Running out of memory is a NULL, or a buffer that has `failed`.
 *
 * This header has everything that differs between systems. A port changes only the platform files.
 */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>
#include <time.h>

#ifdef __APPLE__
#define st_ctim st_ctimespec
#endif

/* Read by a signal handler, so it should not be allocated on first use. Only glibc keeps room for
 * this model in a library that dlopen loads. */
#ifdef __GLIBC__
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#else
#define THREAD_LOCAL _Thread_local
#endif

enum { CACHE_LINE = 64 };

/* Sleeps while *word is `expected`; may return for no reason. False if a signal handler ran. */
bool platform_sleep(atomic_uint *word, unsigned expected, int64_t deadline);

/* Never touches *word, which may be gone by now. */
void platform_wake(atomic_uint *word);

/* For a signal handler that has changed the word on which its own thread is about to sleep. */
void platform_wake_self(void);

static inline void platform_pause(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* ThreadSanitizer's compiler refuses fences, but takes a locked instruction as one. */
static inline void fence_store_before_load(void)
{
#ifdef TIDEPOOL_THREAD_SANITIZER
    static atomic_uint word;
    word++;
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

/* Processors that this thread may run on. */
size_t platform_cores(void);

/* The same, lowered to the cgroup's quota. */
size_t platform_cpus(void);

/* Only on Linux: the quota in whole processors, or SIZE_MAX. The arguments stand for
 * /proc/self/cgroup and /sys/fs/cgroup. */
size_t platform_cpu_quota(const char *membership, const char *mount);

/* This thread's stack. Zeros if the system does not tell. */
struct stack_range {
    uintptr_t floor;
    size_t size;
};
struct stack_range platform_stack(void);

/* The system's number for this thread, and whether such a thread is running or waits only for a
 * processor. */
long platform_thread_number(void);
bool platform_thread_is_runnable(long number);

/* How many such threads the whole machine has, or 0 if it does not say. */
size_t platform_runnable_threads(void);

/* False if the system has no clock for another thread's processor time. */
bool platform_thread_clock(pthread_t id, clockid_t *clock);

/* Calls `function` beside this process but in its memory, where a fault harms nothing. It must
 * neither allocate nor lock. False if it gave that, or faulted, or the system cannot do this. */
bool platform_call_apart(bool (*function)(void *data), void *data);

/* How often this thread has gone to sleep. Safe in a signal handler. */
long platform_thread_sleeps(void);

void platform_name_thread(const char *name);
uint64_t platform_entropy(void);

/* Zeroed memory that starts on a cache line and goes back to the system when freed, or NULL. */
void *platform_map(size_t size);
void *platform_remap(void *pages, size_t old_size, size_t new_size);
void platform_prefault(void *pages, size_t size); /* cheaper than touching them one by one */
void platform_unmap(void *pages, size_t size);

/* For state/written_pages.c; all take whole pages. The others are called only where the first gives
 * a descriptor. */
int platform_open_page_map(void);
bool platform_find_copied_pages(int map, const char *start, size_t size, unsigned char *flags);
bool platform_map_privately(char *start, size_t size, int file, size_t offset);
bool platform_drop_copied_pages(char *start, size_t size);
void platform_make_anonymous(char *start, size_t size);
long platform_page_faults(void); /* of this thread */

/* For a new thread. False when an address-space limit leaves less than `size` bytes. */
bool platform_make_room(size_t size);

/* For when that is so, and malloc has `spare` free bytes more: a stack with a guard page, or NULL.
 */
void *platform_stack_from_heap(size_t size, size_t spare);
void platform_free_stack(void *stack); /* NULL is harmless */

/* Asks malloc to give free memory back to the system. */
void platform_trim_heap(void);

/* For a process that is ours: malloc keeps what is freed, until it is asked for it. */
void platform_keep_heap(void);

/* The next five never give 0, 1 or 2, which a closed standard stream would otherwise lend them. */

/* As open with O_CLOEXEC. */
int platform_open(const char *path, int flags);

/* For fchdir, even if the directory may not be listed. */
int platform_open_folder(const char *path);

/* Zeroed memory that other processes can map. Where the system allows, none can change its size. */
int platform_open_memory(size_t size);

/* A descriptor that is readable between raise and lower. NO_FLAG on failure. */
struct flag {
    int readable, writable;
};
#define NO_FLAG ((struct flag){-1, -1})
struct flag platform_flag_open(void);
void platform_flag_raise(struct flag flag);
void platform_flag_lower(struct flag flag);
void platform_flag_close(struct flag flag); /* NO_FLAG is harmless */

/* How a signal handler wakes a thread. Several posts may end only one wait. It is never closed. */
struct event {
    atomic_uint is_posted;
    struct flag flag;
};
bool platform_event_open(struct event *event);
void platform_event_post(struct event *event);
void platform_event_wait(struct event *event);

/* A pipe whose ends no child process inherits. */
bool platform_pipe(int ends[2]);

/* Visits each open FILE that no other thread is using. fflush(NULL) would wait for those.
 * False if the C library does not list them. */
bool platform_each_idle_stream(void (*visit)(FILE *stream));

/* False only if it is known that `stream` has no output that waits for a flush. */
bool platform_may_need_flush(FILE *stream);

/* A descriptor that poll reports once the child has ended. -1 on failure. */
int platform_open_process(pid_t id);

/* A connected pair of local stream sockets, as platform_pipe. */
bool platform_socket_pair(int ends[2]);

/* Bytes of a process's memory. Zeros if it cannot be read. */
struct process_memory {
    size_t resident, allocated;
};
struct process_memory platform_process_memory(pid_t id);

/* Has this process killed when its parent ends, which holds the other end of the socket `link`.
 * On Linux the end of the thread that started it is enough, until the second is called. */
void platform_die_with_parent(int link);
void platform_outlive_starting_thread(void);

/* Kills the other processes of this one's session, but for its leader. Gives how many were alive.
 */
size_t platform_kill_session(void);

/* Kills all that a process has started, and leaves it stopped, if the system lists them. Safe in a
 * signal handler. */
void platform_kill_descendants(pid_t id);

/* A path that starts this program, even after its file has been replaced. NULL if there is none. */
const char *platform_own_program(void);

/* The file that `address` was loaded from, or NULL, and its offset in that. */
const char *platform_file_of(const void *address, uintptr_t *offset);

/* How a program is started. */
struct spawn {
    const char *path;
    char *const *arguments, *const *environment;
    const char *folder; /* NULL for ours */

    /* The child's descriptors, in this order. It gets the copies, whose `from` may be -1 for none.
     * Of those from 3 to `asked_below` it keeps what `is_kept` says, and none from `closed_from`.
     */
    struct {
        int from, to;
    } copies[4];
    bool (*is_kept)(int descriptor);
    int asked_below, closed_from;

    sigset_t default_signals;
    enum { OUR_GROUP, OWN_GROUP, OWN_SESSION } grouping; /* the last two also unblock all signals */
};

/* Returns 0 or an errno value. */
int platform_spawn(pid_t *id, const struct spawn *spawn);
