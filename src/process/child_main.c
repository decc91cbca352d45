/* Takes orders, and runs each task on the main thread, in a pool that stands for the parent's. */
#include "process/child_side.h"

#include "bind/bind.h"
#include "os/broken_pipe.h"
#include "os/interrupt.h"
#include "pool/dependencies.h"
#include "pool/drain.h"
#include "pool/reports.h"
#include "state/commands.h"
#include "state/guard.h"
#include "state/profile.h"
#include "transfer/code.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum { REST_MILLISECONDS = 50 }; /* without a task, before spare memory is given back */

static struct pool *pool;
static struct state_config *config;
static void *states;
static struct map_function *maps[MAP_SLOTS];
static struct region *journal, *shared_notes;
static size_t verdicts_sent;
static bool is_confined;
static pid_t own_id;

/* The present task. */
static enum job_body body;
static bool announces_begin;

/* Shared with the signal handler. A stop may come before its task has been read, or after its end.
 */
static struct thread *main_thread;
static struct task *_Atomic current;
static struct child_notes own_notes,
    *notes = &own_notes; /* shared before the first task, if it can be */
static atomic_bool takes_any_stop,
    was_stopped; /* without that, the pool retires a worker that it has signalled */
static atomic_uint attempt_number;

static void apply_stop(void)
{
    struct task *task = current;
    unsigned stop = was_stopped ? attempt_number << 8 | OUTCOME_CANCELLED : task ? notes->stop : 0;
    if (task && stop >> 8 == attempt_number && (stop & 0xFF) != OUTCOME_OK) {
        atomic_store(&task->stop, (uint8_t)stop);
        stop_deliver(stop_current());
        thread_note_signal(main_thread);
    }
}

static void handle_stop(int signal_number)
{
    int saved_errno = errno;
    was_stopped = takes_any_stop;
    if (thread_current == main_thread) {
        apply_stop();
        guard_interrupt(); /* for a look */
    } else {
        pthread_kill(main_thread->id, signal_number);
    }
    errno = saved_errno;
}

static void after_init(void)
{
    if (state_config_has_init(config)) {
        surroundings_restore();
    }
    const char *problem = is_confined || !config->sandbox ? NULL : seccomp_confine();
    if (problem) {
        fprintf(stderr, "tidepool: %s\n", problem);
        _exit(EXIT_FAILURE);
    }
    is_confined = config->sandbox;
}

static void before_call(void)
{
    if (announces_begin) {
        struct frame frame;
        parent_open(&frame, REQUEST_BEGIN);
        (task_settings(current).memory_limit == UNLIMITED ? parent_send : parent_ask)(&frame);
        frame_free(&frame);
    }
}

static void put_failure(struct frame *report, const struct failure *failure)
{
    /* An error of init is from before the sandbox has closed. */
    bool is_allowed = !config->sandbox || !parcel_check(&failure->value, TRUST_PLAIN_DATA);
    frame_put(report, failure->is_stop);
    frame_put_bytes(report, failure->message, failure->message_size);
    frame_put_text(report, failure->traceback);
    codec_put_parcel(&parent_codec, report, is_allowed ? &failure->value : &(struct parcel){0});
}

static void note_items_done(size_t count)
{
    atomic_store_explicit(&notes->items_done, (unsigned)count, memory_order_relaxed);
}

static void after_item(struct batch_slot *slot)
{
    note_items_done((size_t)(slot - job_of(current)->batch->slots) + 1);
    if (slot->failure || !journal ||
        !journal_append((struct journal *)journal->bytes, &slot->value)) {
        struct frame report;
        parent_open(&report, REQUEST_ITEM);
        frame_put(&report, slot->failure ? slot->failure->kind : OUTCOME_OK);
        if (slot->failure) {
            put_failure(&report, slot->failure);
        } else {
            codec_put_parcel(&parent_codec, &report, &slot->value);
        }
        parent_ask(&report);
        codec_end_frame(&parent_codec, true);
        frame_free(&report);
    }
    if (!batch_is_number(&slot->value)) {
        parcel_clear(&slot->value);
    }
}

