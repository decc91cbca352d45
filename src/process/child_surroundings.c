#include "process/child_side.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <unistd.h>

extern char **environ;

static int home = -1;
static char *locale;

/* setenv and its kin change the list in place, or replace it, but never change a string. */
static char **original, **current;
static size_t list_size;

static void note_environment(void)
{
    list_size = 0;
    do {
        list_size += sizeof *environ;
    } while (environ[list_size / sizeof *environ - 1]);
    original = memcpy(or_exit(realloc(original, list_size)), environ, list_size);
    environ = current = memcpy(or_exit(realloc(current, list_size)), original, list_size);
}

static void set_variables(const char *variables, size_t size)
{
    static char *nothing[] = {NULL};
    environ = nothing;
    for (const char *next = variables; next < variables + size; next += strlen(next) + 1) {
        const char *equals = strchr(next, '=');
        char *name = equals ? or_exit(strndup(next, (size_t)(equals - next))) : NULL;
        if (name && *name && setenv(name, equals + 1, false) != 0) {
            or_exit(NULL);
        }
        free(name);
    }
}

void surroundings_take(struct frame *order, bool is_sandboxed)
{
    if (!frame_take(order)) {
        return;
    }
    size_t size;
    const char *variables = frame_take_bytes(order, &size);
    set_variables(variables, size);
    free(locale);
    locale = or_exit(strdup(frame_take_text(order)));
    const char *path = frame_take_text(order);
    int former = home;
    home = frame_take(order) ? frame_take_descriptor(order) : platform_open_folder(path);
    if (home < 0 && *path && errno != EACCES) { /* then it is the one that the worker started in */
        fprintf(stderr, "tidepool: a task's folder %s cannot be entered: %s\n", path,
                strerror(errno));
        _exit(EXIT_FAILURE);
    }
    if (former >= 0) {
        close(former);
    }
    if (is_sandboxed) {
        /* Without TZ, the C library looks at that file for each date, and will not be allowed to.
         */
        setenv("TZ", ":/etc/localtime", false);
        tzset();
    }
    note_environment();
    surroundings_restore();
    if (is_sandboxed && home >= 0) {
        close(home);
        home = -1;
    }
}

void surroundings_restore(void)
{
    environ = memcpy(current, original, list_size);
    if (strcmp(setlocale(LC_ALL, NULL), locale) != 0) {
        setlocale(LC_ALL, locale);
    }
    if (home >= 0 && fchdir(home) != 0) {
        _exit(EXIT_FAILURE); /* a task has closed it, and the next worker will have it again */
    }
}
