#include "os/console.h"

#include "os/buffer.h"
#include "os/forks.h"

#include <errno.h>
#include <stdatomic.h>
#include <unistd.h>

static atomic_bool has_bar;

/* Under LOCK_CONSOLE. */
static char bar_text[256];
static bool is_mid_line; /* the bar waits until the text's line is ended */

static void draw_bar(void)
{
    if (has_bar && !is_mid_line) {
        fprintf(stderr, "\r%s\33[K", bar_text);
    }
}

size_t write_checked(FILE *stream, const char *text, size_t size)
{
    errno = 0;
    size_t written = fwrite(text, 1, size, stream);
    return written == size && errno && ferror(stream) ? 0 : written;
}

bool console_write(FILE *stream, const char *text, size_t size)
{
    if (!atomic_load_explicit(&has_bar, memory_order_relaxed) || size == 0 ||
        !isatty(fileno(stream))) {
        return write_checked(stream, text, size) == size;
    }
    global_lock(LOCK_CONSOLE);
    if (has_bar && !is_mid_line) {
        fputs("\r\33[K", stderr);
    }
    bool written = fwrite(text, 1, size, stream) == size && fflush(stream) == 0;
    int error = errno;
    is_mid_line = text[size - 1] != '\n';
    draw_bar();
    global_unlock(LOCK_CONSOLE);
    errno = error;
    return written;
}

void console_warn(const char *message)
{
    char storage[512];
    struct buffer line = BUFFER_OVER(storage);
    buffer_format(&line, "tidepool: %s\n", message);
    console_write(stderr, line.data, line.size);
    buffer_free(&line);
}

void console_set_bar(const char *bar)
{
    global_lock(LOCK_CONSOLE);
    if (bar) {
        snprintf(bar_text, sizeof bar_text, "%s", bar);
        is_mid_line &= has_bar;
    } else if (has_bar && !is_mid_line) {
        fputs("\n", stderr);
    }
    has_bar = bar != NULL;
    draw_bar();
    global_unlock(LOCK_CONSOLE);
}
