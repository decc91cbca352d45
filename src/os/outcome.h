/* How a task ended. All but the first are the kinds of error that scripts see. */
#pragma once

#include <stdbool.h>

enum outcome {
    OUTCOME_OK,
    OUTCOME_ERROR,
    OUTCOME_TIMEOUT,
    OUTCOME_CANCELLED,
    OUTCOME_MEMORY,
    OUTCOME_TRANSFER,
    OUTCOME_REJECTED,
    OUTCOME_CLOSED,
    OUTCOME_PENDING,
    OUTCOME_CRASHED = 10, /* as in the C API, where 9 is no outcome */
    OUTCOME_UNAVAILABLE,
    OUTCOME_COUNT
};

static inline const char *outcome_name(enum outcome outcome)
{
    static const char *const names[] = {"ok",      "error",    "timeout",  "cancelled",
                                        "memory",  "transfer", "rejected", "closed",
                                        "pending", "",         "crashed",  "unavailable"};
    return names[outcome];
}

static inline bool outcome_is_retried(enum outcome outcome)
{
    return outcome == OUTCOME_ERROR || outcome == OUTCOME_TIMEOUT || outcome == OUTCOME_CRASHED ||
           outcome == OUTCOME_UNAVAILABLE;
}
