/* A trace that Perfetto opens. A pool is shown as a process, and a worker as a thread of it. */
#include "pool/reports.h"

#include "os/console.h"
#include "os/forks.h"
#include "os/thread_start.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

static void trace_put_unfinished(struct buffer *out, int64_t began); /* under the lock */

/* ---- The file ---- */

/* The trace's file. Events gather in memory under the lock; one thread at a time takes the file and
 * writes them, with no lock held and without blocking. No FILE is used, since the child of a fork
 * would flush it a second time.
 *
 * A regular file is always whole, in case the process is killed: each write ends with the
 * unfinished tasks and the closing brackets, and the next one writes over those. */

enum { WRITE_FROM = 32 << 10, MOST_UNWRITTEN = 64 << 20 };
#define REFRESH_EVERY (200 * MILLISECOND)
#define READER_PATIENCE (5 * SECOND) /* once that much is unwritten */

atomic_uint trace_epoch;

static struct {
    /* Under LOCK_TRACE. */
    struct buffer events;
    int64_t began;
    const struct pool_group *owner;
    unsigned generation;
    bool file_is_taken;
    atomic_int error;

    /* For whoever has taken the file. */
    int file;
    struct buffer outgoing;
    size_t written;
    bool is_regular;
    size_t ending_size; /* at the end of `outgoing` */
} trace;

static bool is_open(void)
{
    return trace_epoch & 1;
}

static bool take_file(int64_t deadline)
{
    for (;;) {
        global_lock(LOCK_TRACE);
        bool taken = !trace.file_is_taken || is_from_before_fork(trace.generation);
        if (is_from_before_fork(trace.generation)) {
            trace_epoch += is_open(); /* the parent's */
            trace.events = trace.outgoing = (struct buffer){0};
            trace.generation = fork_generation();
        }
        trace.file_is_taken = true;
        global_unlock(LOCK_TRACE);
        if (taken || clock_now() >= deadline) {
            return taken;
        }
        poll(NULL, 0, 1);
    }
}

static void give_back_file(void)
{
    global_lock(LOCK_TRACE);
    trace.file_is_taken = false;
    global_unlock(LOCK_TRACE);
}

/* False if the deadline came first. */
static bool write_outgoing(int64_t deadline)
{
    while (trace.written < trace.outgoing.size && !trace.error) {
        ssize_t count = write(trace.file, trace.outgoing.data + trace.written,
                              trace.outgoing.size - trace.written);
        if (count >= 0) {
            trace.written += (size_t)count;
        } else if (errno != EAGAIN && errno != EINTR) {
            trace.error = errno;
        } else if (clock_now() >= deadline) {
            return false;
        } else {
            poll(&(struct pollfd){trace.file, POLLOUT}, 1, 10);
        }
    }
    return true;
}

static void put_ending(struct buffer *out)
{
    trace_put_unfinished(out, trace.began);
    buffer_format(out, "\n]}\n");
}

static bool write_events(int64_t deadline)
{
    if (!write_outgoing(deadline)) {
        return false;
    }
    struct buffer spare = trace.outgoing;
    spare.size = trace.written = 0;
    global_lock(LOCK_TRACE);
    trace.outgoing = trace.events;
    trace.events = spare;
    size_t lasting_size = trace.outgoing.size;
    if (trace.is_regular && is_open()) {
        put_ending(&trace.outgoing);
    }
    global_unlock(LOCK_TRACE);
    if (trace.ending_size > 0) {
        lseek(trace.file, -(off_t)trace.ending_size, SEEK_CUR);
    }
    /* Spaces cover what is left of a longer ending, in the same write. */
    while (trace.outgoing.size < trace.ending_size && !trace.outgoing.failed) {
        buffer_append(&trace.outgoing, " ", 1);
    }
    trace.ending_size = trace.outgoing.size - lasting_size;
    if (trace.outgoing.failed) {
        trace.error = ENOMEM;
    }
    return write_outgoing(deadline);
}

/* Locks the trace, and gives the text to add to and the time at which it began. NULL, with nothing
 * locked, if there is none. */
static struct buffer *trace_lock(int64_t *began)
{
    global_lock(LOCK_TRACE);
    if (!is_open() || trace.error || is_from_before_fork(trace.generation)) {
        global_unlock(LOCK_TRACE);
        return NULL;
    }
    *began = trace.began;
    return &trace.events;
}

static void trace_unlock(void)
{
    size_t size = trace.events.size;
    global_unlock(LOCK_TRACE);
    if (size < WRITE_FROM) {
        return;
    }
    int64_t deadline = size < MOST_UNWRITTEN ? 0 : deadline_after(READER_PATIENCE);
    if (take_file(deadline)) {
        if (is_open() && !write_events(deadline) && deadline != 0) {
            trace.error = ETIMEDOUT;
        }
        give_back_file();
    }
}

