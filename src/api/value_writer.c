#include "api/api.h"

#include "bind/bind.h"
#include "shared/region.h"
#include "shared/userdata.h"
#include "transfer/format.h"

#include <limits.h>
#include <math.h>

static void put_value(struct value_writer *writer, const tidepool_value *value, int depth);

static void put_field(struct value_writer *writer, const tidepool_field *field, int depth)
{
    const tidepool_value *key = &field->key;
    if (key->type == TIDEPOOL_NIL || (key->type == TIDEPOOL_NUMBER && isnan(key->number))) {
        writer->problem = "a table has a key that is nil or NaN";
    }
    put_value(writer, key, depth);
    put_value(writer, &field->value, depth);
}

static void put_table(struct value_writer *writer, const tidepool_value *table, int depth)
{
    bool is_list = table->type == TIDEPOOL_LIST;
    if (depth > DEEPEST_TABLE) {
        writer->problem = "a table holds itself, or is nested more than 200 deep";
    } else if (table->length > INT_MAX || (table->length > 0 && !table->pointer)) {
        writer->problem = "a table's items or fields are NULL, or its length is above INT_MAX";
    }
    uint32_t counts[2] = {0, 0};
    counts[!is_list] = (uint32_t)table->length;
    put_tagged(&writer->out, TAG_TABLE, counts, sizeof counts);
    for (size_t i = 0; i < table->length && !writer->problem && !writer->out.failed; i++) {
        if (is_list) {
            put_value(writer, &table->items[i], depth + 1);
        } else {
            put_field(writer, &table->fields[i], depth + 1);
        }
    }
    put_tag(&writer->out, TAG_NIL); /* its metatable */
}

const struct handle_type *handle_type_of(tidepool_type type)
{
    static const struct handle_type *const types[] = {
        [TIDEPOOL_CHANNEL] = &channel_type, &array_type, &userdata_type};
    return (unsigned)type <= TIDEPOOL_USERDATA ? types[type] : NULL;
}

static void put_handle(struct value_writer *writer, const tidepool_value *value)
{
    struct attachment attachment = {handle_type_of(value->type), value->pointer};
    uint32_t index = (uint32_t)(writer->attachments.size / sizeof attachment);
    buffer_append(&writer->attachments, &attachment, sizeof attachment);
    put_tagged(&writer->out, TAG_HANDLE, &index, sizeof index);
}

static void put_value(struct value_writer *writer, const tidepool_value *value, int depth)
{
    struct buffer *out = &writer->out;
    if (value->type == TIDEPOOL_NIL) {
        put_tag(out, TAG_NIL);
    } else if (value->type == TIDEPOOL_BOOLEAN) {
        put_tag(out, value->boolean ? TAG_TRUE : TAG_FALSE);
    } else if (value->type == TIDEPOOL_INTEGER) {
        put_integer(out, value->integer);
    } else if (value->type == TIDEPOOL_NUMBER) {
        put_float(out, value->number);
    } else if (value->type == TIDEPOOL_POINTER) {
        writer->has_pointer |= value->pointer != NULL;
        put_pointer(out, value->pointer);
    } else if (value->type == TIDEPOOL_STRING && value->string) {
        put_string(out, value->string, value->length);
    } else if (value->type == TIDEPOOL_C_STRING && value->string) {
        put_string(out, value->string, strlen(value->string));
    } else if (value->type == TIDEPOOL_LIST || value->type == TIDEPOOL_TABLE) {
        put_table(writer, value, depth);
    } else if (handle_type_of(value->type) && value->pointer) {
        put_handle(writer, value);
    } else {
        writer->problem = "a value has a type that cannot be passed, or a NULL string or handle";
    }
}

void write_value(struct value_writer *writer, const tidepool_value *value)
{
    writer->count++;
    if (!writer->problem) {
        put_value(writer, value, 1);
    }
}

void write_text(struct value_writer *writer, const char *text)
{
    write_value(writer, &(tidepool_value){TIDEPOOL_C_STRING, .string = text});
}

tidepool_status write_parcel(struct value_writer *writer, const char *module, struct parcel *parcel)
{
    struct buffer *out = &writer->out;
    if (module) {
        buffer_append(out, module, strlen(module) + 1);
        buffer_append(out, &(uint32_t){(uint32_t)strlen(module) + 1}, sizeof(uint32_t));
    }
    buffer_append(out, writer->attachments.data, writer->attachments.size);
    out->failed |= writer->problem || writer->attachments.failed;
    size_t handles = writer->attachments.size / sizeof(struct attachment);
    buffer_free(&writer->attachments);
    if (!parcel_seal(parcel, out, writer->count, handles)) {
        return writer->problem ? api_invalid(writer->problem) : api_refused(REFUSED_NO_MEMORY);
    }
    parcel->has_module = module != NULL;
    parcel->has_pointer = writer->has_pointer;
    for (uint32_t i = 0; i < handles; i++) {
        struct attachment handle = parcel_attachment(parcel, i);
        handle.type->retain(handle.object);
    }
    return TIDEPOOL_OK;
}
