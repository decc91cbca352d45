#include "host/signals.h"

#include "pool/trace.h"

#include <errno.h>
#include <lauxlib.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#define PATIENCE (STOP_GRACE + 500 * MILLISECOND)

static atomic_int caught;
static lua_State *_Atomic script;
static struct thread *script_thread;
static sem_t alarm_bell;
static void (*last_words)(struct domain *);

int signals_exit_status(void)
{
    return caught ? 128 + caught : 0;
}

static void raise_interrupted(lua_State *L, lua_Debug *event)
{
    (void)event;
    lua_sethook(L, NULL, 0, 0);
    luaL_error(L, "interrupted by a signal");
}

/* Runs on the main thread: every other blocks these signals. */
static void handle(int signal_number)
{
    if (atomic_exchange(&caught, signal_number)) {
        _exit(128 + signal_number);
    }
    int saved_errno = errno;
    if (script) {
        lua_sethook(script, raise_interrupted, LUA_MASKCALL | LUA_MASKRET | LUA_MASKCOUNT, 1);
    }
    thread_note_signal(script_thread);
    sem_post(&alarm_bell);
    errno = saved_errno;
}

/* The script may be where no hook reaches, so its tasks are cancelled from here. */
static void *watch(void *domain)
{
    platform_name_thread("tidepool-signal");
    while (sem_wait(&alarm_bell) != 0) {
    }
    domain_abort(domain);
    wait_until(deadline_after(PATIENCE));
    trace_finish_for(NULL);
    last_words(domain);
    if (ftrylockfile(stdout) == 0) {
        fflush(stdout);
    }
    _exit(signals_exit_status());
}

void signals_watch(lua_State *L, struct domain *domain, void (*before_forced_exit)(struct domain *))
{
    script = L;
    script_thread = thread_self();
    last_words = before_forced_exit;
    sem_init(&alarm_bell, false, 0);
    thread_start(watch, domain_retain(domain), MIN_STACK_SIZE, SIGSEGV);
    struct sigaction action = {.sa_handler = handle};
    sigemptyset(&action.sa_mask);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

void signals_forget_state(void)
{
    script = NULL;
}
