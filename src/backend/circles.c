/* Who waits for whom, while the process has actors. A call that has not ended can end only after
 * its actor's running call has, so a circle of such waits is endless. */
#include "backend/actor.h"

#include "base/process.h"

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
    process_lock(LOCK_ACTORS);
    bool is_circle = leads_back(wait->waiter, awaited, circle);
    bool is_endless =
        is_circle && circle->size > 0; /* one with no actor is found at the pool's end */
    if (!is_circle) {
        list_append(&waits, &wait->link);
    }
    process_unlock(LOCK_ACTORS);
    return !is_endless;
}

void wait_forget(struct noted_wait *wait)
{
    process_lock(LOCK_ACTORS);
    list_remove(&wait->link);
    process_unlock(LOCK_ACTORS);
}
