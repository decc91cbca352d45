#include "state/commands.h"

#include "os/forks.h"
#include "os/output.h"
#include "os/platform.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* ---- Descriptors ---- */

enum { MAX_ORIGINALS = 256 };

/* A number may be closed and used again, so what it stood for is kept too. */
static struct original {
    int descriptor;
    dev_t device;
    ino_t inode;
} originals[MAX_ORIGINALS];
static size_t original_count;

/* When `require` loads us, the script may have opened files already. */
static void strike_off(FILE *stream)
{
    for (size_t i = 0; i < original_count; i++) {
        if (originals[i].descriptor == fileno(stream)) {
            originals[i] = originals[--original_count];
        }
    }
}

__attribute__((constructor)) static void note_originals(void)
{
    DIR *folder = opendir("/dev/fd");
    if (!folder) {
        return;
    }
    for (const struct dirent *entry; original_count < MAX_ORIGINALS && (entry = readdir(folder));) {
        int descriptor = (int)strtol(entry->d_name, NULL, 10);
        struct stat file;
        if (descriptor > STDERR_FILENO && fcntl(descriptor, F_GETFD) == 0 &&
            fstat(descriptor, &file) == 0) {
            originals[original_count++] = (struct original){descriptor, file.st_dev, file.st_ino};
        }
    }
    closedir(folder);
    platform_each_idle_stream(strike_off);
}

/* Safe in a signal handler. */
static bool descriptor_is_original(int descriptor)
{
    struct stat file;
    for (size_t i = 0; i < original_count; i++) {
        if (originals[i].descriptor == descriptor) {
            return fstat(descriptor, &file) == 0 && file.st_dev == originals[i].device &&
                   file.st_ino == originals[i].inode;
        }
    }
    return false;
}

int descriptors_first_free(void)
{
    long limit = sysconf(_SC_OPEN_MAX); /* an action cannot name a descriptor beyond it */
    int last = STDERR_FILENO;
    for (size_t i = 0; i < original_count; i++) {
        int descriptor = originals[i].descriptor;
        last = descriptor > last && descriptor + 2 < limit ? descriptor : last;
    }
    return last + 1;
}

/* ---- Commands ---- */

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
        global_lock(LOCK_COMMANDS);
        added->next = first_block.next;
        first_block.next = added;
        global_unlock(LOCK_COMMANDS);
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
        if (!its || id <= 0 || (owner && its != owner) ||
            is_from_before_fork(command->generation)) {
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
    global_lock(LOCK_COMMANDS);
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
    global_unlock(LOCK_COMMANDS);
}

void commands_renew_forwarding(void)
{
    if (has_started_any) {
        install_forwarding();
    }
}

void commands_leave_signal(int signal_number)
{
    global_lock(LOCK_COMMANDS);
    is_left_to_host[signal_number] = true;
    global_unlock(LOCK_COMMANDS);
}

void commands_spare_signal(int signal_number, bool spares)
{
    global_lock(LOCK_COMMANDS);
    if (signal_number <= SIGTERM) {
        is_spared[signal_number] = spares;
    }
    global_unlock(LOCK_COMMANDS);
    commands_renew_forwarding();
}