static atomic_uint refresher_bell = 2; /* 0 while it runs, 1 to end it, and 2 once it has ended */
static struct exited_thread refresher;

static void end_refresher(void)
{
    if (atomic_compare_exchange_strong(&refresher_bell, &(unsigned){0}, 1)) {
        platform_wake(&refresher_bell);
        while (refresher_bell != 2) {
            platform_sleep(&refresher_bell, 1, FOREVER);
        }
        thread_join(refresher);
    }
}

static int finish(int64_t deadline)
{
    if (!is_open()) {
        return 0;
    }
    end_refresher();
    global_lock(LOCK_TRACE);
    trace_epoch++;
    put_ending(&trace.events);
    global_unlock(LOCK_TRACE);
    int error = write_events(deadline) ? trace.error : ETIMEDOUT;
    if (close(trace.file) != 0 && !error) {
        error = errno;
    }
    buffer_free(&trace.outgoing);
    buffer_free(&trace.events);
    return error;
}

/* A task that hangs writes no event, so a thread keeps the file up to date. */
static void *refresh(void *unused)
{
    platform_name_thread("tidepool-trace");
    for (bool goes_on = true; goes_on;) {
        platform_sleep(&refresher_bell, 0, deadline_after(REFRESH_EVERY));
        goes_on = refresher_bell == 0;
        if (goes_on && take_file(0)) {
            write_events(0);
            give_back_file();
        }
    }
    refresher = thread_take_self();
    refresher_bell = 2;
    platform_wake(&refresher_bell);
    return unused;
}

static int open_file(const char *path, const struct pool_group *owner)
{
    static char storage[2][256];
    trace.file = platform_open(path, O_WRONLY | O_CREAT | O_TRUNC);
    if (trace.file < 0) {
        return errno;
    }
    fcntl(trace.file, F_SETFL, O_NONBLOCK);
    struct stat about;
    trace.is_regular = fstat(trace.file, &about) == 0 && S_ISREG(about.st_mode);
    trace.written = trace.ending_size = 0;
    trace.outgoing = BUFFER_OVER(storage[0]);
    global_lock(LOCK_TRACE);
    trace.events = BUFFER_OVER(storage[1]);
    trace.error = 0;
    trace.began = clock_now();
    trace.owner = owner;
    buffer_format(&trace.events, "{\"traceEvents\":[\n{\"ph\":\"M\",\"pid\":0,\"tid\":0,"
                                 "\"name\":\"process_name\",\"args\":{\"name\":\"tidepool\"}}");
    trace_epoch++;
    global_unlock(LOCK_TRACE);
    refresher_bell = trace.is_regular ? 0 : 2;
    if (trace.is_regular && !thread_start(refresh, NULL, MIN_STACK_SIZE, SIGSEGV)) {
        refresher_bell = 2;
    }
    if (trace.is_regular) {
        write_events(0);
    }
    return 0;
}

int trace_start(const char *path, const struct pool_group *owner)
{
    take_file(FOREVER);
    int error = finish(FOREVER);
    error = error ? error : open_file(path, owner);
    give_back_file();
    return error;
}

int trace_finish(void)
{
    take_file(FOREVER);
    int error = finish(FOREVER);
    give_back_file();
    return error;
}

void trace_finish_for(const struct pool_group *owner, int64_t deadline)
{
    int error = ETIMEDOUT;
    if (take_file(deadline)) {
        error = !owner || owner == trace.owner ? finish(deadline) : 0;
        give_back_file();
    }
    if (error) {
        char message[256];
        snprintf(message, sizeof message, "the trace is incomplete: %s", trace_strerror(error));
        console_warn(message);
    }
}

const char *trace_strerror(int error)
{
    return error == ETIMEDOUT ? "nobody reads it" : strerror(error);
}

/* ---- The events ---- */

/* A byte that is not UTF-8 is written as the Latin-1 character of that number. */
static void put_string(struct buffer *out, const char *next)
{
    buffer_append(out, "\"", 1);
    while (*next) {
        size_t length = text_character_length(next);
        if (length == 0 || (unsigned char)*next < ' ' || *next == '"' || *next == '\\') {
            buffer_format(out, "\\u%04x", (unsigned char)*next++);
        } else {
            buffer_append(out, next, length);
            next += length;
        }
    }
    buffer_append(out, "\"", 1);
}

/* In microseconds, and not by %f, whose decimal mark follows the locale. */
static void put_time(struct buffer *out, const char *key, int64_t span)
{
    span = time_max(span, 0);
    buffer_format(out, ",\"%s\":%" PRId64 ".%03d", key, span / MICROSECOND,
                  (int)(span % MICROSECOND));
}

