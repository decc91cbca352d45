#include "backend/launch.h"

#include "base/buffer.h"
#include "base/platform.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern char **environ;

enum { MOST_LEVELS = 4 }; /* from lib/lua/5.4/tidepool.so up to the prefix */

static bool is_the_command, is_a_script;
static char own_file[PATH_MAX];

static const char *find_program(char *path);

/* Now, since its name may be relative to a directory that the process will leave. */
__attribute__((constructor)) static void note_own_file(void)
{
    char path[PATH_MAX];
    const char *file = platform_file_of(own_file, &(uintptr_t){0});
    if (!file || !strchr(file, '/')) {
        file = platform_own_program() ? platform_own_program() : find_program(path);
    }
    if (!file || !realpath(file, own_file)) {
        own_file[0] = '\0';
    }
}

const char *launch_own_file(void)
{
    return own_file;
}

const char *launch_self(void)
{
    return platform_own_program() && !is_a_script ? platform_own_program() : own_file;
}

void launch_own_program(const char *script)
{
    is_the_command = true;
    is_a_script = script && realpath(script, own_file);
}

static bool is_program(char *path, const char *folder, size_t length, const char *rest)
{
    return snprintf(path, PATH_MAX, "%.*s%s", (int)length, folder, rest) < PATH_MAX &&
           *path == '/' && access(path, X_OK) == 0;
}

/* The command that was built or installed with this library, or else one in PATH. */
static const char *find_program(char *path)
{
    size_t length = strlen(own_file);
    for (int level = 0; level < MOST_LEVELS && length > 0; level++) {
        while (--length > 0 && own_file[length] != '/') {
        }
        if (is_program(path, own_file, length, "/bin/tidepool")) {
            return path;
        }
    }
    for (const char *next = getenv("PATH"); next; next = strchr(next, ':'), next += next != NULL) {
        if (is_program(path, next, strcspn(next, ":"), "/tidepool")) {
            return path;
        }
    }
    return NULL;
}

static char **copy_environment(void)
{
    size_t count = 0;
    size_t size = sizeof(char *);
    for (; environ && environ[count]; count++) {
        size += sizeof(char *) + strlen(environ[count]) + 1;
    }
    char **copy = calloc(1, size);
    char *text = (char *)(copy ? copy + count + 1 : NULL);
    for (size_t i = 0; copy && i < count; i++) {
        copy[i] = text;
        text = stpcpy(text, environ[i]) + 1;
    }
    return copy;
}

/* The process may leave the directory that a relative path is meant in. */
static char *make_absolute(const char *program)
{
    char folder[PATH_MAX];
    struct buffer path = {0};
    if (*program != '/' && getcwd(folder, sizeof folder)) {
        buffer_format(&path, "%s/", folder);
    }
    buffer_append(&path, program, strlen(program) + 1);
    if (path.failed) {
        buffer_free(&path);
    }
    return path.data;
}

struct launch *launch_create(const char *program, const struct wire_types *types)
{
    char path[PATH_MAX];
    const char *named = getenv("TIDEPOOL_WORKER");
    if (!program && named && *named) {
        program = named;
    } else if (!program) {
        program = is_the_command ? launch_self() : find_program(path);
    }
    struct launch *launch = calloc(1, sizeof *launch);
    if (!launch) {
        return NULL;
    }
    launch->types = types;
    launch->program = program ? make_absolute(program) : NULL;
    launch->folder = platform_open_folder(".");
    launch->environment = copy_environment();
    if ((program && !launch->program) || !launch->environment) {
        launch_free(launch);
        return NULL;
    }
    return launch;
}

void launch_close_folder(struct launch *launch)
{
    if (launch && launch->folder >= 0) {
        close(launch->folder);
        launch->folder = -1;
    }
}

void launch_free(struct launch *launch)
{
    if (launch) {
        free(launch->program);
        launch_close_folder(launch);
        free(launch->environment);
        free(launch);
    }
}
