/* A worker may be killed at any instant, so it cannot end its commands itself. They stay in its
 * session, and a second process, started with the first command, waits for a pipe from it to close.
 */
#include "process/child_side.h"

#include "job/launch.h"
#include "os/platform.h"
#include "state/commands.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards the next two */
static struct command *reaper;
static int lifeline;

int reaper_start(void)
{
    int ends[2];
    int error = 0;
    pthread_mutex_lock(&lock);
    if (!reaper && !platform_pipe(ends)) {
        error = errno;
    } else if (!reaper) {
        struct command_spec spec = {launch_self(),
                                    (char *[]){"tidepool", REAPER_FLAG, NULL},
                                    {ends[0], ends[0], ends[0]},
                                    .is_helper = true};
        pid_t session = getpid();
        reaper = write(ends[1], &session, sizeof session) > 0 ? command_start(&spec) : NULL;
        error = reaper ? 0 : errno;
        lifeline = ends[1];
        close(ends[0]);
        if (!reaper) {
            close(lifeline);
        }
    }
    pthread_mutex_unlock(&lock);
    return error;
}

void reaper_finish(void)
{
    if (reaper) {
        close(lifeline);
        command_reap(reaper);
    }
}

int reaper_main(void)
{
    enum { MOST_ROUNDS = 500 };
    pid_t told = 0;
    platform_name_thread("tidepool-reaper");
    child_outlast_signals();
    /* Started by hand, it must not kill the user's own session. */
    if (read(STDIN_FILENO, &told, sizeof told) != sizeof told || told != getsid(0)) {
        return 2;
    }
    while (read(STDIN_FILENO, &told, sizeof told) > 0) {
    }
    for (int round = 0; round < MOST_ROUNDS && platform_kill_session() > 0; round++) {
        poll(NULL, 0, 1); /* one may have been starting another */
    }
    return 0;
}
