#include "api/api.h"

#include <math.h>

_Static_assert((int)TIDEPOOL_PENDING == (int)OUTCOME_PENDING &&
                   (int)TIDEPOOL_CRASHED == (int)OUTCOME_CRASHED,
               "an outcome is a status");

static THREAD_LOCAL const char *last_detail;

const char *tidepool_version(void)
{
    return TIDEPOOL_VERSION;
}

const char *tidepool_strerror(tidepool_status status)
{
    static const char *const messages[] = {"success",
                                           "the task failed",
                                           "the task ran past its timeout",
                                           "the task was cancelled",
                                           "out of memory",
                                           "a value could not travel",
                                           "the pool rejected the task",
                                           "a channel was closed",
                                           "not finished yet",
                                           "invalid argument",
                                           "the worker process crashed",
                                           "a server is unavailable"};
    return (unsigned)status <= TIDEPOOL_UNAVAILABLE ? messages[status] : "unknown status";
}

const char *tidepool_detail(void)
{
    return last_detail ? last_detail : "";
}

tidepool_status api_fail(tidepool_status status, const char *detail)
{
    last_detail = detail;
    return status;
}

tidepool_status api_invalid(const char *detail)
{
    return api_fail(TIDEPOOL_INVALID, detail);
}

tidepool_status api_refused(enum admission admission)
{
    if (admission == ADMISSION_STOPPED) {
        return api_fail(TIDEPOOL_CANCELLED, "the submitting task was stopped");
    }
    return api_fail(admission == REFUSED_NO_MEMORY ? TIDEPOOL_MEMORY : TIDEPOOL_REJECTED,
                    admission_reason(admission));
}

tidepool_status status_of_wait(enum wait_result result)
{
    if (result == WAIT_INHERITED) {
        return api_refused(REFUSED_INHERITED);
    }
    return result == WAIT_DONE ? TIDEPOOL_OK : TIDEPOOL_PENDING;
}

tidepool_status read_deadline(double timeout, int64_t *deadline)
{
    if (isnan(timeout)) {
        return api_invalid("timeout is not a number");
    }
    *deadline = deadline_after(timeout > 0 ? span_from_seconds(timeout) : 0);
    return TIDEPOOL_OK;
}
