/* A pool is shown as a process and a worker as a thread of it. Output goes through our own buffer:
 * the child of a fork would flush a FILE's a second time. */
#include "pool/trace.h"

#include "pool/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

enum { FLUSH_AT = 32 << 10 };

atomic_uint trace_epoch;

/* Under LOCK_TRACE. */
static struct {
    int file;
    int error;
    unsigned generation;
    int64_t began;
    const struct domain *owner;
    struct buffer text;
} trace;

static void flush(void)
{
    if (trace.text.failed) {
        trace.error = ENOMEM;
    }
    for (size_t done = 0; done < trace.text.size && !trace.error;) {
        ssize_t count = write(trace.file, trace.text.data + done, trace.text.size - done);
        if (count >= 0) {
            done += (size_t)count;
        } else if (errno != EINTR) {
            trace.error = errno;
        }
    }
    trace.text.size = 0;
}

/* The length of the well-formed UTF-8 sequence of two to four bytes at `text`, or 0. */
static size_t sequence_length(const unsigned char *text)
{
    size_t length = (size_t)__builtin_clz(~((unsigned)text[0] << 24));
    if (text[0] < 0xC2 || text[0] > 0xF4) {
        return 0;
    }
    uint32_t code = text[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xC0) != 0x80) {
            return 0;
        }
        code = code << 6 | (text[i] & 0x3FU);
    }
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code >= least[length] && code <= 0x10FFFF && !surrogate ? length : 0;
}

/* A byte that is not UTF-8 is written as the Latin-1 character of that number. */
static void put_string(const char *string)
{
    buffer_append(&trace.text, "\"", 1);
    for (const unsigned char *next = (const unsigned char *)string; *next;) {
        size_t length = *next < 0x80 ? 1 : sequence_length(next);
        if (length == 0 || *next < ' ' || *next == '"' || *next == '\\') {
            buffer_format(&trace.text, "\\u%04x", *next++);
        } else {
            buffer_append(&trace.text, next, length);
            next += length;
        }
    }
    buffer_append(&trace.text, "\"", 1);
}

/* In microseconds, and not by %f, whose decimal mark follows the locale. */
static void put_time(const char *key, int64_t span)
{
    buffer_format(&trace.text, ",\"%s\":%" PRId64 ".%03d", key, span / MICROSECOND,
                  (int)(span % MICROSECOND));
}

static int64_t since_start(int64_t time)
{
    return time > trace.began ? time - trace.began : 0;
}

static void open_event(char phase, const struct pool *pool, uint64_t track, const char *name)
{
    buffer_format(&trace.text,
                  ",\n{\"ph\":\"%c\",\"pid\":%" PRIu64 ",\"tid\":%" PRIu64 ",\"name\":", phase,
                  pool->number, track);
    put_string(name);
}

static void put_name(const struct pool *pool, uint64_t track, const char *what, const char *name)
{
    open_event('M', pool, track, what);
    buffer_format(&trace.text, ",\"args\":{\"name\":");
    put_string(name);
    buffer_format(&trace.text, "}}");
}

static void put_counter(const struct pool *pool, const char *name, size_t value)
{
    open_event('C', pool, 0, name);
    put_time("ts", since_start(clock_now()));
    buffer_format(&trace.text, ",\"args\":{\"%s\":%zu}}", name, value);
}

static bool is_ours(void)
{
    return tracing() && !process_inherited(trace.generation);
}

static void unlock(void)
{
    if (trace.text.size >= FLUSH_AT && is_ours()) {
        flush();
    }
    process_unlock(LOCK_TRACE);
}

void trace_census(struct pool *pool)
{
    const struct census *now = &pool->census;
    bool is_new = pool->trace_epoch != trace_epoch;
    if (!is_new && now->workers == pool->traced.workers && now->queued == pool->traced.queued) {
        return;
    }
    process_lock(LOCK_TRACE);
    if (is_ours()) {
        if (is_new) {
            put_name(pool, 0, "process_name", pool->name);
        }
        if (is_new || now->workers != pool->traced.workers) {
            put_counter(pool, "workers", now->workers);
        }
        if (is_new || now->queued != pool->traced.queued) {
            put_counter(pool, "queued", now->queued);
        }
        pool->trace_epoch = trace_epoch;
        pool->traced = *now;
    }
    unlock();
}

/* Threads that run a task in place of a worker get tracks too, numbered far above the workers'. */
static uint64_t named_track(const struct pool *pool)
{
    static uint64_t callers;
    static THREAD_LOCAL uint64_t caller_track;
    struct worker *worker = thread_current->worker;
    if (!worker || worker->pool != pool) {
        caller_track = caller_track ? caller_track : 1000000000 + ++callers;
        put_name(pool, caller_track, "thread_name", "caller");
        return caller_track;
    }
    if (worker->trace_epoch != trace_epoch) {
        char name[32];
        snprintf(name, sizeof name, "worker %" PRIu64, worker->number);
        put_name(pool, worker->number, "thread_name", name);
        worker->trace_epoch = trace_epoch;
    }
    return worker->number;
}

void trace_attempt(const struct attempt *attempt)
{
    const struct task *task = attempt->task;
    enum outcome stop = task_stop_reason(task);
    process_lock(LOCK_TRACE);
    if (is_ours()) {
        open_event('X', task->pool, named_track(task->pool), task_name(task));
        put_time("ts", since_start(attempt->began));
        put_time("dur", since_start(attempt->ended) - since_start(attempt->began));
        buffer_format(&trace.text, ",\"args\":{\"outcome\":\"%s\"}}",
                      outcome_name(stop != OUTCOME_OK ? stop : attempt->outcome));
    }
    unlock();
}

static int finish(void)
{
    if (!tracing()) {
        return 0;
    }
    if (is_ours()) {
        buffer_format(&trace.text, "\n]}\n");
        flush();
    }
    if (close(trace.file) != 0 && !trace.error) {
        trace.error = errno;
    }
    buffer_free(&trace.text);
    trace_epoch++;
    return trace.error;
}

int trace_start(const char *path, const struct domain *owner)
{
    process_lock(LOCK_TRACE);
    int error = finish();
    if (!error) {
        trace.file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
        error = trace.file < 0 ? errno : 0;
    }
    if (!error) {
        static char storage[256];
        trace.text = BUFFER_OVER(storage);
        trace.error = 0;
        trace.generation = process_generation();
        trace.began = clock_now();
        trace.owner = owner;
        buffer_format(&trace.text, "{\"traceEvents\":[\n{\"ph\":\"M\",\"pid\":0,\"tid\":0,"
                                   "\"name\":\"process_name\",\"args\":{\"name\":\"tidepool\"}}");
        trace_epoch++;
    }
    process_unlock(LOCK_TRACE);
    return error;
}

int trace_finish(void)
{
    process_lock(LOCK_TRACE);
    int error = finish();
    process_unlock(LOCK_TRACE);
    return error;
}

void trace_finish_for(const struct domain *owner)
{
    process_lock(LOCK_TRACE);
    int error = !owner || owner == trace.owner ? finish() : 0;
    process_unlock(LOCK_TRACE);
    if (error) {
        fprintf(stderr, "tidepool: the trace is incomplete: %s\n", strerror(error));
    }
}
