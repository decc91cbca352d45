#include "shared/line_reader.h"

#include "transfer/error.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

enum { BLOCK = 128 << 10 };

const struct handle_type text_file_type = {"tidepool.file", .retain = region_retain,
                                           .release = region_release,
                                           .crossing = CROSSES_AS_REGION};

void line_reader_close(struct line_reader *reader)
{
    region_release(reader->file);
    free(reader->bytes);
    reader->file = NULL;
    reader->bytes = NULL;
    reader->next = reader->size = reader->capacity = 0;
}

/* So that a long line is read, and searched, only a few times over. */
static bool make_room(struct line_reader *reader, size_t kept)
{
    if (kept < reader->capacity / 2) {
        return true;
    }
    size_t capacity = reader->capacity ? 2 * reader->capacity : BLOCK;
    char *bytes = realloc(reader->bytes, capacity);
    if (bytes) {
        reader->bytes = bytes;
        reader->capacity = capacity;
    }
    return bytes != NULL;
}

/* The unfinished line is read again, with the byte before it. No line is then joined from two
 * reads, between which the file may have been replaced. */
static enum line_status fill_from_file(struct line_reader *reader)
{
    if (!make_room(reader, reader->size - reader->next)) {
        return LINE_NO_MEMORY;
    }
    size_t before = reader->follows_line_end;
    ssize_t got;
    do {
        got = pread(reader->file->descriptor, reader->bytes, reader->capacity,
                    (off_t)(reader->offset - before));
    } while (got < 0 && errno == EINTR);
    reader->next = reader->size = 0;
    if (got < 0) {
        return LINE_SYSTEM_ERROR;
    }
    bool is_at_end = (size_t)got < reader->capacity;
    if ((is_at_end && reader->offset - before + (size_t)got < reader->file->form.size) ||
        (before && *reader->bytes != '\n')) {
        return LINE_FILE_CHANGED;
    }
    reader->is_at_end = is_at_end;
    reader->next = before;
    reader->size = (size_t)got;
    return LINE_READ;
}

/* Only a read can show whether a stream has anything in its own buffer, or on macOS whether a FIFO
 * has ended. It is done as seldom as can be, since on a terminal or a socket the flag holds for
 * standard output too. */
static ssize_t read_at_once(int descriptor, FILE *stream, char *bytes, size_t size)
{
    int flags = fcntl(descriptor, F_GETFL);
    fcntl(descriptor, F_SETFL, flags | O_NONBLOCK);
    ssize_t got = stream ? (ssize_t)fread(bytes, 1, size, stream) : read(descriptor, bytes, size);
    int error = errno;
    if (stream && ferror(stream)) {
        got = got == 0 ? -1 : got;
        clearerr(stream);
    }
    fcntl(descriptor, F_SETFL, flags);
    errno = error;
    return got;
}

static enum line_status fill_from_pipe(struct line_reader *reader)
{
    size_t kept = reader->size - reader->next;
    if (!make_room(reader, kept)) {
        return LINE_NO_MEMORY;
    }
    if (reader->next > 0) {
        memmove(reader->bytes, reader->bytes + reader->next, kept);
    }
    reader->next = 0;
    reader->size = kept;
    char *room = reader->bytes + kept;
    struct pollfd readable = {reader->file->descriptor, POLLIN};
    bool uses_stream = reader->stream && !reader->is_stream_empty;
    bool is_readable = !uses_stream && poll(&readable, 1, 0) > 0;
    if (!uses_stream && !is_readable && !reader->is_fifo) {
        return LINE_NOT_YET;
    }
    ssize_t got = is_readable ? read(readable.fd, room, reader->capacity - kept)
                              : read_at_once(readable.fd, uses_stream ? reader->stream : NULL, room,
                                             reader->capacity - kept);
    reader->is_stream_empty |= got < (ssize_t)(reader->capacity - kept);
    if (got < 0) {
        return errno == EAGAIN || errno == EINTR ? LINE_NOT_YET : LINE_SYSTEM_ERROR;
    }
    reader->size += (size_t)got;
    reader->is_at_end = got == 0;
    return LINE_READ;
}

static bool opens_field(const char *record, const char *quote)
{
    return quote == record || quote[-1] == ',' || quote[-1] == ';' || quote[-1] == '\t' ||
           quote[-1] == '|';
}

/* The LF that ends the record, or NULL. Two quotes in a field close it and open it again. */
static const char *find_record_end(struct line_reader *reader, const char *start, size_t size,
                                   bool *is_in_quotes)
{
    const char *end = start + size;
    const char *line_end = memchr(start, '\n', size);
    const char *first_break = line_end;
    if (reader->unquoted_end <= reader->next) {
        const char *quote = memchr(start, '"', size);
        reader->unquoted_end = reader->next + (size_t)((quote ? quote : end) - start);
    }
    const char *closed = NULL;
    for (const char *next = start + (reader->unquoted_end - reader->next);;) {
        const char *limit = line_end ? line_end : end;
        const char *quote = next < limit ? memchr(next, '"', (size_t)(limit - next)) : NULL;
        if (!quote) {
            reader->has_inner_break = line_end != first_break;
            return line_end;
        }
        next = quote + 1;
        if (opens_field(start, quote) || (closed && quote == closed + 1)) {
            if ((*is_in_quotes = !(closed = memchr(next, '"', (size_t)(end - next))))) {
                return NULL;
            }
            next = closed + 1;
            line_end =
                line_end && line_end < next ? memchr(next, '\n', (size_t)(end - next)) : line_end;
        }
    }
}

