/* The signal that makes a thread look at its stop token. It carries no order: the handler stops
 * only a task that is marked to stop, so a late signal cannot hit the next one. */
#pragma once

#include "os/thread.h"

extern const int interrupt_default_signal;

bool interrupt_can_use(int signal_number);

/* The one that TIDEPOOL_SIGNAL names, or else the default. 0 if that names none that can be used.
 */
int interrupt_named_signal(void);
#define BAD_NAMED_SIGNAL                                                                           \
    "TIDEPOOL_SIGNAL must name a signal that tidepool can use, such as USR2, RTMIN+1 or a number"

/* 0 stands for the named one. Returns the signal in use. */
int interrupt_install(int signal_number);

/* The caller holds a lock that keeps `thread` alive. */
void interrupt_send(struct thread *thread, int signal_number);

/* For one that has not arrived. It takes back a signal that the application has reset, and gives
 * false if that has its own handler. */
bool interrupt_send_again(struct thread *thread, int signal_number);

/* Takes a signal still on its way now, or it could cut short a system call of the next task. */
void interrupt_flush(struct thread *self);
