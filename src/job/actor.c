#include "job/actor.h"

#include "job/listing.h"
#include "os/external.h"
#include "os/forks.h"
#include "state/guard.h"

#include <stdlib.h>

enum { KEY_OF_AN_ACTOR = -1 }; /* no script's key is of this kind */
enum { BARE_STATE = 32 << 10 };

struct call {
    struct job job;
    struct actor *actor; /* a reference */
    enum call_kind kind;
    struct call_site site;
};

atomic_uint actors_alive;

static struct call *call_of(const struct task *task)
{
    return CONTAINER_OF(task, struct call, job.task);
}

struct actor *actor_of(const struct task *task)
{
    return task->kind->is_a_call ? call_of(task)->actor : NULL;
}

/* ---- An actor's life ---- */

struct actor *actor_create(struct pool *pool, const char *name)
{
    struct actor *actor = malloc(sizeof *actor + strlen(name) + 1);
    if (!actor) {
        return NULL;
    }
    *actor = (struct actor){.references = 2, .uses = 1, .pool = pool_retain(pool)};
    memcpy(actor->name, name, strlen(name) + 1);
    list_init(&actor->closers);
    pool_own(pool);
    actors_alive++;
    external_add(BARE_STATE);
    global_lock(LOCK_ACTORS);
    list_append(&backend_of(pool)->actors, &actor->link);
    global_unlock(LOCK_ACTORS);
    return actor;
}

static void release(struct actor *actor)
{
    if (refcount_drop(&actor->references)) {
        failure_release(actor->end);
        pool_release(actor->pool);
        free(actor);
    }
}

static void drop_state(struct actor *actor)
{
    void *local = actor->local;
    actor->local = NULL;
    if (local) {
        backend_of(actor->pool)->hooks.leave(local);
        stop_deliver(stop_current()); /* this thread's own task could not be stopped meanwhile */
    }
}

struct closer {
    struct list link;
    struct thread *thread;
};

static void note_over(struct actor *actor)
{
    global_lock(LOCK_ACTORS);
    actor->is_over = true;
    LIST_EACH(link, &actor->closers) {
        thread_wake(CONTAINER_OF(link, struct closer, link)->thread);
    }
    global_unlock(LOCK_ACTORS);
}

enum wait_result actor_wait_over(struct actor *actor)
{
    struct closer closer = {.thread = thread_self()};
    enum wait_result result = WAIT_DONE;
    global_lock(LOCK_ACTORS);
    list_append(&actor->closers, &closer.link);
    while (!actor->is_over && result == WAIT_DONE) {
        global_unlock(LOCK_ACTORS);
        result = wait_for_wake(deadline_if_external(FOREVER, true), "an actor's end");
        global_lock(LOCK_ACTORS);
    }
    list_remove(&closer.link);
    global_unlock(LOCK_ACTORS);
    return result;
}

/* A state may hold the last handle of another actor, and so on down a long chain. */
static void finish(struct actor *actor)
{
    static THREAD_LOCAL struct list *gathering;
    struct list ended;
    list_init(&ended);
    list_append(gathering ? gathering : &ended, &actor->link);
    if (gathering) {
        return;
    }
    gathering = &ended;
    for (struct list *link; (link = list_pop(&ended));) {
        actor = CONTAINER_OF(link, struct actor, link);
        drop_state(actor);
        note_over(actor);
        if (actor->making) {
            task_release(actor->making);
        }
        external_add(-BARE_STATE);
        actors_alive--;
        pool_disown(actor->pool);
        release(actor);
    }
    gathering = NULL;
}

static void drop_use(struct actor *actor)
{
    if (refcount_drop(&actor->uses)) {
        finish(actor);
    }
}

void actor_close(struct actor *actor)
{
    if (pool_inherited(actor->pool)) {
        return;
    }
    global_lock(LOCK_ACTORS);
    bool was_open = !atomic_exchange(&actor->is_closed, true);
    if (was_open) {
        list_remove(&actor->link);
    }
    global_unlock(LOCK_ACTORS);
    if (was_open) {
        drop_use(actor);
    }
}

void actors_close_all(struct backend *backend)
{
    for (;;) {
        global_lock(LOCK_ACTORS);
        struct list *link = list_pop(&backend->actors);
        struct actor *actor = link ? CONTAINER_OF(link, struct actor, link) : NULL;
        if (actor) {
            actor->is_closed = true;
        }
        global_unlock(LOCK_ACTORS);
        if (!actor) {
            return;
        }
        drop_use(actor);
    }
}

