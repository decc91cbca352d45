#include "os/append.h"

#include "os/console.h"
#include "os/forks.h"
#include "os/hash_table.h"
#include "os/list.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

struct line_buffer {
    struct hash_node node;
    FILE *file;
    char bytes[LONGEST_WHOLE_LINE]; /* most are never touched, and so take no memory */
};

static struct hash_table buffers; /* under LOCK_APPEND */

void append_by_lines(FILE *file)
{
    struct line_buffer *buffer = malloc(sizeof *buffer);
    setvbuf(file, buffer ? buffer->bytes : NULL, _IOLBF, buffer ? sizeof buffer->bytes : 0);
    if (buffer) {
        buffer->file = file;
        buffer->node.key = key_of(0, (const char *)&buffer->file, sizeof(FILE *));
        global_lock(LOCK_APPEND);
        hash_table_add(&buffers, &buffer->node);
        global_unlock(LOCK_APPEND);
    }
}

size_t append_write(FILE *file, const char *text, size_t size)
{
    int flags = size > LONGEST_WHOLE_LINE / 2 ? fcntl(fileno(file), F_GETFL) : -1;
    /* stdio would split it at the end of its buffer. */
    ssize_t done =
        flags >= 0 && flags & O_APPEND && fflush(file) == 0 ? write(fileno(file), text, size) : 0;
    size_t rest = size - (size_t)(done > 0 ? done : 0);
    return size - rest + write_checked(file, text + size - rest, rest);
}

int append_close(FILE *file)
{
    struct key key = key_of(0, (const char *)&file, sizeof(FILE *));
    global_lock(LOCK_APPEND);
    struct hash_node *node = hash_table_find(&buffers, &key);
    if (node) {
        hash_table_remove(&buffers, node);
    }
    global_unlock(LOCK_APPEND);
    int result = fclose(file);
    int error = errno;
    free(node ? CONTAINER_OF(node, struct line_buffer, node) : NULL);
    errno = error;
    return result;
}
