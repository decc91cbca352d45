/* Failures that nobody has read. Each is reported once: when its task is freed, or at exit. */
#pragma once

#include "exec/pool.h"

void unread_add(struct task *task);
void unread_report_run(struct task *task, enum outcome outcome); /* one that keeps going */
void unread_drop(struct task *task);

/* Reports those of a group now; with NULL, those of every group. */
void unread_report(const struct pool_group *group);
