/* A handle to an actor is the actor itself. */
#include "api/api.h"

#include "backend/actor.h"

/* Takes over the job, whose input `status` is about. */
static tidepool_status submit_call(struct job *job, tidepool_status status, const char *method,
                                   const tidepool_task_options *options, tidepool_task **task)
{
    struct task_request request = {.name = NULL};
    struct key unused;
    if (status == TIDEPOOL_OK && options) {
        status = read_task_options(options, &request, &unused, handle_of_job(job));
    }
    if (status == TIDEPOOL_OK && (request.key || request.repeats)) {
        status = api_invalid("an actor's calls take no key and no period");
    }
    if (request.calls_back) {
        task_mark_read(&job->task);
    }
    for (enum admission admission = ADMISSION_SIGNALLED;
         status == TIDEPOOL_OK && admission != ADMITTED;) {
        if (!actor_submit(job, request, method, &admission)) {
            status = api_fail(TIDEPOOL_CLOSED, "the actor's pool has ended");
        } else if (admission != ADMITTED && admission != ADMISSION_SIGNALLED) {
            status = api_refused(admission);
        }
    }
    if (status == TIDEPOOL_OK && task) {
        *task = handle_of_job(job);
    } else {
        task_release(&job->task);
    }
    return status;
}

tidepool_status tidepool_actor_create(tidepool_pool *pool, const char *module, const char *function,
                                      const tidepool_value *arguments, size_t count,
                                      const tidepool_task_options *options, tidepool_actor **actor)
{
    if (!actor || (*actor = NULL, !pool || !module || !function)) {
        return api_invalid("pool, module, function or actor is NULL");
    }
    if (pool_inherited(pool->pool)) {
        return api_refused(REFUSED_INHERITED);
    }
    struct actor *made =
        actor_create(pool->pool, options && options->name ? options->name : module);
    struct job *job =
        made ? actor_create_call(made, CALL_MAKE, &(struct call_site){.line = 0}) : NULL;
    tidepool_status status =
        job ? submit_call(job, fill_in_job(job, module, function, arguments, count), NULL, options,
                          NULL)
            : api_refused(REFUSED_NO_MEMORY);
    if (status == TIDEPOOL_OK) {
        *actor = (tidepool_actor *)made;
    } else {
        tidepool_actor_release((tidepool_actor *)made);
    }
    return status;
}

tidepool_status tidepool_actor_call(tidepool_actor *actor, const char *method,
                                    const tidepool_value *arguments, size_t count,
                                    const tidepool_task_options *options, tidepool_task **task)
{
    struct actor *callee = (struct actor *)actor;
    if (task) {
        *task = NULL;
    }
    if (!callee) {
        return api_invalid("actor is NULL");
    }
    struct job *job = actor_create_call(callee, CALL_METHOD, &(struct call_site){.line = 0});
    return job ? submit_call(job, fill_in_job(job, method, NULL, arguments, count), method, options,
                             task)
               : api_refused(REFUSED_NO_MEMORY);
}

void tidepool_actor_release(tidepool_actor *actor)
{
    if (actor) {
        actor_release((struct actor *)actor);
    }
}
