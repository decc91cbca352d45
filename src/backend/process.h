/* Pools whose tasks run in worker processes. Each of the pool's threads owns one process, so the
 * policy, retries, timers and statistics are as with threads, and no lock is shared with something
 * that may die. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"

/* For a backend whose config is filled in. It tries the worker program once. False, with the reason
 * in `problem`, if that cannot work. `program` may be NULL. */
bool process_backend_start(struct backend *backend, const struct wire_types *types,
                           const char *program, struct buffer *problem);
