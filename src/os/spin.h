/* A short busy wait, which spares two system calls when the answer is microseconds away:
 * `while (!ready && spinner_step(&spinner))`. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct spinner {
    int64_t deadline;
    unsigned rounds;
};
bool spinner_step(struct spinner *spinner);

/* After a slow yield this thread stops spinning early, unless it says the time was well spent. */
void spinner_resume_yielding(void);

/* Without a core for each, whoever we wait for cannot run while we spin. */
bool has_cores_for(size_t threads);

/* For a wait on another process, where each look is a system call, and a pause is too fine. */
struct spinner spinner_that_yields(int64_t deadline);
