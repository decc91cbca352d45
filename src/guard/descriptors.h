/* The descriptors that the process was started with, which are all that a command inherits. Lua and
 * most modules open theirs without close-on-exec, and a command would hold those of other tasks. */
#pragma once

#include <spawn.h>

/* Returns 0 or an errno value. */
int descriptors_keep_only_original(posix_spawn_file_actions_t *actions);
