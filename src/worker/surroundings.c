#include "worker/worker.h"

#include <stdlib.h>
#include <unistd.h>

extern char **environ;

static char *folder;

/* setenv and its kin change the list in place, or replace it, but never change a string. */
static char **original, **current;
static size_t list_size;

void surroundings_note(bool is_sandboxed)
{
    if (is_sandboxed) {
        /* Without TZ, the C library looks at that file for each date, and will not be allowed to.
         */
        setenv("TZ", ":/etc/localtime", false);
        tzset();
    } else {
        folder = getcwd(NULL, 0);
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
    if (folder && chdir(folder) != 0) {
        _exit(EXIT_FAILURE); /* the next worker's start will say what is wrong */
    }
}
