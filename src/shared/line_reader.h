/* Reads the lines of a part of a regular file, or of a pipe as they arrive. */
#pragma once

#include "shared/region.h"

#include <stdio.h>

enum { LONGEST_LINE = 64 << 20 };

enum line_status {
    LINE_READ,
    LINE_END,
    LINE_NOT_YET, /* a pipe has no whole line */
    LINE_TOO_LONG,
    LINE_OPEN_QUOTE,
    LINE_FILE_CHANGED,
    LINE_NO_MEMORY,
    LINE_SYSTEM_ERROR /* see errno */
};

/* A line belongs to the part in which it begins. */
struct line_reader {
    struct region *file; /* a reference */
    bool is_pipe;        /* or anything else that can be read only once, in order */
    bool is_fifo;
    bool is_csv;           /* a line break in a quoted field ends no line */
    bool has_inner_break;  /* the last one that was read */
    FILE *stream;          /* if set, the pipe is read through this, which may have read ahead */
    bool is_stream_empty;  /* its own buffer is, so the descriptor is read from now on */
    uint64_t offset;       /* at which the next line begins */
    uint64_t end;          /* of the part */
    bool follows_line_end; /* the byte before `offset` is, or was, an LF */
    bool is_at_end;        /* of the file: nothing follows the bytes below */
    char *bytes;
    size_t next, size, capacity;
    size_t unquoted_end; /* no quote lies between `next` and this */
};

void line_reader_close(struct line_reader *reader);

/* The line is valid until the next call. It never waits. */
enum line_status line_reader_next(struct line_reader *reader, const char **line, size_t *size);

/* As line_reader_next, but gives all that has been read of what is left, and consumes nothing. */
enum line_status line_reader_peek(struct line_reader *reader, const char **bytes, size_t *size);

/* NULL if the status is not an error, or is LINE_NO_MEMORY. */
const char *line_problem(enum line_status status);

/* (file, name, first, end, is_aligned, is_csv) Returns what a generic `for` takes, for a part of a
 * file. */
int lines_of_part(lua_State *L);
