/* A task's failure as the error table that scripts see. */
#pragma once

#include "backend/job.h"

/* `failure` is what job_failure gave for the failure's source, and may be NULL. */
void job_push_error(lua_State *L, struct task *task, enum outcome outcome,
                    const struct failure *failure);
