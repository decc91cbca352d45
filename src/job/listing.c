#include "job/listing.h"

#include "job/batch.h"
#include "state/profile.h"

#include <poll.h>
#include <stdlib.h>

#define HOOK_PATIENCE (100 * MILLISECOND) /* after which a running task must be in C code */
#define PATIENCE (2 * SECOND)

int64_t job_index(const struct job *job)
{
    if (job->index == 0 || (job->map_function && job->map_function->is_step)) {
        return 0;
    }
    return job->index + (job->batch ? (int64_t)job->batch->finished : 0);
}

static struct listed_task *entries_of(const struct buffer *list, size_t *count)
{
    *count = list->size / sizeof(struct listed_task);
    return (struct listed_task *)list->data;
}

static void add(struct task *task, void *list)
{
    const struct attempt *attempt = task_status(task) == TASK_RUNNING ? task->attempt : NULL;
    struct listed_task entry = {task, attempt ? attempt->began : task->waiting_since,
                                task_attempt(task),
                                task->kind->runs_lua ? job_index(job_of(task)) : 0};
    if (!task->is_warm_up && buffer_reserve(list, sizeof entry)) {
        task_retain(task);
        buffer_append(list, &entry, sizeof entry);
    }
}

static int compare_ages(const void *one, const void *other)
{
    const struct listed_task *first = one;
    const struct listed_task *second = other;
    int64_t difference =
        first->since != second->since ? first->since - second->since : first->index - second->index;
    return (difference > 0) - (difference < 0);
}

/* ---- Looking. These run under the pool's lock, which keeps the attempt and its runner alive. ----
 */

static void take_answer_or_note_subject(struct attempt *attempt, void *data)
{
    struct listed_task *entry = data;
    struct look *look = &attempt->stop.look;
    int64_t processor_time = entry->subject.processor_time;
    if (entry->was_asked) {
        entry->sighting = atomic_exchange(&look->sighting, NULL);
    }
    entry->subject = subject_of(attempt->task->runner, look->running);
    entry->subject.processor_time = processor_time;
    entry->answers_itself = attempt->stop.can_kill;
    entry->is_beneath_another = attempt->task->runner->stop != &attempt->stop;
}

static void ask(struct attempt *attempt, void *data)
{
    struct listed_task *entry = data;
    if (!entry->was_asked) {
        free(
            atomic_exchange(&attempt->stop.look.sighting, NULL)); /* an answer that came too late */
    }
    entry->was_asked = true;
    attempt->stop.look.is_wanted = true;
    if (!entry->answers_itself) {
        attempt_signal(attempt);
    }
}

/* False once there is nothing more to wait for. */
static bool look_at(struct listed_task *entry, int64_t spent)
{
    if (entry->sighting || !entry->task->kind->runs_lua ||
        !task_visit_attempt(entry->task, take_answer_or_note_subject, entry) || entry->sighting) {
        return false;
    }
    bool is_running = !entry->answers_itself && subject_is_running(&entry->subject);
    if (entry->answers_itself ? !entry->was_asked : is_running && spent < HOOK_PATIENCE) {
        task_visit_attempt(entry->task, ask, entry);
    } else if (!entry->answers_itself) {
        entry->sighting = subject_read(&entry->subject, is_running);
    }
    return !entry->sighting && (entry->answers_itself || spent < 3 * HOOK_PATIENCE);
}

static void look_at_all(struct listed_task *entries, size_t count)
{
    int64_t began = clock_now();
    for (bool is_any_left = true; is_any_left && clock_now() - began < PATIENCE;) {
        int64_t spent = clock_now() - began;
        is_any_left = false;
        for (size_t i = 0; i < count; i++) {
            is_any_left |= look_at(&entries[i], spent);
        }
        poll(NULL, 0, is_any_left ? 1 : 0);
    }
    for (struct listed_task *entry = entries; entry < entries + count; entry++) {
        if (entry->index > 0 && entry->sighting && entry->sighting->items_done > 0) {
            entry->index = job_of(entry->task)->index + entry->sighting->items_done;
        }
    }
}

void listing_make(struct pool *pool, enum task_status status, size_t limit, struct buffer *list)
{
    pool_visit_tasks(pool, status, limit, add, list);
    size_t count;
    struct listed_task *entries = entries_of(list, &count);
    if (count > 0) {
        qsort(entries, count, sizeof *entries, compare_ages);
    }
    for (; count > limit; count--, list->size -= sizeof *entries) {
        task_release(entries[count - 1].task);
    }
    if (status == TASK_RUNNING) {
        look_at_all(entries, count);
    }
}

void listing_free(struct buffer *list)
{
    size_t count;
    struct listed_task *entries = entries_of(list, &count);
    for (size_t i = 0; i < count; i++) {
        task_release(entries[i].task);
        free(entries[i].sighting);
    }
    buffer_free(list);
}

void job_note_stuck(struct task *task)
{
    const struct attempt *attempt = task->attempt;
    struct subject subject = subject_of(task->runner, attempt->stop.look.running);
    const struct sighting *seen = job_of(task)->last_seen = subject_read(&subject, true);
    if (task->runner->samples_due) {
        profile_record_unreturned(pool_label(task->pool), seen ? seen->traceback : "",
                                  profile_take_due(task->runner));
    }
}
