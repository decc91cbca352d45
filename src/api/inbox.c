#include "monitor/inbox.h"
#include "api/api.h"

#include <stdlib.h>

struct tidepool_inbox {
    struct inbox inbox;
};

tidepool_status tidepool_inbox_create(tidepool_inbox **inbox)
{
    if (!inbox) {
        return api_invalid("inbox is NULL");
    }
    *inbox = malloc(sizeof **inbox);
    if (!*inbox) {
        return api_refused(REFUSED_NO_MEMORY);
    }
    inbox_init(&(*inbox)->inbox, DECIDED_BY_NONE);
    if (inbox_descriptor(&(*inbox)->inbox) < 0) {
        free(*inbox);
        *inbox = NULL;
        return api_fail(TIDEPOOL_MEMORY, "no descriptor could be opened");
    }
    return TIDEPOOL_OK;
}

int tidepool_inbox_fd(tidepool_inbox *inbox)
{
    return inbox ? inbox_descriptor(&inbox->inbox) : -1;
}

tidepool_status tidepool_inbox_add(tidepool_inbox *inbox, tidepool_task *task)
{
    if (!inbox || !task) {
        return api_invalid("inbox or task is NULL");
    }
    if (!inbox_may_add(&inbox->inbox, task_of(task))) {
        return api_refused(REFUSED_INHERITED);
    }
    return inbox_add(&inbox->inbox, task_of(task)->pool, task_of(task), (intptr_t)task)
               ? TIDEPOOL_OK
               : api_refused(REFUSED_NO_MEMORY);
}

tidepool_task *tidepool_inbox_take(tidepool_inbox *inbox)
{
    struct task *task;
    int64_t handle = 0;
    if (inbox) {
        inbox_take(&inbox->inbox, 0, 1, &task, &handle);
    }
    return (tidepool_task *)(intptr_t)handle; // NOLINT(performance-no-int-to-ptr)
}

void tidepool_inbox_destroy(tidepool_inbox *inbox)
{
    if (inbox) {
        inbox_destroy(&inbox->inbox, false);
        free(inbox);
    }
}
