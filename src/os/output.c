#include "os/output.h"

#include "os/append.h"
#include "os/clock.h"
#include "os/console.h"
#include "os/forks.h"
#include "os/held_text.h"
#include "os/refcount.h"

#include <errno.h>
#include <stdlib.h>

#define EVERY_ITEM INT64_MAX

struct output_order {
    atomic_uint references;
    enum ordering ordering;
    unsigned generation;
    uint64_t serial;
    struct output *outer; /* of the item that made the map; a reference, or NULL */
    int64_t outer_item;
    atomic_bool has_held; /* until then, no runner needs the lock */
    atomic_int error;
    const struct sink *_Atomic failed_sink; /* only compared */
    struct text_store store;

    struct lock files_lock;         /* taken last */
    struct buffer files;            /* references to those that it has written to */
    struct sink *_Atomic last_file; /* one of them, which spares the lock */

    char apart[CACHE_LINE];
    _Atomic int64_t turn;
    struct lock lock;    /* guards the rest */
    struct list outputs; /* by item, each with a reference */
    void (*notify)(void *data);
    void *data;
    bool wants_notice;
};

struct output {
    atomic_uint references;
    atomic_bool is_finished;
    bool has_ended; /* under the order's lock, as is `link` */
    struct list link;
    struct output_order *order; /* a reference */
    int64_t first_item;

    struct lock lock; /* guards the rest */
    int64_t released; /* the last item that need not wait */
    struct list held;
    bool (*has_unread)(void *source);
    void *source;
};

struct sink stdout_sink;
THREAD_LOCAL struct writer *writer_current;

/* All are set before any thread starts. */
static void (*on_broken_pipe)(void);
static struct output *root;
static int (*forward)(const struct text *text);
static bool (*can_forward)(void);

static atomic_bool forwards_stdout;
static _Atomic uint64_t orders_made;

void output_on_broken_pipe(void (*action)(void))
{
    on_broken_pipe = action;
}

void output_note_broken_pipe(void)
{
    if (on_broken_pipe) {
        on_broken_pipe();
    }
}

const char *write_problem(int error)
{
    return error == SINK_CLOSED ? "it has been closed: wait for the tasks that write to it first"
                                : strerror(error);
}

static struct output *current_output(void)
{
    return writer_current && writer_current->output ? writer_current->output : root;
}

/* ---- Sinks ---- */

struct sink *sink_create(FILE *file)
{
    struct sink *sink = calloc(1, sizeof *sink);
    if (sink) {
        const struct output *output = current_output();
        *sink = (struct sink){1, file && output ? output->order->serial : 0, !file, .file = file};
    }
    return sink;
}

void sink_retain(void *sink)
{
    if (sink != &stdout_sink) {
        refcount_add(&((struct sink *)sink)->references);
    }
}

void sink_release(void *object)
{
    struct sink *sink = object;
    if (sink && sink != &stdout_sink && refcount_drop(&sink->references)) {
        if (sink->owns_file) {
            append_close(sink->file);
        }
        free(sink);
    }
}

int sink_disown(struct sink *sink, bool hands_over)
{
    lock_acquire(&sink->lock);
    int error = sink->error;
    sink->owns_file = hands_over;
    sink->file = hands_over ? sink->file : NULL;
    lock_release(&sink->lock);
    sink_release(sink);
    return error;
}

static int write_to_sink(const struct text *text)
{
    struct sink *sink = text->sink;
    if (sink == &stdout_sink) {
        bool is_written = console_write(stdout, text->bytes, text->size) &&
                          (!text->flushes || fflush(stdout) == 0);
        int error = is_written ? 0 : errno;
        if (error == EPIPE) {
            output_note_broken_pipe();
        }
        return error;
    }
    lock_acquire(&sink->lock);
    int error = !sink->file ? SINK_CLOSED
                : append_write(sink->file, text->bytes, text->size) < text->size ||
                        (text->flushes && fflush(sink->file) != 0)
                    ? errno
                    : 0;
    sink->error = sink->error ? sink->error : error;
    lock_release(&sink->lock);
    return error;
}

/* ---- Passing text on ---- */

static int note_error(struct output_order *order, int error)
{
    if (error) {
        atomic_compare_exchange_strong(&order->error, &(int){0}, error);
    }
    return error;
}

static int write_to_output(struct output *output, struct text *text);

/* False if it cannot be kept for the flush at the map's end. */
static bool note_file(struct output_order *order, struct sink *file)
{
    lock_acquire(&order->files_lock);
    struct sink **files = (struct sink **)order->files.data;
    bool is_kept = false;
    for (size_t i = 0; i < order->files.size / sizeof(struct sink *) && !is_kept; i++) {
        is_kept = files[i] == file;
    }
    if (!is_kept && (is_kept = buffer_reserve(&order->files, sizeof(struct sink *)))) {
        sink_retain(file);
        buffer_append(&order->files, &file, sizeof(struct sink *));
    }
    order->last_file = is_kept ? file : NULL;
    lock_release(&order->files_lock);
    return is_kept;
}

