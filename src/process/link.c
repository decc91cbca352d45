#include "process/link.h"

#include "os/assertions.h"
#include "os/spin.h"
#include "process/frame.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* ---- Frames ---- */

enum { LARGE = 16 << 10 };

const char frame_ran_out_of_memory[] = "not enough memory";

void frame_init(struct frame *frame)
{
    memset(frame, 0, offsetof(struct frame, storage));
    frame->control = BUFFER_OVER(frame->storage);
}

void frame_free(struct frame *frame)
{
    const struct segment *segments = (const void *)frame->segments.data;
    const int *descriptors = (const void *)frame->descriptors.data;
    for (size_t i = frame->segments_read;
         frame->is_received && i < frame->segments.size / sizeof *segments; i++) {
        free(segments[i].bytes);
    }
    for (size_t i = frame->descriptors_read;
         frame->is_received && i < frame->descriptors.size / sizeof *descriptors; i++) {
        close(descriptors[i]);
    }
    buffer_free(&frame->control);
    buffer_free(&frame->segments);
    buffer_free(&frame->descriptors);
    frame_init(frame);
}

bool frame_fail(struct frame *frame, const char *problem)
{
    frame->problem = frame->problem ? frame->problem : problem;
    return false;
}

static void append(struct frame *frame, struct buffer *part, const void *bytes, size_t size)
{
    buffer_append(part, bytes, size);
    if (part->failed) {
        frame_fail(frame, frame_ran_out_of_memory);
    }
}

void frame_put(struct frame *frame, uint64_t number)
{
    ASSERT(frame->control_read == 0); /* a frame is written whole before it is read */
    append(frame, &frame->control, &number, sizeof number);
}

void frame_put_bytes(struct frame *frame, const void *bytes, size_t size)
{
    frame_put(frame, size);
    append(frame, &frame->control, bytes, size);
    append(frame, &frame->control, "", 1);
}

void frame_put_text(struct frame *frame, const char *text)
{
    frame_put_bytes(frame, text, strlen(text));
}

void frame_put_large(struct frame *frame, const char *bytes, size_t size)
{
    frame_put(frame, size >= LARGE);
    if (size >= LARGE) {
        append(frame, &frame->segments, &(struct segment){(char *)bytes, size},
               sizeof(struct segment));
    } else {
        frame_put_bytes(frame, bytes, size);
    }
}

void frame_put_descriptor(struct frame *frame, int descriptor)
{
    append(frame, &frame->descriptors, &descriptor, sizeof descriptor);
}

/* NULL if the part has no more. */
static const char *take(struct frame *frame, const struct buffer *part, size_t at, size_t size)
{
    ASSERT(at <= part->size);
    if (frame->problem || size > part->size - at) {
        frame_fail(frame, "a message is cut short");
        return NULL;
    }
    return part->data + at;
}

uint64_t frame_take(struct frame *frame)
{
    uint64_t number = 0;
    const char *bytes = take(frame, &frame->control, frame->control_read, sizeof number);
    if (bytes) {
        memcpy(&number, bytes, sizeof number);
        frame->control_read += sizeof number;
    }
    return number;
}

uint64_t frame_take_below(struct frame *frame, uint64_t limit)
{
    uint64_t number = frame_take(frame);
    return number < limit ? number : frame_fail(frame, "a number is out of range");
}

size_t frame_take_count(struct frame *frame)
{
    return (size_t)frame_take_below(frame,
                                    (frame->control.size - frame->control_read) / sizeof(uint64_t));
}

const char *frame_take_bytes(struct frame *frame, size_t *size)
{
    *size = (size_t)frame_take_below(frame, frame->control.size);
    const char *bytes = take(frame, &frame->control, frame->control_read, *size + 1);
    if (!bytes || bytes[*size] != '\0') {
        *size = frame_fail(frame, "a text has no end");
        return "";
    }
    frame->control_read += *size + 1;
    return bytes;
}

const char *frame_take_text(struct frame *frame)
{
    return frame_take_bytes(frame, &(size_t){0});
}

void frame_take_large(struct frame *frame, struct buffer *empty)
{
    ASSERT(empty->size == 0);
    if (!frame_take_below(frame, 2)) {
        size_t size;
        const char *bytes = frame_take_bytes(frame, &size);
        append(frame, empty, bytes, size);
        return;
    }
    const struct segment *segment = (const void *)take(
        frame, &frame->segments, frame->segments_read * sizeof *segment, sizeof *segment);
    if (segment) {
        frame->segments_read++;
        *empty =
            (struct buffer){segment->bytes, segment->size, segment->size + SEGMENT_SLACK, true};
    }
}

