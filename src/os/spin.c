#include "os/spin.h"

#include "os/clock.h"
#include "os/platform.h"

#include <sched.h>

enum {
    PAUSE_ROUNDS = 48,
    YIELD_ROUNDS = 48,
    SLOW_YIELD = 500 * MICROSECOND,
    LONGEST_REST = 250 * MILLISECOND
};

static THREAD_LOCAL int64_t rest, rests_until; /* from yielding */

bool has_cores_for(size_t threads)
{
    static atomic_size_t cores;
    size_t known = atomic_load_explicit(&cores, memory_order_relaxed);
    if (known == 0) {
        known = platform_cores();
        atomic_store_explicit(&cores, known, memory_order_relaxed);
    }
    return known >= threads;
}

/* A yield to another program's busy thread lasts its whole time slice, whereas a sleeper gets the
 * core back when it is woken. So slow yields earn a rest from yielding, longer each time. */
static bool yield(int64_t now)
{
    if (now < rests_until || sched_yield() != 0) {
        return false;
    }
    int64_t after = clock_now();
    if (after - now > SLOW_YIELD) {
        bool is_repeat = now - rests_until < 4 * (after - now);
        rest = is_repeat ? time_min(4 * rest, LONGEST_REST) : SLOW_YIELD;
        rests_until = after + rest;
    }
    return true;
}

void spinner_resume_yielding(void)
{
    rests_until = 0;
}

struct spinner spinner_that_yields(int64_t deadline)
{
    return (struct spinner){.deadline = deadline, .rounds = PAUSE_ROUNDS};
}

bool spinner_step(struct spinner *spinner)
{
    unsigned round = spinner->rounds++;
    if (round == 0 && spinner->deadline != FOREVER && clock_now() >= spinner->deadline) {
        return false;
    }
    if (round < PAUSE_ROUNDS) {
        if (has_cores_for(2)) {
            platform_pause();
        }
        return true;
    }
    if (round >= PAUSE_ROUNDS + YIELD_ROUNDS) {
        return false;
    }
    int64_t now = clock_now();
    if (round == PAUSE_ROUNDS) {
        spinner->deadline = time_min(spinner->deadline, now + 50 * MICROSECOND);
    }
    return now < spinner->deadline && yield(now);
}