/* Gives the line's length with its LF, which only the last may lack. */
static enum line_status find_line(struct line_reader *reader, size_t *length)
{
    bool is_fresh = reader->is_pipe; /* a file's last line may have grown since it was read ahead */
    for (size_t searched = 0;; is_fresh = true) {
        size_t left = reader->size - reader->next;
        const char *start = left > 0 ? reader->bytes + reader->next : "";
        bool is_in_quotes = false;
        const char *line_end = left <= searched ? NULL
                               : reader->is_csv
                                   ? find_record_end(reader, start, left, &is_in_quotes)
                                   : memchr(start + searched, '\n', left - searched);
        *length = line_end ? (size_t)(line_end - start) + 1 : left;
        if (*length > LONGEST_LINE || (is_in_quotes && reader->is_at_end && is_fresh)) {
            return is_in_quotes ? LINE_OPEN_QUOTE : LINE_TOO_LONG;
        }
        if (line_end || (reader->is_at_end && is_fresh)) {
            /* A last line that has grown since the file was opened is still being written. */
            bool is_whole =
                line_end ||
                (left > 0 && (reader->is_pipe || reader->offset + left == reader->file->form.size));
            return is_whole ? LINE_READ : LINE_END;
        }
        searched = reader->is_pipe && !reader->is_csv ? left : 0;
        reader->unquoted_end = 0;
        enum line_status status = (reader->is_pipe ? fill_from_pipe : fill_from_file)(reader);
        if (status != LINE_READ) {
            return status;
        }
    }
}

enum line_status line_reader_next(struct line_reader *reader, const char **line, size_t *size)
{
    size_t length;
    enum line_status status = reader->offset < reader->end ? find_line(reader, &length) : LINE_END;
    if (status != LINE_READ) {
        return status;
    }
    const char *start = *line = reader->bytes + reader->next;
    reader->next += length;
    reader->offset += length;
    reader->follows_line_end = start[length - 1] == '\n';
    *size =
        !reader->follows_line_end ? length : length - 1 - (length > 1 && start[length - 2] == '\r');
    return LINE_READ;
}

enum line_status line_reader_peek(struct line_reader *reader, const char **bytes, size_t *size)
{
    enum line_status status =
        reader->offset < reader->end ? find_line(reader, &(size_t){0}) : LINE_END;
    *size = reader->size - reader->next;
    *bytes = *size > 0 ? reader->bytes + reader->next : "";
    return status;
}

/* Block by block, since the line that it is in may be longer than the whole part. */
/* For a reader that has read nothing: moves to the first line that begins at or after its offset.
 */
static enum line_status line_reader_align(struct line_reader *reader)
{
    for (reader->offset--; reader->offset < reader->end;) {
        reader->next = reader->size;
        enum line_status status = fill_from_file(reader);
        if (status != LINE_READ) {
            return status;
        }
        const char *line_end = memchr(reader->bytes, '\n', reader->size);
        reader->next = line_end ? (size_t)(line_end - reader->bytes) + 1 : reader->size;
        reader->offset += reader->next;
        if (line_end) {
            reader->follows_line_end = true;
            break;
        }
    }
    return LINE_READ;
}

const char *line_problem(enum line_status status)
{
    return status == LINE_SYSTEM_ERROR ? strerror(errno)
           : status == LINE_TOO_LONG   ? "a line is longer than the limit of 64 MiB"
           : status == LINE_OPEN_QUOTE
               ? "a field opens a quote that is never closed, or not within 64 MiB"
           : status == LINE_FILE_CHANGED
               ? "the file was shortened or replaced while it was being read"
               : NULL;
}

/* ---- A part, for Lua ---- */

static void destroy_part(void *reader)
{
    line_reader_close(reader);
    free(reader);
}

static const struct handle_type part_type = {
    "tidepool.part", .metamethods = (const luaL_Reg[]){{"__close", handle_close}, {NULL, NULL}},
    .release = destroy_part};

static void check_status(lua_State *L, enum line_status status, int name)
{
    if (status == LINE_NO_MEMORY) {
        error_raise_memory(L);
    } else if (line_problem(status)) {
        lua_pushfstring(L, "cannot read the lines of %s: %s", lua_tostring(L, name),
                        line_problem(status));
        error_throw(L);
    }
}

static int next_of_part(lua_State *L)
{
    struct line_reader *reader = handle_object(lua_touserdata(L, lua_upvalueindex(1)));
    const char *line;
    size_t size;
    enum line_status status = reader ? line_reader_next(reader, &line, &size) : LINE_END;
    if (status != LINE_READ) {
        check_status(L, status, lua_upvalueindex(2));
        return 0;
    }
    lua_pushlstring(L, line, size);
    return 1;
}

int lines_of_part(lua_State *L)
{
    enum { TEXT_FILE = 1, NAME, FIRST, END, IS_ALIGNED, IS_CSV, PART };
    struct region *file = handle_check(L, TEXT_FILE, text_file_type.name);
    lua_settop(L, IS_CSV);
    struct handle *handle = handle_new(L, &part_type);
    struct line_reader *reader = handle_hold(L, handle, calloc(1, sizeof *reader));
    region_retain(file);
    *reader = (struct line_reader){file, .is_csv = lua_toboolean(L, IS_CSV),
                                   .offset = (uint64_t)lua_tointeger(L, FIRST),
                                   .end = (uint64_t)lua_tointeger(L, END)};
    if (!lua_toboolean(L, IS_ALIGNED)) {
        check_status(L, line_reader_align(reader), NAME);
    }
    lua_pushvalue(L, PART);
    lua_pushvalue(L, NAME);
    lua_pushcclosure(L, next_of_part, 2);
    lua_pushnil(L);
    lua_pushnil(L);
    lua_pushvalue(L, PART);
    return 4;
}