int frame_take_descriptor(struct frame *frame)
{
    const int *descriptor = (const void *)take(frame, &frame->descriptors,
                                               frame->descriptors_read * sizeof(int), sizeof(int));
    frame->descriptors_read += descriptor != NULL;
    return descriptor ? *descriptor : -1;
}

/* ---- The socket ---- */

enum { LOOK_MILLISECONDS = 5, SLOW_LOOK_MILLISECONDS = 100 };

/* It is followed by the control bytes, and then by the size and bytes of each segment. */
struct header {
    uint64_t control_size;
    uint32_t segments;
    uint32_t descriptors : 8, attempt : 24;
};

union ancillary {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(MOST_DESCRIPTORS * sizeof(int))];
};

static enum link_status await(struct link *link, short event)
{
    for (;;) {
        struct pollfd watched[] = {{link->socket, event}, {link->process, POLLIN}};
        bool is_timed = link->may_wait || link->deadline != FOREVER;
        poll(watched, 2,
             is_timed              ? LOOK_MILLISECONDS
             : link->while_waiting ? SLOW_LOOK_MILLISECONDS
                                   : -1);
        if (watched[0].revents) {
            return LINK_OK;
        }
        if (link->while_waiting) {
            link->while_waiting();
        }
        if (watched[1]
                .revents) { /* what it sent last may have come after the socket was looked at */
            return poll(watched, 1, 0) > 0 ? LINK_OK : LINK_CLOSED;
        }
        if (is_timed &&
            (clock_now() >= link->deadline || (link->may_wait && !link->may_wait(link)))) {
            return LINK_GAVE_UP;
        }
    }
}

static enum link_status send_all(struct link *link, struct msghdr *message)
{
    enum link_status status = LINK_OK;
    while (message->msg_iovlen > 0 && status == LINK_OK) {
        ssize_t count = sendmsg(link->socket, message, MSG_NOSIGNAL);
        if (count < 0) {
            status = errno == EINTR    ? LINK_OK
                     : errno == EAGAIN ? await(link, POLLOUT)
                                       : LINK_CLOSED;
            continue;
        }
        message->msg_control = NULL;
        message->msg_controllen = 0;
        size_t done = (size_t)count;
        for (; message->msg_iovlen > 0 && done >= message->msg_iov->iov_len;
             message->msg_iovlen--) {
            done -= message->msg_iov++->iov_len;
        }
        if (done > 0) {
            *message->msg_iov = (struct iovec){(char *)message->msg_iov->iov_base + done,
                                               message->msg_iov->iov_len - done};
        }
    }
    return status == LINK_CLOSED ? LINK_UNREAD : status;
}

enum link_status link_send(struct link *link, struct frame *frame)
{
    if (frame->problem) {
        return LINK_BROKEN;
    }
    const struct segment *segments = (const void *)frame->segments.data;
    struct header header = {
        frame->control.size, (uint32_t)(frame->segments.size / sizeof *segments),
        (frame->descriptors.size / sizeof(int)) & 0xFF, link->attempt & 0xFFFFFF};
    struct iovec parts[] = {{&header, sizeof header}, {frame->control.data, frame->control.size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    union ancillary ancillary;
    if (header.descriptors > 0) {
        message.msg_control = memset(&ancillary, 0, sizeof ancillary);
        message.msg_controllen = (socklen_t)CMSG_SPACE(frame->descriptors.size);
        ancillary.aligned =
            (struct cmsghdr){.cmsg_len = (socklen_t)CMSG_LEN(frame->descriptors.size),
                             .cmsg_level = SOL_SOCKET,
                             .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&ancillary.aligned), frame->descriptors.data, frame->descriptors.size);
    }
    enum link_status status = send_all(link, &message);
    for (size_t i = 0; i < header.segments && status == LINK_OK; i++) {
        uint64_t size = segments[i].size;
        parts[0] = (struct iovec){&size, sizeof size};
        parts[1] = (struct iovec){segments[i].bytes, segments[i].size};
        status = send_all(link, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2});
    }
    return status;
}

