/* A command whose input and output are in memory. */
#pragma once

#include "base/buffer.h"
#include "base/clock.h"
#include "guard/commands.h"

#define TERMINATION_TIME (250 * MILLISECOND) /* from SIGTERM to SIGKILL; well within STOP_GRACE */

struct capture {
    struct buffer output[2]; /* its stdout and stderr */
    int status;              /* as from waitpid, or -1 if that was lost */

    struct command *command; /* NULL once reaped */
    const char *input;
    size_t input_left;
    int pipes[3][2];
    int process;
};

/* Fills in the spec's streams and owner. Returns 0 or an errno value. `input` must outlive it. */
int capture_start(struct capture *capture, struct command_spec *spec, const char *input,
                  size_t input_size);

/* Waits briefly, and moves what can be moved. False once the command and its output have ended. */
bool capture_step(struct capture *capture);

/* Ends the command's process group, unless capture_step has seen its end. */
void capture_close(struct capture *capture);
