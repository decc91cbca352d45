#include "wire/check.h"

#include "value/format.h"
#include "value/lua_versions.h"
#include "value/names.h"

#include <math.h>

/* The packer defers at 32 levels, and nests objects with __transfer 400 deep. */
enum { DEEPEST_DATA = 40, DEEPEST = 1000 };

const char check_ran_out_of_memory[] = "not enough memory";

/* Something that may be referred to again. They are listed in the order of their offsets. */
struct object {
    size_t offset;
    bool awaits_fill, is_being_rebuilt;
};

struct checker {
    const struct parcel *parcel;
    const char *start, *next, *end;
    enum trust trust;
    const char *problem;
    int depth;
    uint64_t values_owed; /* by the tables' counts, each of which takes a byte at least */
    struct buffer objects;
    bool has_key[KEY_SLOTS];
};

static bool fail(struct checker *checker, const char *problem)
{
    checker->problem = checker->problem ? checker->problem : problem;
    checker->next = checker->end;
    return false;
}

static bool skip(struct checker *checker, uint64_t size)
{
    if (size > (size_t)(checker->end - checker->next)) {
        return fail(checker, "a value is cut short");
    }
    checker->next += size;
    return true;
}

static void *read_into(struct checker *checker, void *value, size_t size)
{
    const char *from = checker->next;
    return skip(checker, size) ? memcpy(value, from, size) : value;
}

#define READ(checker, type) (*(type *)read_into(checker, &(type){0}, sizeof(type)))

static int peek(const struct checker *checker)
{
    return checker->next < checker->end ? (unsigned char)*checker->next : -1;
}

static enum tag tag_at(const struct checker *checker, size_t offset)
{
    return checker->start[offset] & TAG_MASK;
}

static struct object *find_object(struct checker *checker, uint64_t offset)
{
    struct object *objects = (struct object *)checker->objects.data;
    size_t low = 0;
    size_t high = checker->objects.size / sizeof *objects;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (objects[middle].offset == offset) {
            return &objects[middle];
        }
        *(objects[middle].offset < offset ? &low : &high) =
            middle + (objects[middle].offset < offset);
    }
    return NULL;
}

/* NULL after a failure. */
static struct object *read_reference(struct checker *checker)
{
    struct object *object = find_object(checker, READ(checker, uint64_t));
    if (checker->problem || !object || object->is_being_rebuilt) {
        fail(checker, "a reference leads to no object");
        return NULL;
    }
    return object;
}

static void check_attachment(struct checker *checker, uint32_t index, bool is_blob)
{
    if (index >= checker->parcel->attachments ||
        (parcel_attachment(checker->parcel, index).type == NULL) != is_blob) {
        fail(checker, "an attachment is missing, or of the wrong kind");
    }
}

static size_t check_value(struct checker *checker);

static void check_key(struct checker *checker)
{
    size_t offset = check_value(checker);
    double number = 0;
    if (!checker->problem && tag_at(checker, offset) == TAG_FLOAT) {
        memcpy(&number, checker->start + offset + 1, sizeof number);
    }
    if (!checker->problem && (tag_at(checker, offset) == TAG_NIL || isnan(number))) {
        fail(checker, "a key is nil or NaN");
    }
}

static void check_table_body(struct checker *checker, size_t offset)
{
    uint32_t counts[2];
    memcpy(counts, checker->start + offset + 1, sizeof counts);
    for (uint32_t item = 0; item < counts[0] && !checker->problem; item++) {
        check_value(checker);
    }
    for (uint32_t pair = 0; pair < counts[1] && !checker->problem; pair++) {
        check_key(checker);
        check_value(checker);
    }
    if (checker->trust == TRUST_PLAIN_DATA) {
        uint8_t metatable = READ(checker, uint8_t);
        if (metatable != TAG_NIL && metatable != TAG_ERROR_METATABLE) {
            fail(checker, "a table has a metatable");
        }
        return;
    }
    check_value(checker);
}

