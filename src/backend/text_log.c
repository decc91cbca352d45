/* The pool's side of text_log.h. Nothing that it reads is believed. */
#include "backend/child.h"

#include <errno.h>

static int write_record(struct child *child, const struct text_record *record, const char *bytes,
                        bool flushes)
{
    const struct known_object *known =
        record->file ? objects_by_number(&child->codec.objects, record->file) : NULL;
    if (record->file && (!known || known->it.type->crossing != CROSSES_AS_OUTPUT)) {
        return EBADF;
    }
    if (writer_current && record->item) { /* a subtask has its item's */
        writer_current->item = record->item;
    }
    return sink_write(known ? known->it.object : &stdout_sink, bytes, (size_t)record->size,
                      flushes);
}

static void note_unreported(int error)
{
    if (error && writer_current && !writer_current->output) {
        writer_current->unreported = error;
    }
}

bool child_has_unread_text(void *source)
{
    const struct child *child = source;
    return notes_of(child)->texts.used > child->text_read;
}

void child_read_text(struct child *child, bool empties)
{
    struct text_log *log = &notes_of(child)->texts;
    size_t used = atomic_load_explicit(&log->used, memory_order_acquire);
    size_t next = child->text_read;
    if (used == 0 || used > sizeof log->bytes) {
        return;
    }
    bool flushes_stdout = false;
    for (struct text_record record; next + sizeof record <= used;
         next += sizeof record + (size_t)record.size) {
        memcpy(&record, log->bytes + next, sizeof record);
        if (record.size > used - next - sizeof record) {
            break;
        }
        flushes_stdout |= record.flushes && !record.file;
        note_unreported(write_record(child, &record, log->bytes + next + sizeof record,
                                     record.flushes && record.file));
    }
    if (flushes_stdout) {
        sink_write(&stdout_sink, "", 0, true);
    }
    if (empties) {
        log->used = 0;
    }
    child->text_read = empties ? 0 : used;
}

int child_serve_write(struct child *child, struct frame *request)
{
    struct text_record record = {0};
    size_t size;
    const char *bytes = frame_take_bytes(request, &size);
    memcpy(&record, bytes, size == sizeof record ? size : 0);
    bytes = frame_take_bytes(request, &size);
    record.size = size;
    child_read_text(child, true);
    int error = write_record(child, &record, bytes, record.flushes);
    if (writer_current && writer_current->unreported) {
        error = writer_current->unreported;
        writer_current->unreported = 0;
    }
    return error;
}
