/* The descriptors that the process was started with, which are all that a command inherits. Lua and
 * most modules open theirs without close-on-exec, and a command would hold those of other tasks. */
#pragma once

#include <spawn.h>

/* The number after the highest of them. */
int descriptors_first_free(void);

/* Has a child close all others below `end`, and all from `close_from`. Returns 0 or an errno value.
 */
int descriptors_keep_only_original(posix_spawn_file_actions_t *actions, int end, int close_from);