static void set_up(struct frame *order, bool is_sandboxed)
{
    struct backend *backend = or_exit(backend_create(&(struct host_config){luaopen_tidepool}));
    identity_number_after(frame_take(order));
    const char *name = frame_take_text(order);
    config = &backend->config;
    config->sandbox = is_sandboxed;
    config->reuse_state = frame_take(order);
    if (frame_take(order)) { /* an actor's process has no thread of its own in the pool */
        platform_outlive_starting_thread();
    }
    if ((config->host.profiles = frame_take(order))) {
        profile_start(NULL);
    }
    config->discards_on_error = frame_take(order);
    config->host.shows_warnings = frame_take(order);
    config->host.measures = frame_take(order);
    config->after_init = after_init;
    backend->after_item = after_item;
    parent_codec.is_sandboxed = is_sandboxed;
    backend->before_call = before_call;
    codec_take_parcel(&parent_codec, order, &config->init);
    config->package = codec_take_description(&parent_codec, order);
    struct pool_settings settings = {{LIMIT_OPTIONS(OPTION_DEFAULT)}, PLAIN_SETTINGS};
    pool = or_exit(group_create_pool(
        or_exit(group_create()), (struct pool_config){name, .hooks = &backend->hooks}, &settings));
    surroundings_take(order, is_sandboxed);
    takes_any_stop = !frame_take(order);
    if (!takes_any_stop) {
        shared_notes = or_exit(codec_take_region(order));
        region_drop_descriptor(shared_notes);
        notes = (struct child_notes *)shared_notes->bytes;
        parent_texts = &notes->texts;
        profile_show_unrecorded(&notes->unrecorded_samples);
        lookout_start(notes, is_sandboxed);
        config->on_running = lookout_follow;
    }
    if (is_sandboxed) {
        close(STDIN_FILENO);
    }
}

static void drop_map(unsigned slot)
{
    if (maps[slot]) {
        maps[slot]->ticket->is_spent = true;
        map_function_release(maps[slot]);
        maps[slot] = NULL;
    }
}

static void forget(struct frame *order)
{
    uint64_t spent_slots = frame_take(order);
    for (unsigned slot = 0; slot < MAP_SLOTS; slot++) {
        if (spent_slots >> slot & 1) {
            drop_map(slot);
        }
    }
    codec_drop_slots(&parent_codec, (unsigned)frame_take(order));
    for (uint64_t number; (number = frame_take(order));) {
        objects_remove(&parent_codec.objects,
                       or_exit(objects_by_number(&parent_codec.objects, number)));
    }
}

static struct map_function *take_map_function(struct frame *order)
{
    unsigned slot = (unsigned)frame_take_below(order, MAP_SLOTS);
    if (frame_take(order)) {
        drop_map(slot);
        struct map_function *map = maps[slot] = or_exit(map_function_create());
        codec_take_parcel(&parent_codec, order, &map->function);
        map->origin = or_exit(blob_create(frame_take_text(order), "", 0));
        map->is_step = frame_take(order);
    }
    return maps[slot];
}

/* Each input is a job with nothing but its results. */
static struct dependencies *take_inputs(struct frame *order, size_t count)
{
    struct dependencies *all = count > 0 ? or_exit(dependencies_create(count)) : NULL;
    for (size_t i = 0; i < count; i++) {
        struct job *input = or_exit(job_create());
        codec_take_parcel(&parent_codec, order, &input->results);
        all->inputs[i] = (struct dependency){.input = &input->task, .was_told = true};
    }
    return all;
}

static enum outcome run(struct task *task, void **local)
{
    current = task;
    apply_stop();
    enum outcome outcome = task_stop_reason(task);
    outcome = outcome != OUTCOME_OK ? outcome : job_run(job_of(task), local, body);
    current = NULL;
    return outcome;
}

static void take_task(struct frame *order, struct job *job, struct task_plan *plan)
{
    static const struct task_kind kind = {run, guard_interrupt, .default_name = job_label,
                                          .report = job_report, .runs_lua = true};
    struct task_request *request = &plan->request;
    task_init(&job->task, &kind);
    job->task.pool = pool;
    job->task.plan = plan;
    struct task_order fields = {0};
    size_t size;
    const char *bytes = frame_take_bytes(order, &size);
    memcpy(&fields, bytes, size == sizeof fields ? size : 0);
    attempt_number = (unsigned)fields.attempt;
    parent_spin_in_waits(fields.may_spin);
    output_forward_stdout(fields.is_in_a_map);
    body = (enum job_body)fields.body;
    *request = (struct task_request){
        {.timeout = fields.timeout, .memory_limit = (size_t)fields.memory_limit},
        .name = frame_take_text(order),
        .earlier_attempts = fields.earlier_attempts,
        .repeats = fields.repeats};
    if (frame_take(order)) {
        bytes = frame_take_bytes(order, &size);
        job->id = or_exit(blob_create("", bytes, size));
    }
    job->body = (uint8_t)body;
    job->index = fields.index;
    job->seed = fields.seed;
    job->task.waiting_since = fields.submitted_at;
    job->task.is_warm_up = fields.is_warm_up;
    surroundings_take(order, false);
    parent_codec.of_task = job->description = codec_take_description(&parent_codec, order);
    if (fields.is_item) {
        job_use_function(job, take_map_function(order));
    }
    codec_take_parcel(&parent_codec, order, &job->input);
    if (fields.batch.count > 0) {
        journal = frame_take(order) ? codec_take_region(order) : journal;
        job->batch = or_exit(batch_take_items(&parent_codec, order, fields.batch));
    }
    struct dependencies *inputs = take_inputs(order, (size_t)fields.inputs);
    request->gate = inputs ? &inputs->gate : NULL;
    announces_begin = frame_take(order);
    parent_check(order);
    if (!job->map_function) {
        struct blob *code = parcel_leading_code(&job->input);
        job->origin = code && !code_is_large(code) ? blob_retain(code)
                                                   : or_exit(blob_create(request->name, "", 0));
    }
}

