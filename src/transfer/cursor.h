/* Reads the bytes of format.h one token at a time: a tag, with the operands that follow it. It
 * never reads past the end. What the tokens mean together is for its users to know. */
#pragma once

#include "transfer/format.h"

struct cursor {
    const char *start, *next, *end;
    bool is_cut_short; /* from then on, it is at the end, and every operand is 0 */
};

struct token {
    enum tag tag;
    unsigned flags;
    size_t offset; /* of its tag */
    union {
        int64_t integer;
        double real;
        void *pointer;
        uint64_t target;     /* the offset that a reference or a fill refers to */
        uint32_t items;      /* of a table, or of something rebuilt */
        uint32_t attachment; /* of a function, a name, a handle or what is described */
        uint8_t slot;        /* of a key; the number of a joined upvalue; a withheld type */
    };
    union {
        uint32_t pairs;
        uint8_t upvalues;
        size_t size; /* of `bytes` */
    };
    const char *bytes; /* of a string or a name */
    uint64_t number, fingerprint;
};

static inline struct cursor cursor_open(const struct parcel *parcel)
{
    return (struct cursor){parcel_bytes(parcel), parcel_bytes(parcel), parcel_values_end(parcel)};
}

/* The next tag with its flags, or -1 at the end. */
static inline int cursor_peek(const struct cursor *cursor)
{
    return cursor->next < cursor->end ? (unsigned char)*cursor->next : -1;
}

/* NULL if there are not that many. */
static inline const char *cursor_take(struct cursor *cursor, uint64_t size)
{
    if (__builtin_expect(size > (size_t)(cursor->end - cursor->next), false)) {
        cursor->is_cut_short = true;
        cursor->next = cursor->end;
        return NULL;
    }
    cursor->next += size;
    return cursor->next - size;
}

static inline void *cursor_copy(struct cursor *cursor, void *zeroed, size_t size)
{
    const char *from = cursor_take(cursor, size);
    return from ? memcpy(zeroed, from, size) : zeroed;
}

#define OPERAND(type) (*(type *)cursor_copy(cursor, &(type){0}, sizeof(type)))

static inline void cursor_take_text(struct cursor *cursor, struct token *token, uint64_t size)
{
    token->bytes = cursor_take(cursor, size);
    token->size = token->bytes ? (size_t)size : 0;
}

/* Always inline, so that the compiler joins this switch with the caller's. */
__attribute__((always_inline)) static inline struct token cursor_read(struct cursor *cursor)
{
    struct token token = {.offset = (size_t)(cursor->next - cursor->start)};
    uint8_t first = OPERAND(uint8_t);
    token.tag = first & TAG_MASK;
    token.flags = first & ~(unsigned)TAG_MASK;
    switch (token.tag) {
    case TAG_INT32:
        token.integer = OPERAND(int32_t);
        break;
    case TAG_INT64:
        token.integer = OPERAND(int64_t);
        break;
    case TAG_FLOAT:
        token.real = OPERAND(double);
        break;
    case TAG_POINTER:
        token.pointer = OPERAND(void *);
        break;
    case TAG_SHORT_STRING:
        cursor_take_text(cursor, &token, OPERAND(uint8_t));
        break;
    case TAG_STRING:
        cursor_take_text(cursor, &token, OPERAND(uint64_t));
        break;
    case TAG_NEW_KEY:
    case TAG_OLD_KEY:
    case TAG_JOIN:
    case TAG_WITHHELD:
        token.slot = OPERAND(uint8_t);
        break;
    case TAG_REFERENCE:
    case TAG_FILL:
        token.target = OPERAND(uint64_t);
        break;
    case TAG_NUMBERED:
        token.number = OPERAND(uint64_t);
        break;
    case TAG_DESCRIBED:
        token.number = OPERAND(uint64_t);
        token.attachment = OPERAND(uint32_t);
        break;
    case TAG_TABLE:
    case TAG_ENVIRONMENT:
        token.items = OPERAND(uint32_t);
        token.pairs = OPERAND(uint32_t);
        break;
    case TAG_FUNCTION:
        token.attachment = OPERAND(uint32_t);
        token.upvalues = OPERAND(uint8_t);
        break;
    case TAG_NAME:
        token.number = OPERAND(uint64_t);
        token.fingerprint = OPERAND(uint64_t);
        token.attachment = OPERAND(uint32_t);
        cursor_take_text(cursor, &token, OPERAND(uint32_t));
        break;
    case TAG_HANDLE:
        token.attachment = OPERAND(uint32_t);
        break;
    case TAG_REBUILD:
        token.items = OPERAND(uint32_t);
        break;
    default:
        break;
    }
    return token;
}

#undef OPERAND

/* A token that has been read before. */
static inline struct token cursor_reread(const struct cursor *cursor, uint64_t offset)
{
    struct cursor earlier = {cursor->start, cursor->start + offset, cursor->end};
    return cursor_read(&earlier);
}

/* tokens.c: these push what a token stands for, and may raise. `flags` are parcel_unpack's. */
void push_scalar(lua_State *L, const struct token *token); /* other than a string */
void unpack_function(lua_State *L, const struct parcel *parcel, const struct token *function);
void unpack_handle(lua_State *L, struct attachment handle, unsigned flags);
void unpack_inherit_globals(lua_State *L, int table);  /* at an absolute index */
void unpack_call_rebuild(lua_State *L, int arguments); /* which lie above their function */
