#include "cli/cli.h"

#include "os/thread_start.h"
#include "pool/drain.h"
#include "pool/reports.h"
#include "state/commands.h"

#include <errno.h>
#include <lauxlib.h>
#include <signal.h>
#include <unistd.h>

/* The process ends within a second: the script gets most of it, and our last reports the rest. */
#define SCRIPT_TIME (850 * MILLISECOND)
#define TRACE_TIME (50 * MILLISECOND)
#define RESULTS_TIME (500 * MILLISECOND) /* for the script to use what finished in the grace */

static int64_t grace_span;
static atomic_int caught;
static atomic_bool is_in_grace, expects_echo, is_to_be_interrupted;
static lua_State *_Atomic script;
static struct thread *script_thread;
static struct event signalled;
static void (*last_words)(struct pool_group *);

int signals_exit_status(void)
{
    return caught ? 128 + caught : 0;
}

bool signals_are_in_grace(void)
{
    return is_in_grace;
}

static void raise_interrupted(lua_State *L, lua_Debug *event)
{
    (void)event;
    is_to_be_interrupted = false;
    lua_sethook(L, NULL, 0, 0);
    luaL_error(L, "interrupted by a signal");
}

void signals_interrupt_again(lua_State *L)
{
    if (is_to_be_interrupted && L) {
        lua_sethook(L, raise_interrupted, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
    }
}

/* The thread that watches reports, since the script's may be anywhere. */
static atomic_bool has_asked_for_stacks;

static void handle_quit(int signal_number)
{
    (void)signal_number;
    int saved_errno = errno;
    inspect_ask_script();
    has_asked_for_stacks = true;
    platform_event_post(&signalled);
    errno = saved_errno;
}

/* Runs on the main thread: every other blocks these signals. */
static void handle(int signal_number)
{
    bool is_echo = atomic_exchange(&expects_echo, false);
    if (!is_echo && atomic_exchange(&caught, signal_number)) {
        commands_signal(NULL, SIGKILL);
        _exit(128 + signal_number);
    }
    int saved_errno = errno;
    is_in_grace = !is_echo && grace_span > 0 && signal_number != SIGHUP;
    if (!is_in_grace) {
        is_to_be_interrupted = true;
        signals_interrupt_again(script);
        thread_note_signal(script_thread);
    }
    platform_event_post(&signalled);
    errno = saved_errno;
}

/* Ends with the signal sent to the script's thread again, now to interrupt what it is doing. */
static void wait_out_grace(struct pool_group *group)
{
    int64_t deadline = deadline_after(grace_span);
    group_begin_grace(group);
    group_await_finished(group, deadline);
    wait_until(time_min(deadline, deadline_after(RESULTS_TIME)));
    sigaction(caught, &(struct sigaction){.sa_handler = handle}, NULL);
    expects_echo = true;
    pthread_kill(script_thread->id, caught);
}

static _Noreturn void give_up(int signal_number)
{
    (void)signal_number;
    commands_signal(NULL, SIGKILL);
    _exit(signals_exit_status());
}

/* A report can block too, as on a full pipe. */
static void exit_in_a_second(void)
{
    sigset_t alarm_only;
    sigemptyset(&alarm_only);
    sigaddset(&alarm_only, SIGALRM);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = give_up}, NULL);
    pthread_sigmask(SIG_UNBLOCK, &alarm_only, NULL);
    alarm(1);
}

/* The script may be where no hook reaches, so its tasks are cancelled from here. */
static void *watch(void *group)
{
    platform_name_thread("tidepool-signal");
    while (platform_event_wait(&signalled), !caught) {
        if (atomic_exchange(&has_asked_for_stacks, false)) {
            inspect_report_stacks();
        }
    }
    if (is_in_grace) {
        wait_out_grace(group);
    }
    int64_t deadline = deadline_after(SCRIPT_TIME);
    exit_in_a_second();
    group_abort(group);
    wait_until(deadline);
    unread_report(NULL);
    trace_finish_for(NULL, deadline + TRACE_TIME);
    last_words(group);
    if (ftrylockfile(stdout) == 0) {
        fflush(stdout);
    }
    give_up(0);
}

bool signals_watch(lua_State *L, struct pool_group *group, int64_t grace,
                   void (*before_forced_exit)(struct pool_group *))
{
    script = L;
    grace_span = grace;
    script_thread = thread_self();
    last_words = before_forced_exit;
    if (!platform_event_open(&signalled) || !thread_start(watch, group, MIN_STACK_SIZE, SIGSEGV)) {
        return false;
    }
    inspect_watch(L);
    commands_leave_signal(SIGQUIT);
    sigaction(SIGQUIT, &(struct sigaction){.sa_handler = handle_quit, .sa_flags = SA_RESTART},
              NULL);
    static const int handled[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < sizeof handled / sizeof *handled; i++) {
        struct sigaction action;
        sigaction(handled[i], NULL, &action);
        if (handled[i] != SIGHUP || action.sa_handler != SIG_IGN) { /* as under nohup */
            commands_leave_signal(handled[i]);
            int flags = grace > 0 && handled[i] != SIGHUP ? SA_RESTART : 0;
            sigaction(handled[i], &(struct sigaction){.sa_handler = handle, .sa_flags = flags},
                      NULL);
        }
    }
    return true;
}

void signals_forget_state(void)
{
    script = NULL;
    inspect_watch(NULL);
}
