#include "guard/capture.h"

#include "base/platform.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

/* A signal normally ends a step. This bounds the wait when one came just before it. */
enum { STEP_MILLISECONDS = 50, READ_SIZE = 64 << 10 };
enum { READ_END, WRITE_END };

static void close_once(int *descriptor)
{
    if (*descriptor >= 0) {
        close(*descriptor);
        *descriptor = -1;
    }
}

int capture_start(struct capture *capture, struct command_spec *spec, const char *input,
                  size_t input_size)
{
    *capture = (struct capture){.input = input,
                                .input_left = input_size,
                                .pipes = {{-1, -1}, {-1, -1}, {-1, -1}},
                                .process = -1};
    for (int stream = 0; stream < 3; stream++) {
        int ends[2];
        if (!platform_pipe(ends)) {
            return errno;
        }
        memcpy(capture->pipes[stream], ends, sizeof ends);
        spec->streams[stream] = ends[stream == STDIN_FILENO ? READ_END : WRITE_END];
    }
    if (input_size == 0) {
        close_once(&capture->pipes[STDIN_FILENO][WRITE_END]);
    } else {
        fcntl(capture->pipes[STDIN_FILENO][WRITE_END], F_SETFL, O_NONBLOCK);
    }
    spec->owner = capture;
    if (!(capture->command = command_start(spec))) {
        return errno;
    }
    /* The reading end of its input stays open here, so that writing never raises SIGPIPE. */
    close_once(&capture->pipes[STDOUT_FILENO][WRITE_END]);
    close_once(&capture->pipes[STDERR_FILENO][WRITE_END]);
    capture->process = platform_open_process(command_id(capture->command));
    return 0;
}

static void feed(struct capture *capture)
{
    int *end = &capture->pipes[STDIN_FILENO][WRITE_END];
    ssize_t count = write(*end, capture->input, capture->input_left);
    if (count > 0) {
        capture->input += count;
        capture->input_left -= (size_t)count;
    }
    if (capture->input_left == 0) {
        close_once(end);
    }
}

static void collect(struct buffer *output, int *end)
{
    char bytes[READ_SIZE];
    ssize_t count = read(*end, bytes, sizeof bytes);
    if (count > 0) {
        buffer_append(output, bytes, (size_t)count);
    } else if (count == 0 || errno != EINTR) {
        close_once(end);
    }
}

static bool has_output(const struct capture *capture)
{
    return capture->pipes[STDOUT_FILENO][READ_END] >= 0 ||
           capture->pipes[STDERR_FILENO][READ_END] >= 0;
}

static bool move_bytes(struct capture *capture, int milliseconds)
{
    struct pollfd watched[] = {{capture->pipes[STDIN_FILENO][WRITE_END], POLLOUT},
                               {capture->pipes[STDOUT_FILENO][READ_END], POLLIN},
                               {capture->pipes[STDERR_FILENO][READ_END], POLLIN},
                               {has_output(capture) ? -1 : capture->process, POLLIN}};
    poll(watched, 4, milliseconds);
    if (watched[STDIN_FILENO].revents) {
        feed(capture);
    }
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        if (watched[stream].revents) {
            collect(&capture->output[stream - 1], &capture->pipes[stream][READ_END]);
        }
    }
    return has_output(capture) || !command_has_ended(capture->command);
}

static void reap(struct capture *capture)
{
    capture->status = command_reap(capture->command);
    capture->command = NULL;
}

bool capture_step(struct capture *capture)
{
    if (!move_bytes(capture, STEP_MILLISECONDS)) {
        reap(capture);
    }
    return capture->command != NULL;
}

void capture_close(struct capture *capture)
{
    if (capture->command) {
        int64_t deadline = deadline_after(TERMINATION_TIME);
        commands_signal(capture, SIGTERM);
        while (move_bytes(capture, 1) && clock_now() < deadline) {
            capture->output[0].size = capture->output[1].size = 0;
        }
        commands_signal(capture, SIGKILL);
        reap(capture);
    }
    for (int stream = 0; stream < 3; stream++) {
        close_once(&capture->pipes[stream][READ_END]);
        close_once(&capture->pipes[stream][WRITE_END]);
    }
    close_once(&capture->process);
    buffer_free(&capture->output[0]);
    buffer_free(&capture->output[1]);
}
