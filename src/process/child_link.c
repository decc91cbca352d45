#include "process/child_side.h"

#include "os/forks.h"
#include "os/platform.h"
#include "os/thread.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

enum { FEW_OBJECTS = 64 };

struct codec parent_codec;

static struct link link_to_parent;
static size_t objects_after_sweep;
static struct thread *owner;
static unsigned generation;

static _Noreturn void give_up(int status)
{
    fflush(stdout);
    _exit(status);
}

void *or_exit(void *made)
{
    if (!made) {
        give_up(EXIT_NO_MEMORY);
    }
    return made;
}

void parent_check(const struct frame *frame)
{
    if (frame->problem == frame_ran_out_of_memory) {
        give_up(EXIT_NO_MEMORY);
    } else if (frame->problem) {
        fprintf(stderr, "tidepool: a worker process cannot go on: %s\n", frame->problem);
        give_up(1);
    }
}

void parent_connect(int socket, const struct wire_types *types)
{
    static const char greeting[GREETING_SIZE] = CHILD_GREETING;
    platform_die_with_parent(socket); /* if that is gone already, so is the link */
    link_to_parent = (struct link){socket, -1, FOREVER, SIZE_MAX / 2, true, .echoes_attempt = true};
    owner = thread_self();
    generation = fork_generation();
    codec_init(&parent_codec, types, TRUST_CODE);
    parent_codec.objects.last_number = FIRST_WORKER_NUMBER;
    if (fcntl(socket, F_SETFD, FD_CLOEXEC) != 0 || write(socket, greeting, sizeof greeting) < 0) {
        fputs("tidepool: " CHILD_FLAG " is only for pools with isolation = \"process\"\n", stderr);
        give_up(2);
    }
}

bool parent_receive(struct frame *frame)
{
    frame_init(frame);
    enum link_status status = link_receive(&link_to_parent, frame);
    parent_check(frame);
    return status == LINK_OK;
}

void parent_spin_in_waits(bool spins)
{
    link_to_parent.never_spins = !spins;
}

bool parent_is_quiet_for(int milliseconds)
{
    return link_to_parent.first == link_to_parent.last &&
           poll(&(struct pollfd){link_to_parent.socket, POLLIN}, 1, milliseconds) == 0;
}

/* The parent says when to forget a shared table of its own. */
static bool is_in_use(const struct known_object *known)
{
    if (known->it.type->crossing == CROSSES_AS_SHARED) {
        return known->number < FIRST_WORKER_NUMBER || objects_is_shared_in_use(known);
    }
    if (known->it.type->crossing == CROSSES_AS_OUTPUT) {
        return ((const struct sink *)known->it.object)->references > 1;
    }
    return known->it.type->crossing == CROSSES_AS_CHANNEL
               ? channel_is_shared(known->it.object)
               : ((const struct store *)known->it.object)->references > 1;
}

/* Lets go of the objects that only the table still holds, and says which. */
static void sweep(struct frame *frame)
{
    struct known_objects *objects = &parent_codec.objects;
    struct list *lists[] = {&objects->others, &objects->shared};
    size_t count_at = frame->control.size - sizeof(uint64_t);
    uint64_t count = 0;
    for (int i = 0; i < 2; i++) {
        for (struct list *link = lists[i]->next, *next; link != lists[i]; link = next) {
            struct known_object *known = CONTAINER_OF(link, struct known_object, link);
            next = link->next;
            if (!is_in_use(known)) {
                frame_put(frame, known->number);
                objects_remove(objects, known);
                count++;
            }
        }
    }
    memcpy(frame->control.data + count_at, &count, sizeof count);
    objects_after_sweep = objects->by_number.count;
}

bool parent_is_reachable(void)
{
    return thread_current == owner && !is_from_before_fork(generation);
}

void parent_open(struct frame *frame, enum request kind)
{
    if (!parent_is_reachable()) {
        fputs("tidepool: only a worker process's own task can reach its parent\n", stderr);
        give_up(1);
    }
    frame_init(frame);
    frame_put(frame, kind);
    frame_put(frame, 0);
    if (kind == REQUEST_DONE ||
        parent_codec.objects.by_number.count > 2 * objects_after_sweep + FEW_OBJECTS) {
        sweep(frame);
    }
}

void parent_send(struct frame *frame)
{
    fflush(stdout); /* before anyone can act on what this says */
    parent_check(frame);
    if (link_send(&link_to_parent, frame) != LINK_OK) {
        give_up(1);
    }
    frame_free(frame);
}

void parent_ask(struct frame *frame)
{
    parent_send(frame);
    if (!parent_receive(frame)) {
        give_up(1);
    }
}
