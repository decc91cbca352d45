/* tidepool.lines, and what lua/tidepool/parts.lua needs to give workers parts of a file. */
#include "bind/bind.h"

#include "shared/line_reader.h"
#include "state/commands.h"
#include "state/replace.h"
#include "transfer/error.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { NAME = 1, STREAM }; /* its user values */
enum { LOOK_MILLISECONDS = 100, TEXT_SAMPLE = 4096 };

struct lines {
    struct line_reader reader;
    bool has_checked_start;
    lua_Integer to_skip;
    lua_Integer count;    /* of lines read, skipped ones too; with `csv`, of records */
    struct buffer shifts; /* only the latest, by record */
    lua_Integer breaks;   /* inside records, so far */
};

/* A record with line breaks inside it, and how many such breaks come before it. */
struct shift {
    lua_Integer record, breaks_before;
};
enum { MOST_SHIFTS = 1 << 18 };

static const struct handle_type lines_type;

static void destroy(void *lines)
{
    line_reader_close(&((struct lines *)lines)->reader);
    buffer_free(&((struct lines *)lines)->shifts);
    free(lines);
}

/* ---- Reading. The handle is at `self`. ---- */

static _Noreturn void refuse(lua_State *L, int self, const char *reason)
{
    const struct lines *lines = handle_check(L, self, lines_type.name);
    lua_getiuservalue(L, self, NAME);
    const char *name = lua_tostring(L, -1);
    if (lines->count == 0 && !(lines->reader.is_csv && lines->has_checked_start)) {
        raise_at_caller(L, "cannot read the lines of %s: %s", name, reason);
    }
    raise_at_caller(L, "cannot read line %I of %s: %s", lines->count + lines->breaks + 1, name,
                    reason);
}

static void check_status(lua_State *L, int self, enum line_status status)
{
    if (status == LINE_NO_MEMORY) {
        error_raise_memory(L);
    } else if (line_problem(status)) {
        refuse(L, self, line_problem(status));
    }
}

