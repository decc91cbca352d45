/* Frames over the socket between a pool's thread and its worker process. */
#pragma once

#include "os/clock.h"
#include "process/frame.h"

enum link_status {
    LINK_OK,
    LINK_CLOSED,
    LINK_UNREAD,  /* closed before the other side had read all that we sent */
    LINK_GAVE_UP, /* at the deadline, or because `may_wait` said so */
    LINK_BROKEN   /* see the frame's problem */
};

struct link {
    int socket;
    int process; /* readable once the other side has ended, whoever else holds its socket; or -1 */
    int64_t deadline;  /* for each wait */
    size_t most_bytes; /* in one received frame */
    bool takes_descriptors;
    bool (*may_wait)(struct link *link); /* if set, asked every few milliseconds of a wait */
    void (*while_waiting)(void);         /* if set, called at least ten times a second of one */
    bool never_spins;

    /* Every frame carries it. A worker answers with the last that it got, and the pool's end takes
     * no frame with another than its own, so no future can get another task's outcome. */
    uint32_t attempt;
    bool echoes_attempt;

    /* What has been read ahead. */
    struct buffer descriptors;
    size_t first, last;
    char ahead[4096];
};

enum link_status link_send(struct link *link, struct frame *frame);

/* Into an empty frame. */
enum link_status link_receive(struct link *link, struct frame *frame);

/* Bytes outside any frame. */
enum link_status link_read(struct link *link, void *bytes, size_t size);

void link_close(struct link *link);
