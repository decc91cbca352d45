/* Two passes. The first follows transfer/format.h and builds every table, since a part of something
 * that C cannot hold may be referred to later. The second turns that graph into trees. */
#include "api/api.h"

#include "bind/bind.h"
#include "transfer/description.h"
#include "transfer/seen.h"

#include <stdlib.h>

/* A few tables that share parts can make a tree that no walk would ever finish. */
enum { MOST_REPEATED_VALUES = 10000000, SMALLEST_CHUNK = 256, LARGEST_CHUNK = 1 << 20 };

struct chunk {
    struct chunk *next;
    size_t size, used;
    _Alignas(tidepool_value) char bytes[];
};

/* How far a walk goes down, and how many values it meets. */
struct extent {
    int height;
    size_t weight;
};

/* Until the second pass, a TIDEPOOL_TABLE points to one of these. */
struct table {
    tidepool_value *values; /* its items, or a key and a value for each field */
    size_t count;
    bool has_keys;
    enum { UNSEEN, OPEN, CLOSED } state;
    struct extent extent;
};

/* Something that may be referred to again. They are listed in the order of their offsets. */
struct object {
    uint64_t offset;
    tidepool_value value;
};

struct reader {
    const struct parcel *parcel;
    struct cursor cursor;
    bool is_whole, is_out_of_memory;
    int skipping; /* depth inside what is not kept */
    struct chunk *kept, *scratch;
    struct seen described; /* a record -> its place in the next */
    struct buffer described_values;
    struct buffer objects;
    size_t repeats_left;
    tidepool_value keys[KEY_SLOTS];
};

static const tidepool_value other = {.type = TIDEPOOL_OTHER};

static void *allocate(struct reader *reader, struct chunk **chunks, size_t count, size_t each)
{
    const size_t alignment = _Alignof(tidepool_value);
    bool is_sane = count < SIZE_MAX / 2 / each;
    size_t size = (count * each + alignment - 1) / alignment * alignment;
    struct chunk *chunk = *chunks;
    if (!is_sane || !chunk || chunk->size - chunk->used < size) {
        size_t usual = !chunk                        ? SMALLEST_CHUNK
                       : chunk->size < LARGEST_CHUNK ? 2 * chunk->size
                                                     : LARGEST_CHUNK;
        size_t room = size > usual ? size : usual;
        if (!(chunk = is_sane ? calloc(1, sizeof *chunk + room) : NULL)) {
            reader->is_out_of_memory = true;
            return NULL;
        }
        chunk->next = *chunks;
        chunk->size = room;
        *chunks = chunk;
    }
    chunk->used += size;
    return chunk->bytes + chunk->used - size;
}

