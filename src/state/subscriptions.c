#include "state/subscriptions.h"

#include "os/forks.h"
#include "os/platform.h"
#include "os/thread_start.h"
#include "state/commands.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>

enum { SIGNAL_COUNT = 32, BACKLOG = 256, STACK_SIZE = 1 << 20 };

/* From the handlers to the thread. */
static struct event news;
static atomic_int backlog[BACKLOG];
static atomic_uint pending, written;

/* Under LOCK_SUBSCRIPTIONS. */
static struct list subscriptions = {&subscriptions, &subscriptions};
static struct sigaction displaced[SIGNAL_COUNT];
static uint32_t taken;
static unsigned generation, delivered;
static bool has_event, has_thread;

static void handle(int signal_number)
{
    int saved_errno = errno;
    if (is_from_before_fork(generation)) { /* the child of a fork has neither thread nor channel */
        sigaction(signal_number, &displaced[signal_number], NULL);
        raise(signal_number);
    } else if (pending++ < BACKLOG) {
        backlog[written++ % BACKLOG] = signal_number;
        platform_event_post(&news);
    } else {
        pending--;
    }
    errno = saved_errno;
}

static void *deliver_signals(void *unused)
{
    platform_name_thread("tidepool-signal");
    struct exited_thread previous = {0};
    for (bool goes_on = true; goes_on; global_unlock(LOCK_SUBSCRIPTIONS)) {
        platform_event_wait(&news);
        global_lock(LOCK_SUBSCRIPTIONS);
        for (int number; (number = atomic_exchange(&backlog[delivered % BACKLOG], 0));
             delivered++, pending--) {
            LIST_EACH(link, &subscriptions) {
                struct subscription *subscription = CONTAINER_OF(link, struct subscription, link);
                if (subscription->signals >> number & 1) {
                    subscription->deliver(subscription, number);
                }
            }
        }
        goes_on = has_thread = !list_empty(&subscriptions);
        if (!goes_on) {
            previous = thread_announce_exit();
        }
    }
    thread_join(previous);
    return unused;
}

static void update_actions(void)
{
    const struct sigaction ours = {.sa_handler = handle, .sa_flags = SA_RESTART | SA_ONSTACK};
    uint32_t wanted = 0;
    LIST_EACH(link, &subscriptions) {
        wanted |= CONTAINER_OF(link, struct subscription, link)->signals;
    }
    for (int number = 1; number < SIGNAL_COUNT; number++) {
        bool is_wanted = wanted >> number & 1;
        struct sigaction current;
        if (((wanted | taken) >> number & 1) == 0 || sigaction(number, NULL, &current) != 0) {
            continue;
        }
        if (is_wanted && current.sa_handler != handle) {
            commands_spare_signal(number, true);
            sigaction(number, &ours, &displaced[number]);
        } else if (!is_wanted) {
            sigaction(number, current.sa_handler == handle ? &displaced[number] : NULL, NULL);
            commands_spare_signal(number, false);
        }
    }
    taken = wanted;
}

bool subscription_start(struct subscription *subscription)
{
    global_lock(LOCK_SUBSCRIPTIONS);
    if (!has_event || is_from_before_fork(generation)) {
        has_event = platform_event_open(&news);
        has_thread = false;
        generation = fork_generation();
        list_init(&subscriptions);
    }
    bool started = has_thread =
        has_thread || (has_event && thread_start(deliver_signals, NULL, STACK_SIZE, SIGSEGV));
    if (started) {
        list_append(&subscriptions, &subscription->link);
        update_actions();
    }
    global_unlock(LOCK_SUBSCRIPTIONS);
    return started;
}

void subscription_end(struct subscription *subscription)
{
    global_lock(LOCK_SUBSCRIPTIONS);
    list_remove(&subscription->link);
    update_actions();
    platform_event_post(&news);
    global_unlock(LOCK_SUBSCRIPTIONS);
}

void subscriptions_join_unused_thread(void)
{
    for (;; sched_yield()) {
        global_lock(LOCK_SUBSCRIPTIONS);
        bool is_ending =
            has_thread && !is_from_before_fork(generation) && list_empty(&subscriptions);
        global_unlock(LOCK_SUBSCRIPTIONS);
        if (!is_ending) {
            break;
        }
    }
    thread_join_last();
}

void subscriptions_renew(void)
{
    global_lock(LOCK_SUBSCRIPTIONS);
    if (!is_from_before_fork(generation)) {
        update_actions();
    }
    global_unlock(LOCK_SUBSCRIPTIONS);
}
