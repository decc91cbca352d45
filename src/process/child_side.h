/* The tidepool command as a worker process. See process/protocol.h. Unlike the library, it simply
 * exits when it cannot go on: its parent then fails the one task. */
#pragma once

#include "process/codec.h"
#include "process/link.h"
#include "process/protocol.h"

/* child_link.c: the link. Only the main thread uses it. */
extern struct codec parent_codec;
void parent_connect(int socket, const struct wire_types *types);
bool parent_receive(struct frame *frame); /* false if it is gone */
void parent_spin_in_waits(bool spins);
bool parent_is_quiet_for(int milliseconds);
bool parent_is_reachable(void); /* from this thread and process */
void parent_open(struct frame *frame, enum request kind);
void parent_send(struct frame *frame); /* and frees it */
void parent_ask(struct frame *frame);  /* replaces it with the answer */
void parent_check(const struct frame *frame);
void *or_exit(void *made);

/* child_proxies.c */
void proxies_install(void);
extern struct text_log *parent_texts; /* NULL if no memory is shared */

/* child_surroundings.c: the directory, the environment and the locale that each task starts with.
 */
void surroundings_take(struct frame *order, bool is_sandboxed); /* if it has new ones */
void surroundings_restore(void);

/* child_lookout.c */
struct guard;
void lookout_start(struct child_notes *shared, bool is_sandboxed);
void lookout_follow(struct guard *guard); /* of the task, or NULL */

/* child_seccomp.c: NULL, or why the kernel cannot guard this process. */
const char *seccomp_confine(void);

/* child_reaper.c: a process that kills this one's commands once this one is gone, however it goes.
 */
int reaper_start(void);
void reaper_finish(void);
int reaper_main(void);

/* child_main.c */
int child_main(int socket);
void child_outlast_signals(void); /* those that are meant for the script */
