#include "process/parent_side.h"

#include "os/text.h"
#include "state/commands.h"
#include "state/random.h"
#include "transfer/identity.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

void describe_status(struct buffer *text, int status)
{
    if (status == -1) {
        buffer_format(text, "ended, and its status was lost: the process ignores SIGCHLD");
    } else if (WIFEXITED(status)) {
        buffer_format(text, "exited with status %d", WEXITSTATUS(status));
    } else if (signal_name(WTERMSIG(status))) {
        buffer_format(text, "was killed by %s (signal %d)", signal_name(WTERMSIG(status)),
                      WTERMSIG(status));
    } else {
        buffer_format(text, "was killed by signal %d", WTERMSIG(status));
    }
}

bool child_is_alive(const struct child *child)
{
    return !command_has_ended(child->command);
}

struct sighting *child_look(const struct child *child)
{
    enum { PATIENCE_MILLISECONDS = 300 };
    const struct child_notes *notes = notes_of(child);
    if (!notes->is_listening) {
        return NULL;
    }
    unsigned before = notes->answers;
    kill(child->id, LOOK_SIGNAL);
    for (int i = 0; i < PATIENCE_MILLISECONDS && notes->answers == before && child_is_alive(child);
         i++) {
        poll(NULL, 0, 1);
    }
    char traceback[sizeof notes->traceback + 1] = "";
    char waiting_for[sizeof notes->waiting_for + 1] = "";
    if (notes->answers == before) {
        return NULL;
    }
    memcpy(traceback, notes->traceback, sizeof notes->traceback);
    memcpy(waiting_for, notes->waiting_for, sizeof notes->waiting_for);
    if (thread_current->waiting_for) { /* this thread does the task's waits on channels */
        thread_describe_wait(thread_current, waiting_for, sizeof waiting_for);
    }
    struct sighting *sighting = sighting_create(traceback, waiting_for);
    if (sighting) {
        sighting->items_done = notes->items_done;
    }
    return sighting;
}

int child_end(struct child *child, struct child *_Atomic *running)
{
    *running = NULL;
    kill(-child->id, SIGKILL);
    int status = command_reap(child->command);
    link_close(&child->link);
    codec_free(&child->codec);
    region_release(child->journal);
    region_release(child->notes);
    for (int slot = 0; slot < MAP_SLOTS; slot++) {
        ticket_release(child->maps[slot]);
    }
    free(child);
    return status;
}

enum link_status child_send(struct child *child, struct frame *frame)
{
    enum link_status status = link_send(&child->link, frame);
    frame_free(frame);
    return status;
}

/* Returns 0 or an errno value. */
static int spawn(struct child *child)
{
    const struct launch *launch = child->backend->launch;
    bool is_sandboxed = child->backend->config.sandbox;
    int ends[2];
    if (!(child->notes = region_create(REGION_U8, sizeof(struct child_notes)))) {
        return ENOMEM;
    }
    if (!platform_socket_pair(ends)) {
        return errno;
    }
    for (int i = 0; i < 2; i++) { /* macOS ignores MSG_DONTWAIT in a send */
        fcntl(ends[i], F_SETFL, O_NONBLOCK);
    }
    char number[16];
    /* Where the system does not tell a program its own file, its name must. */
    char *name = platform_own_program() ? "tidepool" : launch->program;
    struct command_spec spec = {
        launch->program,
        (char *[]){name, CHILD_FLAG, number, NULL},
        {-1, -1, -1},
        .environment = launch->first->environment,
        .link = ends[1],
        .link_number = is_sandboxed ? STDERR_FILENO + 1 : descriptors_first_free(),
        .is_helper = true};
    snprintf(number, sizeof number, "%d", spec.link_number);
    child->command = command_start(&spec);
    int error = errno;
    close(ends[1]);
    if (!child->command) {
        close(ends[0]);
        return error;
    }
    child->id = command_id(child->command);
    child->link =
        (struct link){ends[0], platform_open_process(child->id), deadline_after(GREETING_LIMIT),
                      is_sandboxed ? MOST_FROM_SANDBOX : SIZE_MAX / 2, !is_sandboxed};
    codec_init(&child->codec, launch->types, is_sandboxed ? TRUST_PLAIN_DATA : TRUST_CODE);
    return 0;
}

