#include "os/blob.h"

#include "os/external.h"
#include "transfer/code.h"
#include "transfer/error.h"
#include "transfer/format.h"
#include "transfer/parcel.h"

#include <stdlib.h>

void attachment_release(struct attachment attachment, bool was_sent)
{
    if (!attachment.type) {
        blob_release(attachment.object);
    } else if (attachment.type->unload) {
        attachment.type->unload(attachment.object, was_sent);
    } else {
        attachment.type->release(attachment.object);
    }
}

uint32_t attachments_add(lua_State *L, struct buffer *list, const struct handle_type *type,
                         void *object)
{
    struct attachment attachment = {type, object};
    if (!object || !buffer_reserve(list, sizeof attachment)) {
        error_raise_memory(L);
    }
    if (type) {
        type->retain(object);
    } else {
        blob_retain(object);
    }
    buffer_append(list, &attachment, sizeof attachment);
    return (uint32_t)(list->size / sizeof attachment - 1);
}

void attachments_recall(struct buffer *list)
{
    for (size_t offset = 0; offset < list->size; offset += sizeof(struct attachment)) {
        struct attachment attachment;
        memcpy(&attachment, list->data + offset, sizeof attachment);
        attachment_release(attachment, false);
    }
    list->size = 0;
}

void parcel_recall(struct parcel *parcel)
{
    for (uint32_t i = 0; i < parcel->attachments; i++) {
        attachment_release(parcel_attachment(parcel, i), false);
    }
    parcel->attachments = parcel->has_description = 0;
}

const char *parcel_values_end(const struct parcel *parcel)
{
    const char *end = parcel_bytes(parcel) + parcel_size(parcel) -
                      parcel->attachments * sizeof(struct attachment);
    uint32_t size = 0;
    if (parcel->has_module) {
        end -= sizeof size;
        memcpy(&size, end, sizeof size);
    }
    return end - size;
}

const char *parcel_module(const struct parcel *parcel)
{
    return parcel->has_module ? parcel_values_end(parcel) : NULL;
}

struct description *parcel_description(const struct parcel *parcel)
{
    struct attachment last = parcel->has_description
                                 ? parcel_attachment(parcel, parcel->attachments - 1U)
                                 : (struct attachment){0};
    return last.type && last.type->crossing == CROSSES_AS_DESCRIPTION ? last.object : NULL;
}

void parcel_clear(struct parcel *parcel)
{
    for (uint32_t i = 0; i < parcel->attachments; i++) {
        attachment_release(parcel_attachment(parcel, i), true);
    }
    if (parcel->inline_size == PARCEL_ON_HEAP) {
        external_add(-(ptrdiff_t)parcel->heap.size);
        free(parcel->heap.bytes);
    }
    *parcel = (struct parcel){0};
}

struct blob *parcel_leading_code(const struct parcel *parcel)
{
    bool is_code = parcel->count > 0 && (*parcel_bytes(parcel) & TAG_MASK) == TAG_FUNCTION;
    return is_code ? parcel_attachment(parcel, 0).object : NULL;
}

bool parcel_is_costly(const struct parcel *parcel)
{
    if (parcel->inline_size == PARCEL_ON_HEAP || parcel->attachments == 0) {
        return parcel->inline_size == PARCEL_ON_HEAP;
    }
    struct attachment only = parcel_attachment(parcel, 0);
    return only.type || code_is_large(only.object);
}

/* A large block is not trimmed by a little. The sliver would soon hold something small and lasting,
 * and leave a hole that is just too short for the next parcel of this size. */
static char *take_bytes(struct buffer *bytes)
{
    bool fits = bytes->on_heap && bytes->capacity - bytes->size < bytes->size / 8;
    char *kept = fits ? bytes->data : realloc(bytes->on_heap ? bytes->data : NULL, bytes->size);
    if (kept && !bytes->on_heap) {
        memcpy(kept, bytes->data, bytes->size);
    }
    bytes->on_heap = bytes->on_heap && !kept;
    return kept;
}

bool parcel_seal(struct parcel *parcel, struct buffer *bytes, int count, size_t attachments)
{
    bool sealed = !bytes->failed;
    if (sealed && bytes->size <= PARCEL_INLINE) {
        parcel->inline_size = bytes->size & 0xFF;
        memcpy(parcel->inline_bytes, bytes->data ? bytes->data : "", bytes->size);
    } else if (sealed && (sealed = (parcel->heap.bytes = take_bytes(bytes)) != NULL)) {
        parcel->inline_size = PARCEL_ON_HEAP;
        parcel->heap.size = bytes->size;
        external_add((ptrdiff_t)bytes->size);
    }
    if (sealed) {
        parcel->count = (unsigned)count & 0x1FFFFF;
        parcel->attachments = (uint32_t)attachments & 0x3FFFFFFF;
    }
    buffer_free(bytes);
    return sealed;
}

/* ---- A parcel as a channel's message ---- */

static void destroy(struct message *message)
{
    parcel_clear(message_parcel(message));
    external_add(-(ptrdiff_t)sizeof(struct parcel_message));
    free(CONTAINER_OF(message, struct parcel_message, message));
}

struct message *message_create(const struct parcel *parcel)
{
    struct parcel_message *made = malloc(sizeof *made);
    if (!made) {
        return NULL;
    }
    external_add(sizeof *made);
    *made = (struct parcel_message){.message.destroy = destroy, .parcel = *parcel};
    return &made->message;
}
