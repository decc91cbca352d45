#include "os/held_text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum { FIRST_BLOCK = 256, FULL_BLOCK = 64 << 10, MOST_IN_MEMORY = 8 << 20 };

/* Each of its records is a `struct text`, with a reference to its sink, and then the bytes. */
struct block {
    struct list link;
    char *bytes; /* NULL while they are in the file */
    size_t first, last_record, size, capacity;
    uint64_t offset;
};

static struct block *last_block(struct list *held)
{
    return list_empty(held) ? NULL : CONTAINER_OF(held->previous, struct block, link);
}

static void free_bytes(struct text_store *store, struct block *block)
{
    store->in_memory -= block->capacity;
    free(block->bytes);
    block->bytes = NULL;
    block->capacity = 0;
}

static int open_file(struct text_store *store)
{
    const char *folder = getenv("TMPDIR");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/tidepool-XXXXXX", folder && *folder ? folder : "/tmp");
    if ((store->file = mkstemp(path)) < 0) {
        return errno;
    }
    fcntl(store->file, F_SETFD, FD_CLOEXEC);
    unlink(path);
    store->has_file = true;
    return 0;
}

static int move_to_file(struct text_store *store, struct block *block)
{
    lock_acquire(&store->lock);
    int error = store->has_file ? 0 : open_file(store);
    block->offset = store->in_file > 0 ? store->file_end : 0;
    for (size_t done = 0; !error && done < block->size;) {
        ssize_t count = pwrite(store->file, block->bytes + done, block->size - done,
                               (off_t)(block->offset + done));
        error = count < 0 && errno != EINTR ? errno : 0;
        done += count > 0 ? (size_t)count : 0;
    }
    if (!error) {
        store->file_end = block->offset + block->size;
        store->in_file++;
        free_bytes(store, block);
    }
    lock_release(&store->lock);
    return error;
}

static int fetch_from_file(struct text_store *store, struct block *block)
{
    if (!(block->bytes = malloc(block->size))) {
        return ENOMEM;
    }
    store->in_memory += block->capacity = block->size;
    lock_acquire(&store->lock);
    ssize_t count = pread(store->file, block->bytes, block->size, (off_t)block->offset);
    store->in_file--;
    lock_release(&store->lock);
    return count == (ssize_t)block->size ? 0 : EIO;
}

static int close_last_block(struct list *held, struct text_store *store)
{
    struct block *last = last_block(held);
    return last && last->bytes && store->in_memory > MOST_IN_MEMORY ? move_to_file(store, last) : 0;
}

/* Leaves a last block with room for `size` more bytes. */
static int make_room(struct list *held, struct text_store *store, size_t size)
{
    bool is_empty = list_empty(held);
    struct block *block = CONTAINER_OF(held->previous, struct block, link);
    if (!is_empty && block->bytes && block->capacity - block->size >= size) {
        return 0;
    }
    bool is_new = is_empty || !block->bytes || block->size + size > FULL_BLOCK;
    int error = is_new ? close_last_block(held, store) : 0;
    if (error || (is_new && !(block = calloc(1, sizeof *block)))) {
        return error ? error : ENOMEM;
    }
    size_t ample =
        block->size + size > FULL_BLOCK / 2 || !is_empty ? FULL_BLOCK : 2 * size + FIRST_BLOCK;
    size_t capacity = size > ample ? size : ample;
    char *bytes = realloc(block->bytes, capacity);
    if (!bytes) {
        free(is_new ? block : NULL);
        return ENOMEM;
    }
    store->in_memory += capacity - block->capacity;
    block->bytes = bytes;
    block->capacity = capacity;
    if (is_new) {
        list_append(held, &block->link);
    }
    return 0;
}

int held_append(struct list *held, struct text_store *store, const struct text *text)
{
    int error = make_room(held, store, sizeof *text + text->size);
    if (error) {
        return error;
    }
    struct block *block = last_block(held);
    struct text record = {NULL};
    if (block->size > block->first) {
        memcpy(&record, block->bytes + block->last_record, sizeof record);
    }
    if (record.sink != text->sink || record.item != text->item) {
        record = (struct text){text->sink, .item = text->item};
        sink_retain(text->sink);
        block->last_record = block->size;
        block->size += sizeof record;
    }
    record.size += text->size;
    record.flushes |= text->flushes;
    memcpy(block->bytes + block->last_record, &record, sizeof record);
    memcpy(block->bytes + block->size, text->bytes, text->size);
    block->size += text->size;
    return 0;
}

/* False if a record is left. */
static bool read_block(struct block *block, int64_t last_item,
                       void (*visit)(void *data, const struct text *text), void *data)
{
    for (struct text text; block->first < block->size; block->first += sizeof text + text.size) {
        memcpy(&text, block->bytes + block->first, sizeof text);
        if (text.item > last_item) {
            return false;
        }
        text.bytes = block->bytes + block->first + sizeof text;
        visit(data, &text);
        sink_release(text.sink);
    }
    return true;
}

static void drop_block(struct text_store *store, struct block *block)
{
    list_remove(&block->link);
    free_bytes(store, block);
    free(block);
}

int held_release(struct list *held, struct text_store *store, int64_t last_item,
                 void (*pass_on)(void *data, const struct text *text), void *data)
{
    int first_error = 0;
    for (struct list *link = held->next, *next; link != held; link = next) {
        struct block *block = CONTAINER_OF(link, struct block, link);
        int error = block->bytes ? 0 : fetch_from_file(store, block);
        if (!error && !read_block(block, last_item, pass_on, data)) {
            break;
        }
        first_error = first_error ? first_error : error;
        next = link->next;
        drop_block(store, block);
    }
    return first_error;
}

struct joining {
    struct list *held;
    struct text_store *store;
};

static void append_within_room(void *data, const struct text *text)
{
    const struct joining *joining = data;
    held_append(joining->held, joining->store, text);
}

/* Small blocks are copied, or a million items that wait would each keep one. */
int held_join(struct list *held, struct text_store *store, struct list *later)
{
    int first_error = 0;
    for (struct list *link; (link = list_pop(later));) {
        struct block *block = CONTAINER_OF(link, struct block, link);
        bool is_small = block->bytes && block->size < FULL_BLOCK / 2;
        int error = is_small ? make_room(held, store, block->size) : close_last_block(held, store);
        if (is_small && !error) {
            read_block(block, INT64_MAX, append_within_room, &(struct joining){held, store});
            drop_block(store, block);
        } else {
            list_append(held, link);
        }
        first_error = first_error ? first_error : error;
    }
    return first_error;
}

void text_store_free(struct text_store *store)
{
    if (store->has_file) {
        close(store->file);
    }
}
