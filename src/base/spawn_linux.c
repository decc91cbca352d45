/* Starts a program by posix_spawn, which is quick however large this process is. */
#define _GNU_SOURCE
#include "base/platform_inside.h"

#include <errno.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int add_closes_from(posix_spawn_file_actions_t *actions, int first)
{
#if GLIBC_MINOR >= 34
    return posix_spawn_file_actions_addclosefrom_np(actions, first);
#else
    int error = 0;
    for (int next = first, end = descriptors_end(); next < end && !error; next++) {
        error = posix_spawn_file_actions_addclose(actions, next);
    }
    return error;
#endif
}

static int add_descriptors(posix_spawn_file_actions_t *actions, const struct spawn *spawn)
{
    int error = 0;
    for (size_t i = 0; i < sizeof spawn->copies / sizeof *spawn->copies && !error; i++) {
        if (spawn->copies[i].from >= 0) {
            error = posix_spawn_file_actions_adddup2(actions, spawn->copies[i].from,
                                                     spawn->copies[i].to);
        }
    }
    for (int next = STDERR_FILENO + 1; next < spawn->asked_below && !error; next++) {
        error = spawn->is_kept(next) ? 0 : posix_spawn_file_actions_addclose(actions, next);
    }
    return error ? error : add_closes_from(actions, spawn->closed_from);
}

static int spawn_in_folder(pid_t *id, const struct spawn *spawn,
                           posix_spawn_file_actions_t *actions, const posix_spawnattr_t *attributes)
{
    const char *path = spawn->path;
#if GLIBC_MINOR >= 29 || !defined(__GLIBC__)
    int error = posix_spawn_file_actions_addchdir_np(actions, spawn->folder);
    return error ? error
                 : posix_spawn(id, path, actions, attributes, spawn->arguments, spawn->environment);
#else
    /* A shell changes the folder, and there "/proc/self" would mean the shell. */
    char resolved[PATH_MAX];
    if ((strncmp(path, "/proc/self/", 11) == 0 && !(path = realpath(path, resolved))) ||
        access(spawn->folder, X_OK) != 0 || (*path == '/' && access(path, X_OK) != 0)) {
        return errno;
    }
    const char *start[] = {"sh", "-c", "CDPATH= cd -P -- \"$0\" && exec \"$@\"", spawn->folder,
                           path};
    size_t count = 1;
    while (spawn->arguments[count]) {
        count++;
    }
    char **all = malloc(sizeof start + count * sizeof *all);
    if (!all) {
        return ENOMEM;
    }
    memcpy(all, start, sizeof start);
    memcpy((char *)all + sizeof start, spawn->arguments + 1, count * sizeof *all);
    int error = posix_spawn(id, "/bin/sh", actions, attributes, all, spawn->environment);
    free(all);
    return error;
#endif
}

int platform_spawn(pid_t *id, const struct spawn *spawn)
{
    static const short groupings[] = {0, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP,
                                      POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID};
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    int error = posix_spawnattr_init(&attributes);
    if (error) {
        return error;
    }
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &spawn->default_signals);
    posix_spawnattr_setflags(&attributes,
                             (short)(groupings[spawn->grouping] | POSIX_SPAWN_SETSIGDEF));
    if ((error = posix_spawn_file_actions_init(&actions)) == 0) {
        if ((error = add_descriptors(&actions, spawn)) == 0) {
            error = spawn->folder ? spawn_in_folder(id, spawn, &actions, &attributes)
                                  : posix_spawn(id, spawn->path, &actions, &attributes,
                                                spawn->arguments, spawn->environment);
        }
        posix_spawn_file_actions_destroy(&actions);
    }
    posix_spawnattr_destroy(&attributes);
    return error;
}
