/* The signal that makes a thread look at its stop token. It carries no order: the handler stops
 * only a task that is marked to stop, so a late signal cannot hit the next one. */
#pragma once

#include "sync/thread.h"

extern const int interrupt_default_signal;

/* 0 stands for the default. Returns the signal in use. */
int interrupt_install(int signal_number);

/* The caller holds a lock that keeps `thread` alive. */
void interrupt_send(struct thread *thread, int signal_number);

/* Takes a signal still on its way now, or it could cut short a system call of the next task. */
void interrupt_flush(struct thread *self);
