/* The trace's events. A pool is shown as a process, and a worker as a thread of it. */
#include "monitor/reports.h"

#include "base/process.h"

#include <inttypes.h>
#include <stdlib.h>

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

void trace_put_unfinished(struct buffer *out, int64_t began)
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
        process_lock(LOCK_TRACE);
    }
    if (attempt->traced) {
        list_remove(&attempt->traced->link);
    }
    if (out) {
        put_attempt(out, attempt, named_track(out, attempt->task->pool, worker), began,
                    attempt->ended, outcome_name(stop != OUTCOME_OK ? stop : attempt->outcome));
        trace_unlock();
    } else {
        process_unlock(LOCK_TRACE);
    }
    free(attempt->traced);
}
