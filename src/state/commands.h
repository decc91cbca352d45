/* The processes that scripts and tasks start.
 *
 * A task's command has a session of its own. So a stop can end all that it started, it cannot
 * signal the host by `kill 0`, and a terminal does not suspend it as a background job. In return, a
 * signal that ends the host has to be passed on to it. */
#pragma once

#include "os/buffer.h"
#include "os/clock.h"

#include <stdbool.h>
#include <sys/types.h>

struct command;

struct command_spec {
    const char *path;
    char *const *arguments;
    int streams[3];    /* the descriptors for its stdin, stdout and stderr; -1 for ours */
    const void *owner; /* stands for its task. With NULL it stays in the host's process group */
    char *const *environment; /* NULL for ours */
    const char *folder;       /* likewise */
    int link, link_number;    /* unless 0: a descriptor, and its number there, which is the last */
    bool is_helper; /* one of our own: apart from the host like a task's, but never signalled */
    bool restores_interrupts; /* see commands_ignore_interrupts */
};

/* NULL, with errno set, on failure. */
struct command *command_start(const struct command_spec *spec);

/* Lists a child that a C module has started and will reap, so that a stop kills it and those that
 * it has started in turn. NULL when out of memory. Disown it once it is reaped. */
struct command *command_adopt(pid_t id, const void *owner);
void command_disown(struct command *command);

/* For a worker process: commands get only a process group of their own, so that the whole session
 * can be ended. `prepare` is called before each starts, and gives 0 or an errno value. */
void commands_keep_in_session(int (*prepare)(void));

/* Its number is not reused until command_reap, which waits for it and gives its status, or -1. */
pid_t command_id(const struct command *command);
bool command_has_ended(const struct command *command);
bool command_has_failed(const struct command *command); /* false while it runs */
int command_reap(struct command *command);

/* Signals the process groups of an owner's commands; with NULL, of every task's. Safe in a signal
 * handler. */
void commands_signal(const void *owner, int signal_number);

/* Lets go of an owner's commands that nobody reaped. */
void commands_forget(const void *owner);

/* While a script waits for a command, Ctrl-C is for that command alone, as with `system`. Calls
 * nest. Gives what `restores_interrupts` must be. */
bool commands_ignore_interrupts(bool ignore);

/* Passes fatal signals on again, if there are commands, after the host has reset its handlers. */
void commands_renew_forwarding(void);

/* While a script takes a signal from a channel, that signal is neither passed on nor ignored. */
void commands_spare_signal(int signal_number, bool spares);

/* The host's own handler for this signal sees to the commands. */
void commands_leave_signal(int signal_number);

/* The descriptors that the process was started with, which are all that a command
 * inherits. Lua and most modules open theirs without close-on-exec, and a command would hold those
 * of other tasks. */
int descriptors_first_free(void); /* the number after the highest of them */

/* ---- A command whose input and output are in memory ---- */

#define TERMINATION_TIME (250 * MILLISECOND) /* from SIGTERM to SIGKILL; well within STOP_GRACE */

struct capture {
    struct buffer output[2]; /* its stdout and stderr */
    int status;              /* as from waitpid, or -1 if that was lost */

    struct command *command; /* NULL once reaped */
    const char *input;
    size_t input_left;
    int pipes[3][2];
    int process;
};

/* Fills in the spec's streams and owner. Returns 0 or an errno value. `input` must outlive it. */
int capture_start(struct capture *capture, struct command_spec *spec, const char *input,
                  size_t input_size);

/* Waits briefly, and moves what can be moved. False once the command and its output have ended. */
bool capture_step(struct capture *capture);

/* Ends the command's process group, unless capture_step has seen its end. */
void capture_close(struct capture *capture);