static void report_end(struct job *job, enum outcome outcome, bool is_spent)
{
    const struct failure *failure = job_failure(&job->task, outcome);
    struct frame report;
    parent_open(&report, REQUEST_DONE);
    frame_put(&report, outcome);
    if (job->batch) {
        frame_put(&report, (uint64_t)job->batch->preparing);
    }
    frame_put(&report, (uint64_t)(job->batch ? job->batch->busy : job->position));
    if (outcome == OUTCOME_OK) {
        codec_put_parcel(&parent_codec, &report, &job->results);
    } else if (frame_put(&report, failure != NULL), failure) {
        put_failure(&report, failure);
    }
    frame_put(&report, is_spent);
    frame_put(&report, job->could_not_begin);
    if (config->host.profiles) {
        struct buffer lines = {0};
        profile_take_lines(&lines);
        frame_put_text(&report, buffer_text(&lines));
        buffer_free(&lines);
    }
    for (struct verdict verdict; load_report_get(&config->loads, verdicts_sent, &verdict);
         verdicts_sent++) {
        frame_put(&report, true);
        frame_put_text(&report, verdict.module);
        frame_put_text(&report, verdict.reason);
        frame_put(&report, verdict.cure);
    }
    frame_put(&report, false);
    frame_put(&report, (uint64_t)atomic_exchange(&config->loads.time, 0));
    frame_put(&report, (uint64_t)atomic_exchange(&config->loads.own_time, 0));
    frame_put(&report, config->init_per_task);
    parent_send(&report);
    codec_end_frame(&parent_codec, true);
}

/* The pools that a task has made end with it, unless its state is kept. True if they were
 * cancelled, after which no pool could work here. */
static bool end_own_pools(const struct task *task)
{
    struct pool_group *group = pool_config(pool)->group;
    bool is_stopped = task_stop_reason(task) != OUTCOME_OK;
    if (is_stopped) {
        group_abort(group);
    }
    if (is_stopped || !config->reuse_state) {
        group_finish(group, false);
        unread_report(group);
    }
    return is_stopped;
}

static void run_task(struct frame *order)
{
    struct job job = {0};
    struct task_plan plan = {.task = &job.task};
    take_task(order, &job, &plan);
    note_items_done(0);
    bool had_subtasks;
    enum outcome outcome = attempt_run_unscheduled(&job.task, &states, &had_subtasks);
    bool used_pools = had_subtasks || group_has_remote_pools(pool_config(pool)->group);
    bool is_spent = used_pools && end_own_pools(&job.task);
    is_spent |= body >= BODY_MAKE && job.has_lost_state;
    /* Init may need what the kernel now refuses. */
    is_spent |= is_confined && state_config_has_init(config) && !states_are_past_init(states);
    parcel_clear(&job.input);
    if (plan.request.gate) {
        plan.request.gate->destroy(plan.request.gate);
    }
    writer_catch_up(false);
    report_end(&job, outcome, is_spent);
    output_forward_stdout(false);
    parent_codec.of_task = NULL;
    job_clear(&job);
    surroundings_restore();
    states_idle(states);
}

static int answer_probe(bool is_sandboxed)
{
    const char *problem = is_sandboxed ? seccomp_confine() : NULL;
    struct frame answer;
    frame_init(&answer);
    frame_put_text(&answer, problem ? problem : "");
    parent_send(&answer);
    _exit(EXIT_SUCCESS);
}

