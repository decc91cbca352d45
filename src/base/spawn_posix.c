/* Starts a program by fork. FreeBSD's posix_spawn cannot start a session, and that of macOS fails
 * if a descriptor that it is to close is not open. Other threads may hold any lock at the fork, so
 * the child makes only calls that are safe in a signal handler. */
#define _GNU_SOURCE /* for NSIG */
#include "base/platform_inside.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

static bool arrange_descriptors(const struct spawn *spawn, int report, int end)
{
    enum { LONGEST_GAP = 256 };
    for (size_t i = 0; i < sizeof spawn->copies / sizeof *spawn->copies; i++) {
        int from = spawn->copies[i].from;
        int to = spawn->copies[i].to;
        if (from >= 0 && (dup2(from, to) < 0 || fcntl(to, F_SETFD, 0) < 0)) {
            return false;
        }
    }
    /* FreeBSD's /dev/fd may list only the standard streams, so each open one moves the end on. */
    for (int next = STDERR_FILENO + 1; next < end; next++) {
        bool stays = next < spawn->asked_below ? spawn->is_kept(next) : next < spawn->closed_from;
        if ((stays || next == report || close(next) == 0) && next + LONGEST_GAP > end) {
            end = next + LONGEST_GAP;
        }
    }
    return true;
}

/* A handler of ours must not run in the child once its signal is unblocked. */
static void arrange_signals(const struct spawn *spawn, sigset_t mask)
{
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0 &&
            (action.sa_handler != SIG_IGN || sigismember(&spawn->default_signals, number))) {
            sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        }
    }
    if (spawn->grouping != OUR_GROUP) {
        sigemptyset(&mask);
    }
    sigprocmask(SIG_SETMASK, &mask, NULL);
}

/* Writes errno to `report` if it fails. */
static _Noreturn void become_program(const struct spawn *spawn, int report, int end, sigset_t mask)
{
    int moved = fcntl(report, F_DUPFD_CLOEXEC, spawn->closed_from); /* out of the copies' way */
    report = moved < 0 ? report : moved;
    if (moved >= 0 && (spawn->grouping != OWN_GROUP || setpgid(0, 0) == 0) &&
        (spawn->grouping != OWN_SESSION || setsid() >= 0) &&
        arrange_descriptors(spawn, report, end) && (!spawn->folder || chdir(spawn->folder) == 0)) {
        arrange_signals(spawn, mask);
        execve(spawn->path, spawn->arguments, spawn->environment);
    }
    _exit(write(report, &errno, sizeof errno) > 0 ? 127 : 126);
}

int platform_spawn(pid_t *id, const struct spawn *spawn)
{
    int end = descriptors_end();
    int report[2];
    if (!platform_pipe(report)) {
        return errno;
    }
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pid_t child = fork();
    if (child == 0) {
        become_program(spawn, report[1], end, previous);
    }
    int error = child < 0 ? errno : 0;
    close(report[1]);
    if (child > 0 && read(report[0], &error, sizeof error) > 0) {
        waitpid(child, NULL, 0);
    }
    close(report[0]);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    *id = error ? 0 : child;
    return error;
}