static void keep_descriptors(struct link *link, struct msghdr *message)
{
    const struct cmsghdr *part = CMSG_FIRSTHDR(message);
    size_t count =
        part && part->cmsg_type == SCM_RIGHTS ? (part->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    for (size_t i = 0; i < count; i++) {
        int received;
        memcpy(&received, CMSG_DATA(part) + i * sizeof received, sizeof received);
        int kept = buffer_reserve(&link->descriptors, sizeof kept)
                       ? fcntl(received, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)
                       : -1;
        buffer_append(&link->descriptors, &kept, kept >= 0 ? sizeof kept : 0);
        close(received);
    }
}

static enum link_status receive_some(struct link *link, char *bytes, size_t *size)
{
    /* The other side often answers in less time than sleeping and waking would take. */
    struct spinner spinner = spinner_that_yields(link->deadline);
    for (;;) {
        bool spins = !link->never_spins && *size <= sizeof link->ahead && spinner_step(&spinner);
        enum link_status status = spins ? LINK_OK : await(link, POLLIN);
        if (status != LINK_OK) {
            return status;
        }
        union ancillary ancillary;
        struct msghdr message = {.msg_iov = &(struct iovec){bytes, *size},
                                 .msg_iovlen = 1,
                                 .msg_control = link->takes_descriptors ? &ancillary : NULL,
                                 .msg_controllen = link->takes_descriptors ? sizeof ancillary : 0};
        ssize_t count = recvmsg(link->socket, &message, 0);
        if (count > 0) {
            keep_descriptors(link, &message);
            *size = (size_t)count;
            return LINK_OK;
        }
        if (count == 0 || (errno != EINTR && errno != EAGAIN)) {
            return count < 0 && errno == ECONNRESET ? LINK_UNREAD : LINK_CLOSED;
        }
    }
}

enum link_status link_read(struct link *link, void *bytes, size_t size)
{
    for (size_t done = 0, part; done < size; done += part) {
        part = size - done;
        bool is_direct = link->first == link->last && part >= sizeof link->ahead;
        enum link_status status = LINK_OK;
        if (is_direct) {
            status = receive_some(link, (char *)bytes + done, &part);
        } else if (link->first == link->last) {
            size_t count = sizeof link->ahead;
            status = receive_some(link, link->ahead, &count);
            link->first = 0;
            link->last = status == LINK_OK ? count : 0;
        }
        if (status != LINK_OK) {
            return status;
        }
        if (!is_direct) {
            part = part < link->last - link->first ? part : link->last - link->first;
            memcpy((char *)bytes + done, link->ahead + link->first, part);
            link->first += part;
        }
    }
    return LINK_OK;
}

static bool spend(struct frame *frame, size_t *allowance, uint64_t size)
{
    if (size > *allowance) {
        return frame_fail(frame, "a message is larger than the limit");
    }
    *allowance -= (size_t)size;
    return true;
}

static enum link_status receive_segment(struct link *link, struct frame *frame, size_t *allowance)
{
    uint64_t size;
    enum link_status status = link_read(link, &size, sizeof size);
    if (status != LINK_OK || !spend(frame, allowance, size) ||
        !spend(frame, allowance, SEGMENT_SLACK)) {
        return status == LINK_OK ? LINK_BROKEN : status;
    }
    struct segment segment = {NULL, (size_t)size};
    if (!buffer_reserve(&frame->segments, sizeof segment) ||
        !(segment.bytes = malloc(segment.size + SEGMENT_SLACK))) {
        frame_fail(frame, frame_ran_out_of_memory);
        return LINK_BROKEN;
    }
    buffer_append(&frame->segments, &segment, sizeof segment);
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): room was reserved, so the frame has the bytes
    return link_read(link, segment.bytes, segment.size);
}

enum link_status link_receive(struct link *link, struct frame *frame)
{
    struct header header;
    size_t allowance = link->most_bytes;
    enum link_status status = link_read(link, &header, sizeof header);
    frame->is_received = true;
    if (status != LINK_OK) {
        return status;
    }
    if (link->echoes_attempt) {
        link->attempt = header.attempt;
    }
    /* They come with a frame's first byte, and no frame with any is sent before the last is
     * answered. */
    if (header.descriptors > 0) {
        frame->descriptors = link->descriptors;
        link->descriptors = (struct buffer){0};
    }
    if (frame->descriptors.size != header.descriptors * sizeof(int)) {
        frame_fail(frame, "a moved file was lost: too many files are open");
    }
    if (frame->problem || !spend(frame, &allowance, header.control_size) ||
        !(header.attempt == link->attempt || frame_fail(frame, "a message is of another task")) ||
        !(buffer_reserve(&frame->control, (size_t)header.control_size) ||
          frame_fail(frame, frame_ran_out_of_memory))) {
        return LINK_BROKEN;
    }
    frame->control.size = (size_t)header.control_size;
    status = link_read(link, frame->control.data, frame->control.size);
    for (uint32_t i = 0; i < header.segments && status == LINK_OK; i++) {
        status = receive_segment(link, frame, &allowance);
    }
    return status;
}

void link_close(struct link *link)
{
    for (size_t i = 0; i < link->descriptors.size / sizeof(int); i++) {
        close(((int *)link->descriptors.data)[i]);
    }
    buffer_free(&link->descriptors);
    close(link->socket);
    if (link->process >= 0) {
        close(link->process);
    }
}