static int pass_on(struct output_order *order, struct text text)
{
    if (text.sink != order->last_file) {
        text.flushes |= !note_file(order, text.sink);
    }
    text.item = order->outer_item;
    int error = note_error(order, write_to_output(order->outer, &text));
    if (error && error == order->error) {
        order->failed_sink = text.sink;
    }
    return error;
}

/* A flush serves all the text that is released together. */
struct releasing {
    struct output_order *order;
    bool flushes_stdout;
};

static void pass_on_held(void *data, const struct text *held)
{
    struct releasing *releasing = data;
    struct text text = *held;
    releasing->flushes_stdout |= text.sink == &stdout_sink && text.flushes;
    text.flushes &= text.sink != &stdout_sink;
    pass_on(releasing->order, text);
}

/* True if text is left. */
static bool release_up_to(struct output *output, int64_t item, struct releasing *releasing)
{
    lock_acquire(&output->lock);
    note_error(output->order,
               held_release(&output->held, &output->order->store, item, pass_on_held, releasing));
    output->released = item;
    bool holds = !list_empty(&output->held);
    lock_release(&output->lock);
    return holds;
}

static void take_out(struct output *output)
{
    list_remove(&output->link);
    output_release(output);
}

static struct output *output_at(struct output_order *order, struct list *link)
{
    return link == &order->outputs ? NULL : CONTAINER_OF(link, struct output, link);
}

static bool is_past(struct output_order *order, struct output *output)
{
    const struct output *next = output_at(order, output->link.next);
    return order->turn == EVERY_ITEM ||
           (order->ordering == BY_TURN ? next && next->first_item <= order->turn
                                       : output->is_finished);
}

/* Passes on what need wait no longer. The caller has a reference to the order. */
static void advance(struct output_order *order)
{
    ASSERT_HELD(&order->lock);
    struct releasing releasing = {order};
    struct output *output;
    // NOLINTNEXTLINE(clang-analyzer-unix.Malloc): take_out unlinks what it frees
    while ((output = output_at(order, order->outputs.next)) && is_past(order, output)) {
        release_up_to(output, EVERY_ITEM, &releasing);
        take_out(output);
    }
    if (output) {
        release_up_to(output, order->ordering == BY_TURN ? order->turn : EVERY_ITEM, &releasing);
    }
    if (releasing.flushes_stdout) {
        pass_on(order, (struct text){&stdout_sink, "", .flushes = true});
    }
}

static void lock_and_advance(struct output_order *order)
{
    lock_acquire(&order->lock);
    advance(order);
    if (order->wants_notice) {
        order->wants_notice = false;
        order->notify(order->data);
    }
    lock_release(&order->lock);
}

static void forward_held(void *error, const struct text *text)
{
    int own = forward(text);
    *(int *)error = own ? own : *(int *)error;
}

/* The lock is not held across a request, which may wait for as long as the file does. */
static int write_to_root(const struct text *text)
{
    struct output_order *order = root->order;
    bool is_forwarded = can_forward();
    int error = 0;
    if (!is_forwarded || order->has_held) {
        struct list earlier;
        list_init(&earlier);
        lock_acquire(&root->lock);
        order->has_held = !is_forwarded;
        if (is_forwarded) {
            list_splice(&earlier, &root->held);
        } else {
            error = held_append(&root->held, &order->store, text);
        }
        lock_release(&root->lock);
        held_release(&earlier, &order->store, EVERY_ITEM, forward_held, &error);
    }
    return is_forwarded && !error ? forward(text) : error;
}

static int write_to_output(struct output *output, struct text *text)
{
    if (!output || output->order->serial == text->sink->owners_order ||
        is_from_before_fork(output->order->generation)) {
        return write_to_sink(text);
    }
    if (output == root) {
        bool is_own = text->sink == &stdout_sink ? !forwards_stdout : !text->sink->is_remote;
        return is_own ? write_to_sink(text) : write_to_root(text);
    }
    struct output_order *order = output->order;
    text->item = order->ordering == BY_TURN ? text->item : 0;
    lock_acquire(&output->lock);
    bool waits = text->item > output->released;
    bool is_first = waits && list_empty(&output->held);
    int error = waits ? note_error(order, held_append(&output->held, &order->store, text))
                      : pass_on(order, *text);
    lock_release(&output->lock);
    if (is_first) {
        order->has_held = true;
        lock_and_advance(order);
    }
    return error || order->failed_sink != text->sink ? error : order->error;
}

/* ---- Writers ---- */

