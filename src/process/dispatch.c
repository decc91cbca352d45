/* Runs a pool's jobs in worker processes. */
#include "job/backend.h"

#include "os/interrupt.h"
#include "os/spin.h"
#include "pool/dependencies.h"
#include "process/parent_side.h"
#include "state/profile.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

/* ---- Reading how a task has ended ---- */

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

static void report_take_item(struct child *child, struct frame *report, struct job *job)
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

/* ---- Sending a task ---- */

enum { MOST_STARTS = 8 }; /* for one attempt */
#define LONGEST_BACKOFF (500 * MILLISECOND)

static THREAD_LOCAL struct child *_Atomic running;
static atomic_size_t busy_children; /* of all pools */

/* ---- Stops and limits ---- */

/* Often in a signal handler. */
static void interrupt(void)
{
    const struct child *child = running;
    const struct stop_token *stop = stop_current();
    if (stop_reason(stop) == OUTCOME_OK) {
        return;
    }
    if (child && stop->must_kill) {
        kill(-child->id, SIGKILL);
    } else if (child) {
        notes_of(child)->stop = child->attempts % ATTEMPT_NUMBERS << 8 | stop_reason(stop);
        kill(child->id, interrupt_default_signal);
    }
}

/* The signal that should have done this may have gone to a handler of the application's. */
static void answer_look(struct stop_token *stop)
{
    if (stop->look.is_wanted) {
        struct sighting *sighting = child_look(running);
        look_answer(&stop->look, sighting ? sighting : sighting_create("", ""));
    }
}

/* The signal that should have passed a stop on may have gone to a handler of the application's. A
 * task that has not answered one by now is likely to be killed, and its error should say where it
 * was. */
static void while_waiting(void)
{
    struct stop_token *stop = stop_current();
    struct child *child = running;
    stop_deliver(stop);
    answer_look(stop);
    child_read_text(child, false);
    if (stop_reason(stop) != OUTCOME_OK && child->stopped_at == 0) {
        child->stopped_at = clock_now();
    } else if (child->stopped_at != 0 && clock_now() - child->stopped_at > CLEANUP_TIME) {
        struct job *job = job_of(current_task());
        child->stopped_at = FOREVER;
        free(job->last_seen);
        job->last_seen = child_look(child);
    }
}

/* Asked while the thread waits on a channel for its worker. */
static bool stop_if_dead(void)
{
    struct stop_token *stop = stop_current();
    answer_look(stop);
    bool is_alive = child_is_alive(running);
    if (!is_alive) {
        stop->source->request(stop, OUTCOME_CRASHED);
    }
    return is_alive;
}

static size_t with_margin(size_t base, size_t limit, size_t times, size_t megabytes)
{
    size_t fixed = base + (megabytes << 20);
    return limit > (SIZE_MAX - fixed) / times ? SIZE_MAX : fixed + times * limit;
}

/* A limit of the kernel's would only make malloc fail, which each module answers in its own way. */
static bool is_within_memory(struct link *link)
{
    const struct child *child = CONTAINER_OF(link, struct child, link);
    struct process_memory now = platform_process_memory(child->id);
    return now.resident <= child->most_memory.resident &&
           now.allocated <= child->most_memory.allocated;
}

static enum link_status begin(struct child *child, size_t limit)
{
    attempt_start_clock();
    if (limit == UNLIMITED) {
        return LINK_OK;
    }
    struct process_memory now = platform_process_memory(child->id);
    child->most_memory = (struct process_memory){with_margin(now.resident, limit, 3, 32),
                                                 with_margin(now.allocated, limit, 6, 128)};
    child->link.may_wait = is_within_memory;
    struct frame answer;
    frame_init(&answer);
    return child_send(child, &answer);
}

/* ---- Orders ---- */

/* Starts an order with what the worker is to forget: maps that are over, and unused shared tables.
 */
static void open_order(struct child *child, struct frame *frame, enum order order)
{
    frame_init(frame);
    frame_put(frame, order);
    unsigned spent_slots = 0;
    for (int slot = 0; slot < MAP_SLOTS; slot++) {
        if (child->maps[slot] && child->maps[slot]->is_spent && order == ORDER_REST) {
            ticket_release(child->maps[slot]);
            child->maps[slot] = NULL;
            spent_slots |= 1U << slot;
        }
    }
    frame_put(frame, spent_slots);
    frame_put(frame, codec_drop_spent(&child->codec));
    struct known_objects *objects = &child->codec.objects;
    for (struct list *link = objects->shared.next, *next; link != &objects->shared; link = next) {
        struct known_object *known = CONTAINER_OF(link, struct known_object, link);
        next = link->next;
        if (!objects_is_shared_in_use(known)) {
            frame_put(frame, known->number);
            objects_remove(objects, known);
        }
    }
    frame_put(frame, 0);
}

