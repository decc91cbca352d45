#include "state/look.h"

#include "transfer/error.h"

#include <stdlib.h>

enum { WAITING_SIZE = 256, MOST_READS = 20 };

void hook_borrow(struct borrowed_hook *borrowed, lua_State *L, lua_Hook hook)
{
    bool is_taken =
        borrowed->owner && borrowed->owner != L; /* by a coroutine that has just yielded */
    int mask = lua_gethookmask(L); /* 0 with a hook, if a signal came inside lua_sethook */
    if (mask && (lua_gethook(L) == hook || is_taken)) {
        return;
    }
    if (mask && lua_gethook(L)) {
        *borrowed = (struct borrowed_hook){L, lua_gethook(L), mask, lua_gethookcount(L)};
    } else if (!is_taken) {
        borrowed->owner = NULL;
    }
    lua_sethook(L, hook, mask | LUA_MASKCOUNT | LUA_MASKRET, 1);
}

bool hook_borrow_to_look(struct borrowed_hook *borrowed, lua_State *L, lua_Hook hook)
{
    if (lua_gethook(L) && lua_gethook(L) != hook && lua_gethookmask(L) & LUA_MASKCOUNT) {
        return false;
    }
    hook_borrow(borrowed, L, hook);
    return true;
}

void hook_give_back(struct borrowed_hook *borrowed, lua_State *L)
{
    if (borrowed->owner == L) {
        borrowed->owner = NULL;
        lua_sethook(L, borrowed->function, borrowed->mask, borrowed->count);
    } else {
        lua_sethook(L, NULL, 0, 0);
    }
}

void hook_pass_on(const struct borrowed_hook *was, lua_State *L, lua_Debug *event)
{
    int kind = event->event == LUA_HOOKTAILCALL ? LUA_HOOKCALL : event->event;
    if (was->owner == L && kind != LUA_HOOKCOUNT && was->mask >> kind & 1) {
        was->function(L, event);
    }
}

/* The frames from `level` up, without tidepool's own. It allocates nothing in L, and if `text` has
 * TRACEBACK_SIZE bytes, nothing at all. */
static void look_write_traceback(lua_State *L, int level, struct buffer *text)
{
    lua_Debug frame;
    buffer_format(text, "stack traceback:");
    for (int last = level + MAX_FRAMES; lua_getstack(L, level, &frame); level++) {
        char line[FRAME_SIZE];
        if (level == last) {
            buffer_format(text, "\n\t...");
            return;
        }
        lua_getinfo(L, "Sln", &frame);
        error_describe_frame(L, level, &frame, line);
        if (text->capacity - text->size > strlen(line) + 8) {
            buffer_append(text, line, strlen(line));
        }
    }
}

struct sighting *sighting_create(const char *traceback, const char *waiting_for)
{
    struct sighting *sighting =
        malloc(sizeof *sighting + strlen(traceback) + strlen(waiting_for) + 2);
    if (sighting) {
        sighting->items_done = 0;
        sighting->waiting_for = stpcpy(sighting->traceback, traceback) + 1;
        stpcpy(sighting->waiting_for, waiting_for);
    }
    return sighting;
}

struct sighting *sighting_of(lua_State *L, const char *waiting_for)
{
    char storage[TRACEBACK_SIZE];
    struct buffer text = BUFFER_OVER(storage);
    look_write_traceback(L, 0, &text);
    return sighting_create(buffer_text(&text), waiting_for);
}

void look_answer(struct look *look, struct sighting *sighting)
{
    look->is_wanted = false;
    free(atomic_exchange(&look->sighting, sighting));
}

/* ---- From outside ---- */

struct subject subject_of(const struct thread *thread, lua_State *_Atomic const *running)
{
    struct subject subject = {running, thread, thread->number};
    subject.has_clock = platform_thread_clock(thread->id, &subject.clock);
    return subject;
}

bool subject_is_running(struct subject *subject)
{
    if (!subject->has_clock) {
        return true; /* nothing tells, and only a signal could get an answer */
    }
    int64_t before = subject->processor_time;
    subject->processor_time = subject->running ? clock_read(subject->clock) : 0;
    return platform_thread_is_runnable(subject->thread_number) ||
           (before && subject->processor_time - before > MILLISECOND / 2);
}

struct reading {
    const struct subject *subject;
    char traceback[TRACEBACK_SIZE], waiting_for[WAITING_SIZE];
};

/* The thread may wake at any moment, and then all that this follows may be gone. */
static bool read_unsafely(void *data)
{
    struct reading *reading = data;
    lua_State *L = *reading->subject->running;
    struct buffer text = BUFFER_OVER(reading->traceback);
    if (!L) {
        return false;
    }
    look_write_traceback(L, 0, &text);
    buffer_text(&text);
    thread_describe_wait(reading->subject->thread, reading->waiting_for,
                         sizeof reading->waiting_for);
    return true;
}

struct sighting *subject_read(const struct subject *subject, bool is_busy)
{
    struct reading readings[2] = {{subject}, {subject}};
    for (int i = 0; subject->running && subject->has_clock && i < (is_busy ? MOST_READS : 1); i++) {
        struct reading *reading = &readings[i % 2];
        int64_t before = clock_read(subject->clock);
        if (!platform_call_apart(read_unsafely, reading)) {
            *reading->traceback = '\0';
            continue;
        }
        /* C code that is busy leaves the Lua stack alone nearly all the time. */
        bool is_whole = is_busy ? strcmp(readings[0].traceback, readings[1].traceback) == 0
                                : before > 0 && clock_read(subject->clock) == before;
        if (is_whole) {
            return sighting_create(reading->traceback, reading->waiting_for);
        }
    }
    return NULL;
}