struct begun_line {
    struct begun_line *next;
    struct sink *sink; /* a reference */
    struct buffer text;
};

int writer_end_lines(struct writer *writer)
{
    struct output *output = writer->output ? writer->output : root;
    int error = 0;
    for (struct begun_line *line; (line = writer->lines); free(line)) {
        struct text text = {line->sink, line->text.data, line->text.size, writer->item};
        int own = text.size > 0 ? write_to_output(output, &text) : 0;
        error = error ? error : own;
        writer->lines = line->next;
        sink_release(line->sink);
        buffer_free(&line->text);
    }
    return output && output != root ? 0 : error; /* a map reports its own */
}

/* NULL when out of memory. */
static struct buffer *line_for(struct writer *writer, struct sink *sink)
{
    struct begun_line *line = writer->lines;
    while (line && line->sink != sink) {
        line = line->next;
    }
    if (!line && (line = malloc(sizeof *line))) {
        *line = (struct begun_line){writer->lines, sink};
        sink_retain(sink);
        writer->lines = line;
    }
    return line ? &line->text : NULL;
}

void writer_hand_over(void)
{
    struct writer *writer = writer_current;
    int error = writer && writer->lines ? writer_end_lines(writer) : 0;
    if (error) {
        writer->unreported = error;
    }
}

static bool writes_whole_lines(const struct writer *writer, const struct sink *sink)
{
    const struct output *output = writer->output;
    return output && output != root ? output->order->ordering == AS_WRITTEN
                                    : !root && sink != &stdout_sink;
}

int sink_write(struct sink *sink, const char *bytes, size_t size, bool flushes)
{
    struct writer *writer = writer_current;
    struct text text = {sink, bytes, size, writer ? writer->item : 0,
                        flushes || sink->always_flush};
    if (!writer || !writes_whole_lines(writer, sink)) {
        return write_to_output(current_output(), &text);
    }
    struct buffer *line = line_for(writer, sink);
    if (!line) {
        return ENOMEM;
    }
    size_t whole = size;
    while (whole > 0 && bytes[whole - 1] != '\n' && !flushes &&
           line->size + size < LONGEST_WHOLE_LINE) {
        whole--;
    }
    if (!buffer_reserve(line, line->size > 0 ? size : size - whole)) {
        line->failed = false;
        return ENOMEM;
    }
    int error = 0;
    if (whole > 0 || flushes) {
        buffer_append(line, bytes, line->size > 0 ? whole : 0);
        text.bytes = line->size > 0 ? line->data : bytes;
        text.size = line->size > 0 ? line->size : whole;
        error = write_to_output(writer->output, &text);
        line->size = 0;
    }
    buffer_append(line, bytes + whole, size - whole);
    return error;
}

void writer_catch_up(bool waits)
{
    if (root && can_forward() && ((waits && forwards_stdout) || root->order->has_held)) {
        write_to_root(&(struct text){&stdout_sink, "", .flushes = true});
    }
}

/* ---- Orders ---- */

struct output_order *order_create(enum ordering ordering, void (*notify)(void *data), void *data)
{
    writer_hand_over();
    struct output_order *order = malloc(sizeof *order);
    if (order) {
        struct output *outer = output_retain(current_output());
        *order = (struct output_order){1,
                                       ordering,
                                       fork_generation(),
                                       ++orders_made,
                                       outer,
                                       writer_current ? writer_current->item : 0,
                                       .notify = notify,
                                       .data = data};
        list_init(&order->outputs);
    }
    return order;
}

/* A full disk shows only in a flush. */
static void let_go_of_files(struct output_order *order, bool flushes)
{
    lock_acquire(&order->files_lock);
    struct buffer list = order->files;
    order->files = (struct buffer){0};
    order->last_file = NULL;
    lock_release(&order->files_lock);
    struct sink **files = (struct sink **)list.data;
    for (size_t i = 0; i < list.size / sizeof(struct sink *); i++) {
        struct text flush = {files[i], "", 0, order->outer_item, true};
        int error = flushes ? write_to_output(order->outer, &flush) : 0;
        note_error(order, error == SINK_CLOSED ? 0 : error);
        sink_release(files[i]);
    }
    buffer_free(&list);
}

void order_release(struct output_order *order)
{
    if (order && refcount_drop(&order->references)) {
        if (!is_from_before_fork(order->generation)) {
            let_go_of_files(order, false);
        }
        output_release(order->outer);
        text_store_free(&order->store);
        free(order);
    }
}

int order_error(const struct output_order *order)
{
    return atomic_load_explicit(&order->error, memory_order_relaxed);
}