bool commands_ignore_interrupts(bool ignore)
{
    static int depth;
    static struct sigaction interrupt, quit;
    const struct sigaction ignored = {.sa_handler = SIG_IGN};
    global_lock(LOCK_COMMANDS);
    if (ignore && depth++ == 0) {
        sigaction(SIGINT, is_spared[SIGINT] ? NULL : &ignored, &interrupt);
        sigaction(SIGQUIT, &ignored, &quit);
    } else if (!ignore && --depth == 0) {
        sigaction(SIGINT, &interrupt, NULL);
        sigaction(SIGQUIT, &quit, NULL);
    }
    bool restores = interrupt.sa_handler != SIG_IGN;
    global_unlock(LOCK_COMMANDS);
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
    command->generation = fork_generation();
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
        command->generation = fork_generation();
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

/* ---- Input and output in memory ---- */

/* A signal normally ends a step. This bounds the wait when one came just before it. */
enum { STEP_MILLISECONDS = 50, READ_SIZE = 64 << 10 };
enum { READ_END, WRITE_END };

static void close_once(int *descriptor)
{
    if (*descriptor >= 0) {
        close(*descriptor);
        *descriptor = -1;
    }
}

int capture_start(struct capture *capture, struct command_spec *spec, const char *input,
                  size_t input_size)
{
    *capture = (struct capture){.input = input,
                                .input_left = input_size,
                                .pipes = {{-1, -1}, {-1, -1}, {-1, -1}},
                                .process = -1};
    for (int stream = 0; stream < 3; stream++) {
        int ends[2];
        if (!platform_pipe(ends)) {
            return errno;
        }
        memcpy(capture->pipes[stream], ends, sizeof ends);
        spec->streams[stream] = ends[stream == STDIN_FILENO ? READ_END : WRITE_END];
    }
    if (input_size == 0) {
        close_once(&capture->pipes[STDIN_FILENO][WRITE_END]);
    } else {
        fcntl(capture->pipes[STDIN_FILENO][WRITE_END], F_SETFL, O_NONBLOCK);
    }
    spec->owner = capture;
    if (!(capture->command = command_start(spec))) {
        return errno;
    }
    /* The reading end of its input stays open here, so that writing never raises SIGPIPE. */
    close_once(&capture->pipes[STDOUT_FILENO][WRITE_END]);
    close_once(&capture->pipes[STDERR_FILENO][WRITE_END]);
    capture->process = platform_open_process(command_id(capture->command));
    return 0;
}

static void feed(struct capture *capture)
{
    int *end = &capture->pipes[STDIN_FILENO][WRITE_END];
    ssize_t count = write(*end, capture->input, capture->input_left);
    if (count > 0) {
        capture->input += count;
        capture->input_left -= (size_t)count;
    }
    if (capture->input_left == 0) {
        close_once(end);
    }
}

static void collect(struct buffer *output, int *end)
{
    char bytes[READ_SIZE];
    ssize_t count = read(*end, bytes, sizeof bytes);
    if (count > 0) {
        buffer_append(output, bytes, (size_t)count);
    } else if (count == 0 || errno != EINTR) {
        close_once(end);
    }
}

static bool has_output(const struct capture *capture)
{
    return capture->pipes[STDOUT_FILENO][READ_END] >= 0 ||
           capture->pipes[STDERR_FILENO][READ_END] >= 0;
}

static bool move_bytes(struct capture *capture, int milliseconds)
{
    struct pollfd watched[] = {{capture->pipes[STDIN_FILENO][WRITE_END], POLLOUT},
                               {capture->pipes[STDOUT_FILENO][READ_END], POLLIN},
                               {capture->pipes[STDERR_FILENO][READ_END], POLLIN},
                               {has_output(capture) ? -1 : capture->process, POLLIN}};
    poll(watched, 4, milliseconds);
    if (watched[STDIN_FILENO].revents) {
        feed(capture);
    }
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        if (watched[stream].revents) {
            collect(&capture->output[stream - 1], &capture->pipes[stream][READ_END]);
        }
    }
    return has_output(capture) || !command_has_ended(capture->command);
}

static void reap(struct capture *capture)
{
    capture->status = command_reap(capture->command);
    capture->command = NULL;
}

bool capture_step(struct capture *capture)
{
    if (!move_bytes(capture, STEP_MILLISECONDS)) {
        reap(capture);
    }
    return capture->command != NULL;
}

void capture_close(struct capture *capture)
{
    if (capture->command) {
        int64_t deadline = deadline_after(TERMINATION_TIME);
        commands_signal(capture, SIGTERM);
        while (move_bytes(capture, 1) && clock_now() < deadline) {
            capture->output[0].size = capture->output[1].size = 0;
        }
        commands_signal(capture, SIGKILL);
        reap(capture);
    }
    for (int stream = 0; stream < 3; stream++) {
        close_once(&capture->pipes[stream][READ_END]);
        close_once(&capture->pipes[stream][WRITE_END]);
    }
    close_once(&capture->process);
    buffer_free(&capture->output[0]);
    buffer_free(&capture->output[1]);
}
