/* A pool's unfinished tasks, and where the running ones are. */
#pragma once

#include "job/job.h"
#include "state/look.h"

struct listed_task {
    struct task *task; /* a reference */
    int64_t since, attempt, index;
    struct sighting *sighting; /* may be NULL */

    /* While it is looked at. */
    struct subject subject;
    bool answers_itself, was_asked, is_beneath_another;
};

/* Appends up to `limit` of them to an empty buffer, oldest first. TASK_QUEUED includes the held. */
void listing_make(struct pool *pool, enum task_status status, size_t limit, struct buffer *list);
void listing_free(struct buffer *list);

/* What it waits for, or "". */
static inline const char *listed_wait(const struct listed_task *entry)
{
    return entry->is_beneath_another ? "a task that it runs in place"
           : entry->sighting         ? entry->sighting->waiting_for
                                     : "";
}

/* Of an item in its map, or 0. */
int64_t job_index(const struct job *job);

/* For a kind's `note_stuck`. */
void job_note_stuck(struct task *task);
