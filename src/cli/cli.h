/* src/cli: the tidepool command, which runs a script as `lua` does and then finishes its work.
 * Unlike the library, it takes over signals, and may exit.
 *
 * Who owns what: the main thread has the script's state. One other thread waits for signals.
 *
 * Invariants:
 * - A signal handler only sets flags and hooks, and wakes that thread, unless it ends the process.
 * - After a signal and its grace, the process ends within a second, whatever the script is doing.
 */
#pragma once

#include "pool/group.h"

#include <lua.h>
#include <stdbool.h>
#include <stdint.h>

enum { EXIT_USAGE = 2, KEEP_GOING = -1 };

/* One -e, -l or -W, in the order given. */
struct action {
    char option;
    const char *argument;
};

struct command_line {
    int count;
    char **words;
    int script; /* its index in `words`; `count` if there is none */
    struct action *actions;
    int action_count;
    const char *trace, *profile; /* may be NULL */
    int64_t grace;               /* 0 for none */
    const char *url;             /* a subcommand's, from the environment */
    bool is_subcommand; /* the script's place has `serve`, `status` or `queue`, and there is no such
                           file */
    bool stats;
    bool ignores_environment;
};

/* KEEP_GOING, or the status to exit with. `actions` has room for `count`. */
int command_parse(struct command_line *command);

/* first_process.c: a container's first process inherits every orphan, and must reap them. The
 * script cannot, since it would also take the statuses that its own commands and C modules wait
 * for. */
/* If this is process 1, it stays behind to reap and to pass signals on, and only a child returns.
 */
void first_process_step_aside(void);

/* stats.c: --stats */
void report_pools(struct pool_group *group);

/* signals.c: SIGINT, SIGTERM and SIGHUP. The first cancels every task and raises an error in the
 * script, so that its <close> handlers run; if the script has not ended soon after, the process
 * ends without it. A second ends the process at once.
 *
 * With a grace, the first SIGINT or SIGTERM only stops new work, and the rest follows when accepted
 * work has finished or the grace is over. */
/* `before_forced_exit` runs on another thread. False if that cannot start. */
bool signals_watch(lua_State *L, struct pool_group *group, int64_t grace,
                   void (*before_forced_exit)(struct pool_group *));

/* The state is about to close, and must not get a hook any more. */
void signals_forget_state(void);

/* For whoever takes off a hook of the script's. */
void signals_interrupt_again(lua_State *L);

bool signals_are_in_grace(void);

/* 128 + the signal, or 0 if none came. */
int signals_exit_status(void);

/* inspect.c */

void inspect_watch(lua_State *L); /* the script's, or NULL once it is to close */

/* For SIGQUIT: the first in its handler, and the second on another thread. */
void inspect_ask_script(void);
void inspect_report_stacks(void);

/* False, and see errno, if the file cannot be written. */
bool inspect_start_profile(const char *path);
bool inspect_finish_profile(void);

/* main.c: gives the exit status. `script` is NULL, or the file by which an interpreter runs it. */
int command_main(int count, char **words, const char *script);