static void open_event(struct buffer *out, char phase, const struct pool *pool, uint64_t track,
                       const char *name)
{
    buffer_format(out, ",\n{\"ph\":\"%c\",\"pid\":%" PRIu64 ",\"tid\":%" PRIu64 ",\"name\":", phase,
                  pool_number(pool), track);
    put_string(out, name);
}

static void put_name(struct buffer *out, const struct pool *pool, uint64_t track, const char *what,
                     const char *name)
{
    open_event(out, 'M', pool, track, what);
    buffer_format(out, ",\"args\":{\"name\":");
    put_string(out, name);
    buffer_format(out, "}}");
}

static void put_counter(struct buffer *out, const struct pool *pool, int64_t time, const char *name,
                        size_t value)
{
    open_event(out, 'C', pool, 0, name);
    put_time(out, "ts", time);
    buffer_format(out, ",\"args\":{\"%s\":%zu}}", name, value);
}

void trace_counts(const struct pool *pool, const struct pool_counts *before,
                  const struct pool_counts *now, int64_t time)
{
    bool shows_workers = !before || now->workers != before->workers;
    bool shows_queue = !before || now->queued + now->held != before->queued + before->held;
    int64_t began;
    struct buffer *out = shows_workers || shows_queue ? trace_lock(&began) : NULL;
    if (!out) {
        return;
    }
    if (!before) {
        put_name(out, pool, 0, "process_name", pool_config(pool)->name);
    }
    if (shows_workers) {
        put_counter(out, pool, time - began, "workers", now->workers);
    }
    if (shows_queue) {
        put_counter(out, pool, time - began, "queued", now->queued + now->held);
    }
    trace_unlock();
}

/* Threads that run a task in place of a worker get tracks too, numbered far above the workers'. */
static uint64_t named_track(struct buffer *out, const struct pool *pool, uint64_t worker)
{
    static uint64_t callers;
    static THREAD_LOCAL uint64_t caller_track;
    static THREAD_LOCAL unsigned named_in_epoch;
    if (worker == 0) {
        caller_track = caller_track ? caller_track : 1000000000 + ++callers;
        put_name(out, pool, caller_track, "thread_name", "caller");
        return caller_track;
    }
    if (named_in_epoch != trace_epoch) {
        char name[32];
        snprintf(name, sizeof name, "worker %" PRIu64, worker);
        put_name(out, pool, worker, "thread_name", name);
        named_in_epoch = trace_epoch;
    }
    return worker;
}

static void put_attempt(struct buffer *out, const struct attempt *attempt, uint64_t track,
                        int64_t began, int64_t ended, const char *outcome)
{
    open_event(out, 'X', attempt->task->pool, track, task_name(attempt->task));
    put_time(out, "ts", attempt->began - began);
    put_time(out, "dur", ended - time_max(attempt->began, began));
    buffer_format(out, ",\"args\":{\"outcome\":\"%s\"}}", outcome);
}

/* An attempt that has begun, and may never end. */
struct open_event {
    struct list link;
    const struct attempt *attempt;
    uint64_t track;
};

static struct list open_events = {&open_events, &open_events}; /* under LOCK_TRACE */

void trace_begin_attempt(struct attempt *attempt, uint64_t worker)
{
    struct open_event *event = malloc(sizeof *event);
    struct buffer *out = event ? trace_lock(&(int64_t){0}) : NULL;
    if (!out) {
        free(event);
        return;
    }
    *event = (struct open_event){.attempt = attempt,
                                 .track = named_track(out, attempt->task->pool, worker)};
    list_append(&open_events, &event->link);
    attempt->traced = event;
    trace_unlock();
}

static void trace_put_unfinished(struct buffer *out, int64_t began)
{
    int64_t now = clock_now();
    LIST_EACH(link, &open_events) {
        const struct open_event *event = CONTAINER_OF(link, struct open_event, link);
        if (!pool_inherited(event->attempt->task->pool)) {
            put_attempt(out, event->attempt, event->track, began, now, "unfinished");
        }
    }
}

void trace_attempt(const struct attempt *attempt, uint64_t worker)
{
    enum outcome stop = task_stop_reason(attempt->task);
    int64_t began;
    struct buffer *out = trace_lock(&began);
    if (!out) {
        global_lock(LOCK_TRACE);
    }
    if (attempt->traced) {
        list_remove(&attempt->traced->link);
    }
    if (out) {
        put_attempt(out, attempt, named_track(out, attempt->task->pool, worker), began,
                    attempt->ended, outcome_name(stop != OUTCOME_OK ? stop : attempt->outcome));
        trace_unlock();
    } else {
        global_unlock(LOCK_TRACE);
    }
    free(attempt->traced);
}
