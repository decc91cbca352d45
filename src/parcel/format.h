/* The bytes of a parcel, in native byte order. They are never stored. cursor.h reads them.
 *
 *   parcel   = value* fill* mark* [modules u32:their-size] attachment*
 *   table    = TAG_TABLE|TAG_ENVIRONMENT  u32:items u32:pairs  table-body
 *   function = TAG_FUNCTION  u32:attachment u8:upvalues  function-body
 *   returned = TAG_RETURNED  u64:identity  table|function
 *   mark     = TAG_MARK  u64:offset u64:identity
 *   fill     = TAG_FILL  u64:offset  body
 *   rebuilt  = fill*  TAG_REBUILD  u32:count  value*  fill*  TAG_END
 *
 * A table's body is its items, its pairs, and its metatable or nil. A
 * function's is a value or a join for each upvalue. An object is known by the offset of its tag,
 * which gets FLAG_SHARED once something refers to it. Past a small depth, a body is deferred to a
 * fill, so that neither side recurses far. Addresses appear only in attachments and light userdata.
 */
#pragma once

#include "parcel/parcel.h"

enum tag {
    TAG_NIL,
    TAG_FALSE,
    TAG_TRUE,
    TAG_INT32,
    TAG_INT64,
    TAG_FLOAT,
    TAG_POINTER,
    TAG_SHORT_STRING, /* u8:size bytes */
    TAG_STRING,       /* u64:size bytes */
    TAG_NEW_KEY,      /* u8:slot, and a string to keep there */
    TAG_OLD_KEY,      /* u8:slot */
    TAG_REFERENCE,    /* u64:offset */
    TAG_TABLE,
    TAG_ENVIRONMENT, /* a table that inherits the globals */
    TAG_RETURNED, /* a class or a part of one, with a copy for a reader that lacks the original */
    TAG_ORIGINAL, /* u64:identity, which the reader is sure to have */
    TAG_MARK,     /* the identity that a copy arrives with; see classes.h */
    TAG_FUNCTION,
    TAG_JOIN, /* u8:number of an upvalue, and the function that has it */
    TAG_GLOBALS,
    TAG_ERROR_METATABLE,
    TAG_NAME,   /* u32:attachment of the paths, u32:size, bytes */
    TAG_HANDLE, /* u32:attachment */
    TAG_REBUILD,
    TAG_FILL,
    TAG_END,

    TAG_MASK = 0x3F,
    FLAG_DEFERRED = 0x40,
    FLAG_SHARED = 0x80
};

static inline bool tag_has_body(enum tag tag)
{
    return tag == TAG_TABLE || tag == TAG_ENVIRONMENT || tag == TAG_FUNCTION;
}

#define NO_ATTACHMENT UINT32_MAX
enum { SHORT_STRING = 64, KEY_SLOTS = 128 };

/* A reference that the parcel holds. */
struct attachment {
    const struct handle_type *type; /* NULL for a blob */
    void *object;
};

void attachment_release(struct attachment attachment, bool was_sent);

static inline struct attachment parcel_attachment(const struct parcel *parcel, uint32_t index)
{
    struct attachment attachment;
    size_t from_end = (parcel->attachments - index) * sizeof attachment;
    memcpy(&attachment, parcel_bytes(parcel) + parcel_size(parcel) - from_end, sizeof attachment);
    return attachment;
}

static inline void put_tagged(struct buffer *out, enum tag tag, const void *bytes, size_t size)
{
    if (buffer_reserve(out, 1 + size)) {
        char *place = out->data + out->size;
        out->size += 1 + size;
        *place = (char)tag;
        memcpy(place + 1, bytes, size);
    }
}

static inline void put_tag(struct buffer *out, enum tag tag)
{
    put_tagged(out, tag, "", 0);
}

static inline uint8_t count_upvalues(lua_State *L, int function)
{
    lua_Debug info;
    lua_pushvalue(L, function);
    lua_getinfo(L, ">u", &info);
    return info.nups;
}

static inline void put_function(lua_State *L, struct buffer *out, int index, uint32_t attachment)
{
    put_tagged(out, TAG_FUNCTION, &attachment, sizeof attachment);
    buffer_append(out, &(uint8_t){count_upvalues(L, index)}, 1);
}

static inline void put_integer(struct buffer *out, int64_t integer)
{
    if (integer >= INT32_MIN && integer <= INT32_MAX) {
        put_tagged(out, TAG_INT32, &(int32_t){(int32_t)integer}, sizeof(int32_t));
    } else {
        put_tagged(out, TAG_INT64, &integer, sizeof integer);
    }
}

static inline void put_float(struct buffer *out, double number)
{
    put_tagged(out, TAG_FLOAT, &number, sizeof number);
}

static inline void put_pointer(struct buffer *out, const void *pointer)
{
    put_tagged(out, TAG_POINTER, &pointer, sizeof pointer);
}

static inline void put_string(struct buffer *out, const char *text, size_t size)
{
    if (size <= SHORT_STRING) {
        put_tagged(out, TAG_SHORT_STRING, &(uint8_t){(uint8_t)size}, 1);
    } else {
        put_tagged(out, TAG_STRING, &(uint64_t){size}, sizeof(uint64_t));
    }
    buffer_append(out, text, size);
}
