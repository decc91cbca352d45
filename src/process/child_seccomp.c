#include "process/child_side.h"

#ifndef TIDEPOOL_SECCOMP

const char *seccomp_confine(void)
{
    return "a sandbox in a worker process needs libseccomp, and tidepool was built without it "
           "(Debian's libseccomp-dev)";
}

#else

#include <errno.h>
#include <fcntl.h>
#include <seccomp.h>
#include <stdio.h>
#include <unistd.h>

/* Enough to compute, to tell the time, and to use the descriptors that are open. */
static const char *const allowed[] = {
    "brk",
    "mmap",
    "mmap2",
    "munmap",
    "mremap",
    "mprotect",
    "madvise",
    "read",
    "readv",
    "write",
    "writev",
    "recvmsg",
    "sendmsg",
    "lseek",
    "fstat",
    "close",
    "poll",
    "ppoll",
    "clock_gettime",
    "clock_gettime64",
    "clock_getres",
    "clock_nanosleep",
    "nanosleep",
    "gettimeofday",
    "time",
    "futex",
    "futex_time64",
    "sched_yield",
    "sched_getaffinity",
    "getrusage",
    "getrandom",
    "getpid",
    "getppid",
    "gettid",
    "rt_sigaction",
    "rt_sigprocmask",
    "rt_sigreturn",
    "rt_sigtimedwait",
    "rt_sigtimedwait_time64",
    "sigreturn",
    "sigaltstack",
    "restart_syscall",
    "rseq", /* this and the next, for a thread that has been made but has yet to start */
    "set_robust_list",
    "exit",
    "exit_group"};

const char *seccomp_confine(void)
{
    static char reason[160];
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ERRNO(EPERM));
    /* Threads that init has started are bound too. */
    int error = filter ? seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1) : -ENOMEM;
    for (size_t i = 0; i < sizeof allowed / sizeof *allowed && !error; i++) {
        error =
            seccomp_rule_add(filter, SCMP_ACT_ALLOW, seccomp_syscall_resolve_name(allowed[i]), 0);
    }
    if (!error) { /* abort signals its own thread */
        error = seccomp_rule_add(filter, SCMP_ACT_ALLOW, SCMP_SYS(tgkill), 1,
                                 SCMP_A0(SCMP_CMP_EQ, (scmp_datum_t)getpid()));
    }
    for (int i = 0; i < 2 && !error; i++) { /* an array's descriptor may arrive as the closed 0 */
        error = seccomp_rule_add(filter, SCMP_ACT_ALLOW, i ? SCMP_SYS(fcntl64) : SCMP_SYS(fcntl), 1,
                                 SCMP_A1(SCMP_CMP_EQ, F_DUPFD_CLOEXEC));
    }
    error = error ? error : seccomp_load(filter);
    seccomp_release(filter);
    snprintf(reason, sizeof reason,
             "a sandbox in a worker process needs seccomp, which this kernel refuses: %s",
             strerror(-error));
    return error ? reason : NULL;
}

#endif
