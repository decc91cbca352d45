/* A container's first process inherits every orphan, and must reap them. The script cannot, since
 * it would also take the statuses that its own commands and C modules wait for. */
#pragma once

/* If this is process 1, it stays behind to reap and to pass signals on, and only a child returns.
 */
void first_process_step_aside(void);
