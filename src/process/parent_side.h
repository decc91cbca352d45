/* A worker process, as the one thread that owns it sees it. */
#pragma once

#include "job/job.h"
#include "process/codec.h"
#include "process/link.h"
#include "process/protocol.h"

#define GREETING_LIMIT (5 * SECOND)
#define QUITTING_LIMIT (5 * SECOND)
#define MOST_FROM_SANDBOX ((size_t)256 << 20) /* bytes in one frame */

struct child {
    struct command *command;
    pid_t id;
    struct backend *backend;
    struct pool *pool; /* NULL for a probe */
    struct link link;
    struct codec codec;
    struct ticket *maps[MAP_SLOTS]; /* references */
    uint64_t surroundings;          /* the serial of those that it has */
    struct region *journal;         /* from its first batch on; see batch.h */
    struct region *notes;    /* a struct child_notes; the worker has it too if it `is_mapped` */
    int64_t stopped_at;      /* when it was seen that its task is to stop, or 0 */
    atomic_size_t text_read; /* of its log */
    unsigned attempts;
    bool has_rested;
    bool is_spent; /* it must not get another task */
    struct process_memory most_memory;
};

static inline struct child_notes *notes_of(const struct child *child)
{
    return (struct child_notes *)child->notes->bytes;
}

enum start_failure {
    START_MAY_PASS,   /* another try is worthwhile */
    START_LACKS_ROOM, /* of processes, descriptors or memory, which other workers may have taken */
    START_CANNOT_WORK
};

/* NULL, with the reason in `problem` and `cause`, on failure. `running` shows it to a signal
 * handler for as long as it can be signalled. */
struct child *child_start(struct backend *backend, struct pool *pool, bool is_for_an_actor,
                          struct child *_Atomic *running, struct buffer *problem,
                          enum start_failure *cause);

/* Sends the frame, and frees it. */
enum link_status child_send(struct child *child, struct frame *frame);

/* Unless it has them already, or they are NULL. */
void child_put_surroundings(struct child *child, struct frame *frame,
                            const struct surroundings *surroundings);

/* Where its task is, or NULL. It waits for the answer. */
struct sighting *child_look(const struct child *child);

bool child_is_alive(const struct child *child);

/* Kills it and its process group, and frees it. Gives its status, or -1. */
int child_end(struct child *child, struct child *_Atomic *running);

void describe_status(struct buffer *text, int status);

/* requests.c: these write as the current writer. The log `empties` only while the worker waits. */
void child_read_text(struct child *child, bool empties);
bool child_has_unread_text(void *child);

/* Reads a request's start, and lets go of the objects that it lists. */
enum request request_open(struct child *child, struct frame *request);

/* For one about a channel, a store or the metrics. */
enum link_status request_serve(struct child *child, enum request kind, struct frame *request);

/* dispatch.c: reads REQUEST_DONE into the job. It is here for the fuzzer. */
enum outcome report_take(struct child *child, struct frame *report, struct job *job);
