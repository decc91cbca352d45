/* The bytes of a parcel, in native byte order. They are never stored. cursor.h reads them.
 *
 *   parcel   = value* fill* [module u32:its-size] attachment*
 *   table    = TAG_TABLE|TAG_ENVIRONMENT  u32:items u32:pairs  table-body
 *   function = TAG_FUNCTION  u32:attachment u8:upvalues  function-body
 *   fill     = TAG_FILL  u64:offset  body
 *   rebuilt  = fill*  TAG_REBUILD  u32:count  value*  fill*  TAG_END
 *
 * A table's body is its items, its pairs, and its metatable or nil. A
 * function's is a value or a join for each upvalue. An object is known by the offset of its tag,
 * which gets FLAG_SHARED once something refers to it. Past a small depth, a body is deferred to a
 * fill, so that neither side recurses far. Addresses appear only in attachments and light userdata.
 */
#pragma once

#include "transfer/parcel.h"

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
    TAG_NUMBERED,  /* u64:number, of the reader's description or the parcel's; see description.h */
    TAG_DESCRIBED, /* u64:number, u32:attachment of a description that has it */
    TAG_WITHHELD,  /* u8:type of a global that was not sent; only in a description */
    TAG_FUNCTION,
    TAG_JOIN, /* u8:number of an upvalue, and the function that has it */
    TAG_GLOBALS,
    TAG_ERROR_METATABLE,
    TAG_NAME,   /* u64:number or 0, u64:fingerprint, u32:attachment of the paths, u32:size, bytes */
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

/* Takes a reference, and gives its place in the list. It may raise. */
uint32_t attachments_add(lua_State *L, struct buffer *list, const struct handle_type *type,
                         void *object);
void attachments_recall(struct buffer *list); /* and empties it */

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

static inline void put_numbered(struct buffer *out, uint64_t number)
{
    put_tagged(out, TAG_NUMBERED, &number, sizeof number);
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

/* False for a value that has an identity, or means nothing to another process. */
static inline bool put_scalar(lua_State *L, struct buffer *out, int index, int type)
{
    switch (type) {
    case LUA_TNUMBER:
        if (lua_isinteger(L, index)) {
            put_integer(out, lua_tointeger(L, index));
        } else {
            put_float(out, lua_tonumber(L, index));
        }
        return true;
    case LUA_TSTRING: {
        size_t size;
        const char *text = lua_tolstring(L, index, &size);
        if (size <= SHORT_STRING) {
            put_string(out, text, size);
        }
        return size <= SHORT_STRING;
    }
    case LUA_TNIL:
        put_tag(out, TAG_NIL);
        return true;
    case LUA_TBOOLEAN:
        put_tag(out, lua_toboolean(L, index) ? TAG_TRUE : TAG_FALSE);
        return true;
    case LUA_TLIGHTUSERDATA:
        if (!lua_touserdata(L, index)) {
            put_pointer(out, NULL);
        }
        return !lua_touserdata(L, index);
    default:
        return false;
    }
}
