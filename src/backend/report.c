/* Reads how a task in a worker process has ended. */
#include "backend/child.h"
#include "guard/profile.h"

static void take_failure(struct child *child, struct frame *report, struct failure **failure,
                         enum outcome outcome)
{
    size_t size;
    bool is_stop = frame_take_below(report, 2);
    const char *message = frame_take_bytes(report, &size);
    const char *traceback = frame_take_text(report);
    if (!(*failure = failure_create(outcome, message, size, traceback))) {
        frame_fail(report, frame_ran_out_of_memory);
        return;
    }
    (*failure)->is_stop = is_stop;
    codec_take_parcel(&child->codec, report, &(*failure)->value);
    if ((*failure)->value.count > 1) {
        frame_fail(report, "an error has several values");
    }
}

static void take_verdicts(struct child *child, struct frame *report)
{
    struct state_config *config = &child->backend->config;
    while (frame_take_below(report, 2)) {
        struct verdict verdict;
        snprintf(verdict.module, sizeof verdict.module, "%s", frame_take_text(report));
        snprintf(verdict.reason, sizeof verdict.reason, "%s", frame_take_text(report));
        verdict.cure = (enum cure)frame_take_below(report, CURES);
        if (!config->sandbox && !report->problem && load_report_add(&config->loads, &verdict) &&
            verdict.cure == CURE_BY_RETURNING) {
            pool_warn(child->pool, verdict.reason);
        }
    }
    int64_t load_time = (int64_t)frame_take_below(report, FOREVER);
    if (load_time > 0) {
        config->loads.time += load_time;
    }
    int64_t own_time = (int64_t)frame_take_below(report, FOREVER);
    if (own_time > 0) {
        config->loads.own_time += own_time;
    }
    if (frame_take_below(report, 2)) {
        config->init_per_task = true;
    }
}

static enum outcome take_outcome(struct frame *report)
{
    enum outcome outcome = (enum outcome)frame_take_below(report, OUTCOME_COUNT);
    if (outcome == OUTCOME_PENDING || !*outcome_name(outcome)) {
        frame_fail(report, "an outcome is unknown");
    }
    return outcome;
}

static void take_journal(const struct child *child, struct frame *report, struct batch *batch)
{
    const char *problem = child->journal ? journal_drain((struct journal *)child->journal->bytes,
                                                         batch, child->backend->config.sandbox)
                                         : NULL;
    if (problem) {
        frame_fail(report, problem);
    }
}

void report_take_item(struct child *child, struct frame *report, struct job *job)
{
    struct batch *batch = job->batch;
    take_journal(child, report, batch);
    enum outcome outcome = take_outcome(report);
    struct batch_slot taken = {.failure = NULL};
    if (outcome == OUTCOME_OK) {
        codec_take_parcel(&child->codec, report, &taken.value);
    } else {
        take_failure(child, report, &taken.failure, outcome);
    }
    if (batch->finished == batch->terms.count || taken.value.count != (outcome == OUTCOME_OK)) {
        frame_fail(report, "a batch has more results than items");
    }
    if (!report->problem) {
        struct batch_slot *slot = &batch->slots[batch->finished++];
        struct batch_slot before = *slot;
        *slot = taken.failure ? (struct batch_slot){before.value, taken.failure} : taken;
        taken = taken.failure ? (struct batch_slot){.failure = NULL} : before;
    }
    parcel_clear(&taken.value);
    failure_release(taken.failure);
}

enum outcome report_take(struct child *child, struct frame *report, struct job *job)
{
    struct state_config *config = &child->backend->config;
    enum outcome outcome = take_outcome(report);
    if (job->batch) {
        take_journal(child, report, job->batch);
        job->batch->preparing = (int64_t)frame_take_below(report, FOREVER);
        job->batch->busy = (int64_t)frame_take_below(report, FOREVER);
        if (outcome == OUTCOME_OK && job->batch->finished == 0 &&
            task_stop_reason(&job->task) == OUTCOME_OK) {
            frame_fail(report, "a batch has ended before its first item");
        }
    } else {
        job->position = (int64_t)frame_take_below(report, FOREVER);
    }
    if (outcome == OUTCOME_OK) {
        codec_take_parcel(&child->codec, report, &job->results);
        if (job->map_function && job->results.count != !job->batch) {
            frame_fail(report, "a map's item has too few or too many results");
        }
    } else if (frame_take_below(report, 2)) {
        take_failure(child, report, &job->failure, outcome);
    }
    /* Only this side knows which limit has passed. */
    if (outcome == OUTCOME_TIMEOUT && job->task.plan && job->task.plan->timed_out_preparing) {
        failure_release(job->failure);
        job->failure = NULL;
    }
    child->is_spent = frame_take_below(report, 2);
    job->could_not_begin = frame_take_below(report, 2);
    if (config->host.profiles) {
        profile_add_lines(frame_take_text(report));
    }
    take_verdicts(child, report);
    return outcome;
}
