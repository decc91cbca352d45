/* What is told of pools, to people and to tools. */
#pragma once

#include "os/buffer.h"
#include "pool/pool.h"

/* metrics.c: every pool's statistics in Prometheus's text format. */
/* `out` has failed if memory ran out. */
void metrics_write(struct buffer *out);

/* trace.c: streams every pool's tasks, workers and queue length to one file, as Trace Event JSON.
 * These return 0 or an errno value. A trace already under way is finished first. */
int trace_start(const char *path, const struct pool_group *owner);
int trace_finish(void);
const char *trace_strerror(int error);

/* Finishes a trace that `owner` started (any, if NULL), and reports a failure on stderr. What the
 * file has not taken by the deadline is lost. */
void trace_finish_for(const struct pool_group *owner, int64_t deadline);

extern atomic_uint trace_epoch; /* odd while a trace is being written */

/* trace.c: a pool's observer. */
void trace_counts(const struct pool *pool, const struct pool_counts *before,
                  const struct pool_counts *now, int64_t time);
void trace_begin_attempt(struct attempt *attempt, uint64_t worker);
void trace_attempt(const struct attempt *attempt, uint64_t worker);

/* group.c: a failure that nobody has read is reported once, when its task is freed, or at exit.
 * This reports those of a group now; with NULL, those of every group. */
void unread_report(const struct pool_group *group);
