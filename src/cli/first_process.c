#include "cli/cli.h"

#include <signal.h>
#include <stdbool.h>
#include <sys/wait.h>
#include <unistd.h>

static _Noreturn void reap_until_ended(pid_t script, const sigset_t *signals)
{
    for (int number, status;;) {
        if (sigwait(signals, &number) == 0 && number != SIGCHLD) {
            kill(script, number);
        }
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (ended == script) {
                _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
            }
        }
    }
}

void first_process_step_aside(void)
{
    if (getpid() != 1) {
        return;
    }
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &previous);
    pid_t script = fork();
    if (script > 0) {
        reap_until_ended(script, &all);
    }
    /* In one group, both would get the terminal's signals, and the script would get each twice. */
    bool has_terminal = tcgetpgrp(STDIN_FILENO) == getpgrp();
    if (script == 0 && setpgid(0, 0) == 0 && has_terminal) {
        tcsetpgrp(STDIN_FILENO, getpid());
    }
    sigprocmask(SIG_SETMASK, &previous, NULL);
}
