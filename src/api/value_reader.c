/* Two passes. The first follows value/format.h and builds every table, since a part of something
 * that C cannot hold may be referred to later. The second turns that graph into trees. */
#include "api/values.h"

#include "bind/bind.h"
#include "value/format.h"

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
    const char *start, *next, *end;
    bool is_whole, is_out_of_memory;
    int skipping; /* depth inside what is not kept */
    struct chunk *kept, *scratch;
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

#define READ(reader, type)                                                                         \
    (*(type *)memcpy(&(type){0}, ((reader)->next += sizeof(type)) - sizeof(type), sizeof(type)))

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

static tidepool_value read_string(struct reader *reader, size_t length, bool is_shared)
{
    bool is_kept = reader->is_whole || is_shared || !reader->skipping;
    char *copy = is_kept ? allocate(reader, &reader->kept, length + 1, 1) : NULL;
    reader->next += length;
    return copy ? (tidepool_value){TIDEPOOL_STRING,
                                   .string = memcpy(copy, reader->next - length, length),
                                   .length = length}
                : other;
}

static tidepool_value new_table(struct reader *reader)
{
    size_t items = READ(reader, uint32_t);
    size_t pairs = READ(reader, uint32_t);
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

static void read_table_body(struct reader *reader, const char *tag, const struct table *table)
{
    uint32_t counts[2];
    memcpy(counts, tag + 1, sizeof counts);
    for (size_t i = 0, place = 0; i < counts[0] + 2 * (size_t)counts[1]; i++) {
        tidepool_value value = read_value(reader);
        if (table && table->has_keys && i < counts[0]) {
            table->values[place++] = (tidepool_value){TIDEPOOL_INTEGER, .integer = (int64_t)i + 1};
        }
        if (table) {
            table->values[place++] = value;
        }
    }
    read_value(reader); /* its metatable */
}

static void read_body(struct reader *reader, const char *tag, tidepool_value value)
{
    reader->skipping++;
    if ((*tag & TAG_MASK) != TAG_FUNCTION) {
        read_table_body(reader, tag, value.type == TIDEPOOL_TABLE ? value.pointer : NULL);
    } else {
        for (int upvalues = (uint8_t)tag[1 + sizeof(uint32_t)]; upvalues > 0; upvalues--) {
            reader->next += *reader->next == TAG_JOIN ? 2 : 0;
            read_value(reader);
        }
    }
    reader->skipping--;
}

static void read_fills(struct reader *reader)
{
    while (reader->next < reader->end && *reader->next == TAG_FILL) {
        reader->next++;
        uint64_t offset = READ(reader, uint64_t);
        read_body(reader, reader->start + offset, recall(reader, offset));
    }
}

/* Reads what follows an object's tag, up to its body. */
static tidepool_value read_head(struct reader *reader, const char *tag)
{
    static const uint8_t sizes[TAG_END] = {
        [TAG_ENVIRONMENT] = 8, [TAG_ORIGINAL] = 8, [TAG_FUNCTION] = 5, [TAG_NAME] = 4};
    enum tag kind = *tag & TAG_MASK;
    reader->next += sizes[kind];
    if (kind == TAG_STRING) {
        return read_string(reader, (size_t)READ(reader, uint64_t), *tag & FLAG_SHARED);
    }
    if (kind == TAG_TABLE) {
        return new_table(reader);
    }
    if (kind == TAG_NAME) {
        uint32_t size = READ(reader, uint32_t);
        reader->next += size;
    } else if (kind == TAG_HANDLE) {
        struct attachment handle = parcel_attachment(reader->parcel, READ(reader, uint32_t));
        if (reader->is_whole && handle.type == &channel_type) {
            return (tidepool_value){TIDEPOOL_CHANNEL, .channel = handle.object};
        }
    }
    return other;
}

static tidepool_value read_object(struct reader *reader, const char *tag)
{
    struct object object = {(uint64_t)(tag - reader->start), read_head(reader, tag)};
    if (*tag & FLAG_SHARED) {
        buffer_append(&reader->objects, &object, sizeof object);
    }
    enum tag kind = *tag & TAG_MASK;
    if (kind == TAG_REBUILD) {
        for (uint32_t count = READ(reader, uint32_t); count > 0; count--) {
            read_value(reader);
        }
        read_fills(reader);
        reader->next++;
    } else if (tag_has_body(kind) && !(*tag & FLAG_DEFERRED)) {
        read_body(reader, tag, object.value);
    }
    return object.value;
}

static tidepool_value read_value(struct reader *reader)
{
    read_fills(reader);
    const char *tag = reader->next++;
    switch (*tag) {
    case TAG_NIL:
        return (tidepool_value){.type = TIDEPOOL_NIL};
    case TAG_FALSE:
    case TAG_TRUE:
        return (tidepool_value){TIDEPOOL_BOOLEAN, .boolean = *tag == TAG_TRUE};
    case TAG_INT32:
        return (tidepool_value){TIDEPOOL_INTEGER, .integer = READ(reader, int32_t)};
    case TAG_INT64:
        return (tidepool_value){TIDEPOOL_INTEGER, .integer = READ(reader, int64_t)};
    case TAG_FLOAT:
        return (tidepool_value){TIDEPOOL_NUMBER, .number = READ(reader, double)};
    case TAG_POINTER:
        return (tidepool_value){TIDEPOOL_POINTER, .pointer = READ(reader, void *)};
    case TAG_SHORT_STRING:
        return read_string(reader, READ(reader, uint8_t), false);
    case TAG_NEW_KEY: {
        uint8_t slot = READ(reader, uint8_t);
        return reader->keys[slot] = read_value(reader);
    }
    case TAG_OLD_KEY:
        return reader->keys[READ(reader, uint8_t)];
    case TAG_RETURNED:
        reader->next += sizeof(uint64_t);
        return read_value(reader);
    case TAG_REFERENCE:
        return recall(reader, READ(reader, uint64_t));
    default:
        return read_object(reader, tag);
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

static void hold_channels(struct values *values, const struct parcel *parcel)
{
    for (uint32_t i = 0; i < parcel->attachments; i++) {
        struct attachment handle = parcel_attachment(parcel, i);
        if (handle.type == &channel_type && buffer_reserve(&values->channels, sizeof(void *))) {
            channel_hold_outside(handle.object);
            buffer_append(&values->channels, &handle.object, sizeof(void *));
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
    reader.start = reader.next = parcel_bytes(parcel);
    reader.end = parcel_modules(parcel).names;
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
        hold_channels(values, parcel);
    }
    bool has_failed = reader.is_out_of_memory || reader.objects.failed || values->channels.failed;
    values->memory = reader.kept;
    free_chunks(reader.scratch);
    buffer_free(&reader.objects);
    if (has_failed) {
        values_free(values);
    }
    return has_failed ? NULL : values;
}

void values_free(struct values *values)
{
    if (values) {
        for (size_t i = 0; i < values->channels.size / sizeof(void *); i++) {
            channel_release_outside(((void **)values->channels.data)[i]);
        }
        buffer_free(&values->channels);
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
