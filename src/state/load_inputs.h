/* What loading some modules has read from outside the state: variables, files, and the absence of
 * files. An image of those modules is good only while all of that is still the same. */
#pragma once

#include "os/buffer.h"
#include "transfer/code.h"

#include <sys/stat.h>

/* Zeroed, it is empty. */
struct load_inputs {
    struct buffer variables; /* for each, its name, and "=" and its value or else "" */
    struct buffer files;     /* for each, a struct noted_file and its path */
    int64_t checked_at;      /* the files were as noted at this time, */
    unsigned writers_seen;   /* and after this many tasks that wrote files */
};

/* Call it before the first note. */
void inputs_begin(struct load_inputs *inputs);
void inputs_free(struct load_inputs *inputs);

/* These come before the reading, so that a change in between shows at the next check. */
void inputs_note_variable(struct load_inputs *inputs, const char *name);
void inputs_note_file(struct load_inputs *inputs, const char *path);

void inputs_copy(struct load_inputs *empty, const struct load_inputs *from);

/* False if memory ran out, and some are missing. */
bool inputs_are_complete(const struct load_inputs *inputs);

/* For after init, whose own changes would otherwise make it run again for every task. */
void inputs_forget_changed_variables(struct load_inputs *inputs);

/* Variables are compared each time. A file takes a system call, so one look serves all the tasks
 * that were submitted before it, unless a task has written files since. */
bool inputs_have_changed(struct load_inputs *inputs, int64_t submitted_at);
void inputs_note_writer(void);

static inline bool inputs_are_empty(const struct load_inputs *inputs)
{
    return inputs->variables.size + inputs->files.size == 0;
}

/* False if the file has changed so lately that another change could leave this version as it is. */
bool file_version_of(const struct stat *file, struct file_version *version);