void child_put_surroundings(struct child *child, struct frame *frame,
                            const struct surroundings *surroundings)
{
    bool are_new = surroundings && surroundings->serial != child->surroundings;
    frame_put(frame, are_new);
    if (are_new) {
        child->surroundings = surroundings->serial;
        frame_put_bytes(frame, surroundings->variables, surroundings->size);
        frame_put_text(frame, surroundings->locale);
        frame_put_text(frame, surroundings->path);
        frame_put(frame, surroundings->folder >= 0);
    }
    if (are_new && surroundings->folder >= 0) {
        frame_put_descriptor(frame, surroundings->folder);
    }
}

static enum link_status send_setup(struct child *child, bool is_for_an_actor)
{
    const struct state_config *config = &child->backend->config;
    struct frame frame;
    frame_init(&frame);
    frame_put(&frame, child->pool ? ORDER_SETUP : ORDER_PROBE);
    frame_put(&frame, config->sandbox);
    if (child->pool) {
        /* Where its objects' numbers start: at random, since a worker may start workers too. */
        frame_put(&frame,
                  (seed_from_entropy() >> 3 | UINT64_C(1) << 61) / NUMBER_STEP * NUMBER_STEP);
        frame_put_text(&frame, pool_config(child->pool)->name);
        frame_put(&frame, config->reuse_state || is_for_an_actor);
        frame_put(&frame, is_for_an_actor);
        frame_put(&frame, config->host.profiles);
        frame_put(&frame, config->discards_on_error);
        frame_put(&frame, config->host.shows_warnings);
        frame_put(&frame, config->host.measures);
        codec_put_parcel(&child->codec, &frame, &config->init);
        codec_put_description(&child->codec, &frame, config->package);
        child_put_surroundings(child, &frame, child->backend->launch->first);
        frame_put(&frame, child->notes->is_mapped);
        if (child->notes->is_mapped) {
            codec_put_region(&frame, child->notes);
        }
    }
    enum link_status status = child_send(child, &frame);
    codec_end_frame(&child->codec, status == LINK_OK);
    region_drop_descriptor(child->notes);
    return status;
}

struct child *child_start(struct backend *backend, struct pool *pool, bool is_for_an_actor,
                          struct child *_Atomic *running, struct buffer *problem,
                          enum start_failure *cause)
{
    const struct launch *launch = backend->launch;
    struct label program = label_of(launch->program);
    struct child *child = calloc(1, sizeof *child);
    if (child) {
        child->backend = backend;
        child->pool = pool;
    }
    int error = child ? spawn(child) : ENOMEM;
    *cause = error == EAGAIN || error == EMFILE || error == ENFILE || error == ENOMEM
                 ? START_LACKS_ROOM
                 : START_CANNOT_WORK;
    if (error) {
        buffer_format(problem, "cannot start the worker program '%s': %s", program.text,
                      error == ENOMEM ? "not enough memory" : strerror(error));
        region_release(child ? child->notes : NULL);
        free(child);
        return NULL;
    }
    *running = child;
    char greeting[GREETING_SIZE + 1] = "";
    enum link_status status = link_read(&child->link, greeting, GREETING_SIZE);
    bool is_ours = strcmp(greeting, CHILD_GREETING) == 0;
    if (status == LINK_OK && is_ours && (status = send_setup(child, is_for_an_actor)) == LINK_OK) {
        child->link.deadline = FOREVER;
        return child;
    }
    int exit_status = child_end(child, running);
    buffer_format(problem, "the worker program '%s' ", program.text);
    if (status == LINK_OK) {
        buffer_format(problem, "is '%s', but this library is '%s'", label_of(greeting).text,
                      CHILD_GREETING);
    } else if (status == LINK_GAVE_UP) {
        buffer_format(problem, "did not answer within %d s", (int)(GREETING_LIMIT / SECOND));
    } else if (status == LINK_BROKEN) {
        buffer_format(problem, "could not be sent the pool's init: not enough memory");
    } else {
        describe_status(problem, exit_status);
        buffer_format(
            problem,
            " before it answered; it must be the tidepool command of version " TIDEPOOL_VERSION);
    }
    *cause = status != LINK_OK && status != LINK_BROKEN ? START_MAY_PASS : START_CANNOT_WORK;
    return NULL;
}
