/* What a pool tells its user about time that is not the tasks' own: where it went, and the cure. */
#pragma once

#include "os/buffer.h"

#include <stdatomic.h>
#include <stdint.h>

enum cure {
    CURE_BY_SCRIPT, /* which can require it */
    CURE_BY_INIT,
    CURE_BY_REUSE,
    CURE_UNKNOWN,
    CURE_NOT_NEEDED, /* init loads it once, and so its tasks share what it read */

    /* These are not about modules. */
    CURE_BY_BATCH,     /* each item fills a table again */
    CURE_BY_RETURNING, /* a task's write was lost; its reason is a warning */
    CURES
};

struct verdict {
    char module[96];
    char reason[256];
    enum cure cure;
};

/* Zeroed, it is empty. */
struct load_report {
    _Atomic int64_t time; /* that tasks have spent in `require` */

    /* Only if the host `measures`. */
    _Atomic int64_t own_time;     /* in the tasks' functions */
    _Atomic int64_t submit_time;  /* that maps took to hand their items over */
    _Atomic int64_t copied_bytes; /* of functions with their upvalues, and of arguments */
    _Atomic int64_t single_items; /* of maps, that were tasks of their own */

    struct buffer verdicts; /* under LOCK_VERDICTS */
};

/* `format` takes one name, `cause`. */
struct verdict verdict_of(const char *module, enum cure cure, const char *format,
                          const char *cause);

/* Only a module's first verdict is kept. True if this is that. */
bool load_report_add(struct load_report *report, const struct verdict *verdict);

/* False past the last. */
bool load_report_get(struct load_report *report, size_t index, struct verdict *verdict);
