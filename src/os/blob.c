#include "os/blob.h"

#include "os/external.h"

#include <stdlib.h>
#include <string.h>

struct blob *blob_create(const char *label, const void *bytes, size_t size)
{
    size_t label_size = strlen(label) + 1;
    struct blob *blob = malloc(sizeof *blob + size + 1 + label_size);
    if (!blob) {
        return NULL;
    }
    external_add((ptrdiff_t)size);
    atomic_init(&blob->references, 1);
    blob->more = NULL;
    blob->size = size;
    memcpy(blob->bytes, bytes, size);
    blob->bytes[size] = '\0';
    blob->label = memcpy(blob->bytes + size + 1, label, label_size);
    return blob;
}

struct blob *blob_retain(struct blob *blob)
{
    if (blob) {
        refcount_add(&blob->references);
    }
    return blob;
}

void blob_release(struct blob *blob)
{
    if (blob && refcount_drop(&blob->references)) {
        external_add(-(ptrdiff_t)blob->size);
        blob_release(blob->more);
        free(blob);
    }
}