void actor_release(struct actor *actor)
{
    actor_close(actor);
    release(actor);
}

/* ---- Its calls ---- */

static void end(struct actor *actor, const struct job *job, enum outcome outcome)
{
    char storage[1024];
    struct buffer text = BUFFER_OVER(storage);
    const struct failure *failure =
        job && job->failure && !job->failure->is_stop ? job->failure : NULL;
    buffer_format(&text, "actor '%s' has ended: ", label_of(actor->name).text);
    if (!job) {
        buffer_format(&text, "the task that was to make it was cancelled or refused");
    } else {
        task_explain(&job->task, outcome, &text);
    }
    if (failure) {
        buffer_format(&text, ": %s", failure->message);
    }
    actor->end = failure_create(OUTCOME_CLOSED, buffer_text(&text), text.size,
                                failure ? failure->traceback : "");
    actor->is_made = false;
    buffer_free(&text);
    drop_state(actor);
}

/* Puts the caller's line before a message that is about the call, and not from its method. */
static void blame_caller(struct call *call, enum outcome kind, const char *subject,
                         const struct failure *cause)
{
    char storage[1024];
    struct buffer text = BUFFER_OVER(storage);
    if (call->site.line > 0) {
        buffer_format(&text, "%s:%d: ", call->site.source, call->site.line);
    }
    if (subject) {
        buffer_format(&text, "actor '%s' ", label_of(subject).text);
    }
    buffer_append(&text, cause->message, cause->message_size);
    struct failure *failure = failure_create(kind, buffer_text(&text), text.size, cause->traceback);
    failure_release(call->job.failure);
    call->job.failure = failure;
    buffer_free(&text);
}

static enum outcome fail_as_ended(struct call *call)
{
    struct actor *actor = call->actor;
    if (!actor->end) {
        const struct task *making = actor->making;
        bool has_failed =
            making && task_status(making) == TASK_FAILED && making->cause != CAUSE_STUCK;
        end(actor, has_failed ? &call_of(making)->job : NULL,
            has_failed ? making->outcome : OUTCOME_CANCELLED);
    }
    if (actor->making) {
        task_mark_read(actor->making);
    }
    if (actor->end) {
        blame_caller(call, OUTCOME_CLOSED, NULL, actor->end);
    }
    return OUTCOME_CLOSED;
}

static enum outcome run_in_turn(struct call *call)
{
    struct actor *actor = call->actor;
    struct job *job = &call->job;
    if (call->kind == CALL_CLOSE) {
        attempt_start_clock();
        if (!actor->end) { /* for a call that raced with the close */
            char storage[256];
            struct buffer text = BUFFER_OVER(storage);
            buffer_format(&text, "actor '%s' is closed", label_of(actor->name).text);
            actor->end = failure_create(OUTCOME_CLOSED, buffer_text(&text), text.size, "");
            buffer_free(&text);
        }
        drop_state(actor);
        actor->is_made = false;
        return OUTCOME_OK;
    }
    if (call->kind == CALL_METHOD && !actor->is_made) {
        return fail_as_ended(call);
    }
    enum outcome outcome = job_run(job, &actor->local, job->body);
    enum outcome stop = task_stop_reason(&job->task);
    if (current_attempt()->lacks_worker) {
        return outcome;
    }
    if (job->has_lost_state ||
        (call->kind == CALL_MAKE && (outcome != OUTCOME_OK || stop != OUTCOME_OK))) {
        job->task.plan->is_final = true;
        end(actor, job, stop != OUTCOME_OK ? stop : outcome);
        return outcome;
    }
    actor->is_made = true;
    if (outcome == OUTCOME_ERROR && job->failure && job->could_not_begin) {
        job->task.plan->is_final = true;
        blame_caller(call, outcome, actor->name, job->failure);
    }
    return outcome;
}

/* It has a use of its own, since the call may be given up while it is still in the state. */
static enum outcome run(struct task *task, void **local)
{
    (void)local;
    struct call *call = call_of(task);
    struct actor *actor = call->actor;
    if (!refcount_add_if_alive(&actor->uses)) {
        return OUTCOME_CANCELLED;
    }
    enum outcome outcome = run_in_turn(call);
    drop_use(actor);
    return outcome;
}

static void settled(struct task *task)
{
    struct job_handle *handle = job_of(task)->handle;
    job_settled(task);
    if (handle) {
        handle->settled(handle);
    }
    drop_use(call_of(task)->actor);
}

static void note_stuck(struct task *task)
{
    job_note_stuck(task);
    note_over(call_of(task)->actor);
}

