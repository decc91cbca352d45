/* Streams every pool's tasks, workers and queue length to one file, as Trace Event JSON. */
#pragma once

struct domain;

/* These return 0 or an errno value. A trace already under way is finished first. */
int trace_start(const char *path, const struct domain *owner);
int trace_finish(void);

/* Finishes a trace that `owner` started (any, if NULL), and reports a failure on stderr. */
void trace_finish_for(const struct domain *owner);