static void put_map_function(struct child *child, struct frame *frame,
                             const struct map_function *map)
{
    unsigned slot = 0;
    while (slot < MAP_SLOTS && child->maps[slot] != map->ticket) {
        slot++;
    }
    bool is_new = slot == MAP_SLOTS;
    if (is_new) {
        slot = child->attempts % MAP_SLOTS;
        for (unsigned other = 0; other < MAP_SLOTS; other++) {
            slot = !child->maps[other] || child->maps[other]->is_spent ? other : slot;
        }
        ticket_release(child->maps[slot]);
        child->maps[slot] = ticket_retain(map->ticket);
    }
    frame_put(frame, slot);
    frame_put(frame, is_new);
    if (is_new) {
        codec_put_parcel(&child->codec, frame, &map->function);
        frame_put_text(frame, map->origin->label);
        frame_put(frame, map->is_step);
    }
}

/* Without one, each result takes a request. */
static void put_journal_if_new(struct child *child, struct frame *frame)
{
    bool has_room = frame->descriptors.size < MOST_DESCRIPTORS * sizeof(int);
    struct region *journal =
        child->journal || !has_room ? NULL : region_create(REGION_U8, sizeof(struct journal));
    bool can_cross = journal && journal->descriptor >= 0;
    frame_put(frame, can_cross);
    if (can_cross) {
        codec_put_region(frame, child->journal = journal);
    } else {
        region_release(journal);
    }
}

static enum link_status send_task(struct child *child, const struct job *job, enum job_body body)
{
    const struct task *task = &job->task;
    const struct dependencies *inputs = dependencies_of(task);
    struct task_settings settings = task_settings(task);
    struct frame frame;
    open_order(child, &frame, ORDER_TASK);
    struct task_order order = {
        .attempt = child->attempts % ATTEMPT_NUMBERS,
        .body = body,
        .memory_limit = settings.memory_limit,
        .timeout = settings.timeout,
        .submitted_at = job_submitted_at(job),
        .inputs = inputs ? inputs->count : 0,
        .index = job->index,
        .seed = job->seed,
        .earlier_attempts = task_attempt(task) - 1,
        /* A worker process that spins takes a core, beside the one for its thread here. */
        .may_spin = has_cores_for(2 * busy_children),
        .repeats = task_repeats(task),
        .is_warm_up = task->is_warm_up,
        .is_item = job->map_function != NULL,
        .is_in_a_map = job->output != NULL,
        .batch = job->batch ? job->batch->terms : (struct batch_terms){0}};
    frame_put_bytes(&frame, &order, sizeof order);
    frame_put_text(&frame, task_name(task));
    frame_put(&frame, job->id != NULL);
    if (job->id) {
        frame_put_bytes(&frame, job->id->bytes, job->id->size);
    }
    child_put_surroundings(child, &frame, job->surroundings);
    codec_put_description(&child->codec, &frame, child->codec.of_task = job->description);
    if (job->map_function) {
        put_map_function(child, &frame, job->map_function);
    }
    codec_put_parcel(&child->codec, &frame, &job->input);
    if (job->batch) {
        put_journal_if_new(child, &frame);
        batch_put_items(&child->codec, &frame, job->batch);
    }
    for (size_t i = 0; inputs && i < inputs->count; i++) {
        codec_put_parcel(&child->codec, &frame, &job_of(inputs->inputs[i].input)->results);
    }
    /* A moved socket must be closed here as soon as it is known to have arrived. */
    frame_put(&frame, settings.timeout != FOREVER || settings.memory_limit != UNLIMITED ||
                          child->codec.loans.size > 0);
    child->has_rested = false;
    if (!job->output && platform_may_need_flush(stdout)) {
        fflush(stdout); /* what the script has written comes first */
    }
    return child_send(child, &frame);
}

/* ---- One attempt ---- */

struct conversation {
    enum link_status status;
    const char *problem;
    bool has_begun; /* the worker has read the task */
    enum outcome outcome;
};

