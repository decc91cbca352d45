/* Between tidepool_value and parcels, with no Lua state. */
#pragma once

#include "parcel/parcel.h"
#include "sync/channel.h"
#include "tidepool.h"

enum { DEEPEST_TABLE = 200 };

/* A channel's handle is the channel itself, with a count of those that C holds. */
static inline struct channel *channel_of(tidepool_channel *channel)
{
    return (struct channel *)channel;
}

/* value_writer.c: the type of the handle that such a value is, or NULL. */
const struct handle_type *handle_type_of(tidepool_type type);

/* A parcel that is being written. Start it with VALUE_WRITER. */
struct value_writer {
    struct buffer out, attachments;
    int count;
    bool has_pointer;
    const char *problem; /* with the first value that could not be written */
};
#define VALUE_WRITER(storage) ((struct value_writer){.out = BUFFER_OVER(storage)})

void write_value(struct value_writer *writer, const tidepool_value *value);
void write_text(struct value_writer *writer, const char *text);

/* Frees the writer. `module` may be NULL: one that the receiver is going to require. */
tidepool_status write_parcel(struct value_writer *writer, const char *module,
                             struct parcel *parcel);

/* value_reader.c: a copy of a parcel's values, which does not need the parcel any more. */
struct values {
    struct chunk *memory;
    struct buffer handles; /* attachments that it holds */
    size_t count;
    tidepool_value list[];
};

/* NULL when out of memory. Unless it `is_whole`, tables and handles are TIDEPOOL_OTHER. */
struct values *values_read(const struct parcel *parcel, bool is_whole);
void values_free(struct values *values); /* NULL is harmless */
