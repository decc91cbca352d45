/* Reads how a task in a worker process has ended. */
#include "backend/child.h"

static void take_failure(struct child *child, struct frame *report, struct job *job,
                         enum outcome outcome)
{
    size_t size;
    bool is_stop = frame_take_below(report, 2);
    const char *message = frame_take_bytes(report, &size);
    const char *traceback = frame_take_text(report);
    const char *suspects = frame_take_text(report);
    if (*suspects && suspects[strlen(suspects) - 1] != ' ') {
        frame_fail(report, "a list of globals is malformed");
    }
    if (!(job->failure = failure_create(outcome, message, size, traceback, suspects))) {
        frame_fail(report, frame_ran_out_of_memory);
        return;
    }
    job->failure->is_stop = is_stop;
    codec_take_parcel(&child->codec, report, &job->failure->value);
    if (job->failure->value.count > 1) {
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
        if (!config->sandbox && !report->problem) {
            load_report_add(&config->loads, &verdict);
        }
    }
    int64_t load_time = (int64_t)frame_take_below(report, FOREVER);
    if (load_time > 0) {
        config->loads.time += load_time;
    }
    if (frame_take_below(report, 2)) {
        config->init_per_task = true;
    }
}

enum outcome report_take(struct child *child, struct frame *report, struct job *job)
{
    struct state_config *config = &child->backend->config;
    enum outcome outcome = (enum outcome)frame_take_below(report, OUTCOME_COUNT);
    if (outcome == OUTCOME_PENDING || !*outcome_name(outcome)) {
        frame_fail(report, "an outcome is unknown");
    } else if (outcome == OUTCOME_OK) {
        codec_take_parcel(&child->codec, report, &job->results);
        if (job->map_function && job->results.count != 1) {
            frame_fail(report, "a map's item has too few or too many results");
        }
    } else if (frame_take_below(report, 2)) {
        take_failure(child, report, job, outcome);
    }
    /* Only this side knows which limit has passed. */
    if (outcome == OUTCOME_TIMEOUT && job->task.plan && job->task.plan->timed_out_preparing) {
        failure_release(job->failure);
        job->failure = NULL;
    }
    child->is_spent = frame_take_below(report, 2);
    take_verdicts(child, report);
    left_behind_take(config->host.left_behind, report, config->serial, !config->sandbox);
    return outcome;
}