/* Serves requests until the task is done. Without a job, until the worker is gone. */
static struct conversation converse(struct child *child, struct job *job, enum link_status status)
{
    struct conversation talk = {status, frame_ran_out_of_memory};
    struct frame request;
    frame_init(&request);
    for (bool is_done = false; !is_done && talk.status == LINK_OK; frame_free(&request)) {
        talk.status = link_receive(&child->link, &request);
        talk.has_begun |= talk.status != LINK_UNREAD;
        codec_end_frame(&child->codec, talk.has_begun);
        enum request kind = talk.status == LINK_OK ? request_open(child, &request) : REQUESTS;
        is_done = kind == REQUEST_DONE && job;
        if (is_done) {
            talk.outcome = report_take(child, &request, job);
        } else if (kind == REQUEST_BEGIN && job && !child->link.may_wait) {
            talk.status = begin(child, task_settings(&job->task).memory_limit);
        } else if (kind == REQUEST_ITEM && job && job->batch) {
            struct frame answer;
            report_take_item(child, &request, job);
            frame_init(&answer);
            talk.status = child_send(child, &answer);
        } else if (kind != REQUESTS) {
            talk.status = request_serve(child, kind, &request);
        }
        talk.problem = request.problem ? request.problem : talk.problem;
        talk.status = request.problem ? LINK_BROKEN : talk.status;
        if (talk.status == LINK_OK && child->link.may_wait && !is_within_memory(&child->link)) {
            talk.status = LINK_GAVE_UP;
        }
    }
    child->link.may_wait = NULL;
    return talk;
}

/* An actor's may be dismissed by a thread that is in the middle of a task with another. */
static void dismiss(void *local)
{
    struct child *child = local;
    if (!child) {
        return;
    }
    struct child *_Atomic unused;
    struct frame order;
    open_order(child, &order, ORDER_QUIT);
    child->link.deadline = deadline_after(QUITTING_LIMIT);
    struct writer writer; /* for what its finalizers write, which is no task's */
    writer_enter(&writer, NULL, 0);
    if (converse(child, NULL, child_send(child, &order)).status == LINK_GAVE_UP) {
        char message[256];
        snprintf(message, sizeof message,
                 "a worker process of pool '%s' was killed, since it took more than %d s to end",
                 pool_label(child->pool), (int)(QUITTING_LIMIT / SECOND));
        pool_warn(child->pool, message);
    }
    child_read_text(child, false);
    int error = writer_leave(&writer);
    if (error) {
        pool_warn(child->pool, write_problem(error));
    }
    child_end(child, running == child ? &running : &unused);
}

static enum outcome fail(struct job *job, enum outcome kind, struct buffer *text)
{
    parcel_clear(&job->results);
    failure_release(job->failure);
    job->failure = text->size > 0 ? failure_create(kind, buffer_text(text), text->size, "") : NULL;
    bool is_explained = job->failure || text->size == 0;
    buffer_free(text);
    return is_explained ? kind : OUTCOME_MEMORY;
}

static enum outcome explain_loss(struct job *job, const struct conversation *talk, int status)
{
    char storage[256];
    struct buffer text = BUFFER_OVER(storage);
    if (talk->status == LINK_GAVE_UP ||
        (status != -1 && WIFEXITED(status) && WEXITSTATUS(status) == EXIT_NO_MEMORY) ||
        (talk->status == LINK_BROKEN && talk->problem == frame_ran_out_of_memory)) {
        return fail(job, OUTCOME_MEMORY, &text);
    }
    if (talk->status == LINK_BROKEN) {
        buffer_format(&text, "the worker process was killed for what it sent: %s", talk->problem);
    } else {
        buffer_format(&text, "the worker process ");
        describe_status(&text, status);
    }
    return fail(job, OUTCOME_CRASHED, &text);
}

/* False if the task is stopped meanwhile. */
static bool back_off(const struct launch *launch)
{
    unsigned failures = launch->failures;
    int64_t pause = failures < 10 ? MILLISECOND << failures : LONGEST_BACKOFF;
    return failures == 0 ||
           wait_until(deadline_after(time_min(pause, LONGEST_BACKOFF))) == WAIT_DONE;
}

/* What a batch has finished is read only once the worker can add no more. */
static int end_and_keep_results(struct child *child, struct job *job)
{
    struct region *journal = child->journal;
    bool is_sandboxed = child->backend->config.sandbox;
    child->journal = NULL;
    if (child->backend->config.host.profiles) {
        profile_record_unreturned(pool_label(child->pool),
                                  job->last_seen ? job->last_seen->traceback : "",
                                  notes_of(child)->unrecorded_samples);
    }
    int status = child_end(child, &running);
    if (journal && job->batch) {
        journal_drain((struct journal *)journal->bytes, job->batch, is_sandboxed);
    }
    region_release(journal);
    return status;
}