static uint8_t upvalues_at(const struct checker *checker, size_t offset)
{
    return (uint8_t)checker->start[offset + 1 + sizeof(uint32_t)];
}

static void check_function_body(struct checker *checker, size_t offset)
{
    for (int i = 0; i < upvalues_at(checker, offset) && !checker->problem; i++) {
        skip(checker, peek(checker) == TAG_JOIN ? 2 : 0);
        check_value(checker);
    }
}

static bool descend(struct checker *checker)
{
    return ++checker->depth <= (checker->trust == TRUST_PLAIN_DATA ? DEEPEST_DATA : DEEPEST) ||
           fail(checker, "values are nested too deep");
}

static void check_body(struct checker *checker, size_t offset)
{
    if (descend(checker) && !checker->problem) {
        (tag_at(checker, offset) == TAG_FUNCTION ? check_function_body : check_table_body)(checker,
                                                                                           offset);
    }
    checker->depth--;
}

static void check_fills(struct checker *checker)
{
    while (peek(checker) == TAG_FILL) {
        checker->next++;
        struct object *object = read_reference(checker);
        if (object && object->awaits_fill) {
            object->awaits_fill = false;
            check_body(checker, object->offset);
        } else {
            fail(checker, "something is filled that was not left empty");
        }
    }
}

/* A table is made at its full size before its contents are read. */
static void check_table_counts(struct checker *checker)
{
    checker->values_owed += READ(checker, uint32_t);
    checker->values_owed += 2 * (uint64_t)READ(checker, uint32_t);
    if (checker->values_owed > (size_t)(checker->end - checker->start)) {
        fail(checker, "tables claim more values than there are bytes");
    }
}

static void check_rebuilt(struct checker *checker, size_t offset)
{
    uint32_t count = READ(checker, uint32_t);
    if (count == 0 || count > MOST_STACK_SLOTS) {
        fail(checker, "an object is rebuilt from too few or too many values");
    }
    descend(checker);
    for (uint32_t i = 0; i < count && !checker->problem; i++) {
        check_value(checker);
    }
    check_fills(checker);
    checker->depth--;
    if (READ(checker, uint8_t) != TAG_END) {
        fail(checker, "a rebuilt object has no end");
    }
    struct object *object = find_object(checker, offset);
    if (object) {
        object->is_being_rebuilt = false;
    }
}

static void check_name(struct checker *checker)
{
    uint32_t paths = READ(checker, uint32_t);
    uint32_t size = READ(checker, uint32_t);
    const char *name = checker->next;
    if (paths != NO_ATTACHMENT) {
        check_attachment(checker, paths, true);
    }
    if (!checker->problem && skip(checker, size) && !names_are_well_formed(name, size)) {
        fail(checker, "a name is malformed");
    }
}

/* What only a worker that is not sandboxed may send. */
static void check_code(struct checker *checker, enum tag tag, size_t offset)
{
    if (checker->trust == TRUST_PLAIN_DATA) {
        fail(checker, "a value is not plain data");
    } else if (tag == TAG_ENVIRONMENT) {
        check_table_counts(checker);
    } else if (tag == TAG_RETURNED) {
        if (checker->start[offset] == TAG_RETURNED && skip(checker, sizeof(uint64_t)) &&
            peek(checker) >= 0 && tag_has_body(peek(checker) & TAG_MASK)) {
            check_value(checker);
        } else {
            fail(checker, "a returned class has no copy");
        }
    } else if (tag == TAG_FUNCTION) {
        check_attachment(checker, READ(checker, uint32_t), true);
        skip(checker, 1);
    } else if (tag == TAG_ORIGINAL) {
        skip(checker, sizeof(uint64_t));
    } else if (tag == TAG_NAME) {
        check_name(checker);
    } else if (tag == TAG_REBUILD) {
        check_rebuilt(checker, offset);
    } else if (tag != TAG_GLOBALS && tag != TAG_ERROR_METATABLE) {
        fail(checker, "a tag is unknown, or out of place");
    }
}

