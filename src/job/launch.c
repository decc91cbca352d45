#include "job/launch.h"

#include "os/buffer.h"
#include "os/forks.h"
#include "os/platform.h"
#include "os/refcount.h"

#include <limits.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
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

/* Waiting tasks may each have a folder of their own. */
enum { MOST_OPEN_FOLDERS = 32 };
static atomic_int open_folders;

/* The environment is read only once, since another thread may be changing it. */
static struct surroundings *copy_surroundings(const struct stat *folder)
{
    static atomic_uint_fast64_t copies;
    struct buffer text = {0};
    size_t count = 0;
    for (const char *variable; environ && (variable = environ[count]); count++) {
        buffer_append(&text, variable, strlen(variable) + 1);
    }
    size_t size = text.size;
    int descriptor = open_folders < MOST_OPEN_FOLDERS ? platform_open_folder(".") : -1;
    char path[PATH_MAX];
    const char *others[] = {setlocale(LC_ALL, NULL),
                            descriptor < 0 && getcwd(path, sizeof path) ? path : ""};
    for (int i = 0; i < 2; i++) {
        buffer_append(&text, others[i], strlen(others[i]) + 1);
    }
    struct surroundings *copy =
        text.failed ? NULL : calloc(1, sizeof *copy + (count + 1) * sizeof(char *) + text.size);
    if (copy) {
        char *next = memcpy(copy->environment + count + 1, text.data, text.size);
        const char *locale = next + size;
        *copy = (struct surroundings){
            1,      ++copies,       descriptor,     locale + strlen(locale) + 1,
            locale, folder->st_dev, folder->st_ino, next,
            size};
        for (size_t i = 0; i < count; i++, next += strlen(next) + 1) {
            copy->environment[i] = next;
        }
        open_folders += descriptor >= 0;
    } else if (descriptor >= 0) {
        close(descriptor);
    }
    buffer_free(&text);
    return copy;
}

static bool are_present(const struct surroundings *surroundings, const struct stat *folder)
{
    size_t i = 0;
    while (environ && environ[i] && surroundings->environment[i] &&
           strcmp(environ[i], surroundings->environment[i]) == 0) {
        i++;
    }
    return !(environ && environ[i]) && !surroundings->environment[i] &&
           surroundings->device == folder->st_dev && surroundings->inode == folder->st_ino &&
           strcmp(surroundings->locale, setlocale(LC_ALL, NULL)) == 0;
}

void surroundings_release(struct surroundings *surroundings)
{
    if (surroundings && refcount_drop(&surroundings->references)) {
        if (surroundings->folder >= 0) {
            close(surroundings->folder);
            open_folders--;
        }
        free(surroundings);
    }
}

struct surroundings *launch_surroundings(struct launch *launch)
{
    struct stat folder = {0};
    stat(".", &folder);
    global_lock(LOCK_SURROUNDINGS);
    struct surroundings *former = launch->latest;
    struct surroundings *present =
        former && are_present(former, &folder) ? former : copy_surroundings(&folder);
    bool is_kept = present && (former || !launch->first);
    if (is_kept) {
        launch->latest = present;
        refcount_add(&present->references);
    }
    global_unlock(LOCK_SURROUNDINGS);
    surroundings_release(is_kept && present != former ? former : NULL);
    return present;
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
    launch->first = launch_surroundings(launch);
    if ((program && !launch->program) || !launch->first) {
        launch_free(launch);
        return NULL;
    }
    return launch;
}

/* Its futures may keep a pool long after its end, when it should hold no descriptor. */
void launch_forget_surroundings(struct launch *launch)
{
    if (launch) {
        global_lock(LOCK_SURROUNDINGS);
        struct surroundings *latest = launch->latest;
        launch->latest = NULL;
        global_unlock(LOCK_SURROUNDINGS);
        surroundings_release(latest);
        if (launch->first->folder >= 0) {
            close(launch->first->folder);
            launch->first->folder = -1;
        }
    }
}

void launch_free(struct launch *launch)
{
    if (launch) {
        free(launch->program);
        surroundings_release(launch->latest);
        surroundings_release(launch->first); // NOLINT(*.Malloc): each has a reference
        free(launch);
    }
}
