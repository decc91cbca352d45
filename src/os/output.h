/* What tasks write, on its way to a file. A map writes what its serial loop would.
 *
 *     writer --> output --> ... --> output of the item that made the map --> sink
 *
 * A *sink* is a file that several threads write to. Each job of a map has an *output*, and the map
 * has an *order* of those, by their items. The first that is unfinished passes its text on at once.
 * The others hold theirs, and whoever finishes the one before them passes that on. A *writer* is
 * the running task's view of all this.
 *
 * Locks: an order, one of its outputs, and then those of the enclosing map, or a sink. A write can
 * block under them, but only for as long as the file itself does. */
#pragma once

#include "os/buffer.h"
#include "os/list.h"
#include "os/lock.h"
#include "os/platform.h"

#include <stdint.h>
#include <stdio.h>

/* Errors are errno's values, or 0. This one says that the file's owner has closed it. */
enum { SINK_CLOSED = -1 };

struct sink {
    atomic_uint references;
    uint64_t owners_order;    /* which never holds its text, since the owner may read it back */
    bool is_remote;           /* in a worker process, it stands for one of the pool's */
    atomic_bool always_flush; /* since a task has called setvbuf */
    void (*owners_close)(void);

    struct lock lock; /* guards the rest */
    FILE *file;       /* NULL once closed */
    bool owns_file;   /* since its owner has been collected */
    int error; /* the first; stdio drops what it could not write, so closing would not tell */
};

extern struct sink stdout_sink;

struct sink *sink_create(FILE *file); /* NULL when out of memory */
void sink_retain(void *sink);
void sink_release(void *object); /* NULL is harmless */

/* The owner's last use of its FILE. If it `hands_over`, the last reference closes the file.
 * Gives the first error that a write has met. */
int sink_disown(struct sink *sink, bool hands_over);

struct text {
    struct sink *sink;
    const char *bytes;
    size_t size;
    int64_t item;
    bool flushes;
};

/* ---- A map's side. Only its own thread makes these calls, but for output_finish. ---- */

enum ordering {
    AS_WRITTEN, /* in whole lines */
    BY_ITEM,
    BY_TURN /* an item also waits until the loop over the results has come to it */
};

struct output_order;
struct output;

/* NULL when out of memory. `notify` is called under its lock; see order_find_delay. */
struct output_order *order_create(enum ordering ordering, void (*notify)(void *data), void *data);

/* Passes on all that is held, and gives the first error. Later text is passed on at once. */
int order_finish(struct output_order *order);
void order_release(struct output_order *order);
int order_error(const struct output_order *order);

/* The item behind which text is held, or 0. With 0 and `wants_notice`, `notify` is called once
 * there is one. */
int64_t order_find_delay(struct output_order *order, bool wants_notice);
void order_give_turn(struct output_order *order, int64_t item);

/* For the job that starts at `item`. NULL when out of memory. */
struct output *output_create(struct output_order *order, int64_t item);
struct output *output_retain(struct output *output); /* these two accept NULL */
void output_release(struct output *output);

void output_finish(struct output *output); /* by its runner, once all its items have succeeded */
void output_end(struct output *output);    /* once any job that goes on with its items has one */

/* How to tell that a worker process has written text for it, which the pool has yet to read. The
 * runner sets this, and takes it away with NULL. */
void output_set_source(struct output *output, bool (*has_unread)(void *source), void *source);

/* The output of a worker process's tasks. Its text goes to `forward`, on those threads for which
 * `can_forward` is true, and waits for one on the others. NULL when out of memory. */
struct output *output_create_root(int (*forward)(const struct text *text),
                                  bool (*can_forward)(void));
void output_forward_stdout(bool forwards); /* or else this process writes it */

/* ---- A task's side ---- */

struct writer {
    struct output *output; /* borrowed; may be NULL */
    int64_t item;
    int unreported;           /* an error that nobody has been given */
    struct begun_line *lines; /* one for each sink, kept so that no other task cuts into it */
    struct writer *outer;
};

extern THREAD_LOCAL struct writer *writer_current;

static inline void writer_enter(struct writer *writer, struct output *output, int64_t item)
{
    *writer = (struct writer){output, item, .outer = writer_current};
    writer_current = writer;
}

int writer_end_lines(struct writer *writer);

/* Before the task starts other work, whose text must follow the line that it has begun. */
void writer_hand_over(void);

/* Gives an error that nobody else will report. */
static inline int writer_leave(struct writer *writer)
{
    writer_current = writer->outer;
    int error = writer->lines ? writer_end_lines(writer) : 0;
    return writer->unreported ? writer->unreported : error;
}

/* As the current writer, if there is one. */
int sink_write(struct sink *sink, const char *bytes, size_t size, bool flushes);

/* In a worker process: forwards what other threads have written. With `waits`, the pool has also
 * passed everything on, as it must before a command starts. */
void writer_catch_up(bool waits);

const char *write_problem(int error);

/* For a program that is ours: what it does when a task finds that nobody reads stdout. */
void output_on_broken_pipe(void (*action)(void));
void output_note_broken_pipe(void);
