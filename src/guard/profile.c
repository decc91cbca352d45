#include "guard/profile.h"

#include "base/hash_table.h"
#include "base/list.h"
#include "base/process.h"
#include "base/text.h"
#include "guard/guard.h"
#include "value/error.h"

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
static THREAD_LOCAL atomic_uint samples_due;

static void handle(int signal_number)
{
    (void)signal_number;
    int saved_errno = errno;
    if (guard_current ? guard_borrow_hook() : sample_outside_tasks && sample_outside_tasks()) {
        samples_due++;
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

void profile_stop(void)
{
    set_timer(0);
}

static void add(const char *frames, size_t size, uint64_t count)
{
    struct key key = key_of(0, frames, size);
    process_lock(LOCK_PROFILE);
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
    process_unlock(LOCK_PROFILE);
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

void profile_record(lua_State *L, const char *root)
{
    unsigned count = samples_due ? atomic_exchange(&samples_due, 0) : 0;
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
        if (!is_built_in(frame.source) && (*frame.what != 'C' || frame.name)) {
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
    process_lock(LOCK_PROFILE);
    for (struct hash_node *node = hash_table_next(&stacks, NULL), *next; node; node = next) {
        struct stack *stack = CONTAINER_OF(node, struct stack, node);
        next = hash_table_next(&stacks, node);
        buffer_format(text, "%s %" PRIu64 "\n", stack->frames, stack->count);
        free(stack);
    }
    hash_table_free(&stacks);
    stacks = (struct hash_table){0};
    process_unlock(LOCK_PROFILE);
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