static bool has_unread_text(struct output_order *order)
{
    bool found = false;
    lock_acquire(&order->lock);
    LIST_EACH(link, &order->outputs) {
        struct output *output = output_at(order, link);
        lock_acquire(&output->lock);
        found |= output->source && output->has_unread(output->source);
        lock_release(&output->lock);
    }
    lock_release(&order->lock);
    return found;
}

int order_finish(struct output_order *order)
{
    if (is_from_before_fork(order->generation) || order->turn == EVERY_ITEM) {
        return 0;
    }
    for (int waits = 0; waits < 1000 && has_unread_text(order); waits++) {
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
    }
    lock_acquire(&order->lock);
    order->wants_notice = false;
    order->turn = EVERY_ITEM;
    advance(order);
    lock_release(&order->lock);
    let_go_of_files(order, true);
    writer_catch_up(false);
    return order->error;
}

int64_t order_find_delay(struct output_order *order, bool wants_notice)
{
    bool holds = false;
    if (is_from_before_fork(order->generation)) {
        return 0;
    }
    lock_acquire(&order->lock);
    const struct output *first = output_at(order, order->outputs.next);
    for (struct output *output = (struct output *)first; order->has_held && output && !holds;
         output = output_at(order, output->link.next)) {
        lock_acquire(&output->lock);
        holds = !list_empty(&output->held);
        lock_release(&output->lock);
    }
    int64_t item = !holds ? 0 : order->ordering == BY_TURN ? order->turn : first->first_item;
    order->wants_notice = wants_notice && !holds;
    lock_release(&order->lock);
    return item;
}

void order_give_turn(struct output_order *order, int64_t item)
{
    order->turn = item;
    if (order->has_held) {
        lock_and_advance(order);
    }
}

/* ---- Outputs ---- */

struct output *output_create(struct output_order *order, int64_t item)
{
    struct output *output = malloc(sizeof *output);
    if (!output) {
        return NULL;
    }
    *output = (struct output){2, .order = order, .first_item = item,
                              .released = order->ordering == AS_WRITTEN ? EVERY_ITEM : -1};
    list_init(&output->held);
    refcount_add(&order->references);
    lock_acquire(&order->lock);
    struct list *before = order->outputs.previous;
    while (before != &order->outputs && output_at(order, before)->first_item > item) {
        before = before->previous;
    }
    list_prepend(before, &output->link);
    lock_release(&order->lock);
    return output;
}

struct output *output_create_root(int (*forwarder)(const struct text *text), bool (*can)(void))
{
    struct output_order *order = order_create(BY_ITEM, NULL, NULL);
    forward = forwarder;
    can_forward = can;
    return root = order ? output_create(order, 0) : NULL;
}

void output_forward_stdout(bool forwards)
{
    forwards_stdout = forwards;
}

struct output *output_retain(struct output *output)
{
    if (output) {
        refcount_add(&output->references);
    }
    return output;
}

void output_release(struct output *output)
{
    if (output && refcount_drop(&output->references)) {
        order_release(output->order);
        free(output);
    }
}

void output_set_source(struct output *output, bool (*has_unread)(void *source), void *source)
{
    lock_acquire(&output->lock);
    output->has_unread = has_unread;
    output->source = source;
    lock_release(&output->lock);
}

void output_finish(struct output *output)
{
    output->is_finished = true;
    if (output->order->has_held && output->order->ordering == BY_ITEM) {
        lock_and_advance(output->order);
    }
}

/* Takes `later` out, unless it has text and there is no `earlier` to take that over. */
static struct output *join(struct output *earlier, struct output *later)
{
    lock_acquire(&later->lock);
    bool is_kept = !earlier && !list_empty(&later->held);
    struct list text;
    list_init(&text);
    if (!is_kept) {
        list_splice(&text, &later->held);
        later->released = EVERY_ITEM;
    }
    lock_release(&later->lock);
    if (earlier && !list_empty(&text)) {
        lock_acquire(&earlier->lock);
        note_error(earlier->order, held_join(&earlier->held, &earlier->order->store, &text));
        lock_release(&earlier->lock);
    }
    if (!is_kept) {
        take_out(later);
    }
    return is_kept ? later : earlier;
}

static struct output *ended_at(struct output_order *order, struct list *link)
{
    struct output *output = output_at(order, link);
    return output && output->has_ended ? output : NULL;
}

/* Neighbours that have ended become one, so that what waits takes no memory for each item. */
void output_end(struct output *output)
{
    struct output_order *order = output->order;
    if (is_from_before_fork(order->generation)) {
        return;
    }
    lock_acquire(&order->lock);
    output->is_finished = output->has_ended = true;
    if (!list_empty(&output->link)) {
        struct output *next = ended_at(order, output->link.next);
        struct output *run = join(ended_at(order, output->link.previous), output);
        if (run && next) {
            join(run, next);
        }
    }
    if (order->has_held) {
        advance(order);
    }
    lock_release(&order->lock);
}