/* A task that no worker has read is given to the next. */
static enum outcome run_in_child(struct job *job, struct child **child, enum job_body body)
{
    struct pool *pool = job->task.pool;
    struct backend *backend = backend_of(pool);
    char storage[512];
    struct buffer problem = BUFFER_OVER(storage);
    enum start_failure cause = START_MAY_PASS;
    for (int starts = 0; cause != START_CANNOT_WORK && starts < MOST_STARTS; starts++) {
        if (!*child && back_off(backend->launch)) {
            problem.size = 0;
            *child = child_start(backend, pool, body >= BODY_MAKE, &running, &problem, &cause);
            if (!*child && cause == START_LACKS_ROOM && attempt_leave_to_other_workers()) {
                break;
            }
            backend->launch->failures = *child ? 0 : backend->launch->failures + 1;
        }
        if (*child) {
            running = NULL;
            notes_of(*child)->stop = 0; /* the numbers come round again */
            (*child)->link.attempt = (*child)->attempts++ % ATTEMPT_NUMBERS;
            running = *child;
        }
        if (task_stop_reason(&job->task) != OUTCOME_OK) {
            break;
        }
        if (!*child) {
            continue;
        }
        thread_current->may_sleep_on = stop_if_dead;
        (*child)->link.while_waiting = while_waiting;
        (*child)->stopped_at = 0;
        if (job->output && job->map_function) {
            output_set_source(job->output, child_has_unread_text, *child);
        }
        struct conversation talk = converse(*child, job, send_task(*child, job, body));
        child_read_text(*child, false);
        if (job->output && job->map_function) {
            output_set_source(job->output, NULL, NULL);
        }
        thread_current->may_sleep_on = NULL;
        (*child)->link.while_waiting = NULL;
        (*child)->codec.of_task = NULL;
        if (talk.status == LINK_OK) {
            buffer_free(&problem);
            return talk.outcome;
        }
        int status = end_and_keep_results(*child, job);
        *child = NULL;
        if (talk.has_begun || talk.status != LINK_UNREAD || body == BODY_METHOD) {
            buffer_free(&problem);
            return explain_loss(job, &talk, status);
        }
        cause = START_MAY_PASS;
        problem.size = 0;
        buffer_format(&problem, "no worker process lived to take the task; the last ");
        describe_status(&problem, status);
    }
    job->could_not_begin = true;
    return fail(job, OUTCOME_REJECTED, &problem);
}

static enum outcome run(struct job *job, void **local, enum job_body body)
{
    struct child *child = local ? *local : NULL;
    struct stop_token *stop = stop_current();
    stop->interrupt = interrupt;
    stop->can_kill = true;
    if (child && child->is_spent) {
        running = child;
        dismiss(child);
        child = NULL;
    }
    busy_children++;
    enum outcome outcome = run_in_child(job, &child, body);
    busy_children--;
    running = NULL;
    if (child && !child->notes->is_mapped && notes_of(child)->stop != 0) {
        child->is_spent = true; /* it cannot tell which task the signal was for */
    }
    job->has_lost_state = !child || child->is_spent;
    if (local) {
        *local = child;
    } else {
        dismiss(child);
    }
    return outcome;
}

static void do_nothing(void *local)
{
    (void)local;
}

static void rest(void *local)
{
    struct child *child = local;
    if (child && !child->has_rested) {
        struct frame order;
        open_order(child, &order, ORDER_REST);
        child->has_rested = true;
        child->is_spent |= child_send(child, &order) != LINK_OK;
    }
}

/* ---- A new pool ---- */

static bool probe(struct backend *backend, struct buffer *problem)
{
    struct child *_Atomic unused;
    struct child *child =
        child_start(backend, NULL, false, &unused, problem, &(enum start_failure){0});
    if (!child) {
        return false;
    }
    struct frame answer;
    frame_init(&answer);
    child->link.deadline = deadline_after(GREETING_LIMIT);
    bool has_answered = link_receive(&child->link, &answer) == LINK_OK;
    const char *refusal =
        has_answered ? frame_take_text(&answer) : "the worker program did not answer";
    buffer_format(problem, "%s", refusal);
    frame_free(&answer);
    child_end(child, &unused);
    return problem->size == 0;
}

bool process_backend_start(struct backend *backend, const struct wire_types *types,
                           const char *program, struct buffer *problem)
{
    if (backend->config.host.setup.function) {
        buffer_format(problem, "the application's setup callback cannot cross to a worker process; "
                               "put what it does in a module");
    } else if (!(backend->launch = launch_create(program, types))) {
        buffer_format(problem, "not enough memory");
    } else if (!backend->launch->program) {
        buffer_format(problem,
                      "the worker program is missing: there is no bin/tidepool beside this "
                      "library, and none in PATH. Set TIDEPOOL_WORKER to its path");
    }
    if (problem->size > 0 || !probe(backend, problem)) {
        return false;
    }
    backend->isolation = ISOLATION_PROCESS;
    backend->run = run;
    backend->hooks.idle = do_nothing;
    backend->hooks.rest = rest;
    backend->hooks.leave = dismiss;
    return true;
}
