#include "worker/worker.h"

#include <locale.h>
#include <stdlib.h>
#include <unistd.h>

extern char **environ;

static int home = -1; /* a descriptor still works after its folder is renamed or removed */

/* setenv and its kin change the list in place, or replace it, but never change a string. */
static char **original, **current;
static size_t list_size;

void surroundings_note(bool is_sandboxed, int folder)
{
    home = folder;
    if (is_sandboxed) {
        /* Without TZ, the C library looks at that file for each date, and will not be allowed to.
         */
        setenv("TZ", ":/etc/localtime", false);
        tzset();
        if (home >= 0 && fchdir(home) == 0) {
            close(home);
            home = -1;
        }
    }
    do {
        list_size += sizeof *environ;
    } while (environ[list_size / sizeof *environ - 1]);
    original = memcpy(or_exit(malloc(list_size)), environ, list_size);
    current = or_exit(malloc(list_size));
}

void surroundings_restore(void)
{
    environ = memcpy(current, original, list_size);
    if (strcmp(setlocale(LC_ALL, NULL), "C") != 0) {
        setlocale(LC_ALL, "C");
    }
    if (home >= 0 && fchdir(home) != 0) {
        _exit(EXIT_FAILURE); /* a task has closed it, and the next worker will have it again */
    }
}
