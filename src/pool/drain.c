/* The thread that drains will wake nobody. So if every running task is asleep without a deadline
 * and no timer is set, nothing will ever happen. Pools are looked at one by one; two rounds in
 * which no counter moved show that there was an instant at which it was true of all. */
#include "pool/drain.h"

#include "os/thread_start.h"
#include "pool/reports.h"

#define LOOK_EVERY (10 * MILLISECOND)
#define EXPLAIN_AFTER (3 * SECOND)

/* A guest's tasks may end waits, but are not waited for. */
static struct progress group_progress(struct pool_group *group)
{
    struct progress sum = {0};
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        struct progress one = pool_progress(iter.pool);
        sum.is_possible |= one.is_possible;
        sum.has_stuck |= one.has_stuck;
        sum.activity += one.activity;
        sum.unfinished += iter.guest ? 0 : one.unfinished + one.callbacks;
        sum.submitted += iter.guest ? 0 : one.submitted;
    }
    return sum;
}

static bool is_deadlocked(struct pool_group *group)
{
    struct progress first = group_progress(group);
    if (first.is_possible) {
        return false;
    }
    struct progress second = group_progress(group);
    return !second.is_possible && second.activity == first.activity;
}

/* A stuck worker may yet return. */
bool group_is_stalled(struct pool_group *group)
{
    return !group_inherited(group) && is_deadlocked(group) && !group_progress(group).has_stuck;
}

/* It takes two looks to be sure, since one could fall between a task's end and the wake-up that
 * follows from it. */
enum park_result group_park_until_stalled(struct pool_group *group, struct thread *self,
                                          int64_t step)
{
    enum park_result result = PARK_TIMED_OUT;
    for (int looks = 0;
         looks < 2 && (result = thread_park(self, deadline_after(step))) == PARK_TIMED_OUT;) {
        looks = !stop_current() && group_is_stalled(group) ? looks + 1 : 0;
    }
    return result;
}

/* Work that was accepted is lost, so it counts as a failure that nobody has read. */
static bool break_deadlock(struct pool *pool, bool cancels_waiting, int64_t seen_at)
{
    bool has_cancelled = pool_break_deadlock(pool, cancels_waiting, seen_at);
    if (has_cancelled) {
        group_count_unread(pool_config(pool)->group);
    }
    return has_cancelled;
}

static enum wait_result await_closed(struct pool *pool, struct pool_group *closer, int64_t deadline)
{
    if (current_task()) {
        return pool_wait_closed(pool, deadline);
    }
    for (;;) {
        enum wait_result result =
            pool_wait_closed(pool, time_min(deadline, deadline_after(LOOK_EVERY)));
        if (result != WAIT_TIMED_OUT || clock_now() >= deadline) {
            return result;
        }
        struct progress own = pool_progress(pool);
        bool may_yet_return = own.has_stuck && deadline != FOREVER;
        if (!own.is_possible && !may_yet_return && is_deadlocked(pool_config(pool)->group) &&
            (!closer || is_deadlocked(closer))) {
            break_deadlock(pool, true, clock_now());
        }
    }
}

enum wait_result pool_close(struct pool *pool, struct pool_group *closer, int64_t deadline)
{
    if (pool_inherited(pool)) {
        return WAIT_INHERITED;
    }
    pool_shutdown(pool);
    enum wait_result result = await_closed(pool, closer, deadline);
    if (result == WAIT_TIMED_OUT) {
        pool_shutdown_now(pool);
        result = await_closed(pool, closer, FOREVER);
    }
    return result;
}

void pool_close_fully(struct pool *pool)
{
    struct stop_token *caller = stop_switch(NULL);
    while (pool_close(pool, NULL, FOREVER) == WAIT_SIGNALLED) {
    }
    stop_switch(caller);
}

/* Pools stay open meanwhile, since a task of one may still submit to another. */
static bool drain_a_while(struct pool_group *group)
{
    bool drained = true;
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        if (!iter.guest) {
            pool_cancel_repeating(iter.pool);
            drained =
                drained && pool_wait_finished(iter.pool, deadline_after(LOOK_EVERY)) == WAIT_DONE;
        }
    }
    if (!drained) {
        return false;
    }
    struct progress first = group_progress(group);
    return first.unfinished == 0 && group_progress(group).submitted == first.submitted;
}

void group_await_finished(struct pool_group *group, int64_t deadline)
{
    while (clock_now() < deadline && !drain_a_while(group)) {
    }
}

static void explain_wait(struct pool_group *group)
{
    char storage[1024];
    struct buffer line = BUFFER_OVER(storage);
    size_t pools = 0;
    buffer_format(&line, "the script has ended, and waits for");
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        struct label first;
        size_t unfinished = iter.guest ? 0 : pool_unfinished(iter.pool, &first);
        if (unfinished > 0 && ++pools <= 3) {
            buffer_format(&line, "%s %zu task(s) of pool '%s', the first being '%s'",
                          pools > 1 ? ";" : "", unfinished, pool_label(iter.pool), first.text);
        }
    }
    if (pools > 3) {
        buffer_format(&line, "; and %zu more pool(s)", pools - 3);
    }
    if (pools > 0) {
        group_warn(group, buffer_text(&line));
    }
    buffer_free(&line);
}

/* Running tasks go first in every pool, since a task in any other may be waiting behind them. */
static bool break_deadlocks(struct pool_group *group, bool cancels_waiting)
{
    bool has_cancelled = false;
    int64_t seen_at = clock_now();
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        has_cancelled |= !iter.guest && break_deadlock(iter.pool, cancels_waiting, seen_at);
    }
    return has_cancelled;
}

/* A queue that was never closed would go on listening for its jobs, with nobody left to tell. */
static void close_remote_pools(struct pool_group *group)
{
    struct buffer list = {0};
    group_take_remote_pools(group, &list);
    struct pool **pools = (struct pool **)list.data;
    for (size_t i = 0; i < list.size / sizeof(struct pool *); i++) {
        pool_shutdown_now(pools[i]);
        pool_close_fully(pools[i]);
        pool_release(pools[i]);
    }
    buffer_free(&list);
}

void group_finish(struct pool_group *group, bool explains)
{
    if (group_inherited(group)) {
        return;
    }
    struct stop_token *caller = stop_switch(NULL);
    int64_t explains_at = explains ? deadline_after(EXPLAIN_AFTER) : FOREVER;
    while (!drain_a_while(group)) {
        if (clock_now() >= explains_at) {
            explains_at = FOREVER;
            explain_wait(group);
        }
        if (is_deadlocked(group) && !break_deadlocks(group, false)) {
            break_deadlocks(group, true);
        }
    }
    for (struct pool_iter iter = {0}; group_next_pool(group, &iter);) {
        if (!iter.guest || iter.serves_a_member) {
            pool_close_fully(iter.pool);
        }
    }
    close_remote_pools(group);
    thread_join_last();
    trace_finish_for(group, FOREVER);
    stop_switch(caller);
}
