#include "guard/commands.h"

#include "base/platform.h"
#include "base/process.h"
#include "sync/output.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

/* Signal handlers read these, so they are reused and never freed. */
struct command {
    atomic_bool in_use;
    _Atomic pid_t id;
    const void *_Atomic owner;
    atomic_uint generation;
    atomic_bool is_adopted; /* it has no process group of its own */
    atomic_bool was_killed;
};

struct block {
    struct command commands[64];
    struct block *_Atomic next;
};

static struct block first_block;
static atomic_int starting; /* commands that may exist and are not listed yet */
static atomic_bool host_is_ending, has_started_any;
static int (*prepare_session)(void); /* set before any thread starts */

static const int fatal_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
enum { FATAL_COUNT = sizeof fatal_signals / sizeof *fatal_signals };

/* Under LOCK_COMMANDS. */
static struct sigaction displaced[SIGTERM + 1];
static bool is_left_to_host[SIGTERM + 1], is_spared[SIGTERM + 1];

#define EACH_COMMAND(command)                                                                      \
    for (struct block *block = &first_block; block; block = block->next)                           \
        for (struct command * (command) = block->commands; (command) < block->commands + 64;       \
             (command)++)

static struct command *take_command(void)
{
    for (;;) {
        EACH_COMMAND(command) {
            if (!command->in_use && !atomic_exchange(&command->in_use, true)) {
                return command;
            }
        }
        struct block *added = calloc(1, sizeof *added);
        if (!added) {
            return NULL;
        }
        process_lock(LOCK_COMMANDS);
        added->next = first_block.next;
        first_block.next = added;
        process_unlock(LOCK_COMMANDS);
    }
}

void command_disown(struct command *command)
{
    command->owner = NULL;
    command->is_adopted = command->was_killed = false;
    command->in_use = false;
}

void commands_signal(const void *owner, int signal_number)
{
    for (int waited = 0; !owner && starting > 0 && waited < 100; waited++) {
        poll(NULL, 0, 1);
    }
    EACH_COMMAND(command) {
        const void *its = command->owner;
        pid_t id = command->id;
        if (!its || id <= 0 || (owner && its != owner) || process_inherited(command->generation)) {
            continue;
        }
        if (!command->is_adopted) {
            kill(-id, signal_number);
        } else if (signal_number == SIGKILL && !atomic_exchange(&command->was_killed, true)) {
            platform_kill_descendants(id);
            kill(id, SIGKILL);
        }
    }
}

void commands_forget(const void *owner)
{
    EACH_COMMAND(command) {
        if (command->owner == owner && command->was_killed) {
            command_reap(command); /* the module that would have is gone */
        } else if (command->owner == owner) {
            command_disown(command);
        }
    }
}

static void forward(int signal_number, siginfo_t *info, void *context)
{
    int saved_errno = errno;
    const struct sigaction *before = &displaced[signal_number];
    struct sigaction current;
    sigaction(signal_number, NULL, &current);
    if (before->sa_handler != SIG_DFL) {
        commands_signal(NULL, signal_number);
        if (before->sa_flags & SA_SIGINFO) {
            before->sa_sigaction(signal_number, info, context);
        } else {
            before->sa_handler(signal_number);
        }
    } else if (current.sa_sigaction == forward) { /* and not called by a later handler */
        host_is_ending = getpid() != 1;           /* which the signal would not end */
        commands_signal(NULL, signal_number);
        sigaction(signal_number, before, NULL);
        raise(signal_number);
    }
    errno = saved_errno;
}

/* A signal that the application handles is its own affair, but for SIGINT: Ctrl-C is meant for the
 * whole job, and interpreters catch it. That handler is wrapped once, as a later one may call ours.
 */
static void install_forwarding(void)
{
    static bool has_wrapped;
    process_lock(LOCK_COMMANDS);
    for (int i = 0; i < FATAL_COUNT; i++) {
        int number = fatal_signals[i];
        struct sigaction action;
        sigaction(number, NULL, &action);
        bool wraps = number == SIGINT && !has_wrapped && action.sa_handler != SIG_IGN;
        if (!is_left_to_host[number] && !is_spared[number] &&
            (action.sa_handler == SIG_DFL || wraps)) {
            has_wrapped |= number == SIGINT;
            displaced[number] = action;
            action.sa_sigaction = forward;
            action.sa_flags |= SA_SIGINFO | SA_ONSTACK;
            sigaction(number, &action, NULL);
        }
    }
    process_unlock(LOCK_COMMANDS);
}