static enum line_status check_start(lua_State *L, int self, struct lines *lines)
{
    const char *start;
    size_t size;
    bool is_csv = lines->reader.is_csv; /* a quote may follow the mark */
    lines->reader.is_csv = false;
    enum line_status status = line_reader_peek(&lines->reader, &start, &size);
    lines->reader.is_csv = is_csv;
    if (status != LINE_READ && status != LINE_TOO_LONG) {
        return status;
    }
    bool has_wide_mark =
        size >= 2 && (memcmp(start, "\xFF\xFE", 2) == 0 || memcmp(start, "\xFE\xFF", 2) == 0);
    bool has_wide_letters =
        size >= 4 && !start[0] == !start[2] && !start[1] == !start[3] && !start[0] != !start[1];
    if (has_wide_mark || has_wide_letters) {
        refuse(L, self, "the file is in UTF-16. Save it as UTF-8");
    }
    if (size >= 2 && memcmp(start, "\x1F\x8B", 2) == 0) {
        refuse(L, self,
               "it is compressed with gzip. Read it through a pipe: tidepool.lines(io.popen \"gzip "
               "-dc FILE\")");
    }
    if (memchr(start, '\0', size < TEXT_SAMPLE ? size : TEXT_SAMPLE)) {
        refuse(L, self,
               "it is not text, since it has a zero byte. Unpack or export it first; io.lines "
               "reads any bytes");
    }
    if (!memchr(start, '\n', size) && size > 1 && memchr(start, '\r', size - 1)) {
        refuse(L, self, "its lines end in CR alone. Save it with LF or CRLF");
    }
    size_t mark = size >= 3 && memcmp(start, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    lines->reader.next += mark;
    lines->reader.offset += mark;
    lines->has_checked_start = true;
    return status;
}

static void note_breaks(struct lines *lines, const char *record, size_t size)
{
    struct buffer *shifts = &lines->shifts;
    if (shifts->size == MOST_SHIFTS * sizeof(struct shift)) {
        shifts->size /= 2;
        memcpy(shifts->data, shifts->data + shifts->size, shifts->size);
    }
    buffer_append(shifts, &(struct shift){lines->count, lines->breaks}, sizeof(struct shift));
    for (size_t i = 0; i < size; i++) {
        lines->breaks += record[i] == '\n';
    }
}

static enum line_status read_line(struct lines *lines, const char **line, size_t *size)
{
    enum line_status status = line_reader_next(&lines->reader, line, size);
    lines->count += status == LINE_READ;
    if (status == LINE_READ && lines->reader.has_inner_break) {
        note_breaks(lines, *line, *size);
    }
    return status;
}

/* Goes past the byte order mark and the lines to skip. */
static enum line_status begin(lua_State *L, int self, struct lines *lines)
{
    enum line_status status = lines->has_checked_start ? LINE_READ : check_start(L, self, lines);
    while (status == LINE_READ && lines->count < lines->to_skip) {
        status = read_line(lines, &(const char *){0}, &(size_t){0});
    }
    return status;
}

static struct lines *check_open(lua_State *L, int self)
{
    struct lines *lines = handle_check(L, self, lines_type.name);
    if (!lines->reader.file) {
        raise_at_caller(L, "these lines have been read or closed: call tidepool.lines again");
    }
    if (lines->reader.stream) {
        lua_getiuservalue(L, self, STREAM);
        if (!((luaL_Stream *)lua_touserdata(L, -1))->closef) {
            refuse(L, self, "the file has been closed");
        }
        lua_pop(L, 1);
    }
    return lines;
}

/* In steps, since the signal of a stop may come just before one. */
static void await_more(lua_State *L, const struct lines *lines)
{
    struct pollfd readable = {lines->reader.file->descriptor, POLLIN};
    const struct stop_token *stop = stop_current();
    poll(&readable, !lines->reader.is_at_end, lines->reader.is_at_end ? 1 : LOOK_MILLISECONDS);
    must_wait_again(L, stop && stop_is_due(stop) ? WAIT_STOPPED : WAIT_SIGNALLED, NULL);
}

/* A command that has failed has not given all its lines. */
static bool has_source_ended(lua_State *L, int self, const struct lines *lines)
{
    lua_getiuservalue(L, self, STREAM);
    const struct command *command =
        lines->reader.stream ? shell_command_of(lua_touserdata(L, -1)) : NULL;
    lua_pop(L, 1);
    if (command && command_has_failed(command)) {
        refuse(L, self,
               "its command has failed. If that is to be expected, end the command with `|| true`");
    }
    return !command || (command_has_ended(command) && !command_has_failed(command));
}

/* Pushes the next line, or nil at the end, or nil and "timeout" if it would have to wait. */
static int push_next(lua_State *L, int self, bool may_wait)
{
    for (;;) {
        struct lines *lines = check_open(L, self);
        const char *line;
        size_t size;
        enum line_status status = begin(L, self, lines);
        status = status == LINE_READ ? read_line(lines, &line, &size) : status;
        if (status == LINE_READ) {
            lua_pushlstring(L, line, size);
            return 1;
        }
        check_status(L, self, status);
        if (status == LINE_END && has_source_ended(L, self, lines)) {
            line_reader_close(&lines->reader);
            lua_pushnil(L);
            return 1;
        }
        if (!may_wait) {
            lua_pushnil(L);
            lua_pushliteral(L, "timeout");
            return 2;
        }
        await_more(L, lines);
    }
}

static int call(lua_State *L)
{
    return push_next(L, 1, true);
}

static int close_lines(lua_State *L)
{
    line_reader_close(&((struct lines *)handle_check(L, 1, lines_type.name))->reader);
    return 0;
}

static const struct handle_type lines_type = {
    .name = "tidepool.lines",
    .metamethods = (const luaL_Reg[]){{"__call", call}, {"__close", close_lines}, {NULL, NULL}},
    .release = destroy,
    .user_values = STREAM};

/* ---- Opening ---- */

/* Replaces the name on top of the stack with the handle. */
static struct lines *push_lines(lua_State *L)
{
    struct handle *handle = handle_new(L, &lines_type);
    struct lines *lines = handle_hold(L, handle, calloc(1, sizeof *lines));
    lua_insert(L, -2);
    lua_setiuservalue(L, -2, NAME);
    return lines;
}

static void open_file(lua_State *L, int self, struct lines *lines, FILE *stream, const char *path)
{
    struct line_reader *reader = &lines->reader;
    int descriptor = stream ? fcntl(fileno(stream), F_DUPFD_CLOEXEC, STDERR_FILENO + 1)
                            : platform_open(path, O_RDONLY);
    struct stat about = {0};
    if (descriptor < 0) {
        refuse(L, self, strerror(errno));
    }
    fstat(descriptor, &about);
    off_t position = stream && S_ISREG(about.st_mode) ? ftello(stream) : 0;
    if (stream && S_ISREG(about.st_mode)) {
        fflush(stream);
        fstat(descriptor, &about);
    }
    if (!(reader->file = region_of_file(descriptor, (uint64_t)about.st_size))) {
        error_raise_memory(L);
    }
    if (S_ISDIR(about.st_mode)) {
        refuse(L, self, strerror(EISDIR));
    }
    /* The files of /proc and /sys have no blocks, and a size that says nothing. */
    reader->is_pipe =
        !S_ISREG(about.st_mode) || position < 0 || (about.st_blocks == 0 && about.st_size <= 65536);
    reader->is_fifo = S_ISFIFO(about.st_mode);
    reader->stream = reader->is_pipe ? stream : NULL;
    reader->offset = reader->is_pipe ? 0 : (uint64_t)position;
    reader->end = reader->is_pipe ? UINT64_MAX : (uint64_t)about.st_size;
    lines->has_checked_start = position > 0;
}

int core_open_lines(lua_State *L)
{
    enum { FILE_OR_PATH = 1, SKIP, IS_CSV, SELF };
    check_not_sandboxed(L, "reading a file");
    lua_settop(L, IS_CSV);
    const luaL_Stream *stream = luaL_testudata(L, FILE_OR_PATH, LUA_FILEHANDLE);
    const char *path =
        lua_type(L, FILE_OR_PATH) == LUA_TSTRING ? lua_tostring(L, FILE_OR_PATH) : NULL;
    if (stream ? !stream->closef : !path || strlen(path) != lua_rawlen(L, FILE_OR_PATH)) {
        raise_at_caller(L, "tidepool.lines takes a path or an open file (got %s)",
                        stream ? "a closed file"
                        : path ? "a zero byte"
                               : luaL_typename(L, FILE_OR_PATH));
    }
    lua_pushstring(L, path ? path : stream->f == stdin ? "standard input" : "the open file");
    struct lines *lines = push_lines(L);
    lua_pushvalue(L, FILE_OR_PATH);
    lua_setiuservalue(L, SELF, STREAM);
    lines->to_skip = lua_tointeger(L, SKIP);
    lines->reader.is_csv = lua_toboolean(L, IS_CSV);
    open_file(L, SELF, lines, stream ? stream->f : NULL, path);
    if (!lines->reader.is_pipe) {
        check_status(L, SELF, begin(L, SELF, lines));
    }
    return 1;
}

int core_poll_lines(lua_State *L)
{
    return push_next(L, 1, false);
}

struct lines *lines_if_begun(lua_State *L, int index)
{
    struct lines *lines = handle_test(L, index, lines_type.name);
    bool has_begun = lines && lines->reader.file && !lines->reader.stream &&
                     lines->has_checked_start && lines->count >= lines->to_skip;
    return has_begun || (lines && lines->reader.stream && lines->reader.is_stream_empty &&
                         lines->count > lines->to_skip)
               ? lines
               : NULL;
}

bool lines_take(struct lines *lines, const char **line, size_t *size)
{
    return lines->reader.file && read_line(lines, line, size) == LINE_READ;
}

/* (lines, offset) Goes to the first line that begins there or later. Gives its offset, and how many
 * lines it has passed. */
int core_skip_lines_to(lua_State *L)
{
    struct lines *lines = check_open(L, 1);
    lua_Integer before = lines->count;
    enum line_status status = LINE_READ;
    for (uint64_t end = (uint64_t)lua_tointeger(L, 2);
         status == LINE_READ && lines->reader.offset < end;) {
        status = read_line(lines, &(const char *){0}, &(size_t){0});
    }
    if (lines->count == before) {
        check_status(L, 1, status);
    }
    lua_pushinteger(L, (lua_Integer)lines->reader.offset);
    lua_pushinteger(L, lines->count - before);
    return 2;
}

/* (lines, record) Gives the line at which it begins, unless that was read too long ago. */
int core_line_of_record(lua_State *L)
{
    const struct lines *lines = handle_check(L, 1, lines_type.name);
    const struct shift *shifts = (const struct shift *)lines->shifts.data;
    lua_Integer record = lua_tointeger(L, 2);
    lua_Integer breaks = lines->breaks;
    size_t count = lines->shifts.size / sizeof *shifts;
    for (; count > 0 && shifts[count - 1].record >= record; count--) {
        breaks = shifts[count - 1].breaks_before;
    }
    lua_pushinteger(L, record + breaks);
    return !lines->shifts.failed && (count > 0 || breaks == 0);
}

int core_describe_lines(lua_State *L)
{
    if (!handle_test(L, 1, lines_type.name)) {
        return 0;
    }
    const struct lines *lines = check_open(L, 1);
    lua_createtable(L, 0, 6);
    lua_getiuservalue(L, 1, NAME);
    lua_setfield(L, -2, "name");
    lua_pushinteger(L, lines->count > lines->to_skip ? lines->count : lines->to_skip);
    lua_setfield(L, -2, "lines_before");
    lua_pushboolean(L, lines->reader.is_csv);
    lua_setfield(L, -2, "is_csv");
    if (!lines->reader.is_pipe) {
        handle_push(L, &text_file_type, lines->reader.file, false);
        lua_setfield(L, -2, "file");
        lua_pushinteger(L, (lua_Integer)lines->reader.offset);
        lua_setfield(L, -2, "first");
        lua_pushinteger(L, (lua_Integer)lines->reader.end);
        lua_setfield(L, -2, "last");
    }
    return 1;
}