static void destroy(struct task *task)
{
    struct call *call = call_of(task);
    job_clear(&call->job);
    release(call->actor);
    free(call);
}

struct job *actor_create_call(struct actor *actor, enum call_kind kind,
                              const struct call_site *site)
{
    static const struct task_kind task_kind = {run,       guard_interrupt, settled,
                                               job_label, job_report,      destroy,
                                               true,      note_stuck,      .is_a_call = true};
    struct call *call = malloc(sizeof *call);
    if (call) {
        *call = (struct call){.job.body = kind == CALL_MAKE ? BODY_MAKE : BODY_METHOD,
                              .actor = actor,
                              .kind = kind,
                              .site = *site};
        task_init(&call->job.task, &task_kind);
        call->job.task.is_warm_up = kind == CALL_CLOSE;
        refcount_add(&actor->references);
    }
    return call ? &call->job : NULL;
}

/* A call is no subtask: stopping it with its caller would end the actor for all the others. */
bool actor_submit(struct job *job, struct task_request request, const char *method,
                  enum admission *admission)
{
    struct call *call = call_of(&job->task);
    struct actor *actor = call->actor;
    if ((actor->is_closed && call->kind != CALL_CLOSE) || !refcount_add_if_alive(&actor->uses)) {
        return false;
    }
    if (call->kind == CALL_MAKE && !actor->making) {
        actor->making = task_retain(&job->task);
    }
    char storage[256];
    struct buffer name = BUFFER_OVER(storage);
    buffer_append(&name, actor->name, strnlen(actor->name, 127));
    if (method) {
        buffer_append(&name, ":", 1);
        buffer_append(&name, method, strnlen(method, 127));
    }
    struct key key = key_of(KEY_OF_AN_ACTOR, &actor, sizeof(struct actor *));
    request.name = buffer_text(&name);
    request.key = &key;
    request.is_independent = true;
    request.is_from_inside = call->kind == CALL_CLOSE;
    *admission = job_note_surroundings(job, actor->pool)
                     ? pool_submit(actor->pool, &job->task, &request, false)
                     : REFUSED_NO_MEMORY;
    if (*admission != ADMITTED) {
        drop_use(actor);
    }
    return true;
}

/* ---- Waits that close a circle ---- */

/* Who waits for whom, while the process has actors. A call that has not ended can end only after
 * its actor's running call has, so a circle of such waits is endless. */

static struct list waits = {&waits, &waits}; /* under LOCK_ACTORS */

static bool holds_back(const struct task *running, const struct task *task)
{
    const struct actor *actor = actor_of(task);
    return running == task || (actor && actor == actor_of(running));
}

static const struct noted_wait *wait_that_holds_back(const struct task *task)
{
    LIST_EACH(link, &waits) {
        const struct noted_wait *wait = CONTAINER_OF(link, struct noted_wait, link);
        /* A waiter that is to stop will leave its wait. */
        if (holds_back(wait->waiter, task) && task_stop_reason(wait->waiter) == OUTCOME_OK &&
            !pool_inherited(wait->waiter->pool)) {
            return wait;
        }
    }
    return NULL;
}

/* No circle is ever noted, so the chain ends. */
static bool leads_back(const struct task *waiter, const struct task *awaited, struct buffer *names)
{
    for (const struct noted_wait *wait; !task_finished(awaited); awaited = wait->awaited) {
        if (actor_of(awaited) && names->capacity - names->size > sizeof(struct label) + 32) {
            buffer_format(names, "%sactor '%s'", names->size ? ", which waits for " : "",
                          label_of(actor_of(awaited)->name).text);
        }
        if (holds_back(waiter, awaited)) {
            return true;
        }
        if (!(wait = wait_that_holds_back(awaited))) {
            break;
        }
    }
    return false;
}

bool wait_note(struct noted_wait *wait, struct task *awaited, struct buffer *circle)
{
    *wait = (struct noted_wait){.waiter = current_task(), .awaited = awaited};
    list_init(&wait->link);
    global_lock(LOCK_ACTORS);
    bool is_circle = leads_back(wait->waiter, awaited, circle);
    bool is_endless =
        is_circle && circle->size > 0; /* one with no actor is found at the pool's end */
    if (!is_circle) {
        list_append(&waits, &wait->link);
    }
    global_unlock(LOCK_ACTORS);
    return !is_endless;
}

void wait_forget(struct noted_wait *wait)
{
    global_lock(LOCK_ACTORS);
    list_remove(&wait->link);
    global_unlock(LOCK_ACTORS);
}
