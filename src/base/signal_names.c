#include "base/text.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define NAMED(signal) [signal] = #signal
static const char *const names[] = {
    NAMED(SIGHUP),  NAMED(SIGINT),   NAMED(SIGQUIT), NAMED(SIGILL),  NAMED(SIGTRAP),
    NAMED(SIGABRT), NAMED(SIGBUS),   NAMED(SIGFPE),  NAMED(SIGKILL), NAMED(SIGUSR1),
    NAMED(SIGSEGV), NAMED(SIGUSR2),  NAMED(SIGPIPE), NAMED(SIGALRM), NAMED(SIGTERM),
    NAMED(SIGXCPU), NAMED(SIGXFSZ),  NAMED(SIGSYS),  NAMED(SIGURG),  NAMED(SIGWINCH),
    NAMED(SIGPROF), NAMED(SIGVTALRM)};
enum { NAME_COUNT = sizeof names / sizeof *names };

const char *signal_name(int number)
{
    return number > 0 && number < NAME_COUNT ? names[number] : NULL;
}

int signal_named(const char *name)
{
    name += strncmp(name, "SIG", 3) == 0 ? 3 : 0;
    for (int number = 1; number < NAME_COUNT; number++) {
        if (names[number] && strcmp(names[number] + 3, name) == 0) {
            return number;
        }
    }
    int base = 0;
#ifdef SIGRTMIN
    if (strncmp(name, "RTMIN", 5) == 0) {
        base = SIGRTMIN;
        name += 5;
    }
#endif
    char *end;
    long number = strtol(name, &end, 10);
    return *end == '\0' && number >= 0 && number < 128 ? base + (int)number : 0;
}
