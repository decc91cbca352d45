#include "process/check.h"

#include "transfer/description.h"
#include "transfer/lua_versions.h"
#include "transfer/standard.h"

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
    struct cursor cursor;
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
    checker->cursor.next = checker->cursor.end;
    return false;
}

static struct token read_token(struct checker *checker)
{
    struct token token = cursor_read(&checker->cursor);
    bool may_have_flags = token.tag == TAG_STRING || token.tag >= TAG_TABLE;
    if (checker->cursor.is_cut_short) {
        fail(checker, "a value is cut short");
    } else if (token.flags && !may_have_flags) {
        fail(checker, "a tag is unknown, or out of place");
    }
    return token;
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
static struct object *find_target(struct checker *checker, struct token token)
{
    struct object *object = find_object(checker, token.target);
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

static struct token check_value(struct checker *checker);

static void check_table_body(struct checker *checker, const struct token *table)
{
    for (uint32_t item = 0; item < table->items && !checker->problem; item++) {
        check_value(checker);
    }
    for (uint32_t pair = 0; pair < table->pairs && !checker->problem; pair++) {
        struct token key = check_value(checker);
        if (key.tag == TAG_NIL || (key.tag == TAG_FLOAT && isnan(key.real))) {
            fail(checker, "a key is nil or NaN");
        }
        check_value(checker);
    }
    int metatable = cursor_peek(&checker->cursor);
    if (checker->trust != TRUST_PLAIN_DATA) {
        check_value(checker);
    } else if (read_token(checker), metatable != TAG_NIL && metatable != TAG_ERROR_METATABLE) {
        fail(checker, "a table has a metatable");
    }
}

static void check_function_body(struct checker *checker, const struct token *function)
{
    for (int i = 0; i < function->upvalues && !checker->problem; i++) {
        if (cursor_peek(&checker->cursor) == TAG_JOIN) {
            read_token(checker);
        }
        check_value(checker);
    }
}

static bool descend(struct checker *checker)
{
    return ++checker->depth <= (checker->trust == TRUST_PLAIN_DATA ? DEEPEST_DATA : DEEPEST) ||
           fail(checker, "values are nested too deep");
}

static void check_body(struct checker *checker, const struct token *object)
{
    if (descend(checker) && !checker->problem) {
        (object->tag == TAG_FUNCTION ? check_function_body : check_table_body)(checker, object);
    }
    checker->depth--;
}

static void check_fills(struct checker *checker)
{
    while (cursor_peek(&checker->cursor) == TAG_FILL) {
        struct object *object = find_target(checker, read_token(checker));
        if (object && object->awaits_fill) {
            struct token filled = cursor_reread(&checker->cursor, object->offset);
            object->awaits_fill = false;
            check_body(checker, &filled);
        } else {
            fail(checker, "something is filled that was not left empty");
        }
    }
}

/* A table is made at its full size before its contents are read. */
static void check_table_counts(struct checker *checker, const struct token *table)
{
    checker->values_owed += table->items + 2 * (uint64_t)table->pairs;
    if (checker->values_owed > (size_t)(checker->cursor.end - checker->cursor.start)) {
        fail(checker, "tables claim more values than there are bytes");
    }
}

static void check_rebuilt(struct checker *checker, const struct token *rebuilt)
{
    if (rebuilt->items == 0 || rebuilt->items > MOST_STACK_SLOTS) {
        fail(checker, "an object is rebuilt from too few or too many values");
    }
    descend(checker);
    for (uint32_t i = 0; i < rebuilt->items && !checker->problem; i++) {
        check_value(checker);
    }
    check_fills(checker);
    checker->depth--;
    if (cursor_peek(&checker->cursor) != TAG_END) {
        fail(checker, "a rebuilt object has no end");
    }
    read_token(checker);
    struct object *object = find_object(checker, rebuilt->offset);
    if (object) {
        object->is_being_rebuilt = false;
    }
}

static void check_name(struct checker *checker, const struct token *name)
{
    if (name->attachment != NO_ATTACHMENT) {
        check_attachment(checker, name->attachment, true);
    }
    if (!checker->problem && (name->size == 0 || name->bytes[name->size - 1])) {
        fail(checker, "a name is malformed");
    }
}

/* What only a worker that is not sandboxed may send. */
static void check_code(struct checker *checker, const struct token *token)
{
    enum tag tag = token->tag;
    if (checker->trust == TRUST_PLAIN_DATA) {
        fail(checker, "a value is not plain data");
    } else if (tag == TAG_ENVIRONMENT) {
        check_table_counts(checker, token);
    } else if (tag == TAG_DESCRIBED) {
        check_attachment(checker, token->attachment, false);
    } else if (tag == TAG_FUNCTION) {
        check_attachment(checker, token->attachment, true);
    } else if (tag == TAG_NAME) {
        check_name(checker, token);
    } else if (tag == TAG_REBUILD) {
        check_rebuilt(checker, token);
    } else if (tag != TAG_NUMBERED && tag != TAG_GLOBALS && tag != TAG_ERROR_METATABLE) {
        fail(checker, "a tag is unknown, or out of place");
    }
}

static void check_object(struct checker *checker, const struct token *token)
{
    unsigned flags = token->flags;
    bool has_body = tag_has_body(token->tag);
    if (flags & FLAG_DEFERRED && !(has_body && flags & FLAG_SHARED)) {
        fail(checker, "something is left empty that cannot be filled");
    }
    if (flags & FLAG_SHARED) {
        struct object object = {token->offset, flags & FLAG_DEFERRED, token->tag == TAG_REBUILD};
        buffer_append(&checker->objects, &object, sizeof object);
    }
    if (checker->objects.failed) {
        fail(checker, check_ran_out_of_memory);
    }
    if (token->tag == TAG_TABLE) {
        check_table_counts(checker, token);
    } else if (token->tag == TAG_HANDLE) {
        check_attachment(checker, token->attachment, false);
    } else if (token->tag != TAG_STRING) {
        check_code(checker, token);
    }
    if (has_body && !(flags & FLAG_DEFERRED)) {
        check_body(checker, token);
    }
}

static void check_key_slot(struct checker *checker, uint8_t slot, bool is_new)
{
    int next = cursor_peek(&checker->cursor) & ~FLAG_SHARED;
    if (slot >= KEY_SLOTS ||
        (is_new ? next != TAG_SHORT_STRING && next != TAG_STRING && next != TAG_REFERENCE
                : !checker->has_key[slot])) {
        fail(checker, "a key's slot is wrong");
    } else if (is_new) {
        check_value(checker);
        checker->has_key[slot] = true;
    }
}

static struct token check_value(struct checker *checker)
{
    check_fills(checker);
    struct token token = read_token(checker);
    if (token.tag == TAG_POINTER && token.pointer && checker->trust != TRUST_POINTERS) {
        fail(checker, "a light userdata is not NULL");
    } else if (token.tag == TAG_NEW_KEY || token.tag == TAG_OLD_KEY) {
        check_key_slot(checker, token.slot, token.tag == TAG_NEW_KEY);
    } else if (token.tag == TAG_REFERENCE) {
        find_target(checker, token);
    } else if (token.tag > TAG_SHORT_STRING && !checker->problem) {
        check_object(checker, &token);
    }
    return token;
}

const char *parcel_check(const struct parcel *parcel, enum trust trust)
{
    struct object storage[16];
    struct checker checker = {parcel, cursor_open(parcel), trust, .objects = BUFFER_OVER(storage)};
    for (size_t i = 0; i < parcel->count && !checker.problem; i++) {
        check_value(&checker);
    }
    check_fills(&checker);
    if (cursor_peek(&checker.cursor) >= 0) {
        fail(&checker, "bytes follow the last value");
    }
    buffer_free(&checker.objects);
    return checker.problem;
}

/* ---- Descriptions ---- */

static void check_slot_value(struct checker *checker, const struct token *token)
{
    if (token->tag == TAG_NAME) {
        check_name(checker, token);
    } else if (token->tag == TAG_FUNCTION || token->tag == TAG_HANDLE) {
        check_attachment(checker, token->attachment, token->tag == TAG_FUNCTION);
    } else if (token->tag == TAG_POINTER && token->pointer) {
        fail(checker, "a light userdata is not NULL");
    }
}

static bool begins_rightly(const struct record *record, const struct token *first)
{
    switch (record->kind) {
    case RECORD_FUNCTION:
        return first->tag == TAG_FUNCTION && record->items == 1 + 2U * first->upvalues &&
               record->pairs == 0;
    case RECORD_HANDLE:
        return first->tag == TAG_HANDLE;
    case RECORD_PATTERN:
        return token_is_text(first);
    case RECORD_PLACEHOLDER:
        return first->tag == TAG_INT32 && first->integer > LUA_TNIL &&
               first->integer < LUA_NUMTYPES;
    case RECORD_C_FUNCTION:
    case RECORD_REBUILT:
        return record->items > 0 && record->items <= UINT8_MAX && record->pairs == 0;
    default:
        return true;
    }
}

bool description_is_well_formed(const struct description *description)
{
    struct checker checker = {&description->values, cursor_open(&description->values), TRUST_CODE};
    size_t size = (size_t)(checker.cursor.end - checker.cursor.start);
    for (size_t i = 0; i < description->count && !checker.problem; i++) {
        const struct record *record = &description->records[i];
        if (record->offset > size ||
            record->items + 2 * (uint64_t)record->pairs > size - record->offset ||
            (record->kind == RECORD_STANDARD ? record->number >= STD_REGISTRY
                                             : record->number < FIRST_NUMBER)) {
            return false;
        }
        struct slots slots = slots_of(record);
        for (bool is_first = true; slots_next(&slots) && !slots.cursor.is_cut_short;
             is_first = false) {
            check_slot_value(&checker, &slots.key);
            check_slot_value(&checker, &slots.value);
            if (is_first && !begins_rightly(record, &slots.value)) {
                return false;
            }
        }
        if (slots.cursor.is_cut_short ||
            (record->items == 0 && !begins_rightly(record, &(struct token){TAG_NIL}))) {
            return false;
        }
    }
    return !checker.problem;
}
