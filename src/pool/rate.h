/* Spaces the starts of a pool's attempts, under its lock.
 *
 * It acts where tasks leave the queue. Were they spaced on their way in, they could pile up behind
 * busy workers and then start in a burst. */
#pragma once

#include "pool/timers.h"

struct rate {
    int64_t interval;   /* 0 for no limit */
    int64_t last_start; /* 0 before the first */
    struct timer timer; /* set while it is throttled */
    bool is_throttled;  /* no attempt may start */
    bool has_backlog;
    bool has_timer_place;
};

/* 0 for an endless rate. */
int64_t rate_interval(double per_second);

/* For a pool with a rate that has tasks, or is about to: takes a timer, and looks at the clock. */
enum admission rate_prepare(struct pool *pool);

void rate_count_start(struct pool *pool);

/* Gives the timer back if nothing needs it. */
void rate_rest(struct pool *pool);
