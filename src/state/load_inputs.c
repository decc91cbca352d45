#include "state/load_inputs.h"

#include "os/clock.h"
#include "os/hash.h"
#include "os/platform.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

struct noted_file {
    int error;      /* of stat, or 0 if it exists */
    bool is_recent; /* its version may miss a change, so its contents are compared too */
    struct file_version version;
    uint64_t contents;
};

static atomic_uint writers;

/* A file's clock ticks every few milliseconds, and on some systems only every 2 s. */
bool file_version_of(const struct stat *file, struct file_version *version)
{
    const struct timespec *changed = &file->st_ctim;
    *version = (struct file_version){(uint64_t)file->st_dev, file->st_ino, (uint64_t)file->st_size,
                                     changed->tv_sec, changed->tv_nsec};
    int64_t age = clock_read(CLOCK_REALTIME) - changed->tv_sec * SECOND - changed->tv_nsec;
    return age > (changed->tv_nsec ? 20 * MILLISECOND : 2 * SECOND);
}

static uint64_t hash_contents(const char *path)
{
    char block[8192];
    uint64_t hash = 0;
    int file = platform_open(path, O_RDONLY | O_NONBLOCK);
    if (file >= 0) {
        for (ssize_t size; (size = read(file, block, sizeof block)) > 0;) {
            hash = hash_seeded(hash, block, (size_t)size);
        }
        close(file);
    }
    return hash;
}

static struct noted_file look_at(const char *path, bool reads_contents)
{
    struct stat file;
    struct noted_file noted = {stat(path, &file) == 0 ? 0 : errno};
    if (noted.error == 0) {
        noted.is_recent = !file_version_of(&file, &noted.version);
        noted.contents = noted.is_recent || reads_contents ? hash_contents(path) : 0;
    }
    return noted;
}

static const char *after_text(const char *text)
{
    return text + strlen(text) + 1;
}

static bool has_file(const struct buffer *files, const char *path)
{
    for (size_t at = 0; at < files->size; at += strlen(files->data + at) + 1) {
        at += sizeof(struct noted_file);
        if (strcmp(files->data + at, path) == 0) {
            return true;
        }
    }
    return false;
}

/* A search path names the same missing folders for every module, and one look covers them all. */
static void shorten_to_missing_folder(char *path)
{
    for (char *slash; (slash = strrchr(path, '/')) && slash != path;) {
        *slash = '\0';
        if (access(path, F_OK) == 0 || errno != ENOENT) {
            *slash = '/';
            return;
        }
    }
}

void inputs_note_file(struct load_inputs *inputs, const char *path)
{
    char missing[PATH_MAX];
    struct noted_file noted = look_at(path, false);
    if (noted.error == ENOENT && strlen(path) < sizeof missing) {
        shorten_to_missing_folder(memcpy(missing, path, strlen(path) + 1));
        path = missing;
    }
    if (!inputs->files.failed && !has_file(&inputs->files, path)) {
        buffer_append(&inputs->files, &noted, sizeof noted);
        buffer_append(&inputs->files, path, strlen(path) + 1);
    }
}

static bool have_files_changed(const struct buffer *files)
{
    struct noted_file then;
    for (size_t at = 0; at < files->size; at += strlen(files->data + at) + 1) {
        char *record = files->data + at;
        memcpy(&then, record, sizeof then);
        at += sizeof then;
        struct noted_file now = look_at(files->data + at, then.is_recent);
        if (now.error != then.error ||
            memcmp(&now.version, &then.version, sizeof now.version) != 0 ||
            (then.is_recent && now.contents != then.contents)) {
            return true;
        }
        if (then.is_recent) {
            memcpy(record, &now, sizeof now); /* it may have settled */
        }
    }
    return false;
}

void inputs_note_variable(struct load_inputs *inputs, const char *name)
{
    const char *value = getenv(name);
    buffer_format(&inputs->variables, "%s%c%s%s%c", name, '\0', value ? "=" : "",
                  value ? value : "", '\0');
}

static bool has_variable_changed(const char *name)
{
    const char *then = after_text(name);
    const char *now = getenv(name);
    return now ? !*then || strcmp(now, then + 1) != 0 : *then != '\0';
}

static size_t variable_size(const char *name)
{
    return (size_t)(after_text(after_text(name)) - name);
}

void inputs_forget_changed_variables(struct load_inputs *inputs)
{
    struct buffer *variables = &inputs->variables;
    size_t kept = 0;
    for (size_t at = 0, size; !variables->failed && at < variables->size; at += size) {
        size = variable_size(variables->data + at);
        if (!has_variable_changed(variables->data + at)) {
            memmove(variables->data + kept, variables->data + at, size);
            kept += size;
        }
    }
    variables->size = kept;
}

bool inputs_have_changed(struct load_inputs *inputs, int64_t submitted_at)
{
    const struct buffer *variables = &inputs->variables;
    for (size_t at = 0; at < variables->size; at += variable_size(variables->data + at)) {
        if (has_variable_changed(variables->data + at)) {
            return true;
        }
    }
    if (inputs->checked_at >= submitted_at && inputs->writers_seen == writers) {
        return false;
    }
    inputs_begin(inputs);
    return have_files_changed(&inputs->files);
}

void inputs_note_writer(void)
{
    writers++;
}

void inputs_begin(struct load_inputs *inputs)
{
    inputs->writers_seen = writers;
    inputs->checked_at = clock_now();
}

void inputs_copy(struct load_inputs *empty, const struct load_inputs *from)
{
    *empty =
        (struct load_inputs){.checked_at = from->checked_at, .writers_seen = from->writers_seen};
    buffer_append(&empty->variables, from->variables.data, from->variables.size);
    buffer_append(&empty->files, from->files.data, from->files.size);
}

bool inputs_are_complete(const struct load_inputs *inputs)
{
    return !inputs->variables.failed && !inputs->files.failed;
}

void inputs_free(struct load_inputs *inputs)
{
    buffer_free(&inputs->variables);
    buffer_free(&inputs->files);
    *inputs = (struct load_inputs){0};
}