static void free_chunks(struct chunk *chunk)
{
    for (struct chunk *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
}

static int compare_offsets(const void *offset, const void *object)
{
    uint64_t wanted = *(const uint64_t *)offset;
    uint64_t found = ((const struct object *)object)->offset;
    return (wanted > found) - (wanted < found);
}

static tidepool_value recall(const struct reader *reader, uint64_t offset)
{
    size_t count = reader->objects.size / sizeof(struct object);
    const struct object *object =
        count ? bsearch(&offset, reader->objects.data, count, sizeof *object, compare_offsets)
              : NULL;
    return object ? object->value : other;
}

static tidepool_value new_string(struct reader *reader, const struct token *string)
{
    bool is_kept = reader->is_whole || string->flags & FLAG_SHARED || !reader->skipping;
    char *copy = is_kept ? allocate(reader, &reader->kept, string->size + 1, 1) : NULL;
    return copy ? (tidepool_value){TIDEPOOL_STRING,
                                   .string = memcpy(copy, string->bytes, string->size),
                                   .length = string->size}
                : other;
}

static tidepool_value new_table(struct reader *reader, size_t items, size_t pairs)
{
    size_t count = pairs ? 2 * (items + pairs) : items;
    struct table *table =
        reader->is_whole ? allocate(reader, &reader->scratch, 1, sizeof *table) : NULL;
    tidepool_value *values = table ? allocate(reader, &reader->kept, count, sizeof *values) : NULL;
    if (!values) {
        return other;
    }
    *table = (struct table){values, count, pairs > 0};
    return (tidepool_value){TIDEPOOL_TABLE, .pointer = table};
}

static tidepool_value read_value(struct reader *reader);
static tidepool_value read_described(struct reader *reader, const struct description *description,
                                     const struct token *token, int depth);

static void read_table_body(struct reader *reader, const struct token *token,
                            const struct table *table)
{
    for (size_t i = 0, place = 0; i < token->items + 2 * (size_t)token->pairs; i++) {
        tidepool_value value = read_value(reader);
        if (table && table->has_keys && i < token->items) {
            table->values[place++] = (tidepool_value){TIDEPOOL_INTEGER, .integer = (int64_t)i + 1};
        }
        if (table) {
            table->values[place++] = value;
        }
    }
    read_value(reader); /* its metatable */
}

static void read_body(struct reader *reader, const struct token *token, tidepool_value value)
{
    reader->skipping++;
    if (token->tag != TAG_FUNCTION) {
        read_table_body(reader, token, value.type == TIDEPOOL_TABLE ? value.pointer : NULL);
    }
    for (int i = 0; token->tag == TAG_FUNCTION && i < token->upvalues; i++) {
        read_value(reader);
    }
    reader->skipping--;
}

static void read_fills(struct reader *reader)
{
    while (cursor_peek(&reader->cursor) == TAG_FILL) {
        struct token filled = cursor_reread(&reader->cursor, cursor_read(&reader->cursor).target);
        read_body(reader, &filled, recall(reader, filled.offset));
    }
}

static tidepool_type type_in_c(struct attachment attachment)
{
    for (tidepool_type type = TIDEPOOL_CHANNEL; type <= TIDEPOOL_USERDATA; type++) {
        if (handle_type_of(type) == attachment.type) {
            return type;
        }
    }
    return TIDEPOOL_OTHER;
}

static tidepool_value read_object(struct reader *reader, const struct token *token)
{
    struct object object = {token->offset, other};
    if (token->tag == TAG_STRING) {
        object.value = new_string(reader, token);
    } else if (token->tag == TAG_TABLE) {
        object.value = new_table(reader, token->items, token->pairs);
    } else if (token->tag == TAG_NUMBERED) {
        object.value = read_described(reader, parcel_description(reader->parcel), token, 0);
    } else if (token->tag == TAG_DESCRIBED) {
        struct attachment attached = parcel_attachment(reader->parcel, token->attachment);
        object.value = read_described(
            reader, attached.type == &description_type ? attached.object : NULL, token, 0);
    } else if (token->tag == TAG_HANDLE && reader->is_whole) {
        struct attachment handle = parcel_attachment(reader->parcel, token->attachment);
        if (type_in_c(handle) != TIDEPOOL_OTHER) {
            object.value = (tidepool_value){type_in_c(handle), .pointer = handle.object};
        }
    }
    if (token->flags & FLAG_SHARED) {
        buffer_append(&reader->objects, &object, sizeof object);
    }
    if (token->tag == TAG_REBUILD) {
        for (uint32_t i = 0; i <= token->items; i++) { /* and TAG_END */
            read_value(reader);
        }
    } else if (tag_has_body(token->tag) && !(token->flags & FLAG_DEFERRED)) {
        read_body(reader, token, object.value);
    }
    return object.value;
}

static tidepool_value read_scalar(struct reader *reader, const struct token *token)
{
    switch (token->tag) {
    case TAG_NIL:
        return (tidepool_value){.type = TIDEPOOL_NIL};
    case TAG_FALSE:
    case TAG_TRUE:
        return (tidepool_value){TIDEPOOL_BOOLEAN, .boolean = token->tag == TAG_TRUE};
    case TAG_INT32:
    case TAG_INT64:
        return (tidepool_value){TIDEPOOL_INTEGER, .integer = token->integer};
    case TAG_FLOAT:
        return (tidepool_value){TIDEPOOL_NUMBER, .number = token->real};
    case TAG_POINTER:
        return (tidepool_value){TIDEPOOL_POINTER, .pointer = token->pointer};
    default:
        return token_is_text(token) ? new_string(reader, token) : other;
    }
}

/* A table that keeps its identity, such as a module's constant, is in a description. */
static tidepool_value read_described(struct reader *reader, const struct description *description,
                                     const struct token *token, int depth)
{
    const struct record *record = description_find(description, token->number);
    if (!record || record->kind != RECORD_TABLE || !reader->is_whole || depth > DEEPEST_TABLE) {
        return read_scalar(reader, token);
    }
    struct seen_entry *entry = seen_at(&reader->described, record);
    reader->is_out_of_memory |= !entry;
    if (!entry || entry->mark != MARK_NEW) {
        return entry ? ((const tidepool_value *)reader->described_values.data)[entry->place]
                     : other;
    }
    struct slots slots = slots_of(record);
    size_t pairs = 0;
    while (slots_next(&slots)) {
        pairs += slots.key.tag != TAG_NIL;
    }
    tidepool_value value = new_table(reader, 0, pairs);
    if (value.type != TIDEPOOL_TABLE || !buffer_reserve(&reader->described_values, sizeof value)) {
        reader->is_out_of_memory = true;
        return other;
    }
    entry->mark = MARK_OPAQUE;
    entry->place = reader->described_values.size / sizeof value & (UINT64_MAX >> 3);
    buffer_append(&reader->described_values, &value, sizeof value);
    tidepool_value *next = ((struct table *)value.pointer)->values;
    for (slots = slots_of(record); slots_next(&slots);) {
        if (slots.key.tag != TAG_NIL) {
            *next++ = read_described(reader, description, &slots.key, depth + 1);
            *next++ = read_described(reader, description, &slots.value, depth + 1);
        }
    }
    return value;
}

static tidepool_value read_value(struct reader *reader)
{
    read_fills(reader);
    struct token token = cursor_read(&reader->cursor);
    switch (token.tag) {
    case TAG_NEW_KEY:
        return reader->keys[token.slot] = read_value(reader);
    case TAG_OLD_KEY:
        return reader->keys[token.slot];
    case TAG_JOIN:
        return read_value(reader);
    case TAG_REFERENCE:
        return recall(reader, token.target);
    default:
        return token.tag <= TAG_SHORT_STRING ? read_scalar(reader, &token)
                                             : read_object(reader, &token);
    }
}

/* Lua keeps a list that was filled out of order as fields. */
static void make_list_if_it_is_one(struct reader *reader, struct table *table)
{
    size_t length = table->count / 2;
    for (size_t i = 0; i < table->count; i += 2) {
        const tidepool_value *key = &table->values[i];
        if (key->type != TIDEPOOL_INTEGER || key->integer < 1 || (uint64_t)key->integer > length) {
            return;
        }
    }
    tidepool_value *items = allocate(reader, &reader->kept, length, sizeof *items);
    for (size_t i = 0; items && i < table->count; i += 2) {
        items[table->values[i].integer - 1] = table->values[i + 1];
    }
    *table = items ? (struct table){items, length, false, CLOSED, table->extent} : *table;
}

static struct extent make_tree(struct reader *reader, tidepool_value *value, int depth)
{
    struct table *table = value->type == TIDEPOOL_TABLE ? value->pointer : NULL;
    if (table && table->state == UNSEEN && depth < DEEPEST_TABLE) {
        table->state = OPEN;
        table->extent = (struct extent){1, 1};
        for (size_t i = 0; i < table->count; i++) {
            struct extent part = make_tree(reader, &table->values[i], depth + 1);
            if (part.height >= table->extent.height) {
                table->extent.height = part.height + 1;
            }
            table->extent.weight += part.weight;
        }
        table->state = CLOSED;
        if (table->has_keys) {
            make_list_if_it_is_one(reader, table);
        }
    } else if (table && table->state == CLOSED && depth + table->extent.height <= DEEPEST_TABLE &&
               table->extent.weight <= reader->repeats_left) {
        reader->repeats_left -= table->extent.weight;
    } else {
        *value = table ? other : *value;
        return (struct extent){0, 1};
    }
    *value =
        (tidepool_value){table->has_keys ? TIDEPOOL_TABLE : TIDEPOOL_LIST, .pointer = table->values,
                         .length = table->has_keys ? table->count / 2 : table->count};
    return table->extent;
}

static void hold_handles(struct values *values, const struct parcel *parcel)
{
    for (uint32_t i = 0; i < parcel->attachments; i++) {
        struct attachment handle = parcel_attachment(parcel, i);
        if (type_in_c(handle) == TIDEPOOL_OTHER ||
            !buffer_reserve(&values->handles, sizeof handle)) {
            continue;
        }
        buffer_append(&values->handles, &handle, sizeof handle);
        if (handle.type == &channel_type) {
            channel_hold_outside(handle.object);
        } else {
            handle.type->retain(handle.object);
        }
    }
}

struct values *values_read(const struct parcel *parcel, bool is_whole)
{
    struct values *values = calloc(1, sizeof *values + parcel->count * sizeof *values->list);
    if (!values) {
        return NULL;
    }
    struct reader reader;
    memset(&reader, 0, offsetof(struct reader, keys));
    reader.parcel = parcel;
    reader.cursor = cursor_open(parcel);
    reader.is_whole = is_whole;
    reader.repeats_left = MOST_REPEATED_VALUES;
    for (; values->count < parcel->count; values->count++) {
        values->list[values->count] = read_value(&reader);
    }
    read_fills(&reader);
    for (size_t i = 0; i < values->count; i++) {
        make_tree(&reader, &values->list[i], 0);
    }
    if (is_whole) {
        hold_handles(values, parcel);
    }
    bool has_failed = reader.is_out_of_memory || reader.objects.failed || values->handles.failed;
    values->memory = reader.kept;
    free_chunks(reader.scratch);
    buffer_free(&reader.objects);
    buffer_free(&reader.described_values);
    seen_free(&reader.described);
    if (has_failed) {
        values_free(values);
    }
    return has_failed ? NULL : values;
}

void values_free(struct values *values)
{
    if (values) {
        const struct attachment *handles = (const void *)values->handles.data;
        for (size_t i = 0; i < values->handles.size / sizeof *handles; i++) {
            if (handles[i].type == &channel_type) {
                channel_release_outside(handles[i].object);
            } else {
                handles[i].type->release(handles[i].object);
            }
        }
        buffer_free(&values->handles);
        free_chunks(values->memory);
        free(values);
    }
}

void tidepool_value_free(tidepool_value *value)
{
    values_free(value ? CONTAINER_OF(value, struct values, list) : NULL);
}

const tidepool_value *tidepool_get_field(const tidepool_value *table, const char *name)
{
    static const tidepool_value nil = {.type = TIDEPOOL_NIL};
    size_t length = name ? strlen(name) : 0;
    for (size_t i = 0; table && name && table->type == TIDEPOOL_TABLE && i < table->length; i++) {
        const tidepool_value *key = &table->fields[i].key;
        if (key->type == TIDEPOOL_C_STRING
                ? strcmp(key->string, name) == 0
                : key->type == TIDEPOOL_STRING && key->length == length &&
                      memcmp(key->string, name, length) == 0) {
            return &table->fields[i].value;
        }
    }
    return &nil;
}
