#include "state/profile.h"

#include "os/forks.h"
#include "os/hash_table.h"
#include "os/list.h"
#include "os/text.h"
#include "state/guard.h"
#include "transfer/error.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/time.h>

enum { MOST_FRAMES = 100, MOST_STACKS = 100000 };

struct stack {
    struct hash_node node;
    uint64_t count;
    char frames[];
};

static struct hash_table stacks; /* under LOCK_PROFILE */
static bool (*sample_outside_tasks)(void);
static atomic_uint samples_without_lua;
static atomic_uint samples_unrecorded; /* the sum of all threads' `samples_due` */
static atomic_uint seen_by_nobody, *_Atomic seen_from_outside = &seen_by_nobody;

static void handle(int signal_number)
{
    (void)signal_number;
    int saved_errno = errno;
    if (guard_current ? guard_borrow_hook() : sample_outside_tasks && sample_outside_tasks()) {
        thread_current->samples_due++;
        samples_unrecorded++;
        *seen_from_outside = samples_unrecorded;
    } else {
        samples_without_lua++;
    }
    errno = saved_errno;
}

static void set_timer(suseconds_t period)
{
    setitimer(ITIMER_PROF, &(struct itimerval){{0, period}, {0, period}}, NULL);
}

void profile_start(bool (*outside_tasks)(void))
{
    sample_outside_tasks = outside_tasks;
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = handle, .sa_flags = SA_RESTART}, NULL);
    set_timer(1000000 / SAMPLES_PER_SECOND);
}

void profile_show_unrecorded(atomic_uint *count)
{
    seen_from_outside = count;
}

static void add(const char *frames, size_t size, uint64_t count)
{
    struct key key = key_of(0, frames, size);
    global_lock(LOCK_PROFILE);
    struct hash_node *node = hash_table_find(&stacks, &key);
    struct stack *stack = node                         ? CONTAINER_OF(node, struct stack, node)
                          : stacks.count < MOST_STACKS ? calloc(1, sizeof *stack + size + 1)
                                                       : NULL;
    if (stack && !node) {
        stack->node.key = key;
        stack->node.key.bytes = memcpy(stack->frames, frames, size);
        hash_table_add(&stacks, &stack->node);
    }
    if (stack) {
        stack->count += count;
    }
    global_unlock(LOCK_PROFILE);
}

/* A name must hold neither of the format's separators. */
static void put_name(struct buffer *text, const char *name)
{
    struct label label = label_of(name);
    for (char *separator; (separator = strchr(label.text, ';'));) {
        *separator = ',';
    }
    buffer_append(text, label.text, strlen(label.text));
}

static void put_frame(struct buffer *text, const lua_Debug *frame)
{
    buffer_append(text, ";", 1);
    put_name(text, frame->name ? frame->name : *frame->what == 'm' ? "main chunk" : "function");
    buffer_append(text, " (", 2);
    put_name(text, *frame->what == 'C' ? "C" : frame->short_src);
    buffer_format(text, frame->linedefined > 0 ? ":%d)" : ")", frame->linedefined);
}

unsigned profile_take_due(struct thread *thread)
{
    unsigned count = thread->samples_due ? atomic_exchange(&thread->samples_due, 0) : 0;
    if (count > 0) {
        samples_unrecorded -= count;
        *seen_from_outside = samples_unrecorded;
    }
    return count;
}

/* A traceback has the innermost frame first. */
void profile_record_unreturned(const char *root, const char *traceback, unsigned count)
{
    struct buffer text = {0};
    put_name(&text, root);
    for (const char *end = traceback + strlen(traceback), *start = end; start > traceback;
         start--) {
        if (start[-1] == '\t') {
            char frame[FRAME_SIZE];
            snprintf(frame, sizeof frame, "%.*s", (int)(end - start), start);
            buffer_append(&text, ";", 1);
            put_name(&text, frame);
            end = start - 2;
        }
    }
    if (count > 0 && !text.failed) {
        add(text.data, text.size, count);
    }
    buffer_free(&text);
}

void profile_stop(void)
{
    set_timer(0);
    profile_record_unreturned("C calls that have not returned", "",
                              atomic_exchange(&samples_unrecorded, 0));
}

void profile_record(lua_State *L, const char *root)
{
    unsigned count = profile_take_due(thread_self());
    if (count == 0) {
        return;
    }
    char storage[2048];
    struct buffer text = BUFFER_OVER(storage);
    lua_Debug frame;
    int depth = 0;
    while (depth < MOST_FRAMES && lua_getstack(L, depth, &frame)) {
        depth++;
    }
    put_name(&text, root);
    while (depth-- > 0 && lua_getstack(L, depth, &frame) && lua_getinfo(L, "Sn", &frame)) {
        if (error_frame_is_shown(L, depth, &frame)) {
            put_frame(&text, &frame);
        }
    }
    add(text.data, text.size, count);
    buffer_free(&text);
}

void profile_take_lines(struct buffer *text)
{
    unsigned outside = atomic_exchange(&samples_without_lua, 0);
    if (outside > 0) {
        buffer_format(text, "tidepool's own work %u\n", outside);
    }
    global_lock(LOCK_PROFILE);
    for (struct hash_node *node = hash_table_next(&stacks, NULL), *next; node; node = next) {
        struct stack *stack = CONTAINER_OF(node, struct stack, node);
        next = hash_table_next(&stacks, node);
        buffer_format(text, "%s %" PRIu64 "\n", stack->frames, stack->count);
        free(stack);
    }
    hash_table_free(&stacks);
    stacks = (struct hash_table){0};
    global_unlock(LOCK_PROFILE);
}

void profile_add_lines(const char *text)
{
    for (const char *end; (end = strchr(text, '\n')); text = end + 1) {
        const char *space = end;
        while (space > text && *space != ' ') {
            space--;
        }
        add(text, (size_t)(space - text), strtoull(space, NULL, 10));
    }
}