void commands_renew_forwarding(void)
{
    if (has_started_any) {
        install_forwarding();
    }
}

void commands_leave_signal(int signal_number)
{
    process_lock(LOCK_COMMANDS);
    is_left_to_host[signal_number] = true;
    process_unlock(LOCK_COMMANDS);
}

void commands_spare_signal(int signal_number, bool spares)
{
    process_lock(LOCK_COMMANDS);
    if (signal_number <= SIGTERM) {
        is_spared[signal_number] = spares;
    }
    process_unlock(LOCK_COMMANDS);
    commands_renew_forwarding();
}

bool commands_ignore_interrupts(bool ignore)
{
    static int depth;
    static struct sigaction interrupt, quit;
    const struct sigaction ignored = {.sa_handler = SIG_IGN};
    process_lock(LOCK_COMMANDS);
    if (ignore && depth++ == 0) {
        sigaction(SIGINT, is_spared[SIGINT] ? NULL : &ignored, &interrupt);
        sigaction(SIGQUIT, &ignored, &quit);
    } else if (!ignore && --depth == 0) {
        sigaction(SIGINT, &interrupt, NULL);
        sigaction(SIGQUIT, &quit, NULL);
    }
    bool restores = interrupt.sa_handler != SIG_IGN;
    process_unlock(LOCK_COMMANDS);
    if (!ignore) {
        commands_renew_forwarding(); /* a task may have started its first command meanwhile */
    }
    return restores;
}

void commands_keep_in_session(int (*prepare)(void))
{
    prepare_session = prepare;
}

static int spawn(pid_t *id, const struct command_spec *spec)
{
    int end = spec->link ? spec->link_number : descriptors_first_free();
    struct spawn how = {spec->path,
                        spec->arguments,
                        spec->environment ? spec->environment : environ,
                        spec->folder,
                        {{spec->streams[0], 0},
                         {spec->streams[1], 1},
                         {spec->streams[2], 2},
                         {spec->link ? spec->link : -1, spec->link_number}},
                        descriptor_is_original,
                        .asked_below = end,
                        .closed_from = end + (spec->link != 0)};
    sigemptyset(&how.default_signals);
    if (spec->owner || spec->is_helper) {
        how.grouping = prepare_session && !spec->link ? OWN_GROUP : OWN_SESSION;
        sigfillset(&how.default_signals);
        sigdelset(&how.default_signals, SIGHUP); /* nohup holds for children too */
    } else if (spec->restores_interrupts) {
        sigaddset(&how.default_signals, SIGINT);
        sigaddset(&how.default_signals, SIGQUIT);
    }
    return platform_spawn(id, &how);
}

struct command *command_start(const struct command_spec *spec)
{
    if (!spec->is_helper) {
        writer_catch_up(true);
    }
    struct command *command = take_command();
    if (!command) {
        return NULL;
    }
    int error = prepare_session && !spec->is_helper ? prepare_session() : 0;
    if (spec->owner && !prepare_session) {
        has_started_any = true;
        install_forwarding();
    }
    pid_t id = 0;
    starting++;
    error = error ? error : host_is_ending ? EINTR : spawn(&id, spec);
    command->id = id;
    command->generation = process_generation();
    command->owner = error ? NULL : spec->owner;
    starting--;
    if (error) {
        command_disown(command);
        errno = error;
        return NULL;
    }
    return command;
}

struct command *command_adopt(pid_t id, const void *owner)
{
    struct command *command = take_command();
    if (command) {
        command->id = id;
        command->generation = process_generation();
        command->is_adopted = true;
        command->owner = owner;
    }
    if (prepare_session) {
        prepare_session();
    }
    return command;
}

pid_t command_id(const struct command *command)
{
    return command->id;
}

bool command_has_ended(const struct command *command)
{
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)command->id, &info, WEXITED | WNOWAIT | WNOHANG) != 0 ||
           info.si_pid != 0;
}

bool command_has_failed(const struct command *command)
{
    siginfo_t info = {0};
    waitid(P_PID, (id_t)command->id, &info, WEXITED | WNOWAIT | WNOHANG);
    return info.si_pid != 0 && info.si_status != 0;
}

int command_reap(struct command *command)
{
    pid_t id = command->id;
    while (waitid(P_PID, (id_t)id, &(siginfo_t){0}, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
    }
    command_disown(command);
    int status = -1;
    errno = 0;
    waitpid(id, &status, 0);
    return status;
}
