#include "pool/pool_state.h"

/* A timer fires a little late. At short intervals that would add up, so a backlog makes up for it.
 */
#define SHORT_INTERVAL (20 * MILLISECOND)
#define MOST_MADE_UP MILLISECOND

int64_t rate_interval(double per_second)
{
    return span_from_seconds(1 / per_second);
}

static void lift(struct timer *timer, int64_t now)
{
    (void)now;
    struct pool *pool = CONTAINER_OF(timer, struct pool, rate.timer);
    timer_clear(pool, timer);
    pool->rate.is_throttled = false;
    pool->effects.dispatches = UNLIMITED;
    pool_wake_helpers(pool);
}

static void update(struct pool *pool, int64_t now)
{
    struct rate *rate = &pool->rate;
    int64_t due = rate->last_start ? time_add(rate->last_start, rate->interval) : 0;
    if (due > now) {
        rate->is_throttled = true;
        timer_set(pool, &rate->timer, due, lift);
    } else if (rate->is_throttled) {
        lift(&rate->timer, now);
    }
}

enum admission rate_prepare(struct pool *pool)
{
    enum admission admission = pool->rate.has_timer_place ? ADMITTED : timers_reserve(pool);
    if (admission == ADMITTED) {
        pool->rate.has_timer_place = true;
        update(pool, clock_now());
    }
    return admission;
}

void rate_count_start(struct pool *pool)
{
    struct rate *rate = &pool->rate;
    int64_t now = clock_now();
    rate->last_start = rate->has_backlog && rate->interval < SHORT_INTERVAL
                           ? time_max(rate->last_start + rate->interval, now - MOST_MADE_UP)
                           : now;
    rate->has_backlog = pool->counts.queued > 0;
    update(pool, now);
}

void rate_rest(struct pool *pool)
{
    struct rate *rate = &pool->rate;
    if (!rate->is_throttled && (pool->tasks.unfinished == 0 || rate->interval == 0)) {
        rate->has_timer_place = rate->has_backlog = false;
        timers_unreserve(pool);
    }
}