/* A service manager signals every process of a unit, and it is for the script to say what follows.
 * A handler, unlike ignoring or blocking, is not inherited by commands. */
static void leave_to_script(int signal_number, siginfo_t *info, void *context)
{
    (void)context;
    if (getpid() != own_id || info->si_pid == own_id) { /* in a forked child, or sent by the task */
        sigaction(signal_number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
        raise(signal_number);
    }
}

void child_outlast_signals(void)
{
    static const int signals[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};
    struct sigaction ours = {.sa_sigaction = leave_to_script, .sa_flags = SA_SIGINFO | SA_RESTART};
    own_id = getpid();
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        struct sigaction present;
        if (sigaction(signals[i], NULL, &present) == 0 && present.sa_handler != SIG_IGN) {
            sigaction(signals[i], &ours, NULL);
        }
    }
}

static void prepare_signals(void)
{
    broken_pipe_hold();
    main_thread = thread_self();
    struct sigaction action = {.sa_handler = handle_stop, .sa_flags = SA_RESTART};
    sigaction(interrupt_default_signal, &action, NULL);
}

/* A wait that nothing in this process can end is the parent's to find, so it is made a wait there.
 * It takes two looks, since one could fall between a task's end and the wake-up that follows. */
static enum park_result wait_in_parent_if_stalled(struct thread *self)
{
    struct pool_group *group = pool_config(pool)->group;
    for (int looks = 0; looks < 2;
         looks = current && parent_is_reachable() && group_is_stalled(group) ? looks + 1 : 0) {
        enum park_result result = thread_park(self, deadline_after(SECOND / 10));
        if (result != PARK_TIMED_OUT) {
            return result;
        }
    }
    struct frame frame;
    parent_open(&frame, REQUEST_STALL);
    parent_ask(&frame);
    frame_free(&frame);
    return PARK_WOKEN;
}

static int serve_orders(int socket)
{
    prepare_signals();
    main_thread->wait_long = wait_in_parent_if_stalled;
    parent_connect(socket, &bind_wire_types);
    proxies_install();
    commands_keep_in_session(reaper_start);
    struct frame order;
    for (enum order kind;
         parent_receive(&order) && (kind = (enum order)frame_take(&order)) != ORDER_QUIT;
         frame_free(&order)) {
        if (kind == ORDER_PROBE) {
            return answer_probe(frame_take(&order));
        }
        if (kind == ORDER_SETUP) {
            set_up(&order, frame_take(&order));
        } else if (forget(&order), kind == ORDER_TASK) {
            run_task(&order);
        } else if (parent_is_quiet_for(REST_MILLISECONDS)) {
            states_rest(states);
            platform_trim_heap();
        }
        parent_check(&order);
    }
    frame_free(&order);
    states_destroy(states);
    if (pool) {
        group_finish(pool_config(pool)->group, false);
        parcel_clear(&config->init);
        description_release(config->package);
        codec_drop_slots(&parent_codec, ~0U);
    }
    for (unsigned slot = 0; slot < MAP_SLOTS; slot++) {
        drop_map(slot);
    }
    reaper_finish();
    if (is_confined) { /* exit handlers may try what the kernel refuses */
        fflush(stdout);
        _exit(EXIT_SUCCESS);
    }
    return EXIT_SUCCESS;
}

static void *serve_on_own_stack(void *socket)
{
    thread_note_stack(DEFAULT_STACK_SIZE);
    exit(serve_orders(*(int *)socket));
}

int child_main(int socket)
{
    child_outlast_signals();
    platform_name_thread("tidepool-worker");
    platform_keep_heap();
    setvbuf(stdout, NULL, _IOLBF, 0); /* the process may be killed at any time */
    struct rlimit stack;
    if (getrlimit(RLIMIT_STACK, &stack) != 0 || stack.rlim_cur >= DEFAULT_STACK_SIZE) {
        return serve_orders(socket);
    }
    /* Lua's limit on C calls would come too late. The hard limit may be as low, so a thread it is.
     */
    pthread_attr_t attributes;
    pthread_t id;
    sigset_t all;
    sigfillset(&all);
    if (pthread_attr_init(&attributes) == 0 &&
        pthread_attr_setstacksize(&attributes, DEFAULT_STACK_SIZE) == 0 &&
        pthread_create(&id, &attributes, serve_on_own_stack, &socket) == 0) {
        pthread_sigmask(SIG_SETMASK, &all, NULL);
        pthread_join(id, NULL);
    }
    return EXIT_NO_MEMORY;
}
