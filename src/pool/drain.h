/* Waits for accepted work at a close or an exit, without hanging on waits that nothing can end. */
#pragma once

#include "pool/group.h"

/* Shuts one pool down and waits for all but its stuck workers. Outside a task, it cancels tasks
 * whose waits nothing can end any more, in its group or in that of the `closer`, if any. At the
 * deadline it cancels all that is left. */
enum wait_result pool_close(struct pool *pool, struct pool_group *closer, int64_t deadline);

/* The same, to the end, whatever signals come and even if the calling task is stopped. */
void pool_close_fully(struct pool *pool);

/* Finishes accepted work and ends the pools. Stuck workers stay behind. With `explains`, a long
 * wait is announced once. */
void group_finish(struct pool_group *group, bool explains);

/* Only waits for accepted work. */
void group_await_finished(struct pool_group *group, int64_t deadline);

/* True if no task of the group can ever move again by itself. */
bool group_is_stalled(struct pool_group *group);

/* For a thread that runs no task. PARK_TIMED_OUT says that no task can wake it any more. */
enum park_result group_park_until_stalled(struct pool_group *group, struct thread *self,
                                          int64_t step);