static void check_object(struct checker *checker, size_t offset)
{
    unsigned flags = (unsigned char)checker->start[offset] & ~(unsigned)TAG_MASK;
    enum tag tag = tag_at(checker, offset);
    bool has_body = tag_has_body(tag);
    if (flags & FLAG_DEFERRED && !(has_body && flags & FLAG_SHARED)) {
        fail(checker, "something is left empty that cannot be filled");
    }
    if (flags & FLAG_SHARED) {
        struct object object = {offset, flags & FLAG_DEFERRED, tag == TAG_REBUILD};
        buffer_append(&checker->objects, &object, sizeof object);
    }
    if (checker->objects.failed) {
        fail(checker, check_ran_out_of_memory);
    }
    if (tag == TAG_STRING) {
        skip(checker, READ(checker, uint64_t));
    } else if (tag == TAG_TABLE) {
        check_table_counts(checker);
    } else if (tag == TAG_HANDLE) {
        check_attachment(checker, READ(checker, uint32_t), false);
    } else {
        check_code(checker, tag, offset);
    }
    if (has_body && !(flags & FLAG_DEFERRED)) {
        check_body(checker, offset);
    }
}

static void check_key_slot(struct checker *checker, bool is_new)
{
    uint8_t slot = READ(checker, uint8_t);
    int next = peek(checker) & ~FLAG_SHARED;
    if (slot >= KEY_SLOTS ||
        (is_new ? next != TAG_SHORT_STRING && next != TAG_STRING && next != TAG_REFERENCE
                : !checker->has_key[slot])) {
        fail(checker, "a key's slot is wrong");
    } else if (is_new) {
        check_value(checker);
        checker->has_key[slot] = true;
    }
}

/* Returns the offset of its tag, or of the tag that it refers to. */
static size_t check_value(struct checker *checker)
{
    check_fills(checker);
    size_t offset = (size_t)(checker->next - checker->start);
    uint8_t tag = READ(checker, uint8_t);
    if (tag == TAG_INT32 || tag == TAG_INT64 || tag == TAG_FLOAT) {
        skip(checker, tag == TAG_INT32 ? sizeof(int32_t) : sizeof(int64_t));
    } else if (tag == TAG_SHORT_STRING) {
        skip(checker, READ(checker, uint8_t));
    } else if (tag == TAG_POINTER) {
        if (READ(checker, void *) && checker->trust != TRUST_POINTERS) {
            fail(checker, "a light userdata is not NULL");
        }
    } else if (tag == TAG_NEW_KEY || tag == TAG_OLD_KEY) {
        check_key_slot(checker, tag == TAG_NEW_KEY);
    } else if (tag == TAG_REFERENCE) {
        const struct object *object = read_reference(checker);
        return object ? object->offset : offset;
    } else if (tag > TAG_TRUE) {
        check_object(checker, offset);
    }
    return offset;
}

const char *parcel_check(const struct parcel *parcel, enum trust trust)
{
    struct object storage[16];
    struct checker checker = {
        parcel, parcel_bytes(parcel),           parcel_bytes(parcel), parcel_modules(parcel).names,
        trust,  .objects = BUFFER_OVER(storage)};
    for (size_t i = 0; i < parcel->count && !checker.problem; i++) {
        check_value(&checker);
    }
    check_fills(&checker);
    while (peek(&checker) == TAG_MARK && trust != TRUST_PLAIN_DATA) {
        checker.next++;
        const struct object *object = read_reference(&checker);
        if (object && !tag_has_body(tag_at(&checker, object->offset))) {
            fail(&checker, "a mark is not of a table or a function");
        }
        skip(&checker, sizeof(uint64_t));
    }
    if (checker.next != checker.end) {
        fail(&checker, "bytes follow the last value");
    }
    buffer_free(&checker.objects);
    return checker.problem;
}
